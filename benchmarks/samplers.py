"""Regret against epochs on LCBench, for each sampler under successive halving.

python benchmarks/samplers.py [--held-out] [--seeds 10] [--workers 1 8] [--only NAME ...] [--plot F]
python benchmarks/samplers.py --latency    the time of one suggestion

Tables 1 to 24 are for development. --held-out scores on 25 to 35.
"""

import argparse
import os
import statistics
import time
from multiprocessing import Pool

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import lcbench
import numpy as np
from scipy import stats

from tuneyard.search.bayes import lesson_from
from tuneyard.search.samplers import sampler_of

DEVELOPMENT, HELD_OUT = range(1, 25), range(25, 36)
EPOCHS, MARKS = 1040, (260, 520, 1040)
PEERS = {"Optuna TPE": "TPESampler", "Optuna GP": "GPSampler"}
NAMES = ["random", "tpe", *PEERS, "bayes", "bayes, warm"]


def finished(table):
    """An earlier search, to start warm from."""
    search = lcbench.Tuneyard("bayes", 10**6 + table)
    lcbench.regrets(search, table, 1, EPOCHS)
    return lesson_from("", search.state, search.state.spec)


def one_search(name, table, seed, workers, lessons):
    seed = 100 * seed + table
    if name in PEERS:
        search = lcbench.Optuna(PEERS[name], seed)
    elif name == "bayes, warm":
        others = np.random.default_rng(seed).choice(sorted(lessons.keys() - {table}), 3, False)
        search = lcbench.Tuneyard("bayes", seed, lessons=[lessons[other] for other in others])
    else:
        search = lcbench.Tuneyard(name, seed)
    return lcbench.regrets(search, table, workers, EPOCHS)


def interval(curves):
    """The mean of each seed's mean over the tables, and the half width of its 95% interval."""
    return curves.mean(axis=0), stats.sem(curves) * stats.t.ppf(0.975, len(curves) - 1)


def first_reaching(curve, regret):
    return int(np.argmax(curve <= regret)) + 1 if curve[-1] <= regret else "never"


def describe(name, found):
    mean, margin = interval(found[name])
    line = f"{name:12}" + "".join(f"  {mean[n - 1]:.3f} ± {margin[n - 1]:.3f}" for n in MARKS)
    rival = "bayes" if name == "bayes, warm" else "random"
    for mark in MARKS[1:] if rival in found and rival != name else ():
        wanted = found[rival][:, mark - 1].mean()
        line += f"; {rival}'s {mark} at {first_reaching(mean, wanted)}"
    return line


def plot(results, file):
    from matplotlib import pyplot

    size = 5.5 * len(results), 3.8
    _, (panels,) = pyplot.subplots(1, len(results), figsize=size, sharey=True, squeeze=False)
    for panel, (workers, found) in zip(panels, results.items(), strict=True):
        for name, curves in found.items():
            (mean, margin), epochs = interval(curves), range(1, EPOCHS + 1)
            panel.plot(epochs, mean, label=name)
            panel.fill_between(epochs, mean - margin, mean + margin, alpha=0.15)
        panel.set(title=f"{workers} at a time", xlabel="epochs", ylim=(0, 0.8), xlim=(0, EPOCHS))
    panels[0].set_ylabel("regret")
    panels[-1].legend(frameon=False)
    pyplot.savefig(file, dpi=110, bbox_inches="tight")


def latency(lessons):
    """Random trials fill the journal, since only their number matters. Eight are running."""
    for trials in (200, 2000):
        search = lcbench.Tuneyard("random", 0)
        while len(search.state.trials) < trials:
            number, config = search.ask()
            points = lcbench.curve(1, config)[:, 1] if number < trials - 8 else []
            all(search.tell(number, epoch, score) for epoch, score in enumerate(points, 1))
        for name, known in {"bayes": [], "bayes, warm": lessons}.items():
            state = search.state
            state.spec = state.spec.model_copy(update={"sampler": "bayes", "lessons": known})
            sampler, times = sampler_of(state), []
            for number in range(trials, trials + 21):
                began = time.perf_counter()
                sampler.propose(number)
                times.append(1000 * (time.perf_counter() - began))
            later = f"median {statistics.median(times[1:]):.0f} ms, most {max(times[1:]):.0f} ms"
            print(f"{name:12} {trials:5} trials: the first {times[0]:.0f} ms, then {later}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--only", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--plot", default="regret.png")
    given = parser.parse_args()
    if given.latency:
        return latency([finished(table) for table in DEVELOPMENT[:3]])
    tables, seeds = HELD_OUT if given.held_out else DEVELOPMENT, range(given.seeds)
    results = {workers: {} for workers in given.workers}
    with Pool() as pool:
        sources = DEVELOPMENT if "bayes, warm" in given.only else []
        lessons = dict(zip(sources, pool.map(finished, sources), strict=True))
        for workers, found in results.items():
            print(f"{workers} at a time: regret at {MARKS} epochs, and epochs to match another's")
            for name in given.only:
                known = lessons if name == "bayes, warm" else {}
                runs = [(name, table, seed, workers, known) for seed in seeds for table in tables]
                curves = np.reshape(pool.starmap(one_search, runs), (len(seeds), len(tables), -1))
                found[name] = curves.mean(axis=1)
                print(describe(name, found), flush=True)
    return plot(results, given.plot)


if __name__ == "__main__":
    main()
