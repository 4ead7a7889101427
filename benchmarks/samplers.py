"""Each sampler's regret on the problems for development, or on those set aside.

python benchmarks/samplers.py [--held-out] [--seeds 10] [--trials 100] [--only NAME ...] [--plot F]
python benchmarks/samplers.py --rungs      what ASHA loses and saves, by its first rung
python benchmarks/samplers.py --latency    the time of one suggestion

Run tabulated.py first. Searches are kept in build/samplers until they are run again, and the
report covers all that are kept.
"""

import argparse
import itertools
import os
import pickle
import statistics
import time
from functools import cache
from multiprocessing import Pool
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from problems import FAMILIES, TRAITS, problem
from scipy import stats
from simulated import Optuna, Tuneyard, simulate
from workloads import TABULATED

from tuneyard.decisions.bayes import lesson_from
from tuneyard.decisions.samplers import sampler_of

BUDGETS = 16, 40, 100
PEERS = {"Optuna TPE": "TPESampler", "Optuna GP": "GPSampler"}
WARM = ["warm", "misled"]
"""`bayes` after searches of related problems, and after the same with their ranks reversed."""
NAMES = ["random", *PEERS, "tpe", "bayes", *WARM]
SETTING = ["asha", "workers"]


class Case(NamedTuple):
    family: str
    problem: str | int
    asha: bool
    workers: int
    seed: int


def cases(held_out, seeds, families=FAMILIES, asha=(True, False), workers=(1, 8)):
    named = [(family, name) for family in FAMILIES for name in FAMILIES[family][1 + held_out]]
    return [
        Case(*one, *setting, 1000 * at + seed)
        for at, one in enumerate(named)
        if one[0] in families
        for *setting, seed in itertools.product(asha, workers, range(seeds))
    ]


@cache
def lesson(family, name, seed):
    """What a search of 60 trials leaves to a warm start."""
    search = Tuneyard(problem(family, name), "bayes", True, seed=10**6 + seed)
    simulate(search, problem(family, name), 1, 60, 10**6 + seed)
    return lesson_from("", search.state, search.state.spec)


def search(name, case, trials, fields=None):
    solved, fields = problem(case.family, case.problem), fields or {}
    if name in WARM:
        others = [one for one in FAMILIES[case.family][1] if one != case.problem][:3]
        lessons = [lesson(case.family, one, case.seed % 3) for one in others]
        if name == "misled":
            lessons = [one.model_copy(update={"configs": one.configs[::-1]}) for one in lessons]
        fields = {"lessons": lessons}
    if name in PEERS:
        tuner = Optuna(solved, PEERS[name], case.asha, case.seed)
    else:
        tuner = Tuneyard(solved, "bayes" if name in WARM else name, case.asha, case.seed, **fields)
    return simulate(tuner, solved, case.workers, trials, case.seed)


def run(name, chosen, trials, fields=None):
    with Pool() as pool:
        found = pool.starmap(search, [(name, case, trials, fields) for case in chosen], 10)
    return dict(zip(chosen, found, strict=True))


def regret(reports):
    """That of the trial with the best score. It is 1 until one has a score, and at most 1."""
    latest = {number: (score, loss) for number, _, score, loss in reports.tolist()}
    return min(1, min((one for one in latest.values() if one[0] == one[0]), default=(0, 1))[1])


def scored(searches):
    """A row for each search and budget. Equal epochs are those that random search spent."""
    rows = []
    for name, found in searches.items():
        for (case, reports), budget in itertools.product(found.items(), BUDGETS):
            if case in searches["random"] and budget <= reports[:, 0].max() + 1:
                first, drawn = reports[reports[:, 0] < budget], searches["random"][case]
                allowed = drawn[drawn[:, 0] < budget, 1].sum()
                in_time = reports[reports[:, 1].cumsum() <= allowed]
                known = {"sampler": name, **case._asdict(), "budget": budget}
                rows.append(known | {"equal": "trials", "regret": regret(first)})
                rows.append(known | {"equal": "epochs", "regret": regret(in_time)})
    index = [*Case._fields, "equal", "budget"]
    return pd.DataFrame(rows).pivot(index=index, columns="sampler", values="regret")[[*searches]]


def margin(values):
    """Half the width of the 95% interval of their mean."""
    return stats.sem(values.dropna()) * stats.t.ppf(0.975, values.count() - 1)


def report(regrets):
    def show(title, table):
        print(f"\n{title}\n{table.round(3).to_string()}")

    by_budget, cold = ["equal", *SETTING, "budget"], regrets.columns.difference(WARM, sort=False)
    show("Median regret", regrets[cold].groupby(by_budget).median())
    show("Mean rank", regrets[cold].dropna().round(9).rank(axis=1).groupby(by_budget).mean())
    at_40 = regrets.xs((40, "trials"), level=["budget", "equal"])
    show("Median regret at 40 trials", at_40.groupby("family", sort=False).median())
    show("Mean regret at 40 trials", at_40.groupby("family", sort=False).mean())
    if warm := [name for name in WARM if name in regrets]:
        related = regrets.dropna(subset=warm).filter(["random", "bayes", *warm])
        show("Mean regret where warm starts ran", related.groupby(["equal", "budget"]).mean())
    for name in regrets.columns.drop("random"):
        lag = (regrets[name] - regrets["random"]).dropna().groupby(["family", *by_budget])
        lag = lag.agg(["mean", margin])
        behind, ahead = lag["mean"] > lag["margin"], -lag["mean"] > lag["margin"]
        counts = f"ahead in {ahead.sum()} of {len(lag)}, and behind in {behind.sum()}"
        worst = lag.loc[(lag["mean"] - lag["margin"]).nlargest(max(3, behind.sum())).index]
        show(f"{name} less random is {counts}. The worst:", worst)


def plot(regrets, file):
    from matplotlib import pyplot

    at_40 = regrets.drop(columns=WARM, errors="ignore").xs(
        (40, "trials"), level=["budget", "equal"]
    )
    means = at_40.groupby("family").mean()
    shares = means.div(means.pop("random"), axis=0).sort_values("bayes", ascending=False)
    _, panel = pyplot.subplots(figsize=(7.5, 4.6))
    for (name, share), marker in zip(shares.items(), "s^xo", strict=False):
        panel.plot(share, shares.index, marker, label=name)
    panel.axvline(1, color="gray")
    panel.set(xlabel="mean regret at 40 trials, as a share of random search's", xlim=(0, None))
    panel.grid(axis="y", alpha=0.3)
    panel.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    pyplot.savefig(file, dpi=110, bbox_inches="tight")


def rungs(held_out, seeds):
    """The regret of `bayes` with one worker: at its end, and at shares of an unpruned search."""
    for family, periods, trials in [
        ("plain", (1, 3, 9), 40),
        ("misleading", (1, 3, 9), 40),
        ("lightgbm", (2, 5, 10, 15), 40),
        ("mlp", (2, 4, 8, 12), 40),
        ("bert", (1, 2, 3), 16),
    ]:
        chosen, rows = cases(held_out, seeds, [family], [True], [1]), {}
        whole = run("bayes", [one._replace(asha=False) for one in chosen], trials)
        epochs = [reports[:, 1].sum() for reports in whole.values()]
        for period in (*periods, None):
            found = run("bayes", chosen, trials, {"grace_period": period}) if period else whole
            shares = {"epochs": [], "regret": [], "at a quarter": [], "at half": []}
            for reports, all_epochs in zip(found.values(), epochs, strict=True):
                spent = reports[:, 1].cumsum() / all_epochs
                marks = [regret(reports[spent <= share]) for share in (np.inf, 0.25, 0.5)]
                for column, value in zip(shares.values(), [spent[-1], *marks], strict=True):
                    column.append(value)
            rows[period or "no ASHA"] = (table := pd.DataFrame(shares)).mean()
            rows[period or "no ASHA"]["margin"] = margin(table["regret"])
        print(f"\n{family}, {trials} trials\n{pd.DataFrame(rows).T.round(3).to_string()}")


def latency():
    """Random trials fill the journal, since only their number matters. Eight are running."""
    solved, lessons = problem("lcbench", 1), [lesson("lcbench", table, 0) for table in (2, 3, 4)]
    for trials in (200, 2000):
        tuner = Tuneyard(solved, "random", True, 0)
        simulate(tuner, solved, 1, trials - 8, 0)
        for _ in range(8):
            tuner.ask()
        for name, known in {"bayes": [], "warm": lessons}.items():
            state = tuner.state
            state.spec = state.spec.model_copy(update={"sampler": "bayes", "lessons": known})
            sampler, times = sampler_of(state), []
            for number in range(trials, trials + 21):
                began = time.perf_counter()
                sampler.propose(number)
                times.append(1000 * (time.perf_counter() - began))
            later = f"median {statistics.median(times[1:]):.0f} ms, most {max(times[1:]):.0f} ms"
            print(f"{name:6} {trials:5} trials: the first {times[0]:.0f} ms, then {later}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    for switch in ("--held-out", "--rungs", "--latency"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--only", nargs="*", default=NAMES, choices=NAMES)
    parser.add_argument("--plot")
    given = parser.parse_args()
    if given.latency or given.rungs:
        return latency() if given.latency else rungs(given.held_out, given.seeds)
    folder = TABULATED.with_name("samplers") / ("held-out" if given.held_out else "development")
    folder.mkdir(parents=True, exist_ok=True)
    for name in given.only:
        families = [one for one in FAMILIES if name not in WARM or one not in TRAITS]
        found = run(name, cases(given.held_out, given.seeds, families), given.trials)
        earlier = pickle.loads(file.read_bytes()) if (file := folder / name).exists() else {}
        file.write_bytes(pickle.dumps(earlier | found))
    kept = [name for name in NAMES if (folder / name).exists()]
    regrets = scored({name: pickle.loads((folder / name).read_bytes()) for name in kept})
    report(regrets)
    return given.plot and plot(regrets, given.plot)


if __name__ == "__main__":
    main()
