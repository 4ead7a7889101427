"""Scores `auto` on the test rows of public tables, beside AutoGluon's recorded results.

python benchmarks/tables.py [TABLE ...] [--set-aside] [--budget 60] [--record PYTHON]

Without --set-aside, it takes the tables for development. Choose defaults on those alone.
--record runs AutoGluon instead, with the Python of an environment that has it.
"""

import argparse
import json
import math
import os
from functools import partial
from statistics import geometric_mean

from public_tables import DEVELOPMENT, SET_ASIDE, TABLES, write
from searches import PEERS, TUNE_MAIN, printed, timed

RECORD = PEERS / "autogluon.json"


def run_auto(name, budget):
    """The test error, the whole command's seconds, and the number of trials."""
    table = TABLES[name]
    flags = ["--data", "train.csv", "--test", "test.csv", "--target", table.target]
    flags += [
        "--task",
        table.task,
        "--split",
        "random",
    ]  # As the test rows and the peer's folds are.
    done = timed(TUNE_MAIN, "auto", *flags, "--time_budget", budget, rows=partial(write, name))
    score = (done.state.export.ensemble or done.state.export).test[table.metric]
    return 1 - score if table.metric == "auc" else score, done.seconds, len(done.state.trials)


def run_autogluon(name, budget, python):
    command = PEERS / "autogluon_table.py", TABLES[name].target, TABLES[name].metric, budget
    done = timed(*command, rows=partial(write, name), python=python)
    return {"error": float(f"{printed('error', done):.6g}"), "seconds": round(done.seconds, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    parser.add_argument("--set-aside", action="store_true")
    parser.add_argument("--budget", type=int, default=60)
    parser.add_argument("--record", metavar="PYTHON")
    given = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    recorded, ratios = json.loads(RECORD.read_text()), []
    for name in given.tables or (SET_ASIDE if given.set_aside else DEVELOPMENT):
        key = f"{name} at {given.budget} s"
        if given.record:
            recorded[key] = run_autogluon(name, given.budget, given.record)
            RECORD.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
            continue
        error, seconds, trials = run_auto(name, given.budget)
        theirs = recorded.get(key, {"error": math.nan, "seconds": math.nan})
        ratio = error / theirs["error"]
        ratios += [ratio] if key in recorded else []
        print(
            f"{key:18} {error:<9.5g} against {theirs['error']:<9.5g} ratio {ratio:.3f}  "
            f"{seconds:.1f} s against {theirs['seconds']:.1f} s  {trials} trials",
            flush=True,
        )
    if ratios:
        print(f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
