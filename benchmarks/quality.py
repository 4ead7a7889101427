"""Times three ways of searching the `table` space to fixed scores, on one airport's weather.

python benchmarks/quality.py [SECONDS [SEEDS]]
"""

import math
import statistics
import sys
from pathlib import Path

import pandas as pd
from searches import ROWS, TUNE_MAIN, timed

from tuneyard.data import samples

METHODS = {
    "random": ["--schedule", "random", "--sampler", "random"],
    "ASHA": ["--schedule", "asha", "--sampler", "random"],
    "ASHA with TPE": ["--schedule", "asha", "--sampler", "tpe"],
}
GAINS = (0.2, 0.3, 0.4)
"""The fixed scores: this much below the default point's mean `val_loss`."""


def write_rows(folder):
    """Split here, by day, or each seed would split differently and the scores would not compare."""
    weather = pd.read_csv(Path(samples.__file__).with_name("weather.csv.gz"))
    rows = weather[weather["origin"] == "JFK"].drop(columns=["origin", "year", "dewp", "time_hour"])
    held_out = rows["day"] % 5 == 0
    rows[~held_out].to_csv(folder / "train.csv", index=False)
    rows[held_out].to_csv(folder / "val.csv", index=False)


def seconds_to(score, state):
    """From the start of the first trial, which leaves out the start-up that all three share."""
    times = [
        at
        for trial in state.trials.values()
        for row, at in zip(trial.history, trial.times, strict=True)
        if row["val_loss"] is not None and row["val_loss"] <= score
    ]
    return min(times, default=math.inf) - state.trials[0].started_at


def main(budget=50, seeds=5):
    searches = {name: [] for name in METHODS}
    common = [TUNE_MAIN, "table", *ROWS, "--target", "temp", "--time_budget", budget]
    for seed in range(seeds):
        for name, flags in METHODS.items():
            state = timed(*common, *flags, "--trials", 1000, "--seed", seed, rows=write_rows).state
            searches[name].append(state)
            best = state.winner.best_score
            print(f"seed {seed}, {name}: {len(state.trials)} trials, {best:.4f}", flush=True)
    default = statistics.mean(state.trials[0].best_score for state in searches["random"])
    print(f"The default point's val_loss is {default:.4f}.")
    for name, states in searches.items():
        print(f"{name}: median best {statistics.median(s.winner.best_score for s in states):.4f}")
        for score in (default * (1 - gain) for gain in GAINS):
            times = sorted(seconds_to(score, state) for state in states)
            print(f"  seconds to {score:.4f}: {', '.join(f'{seconds:.0f}' for seconds in times)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
