"""What confirmation is worth, and whether its stated level holds, over many simulated searches.

    python benchmarks/confirm.py [SEARCHES] [SEEDS]

The real controller, journal and statistics run against a pretend worker.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.luck import OBJECTIVES, confirmed_searches

TRIALS = 16


def mean(values):
    values = list(values)
    return f"{statistics.mean(values):.5f} ± {statistics.stdev(values) / len(values) ** 0.5:.5f}"


def share(answers):
    answers = list(answers)
    return f"{sum(answers) / len(answers):.1%} of {len(answers):,}"


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def gain_is_covered(outcome):
    found, truths = outcome.confirmation, outcome.truths
    return holds(found.gain.interval, truths[found.default.trial] - truths[found.leader.trial])


def describe(outcomes):
    return {
        "true loss, leaderboard's winner": mean(one.before for one in outcomes),
        "true loss, confirmed winner": mean(one.after for one in outcomes),
        "difference": mean(one.before - one.after for one in outcomes),
        "winner changed": share(
            one.confirmation.leader.trial != one.confirmation.first for one in outcomes
        ),
        "every truly best finalist leads or is tied": share(one.best_are_tied for one in outcomes),
        "leader called ahead of all": share(not one.confirmation.tied for one in outcomes),
        "a mean's interval holds the truth": share(
            holds(finalist.interval, one.truths[finalist.trial])
            for one in outcomes
            for finalist in one.confirmation.finalists
        ),
        "the gain's interval holds the truth": share(
            gain_is_covered(one) for one in outcomes if one.confirmation.gain
        ),
    }


def main(searches=1000, seeds=5):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(os, "fsync", lambda _: None):
        for objective in OBJECTIVES:
            outcomes = confirmed_searches(Path(folder) / "s", objective, searches, TRIALS, seeds)
            print(f"{objective}: {searches:,} searches of {TRIALS} trials, {seeds} seeds")
            for name, value in describe(list(outcomes)).items():
                print(f"  {name}: {value}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
