"""Many simulated searches of a noisy objective whose true values are known, each confirmed."""

import random
import shutil
from dataclasses import dataclass

from support.simulation import make_folder, simulate, simulate_confirm
from tuneyard.core.domains import Range
from tuneyard.report.confirmation import Confirmation, read_confirmation

NOISE = 0.02
DEFAULT = 0.8

OBJECTIVES = {
    "bowl": lambda x: (x - 0.3) ** 2,
    "flat": lambda x: 0.0,
    "flat but for a bad default": lambda x: 0.25 if x == DEFAULT else 0.0,
}
"""The true loss of each setting. The lowest is 0."""


@dataclass(frozen=True)
class Outcome:
    before: float
    """The true loss of the leaderboard's winner."""
    after: float
    """That of the confirmed winner."""
    truths: dict[int, float]
    confirmation: Confirmation

    @property
    def best_are_tied(self):
        """Whether every truly best finalist leads or is tied."""
        best = {trial for trial, loss in self.truths.items() if loss == min(self.truths.values())}
        found = self.confirmation
        return best <= {finalist.trial for finalist in [found.leader, *found.tied]}


def noisy(truth):
    def score(task, epoch):
        return truth(task.trial.config["x"]) + random.Random(task.trial.seed).gauss(0, NOISE)

    return score


def confirmed_searches(path, objective, searches, trials, seeds=5):
    truth = OBJECTIVES[objective]
    space = {"params": {"x": Range(low=0, high=1)}, "default_point": {"x": DEFAULT}}
    for seed in range(searches):
        folder = make_folder(path, **space, schedule="random", trials=trials, stop=1, seed=seed)
        folder.checkpoints.write = lambda *_: None  # As without checkpoint hooks, for speed.
        simulate(folder, noisy(truth))
        simulate_confirm(folder, noisy(truth), seeds=seeds)
        state = folder.read_state()
        shutil.rmtree(path)
        found = read_confirmation(state)
        yield Outcome(
            before=truth(state.ranked()[0].config["x"]),
            after=truth(state.winner.config["x"]),
            truths={finalist.trial: truth(finalist.config["x"]) for finalist in found.finalists},
            confirmation=found,
        )
