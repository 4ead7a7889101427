"""Whether fresh rows bear out a search's test score, on seeded tables whose truth is known.

    python benchmarks/new_rows.py [--runs 50] [--first 100] [--kinds grouped,...] [--split random]

Each run searches one made-up table with `auto`, and scores the export on fresh rows.
"""

import argparse
import contextlib
import io
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics

import tuneyard
from tuneyard.report import evidence
from tuneyard.store.folder import SearchFolder

KINDS = ("independent", "repeated", "grouped", "drifting")
FRESH = 20_000
COLUMNS = 6


def table(kind: str, signal: bool, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to search and fresh ones. Odd seeds have classes. Sizes run from 200 to 2,000."""
    random = np.random.default_rng([seed, KINDS.index(kind), signal])
    size = int(200 * 10 ** random.random())
    # Fresh rows of a drifting table are those of the next period, as long as the test's.
    total = size + (size // 10 if kind == "drifting" else FRESH)
    x, noise, more = random.normal(size=(total, COLUMNS)), random.normal(size=total), {}
    if kind == "grouped":
        patient = np.arange(total) // (each := int(random.integers(3, 11)))
        x, noise = x[patient] + 0.1 * x[::-1], 0.95 * noise[patient] + 0.3 * noise[::-1]
        more, size = {"patient": [f"P{one}" for one in patient]}, size - size % each
    elif kind == "drifting":
        noise = 0.4 * noise + random.normal(size=total).cumsum() * (3 / total) ** 0.5
        noise -= noise[:size].mean()
        more = {"date": pd.date_range("2015-01-01", periods=total).strftime("%Y-%m-%d")}
    y = signal * (x[:, 0] + x[:, 1] * (x[:, 2] > 0)) * 1.5 + noise
    y = np.where(y > random.choice([0, 0.7]), "yes", "no") if seed % 2 else y
    rows = pd.DataFrame(x.round(4)).add_prefix("x").assign(**more, y=y)
    if kind == "repeated":
        return rows.iloc[random.integers(size // 3, size=size)], rows[size:]
    return rows[:size], rows[size:]


def fresh_scores(folder: Path, rows: pd.DataFrame) -> dict[str, float]:
    has_classes = rows.y.dtype.kind != "f"
    with warnings.catch_warnings(action="ignore"):
        answers = tuneyard.load(folder).predict(rows, probabilities=has_classes)
    if not has_classes:
        rmse = metrics.root_mean_squared_error(rows.y, answers.prediction)
        return {"rmse": rmse, "r2": metrics.r2_score(rows.y, answers.prediction)}
    loss = metrics.log_loss(rows.y == "yes", answers.probability_yes, labels=[False, True])
    return {"loss": loss, "accuracy": metrics.accuracy_score(rows.y, answers.prediction)}


def run(kind: str, signal: bool, seed: int, split: str) -> dict[str, object]:
    rows, fresh = table(kind, signal, seed)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        rows.to_csv(data := Path(scratch, "rows.csv"), index=False)
        flags = {"drop": "patient"} if kind == "grouped" else {}
        flags |= {"family": "lightgbm", "trials": 3, "stop": 30, "mlflow": "off", "debug": True}
        folder = Path(scratch, "search")
        tuneyard.search(
            "auto", data=str(data), target="y", split=split, seed=seed, output=str(folder), **flags
        )
        state, scores = SearchFolder(folder).read_state(), fresh_scores(folder, fresh)
    intervals = state.export.intervals["ensemble" if state.ensemble else "winner"]
    covered = [intervals[name][0] <= score <= intervals[name][1] for name, score in scores.items()]
    return {
        **{"kind": kind, "signal": signal, "seed": seed, "covered": np.mean(covered)},
        "skill claimed": not evidence.guessing(state),
        "split anew": state.spec.split != "random" or bool(state.spec.found_split.copies),
        "details": json.dumps(
            [len(rows), {name: [x, *intervals[name]] for name, x in scores.items()}]
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=50, help="for each kind, with and without signal"
    )
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--split", default="auto")
    parser.add_argument("--output", help="a CSV file for every run")
    given = parser.parse_args()
    runs = pd.DataFrame(
        run(kind, signal, seed, given.split)
        for kind in given.kinds.split(",")
        for signal in (False, True)
        for seed in range(given.first, given.first + given.runs)
    )
    if given.output:
        runs.to_csv(given.output, index=False)
    shares = runs.groupby(["kind", "signal"], sort=False)[
        ["covered", "skill claimed", "split anew"]
    ]
    print(shares.mean().map("{:.0%}".format))
