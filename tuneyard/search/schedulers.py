"""Ray's ASHA, keyed on trial numbers that stay the same when a search is resumed."""

from collections.abc import Sequence
from types import SimpleNamespace

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from tuneyard.search.records import Row
from tuneyard.spec.search_spec import SearchSpec

_NO_LIMIT = 10**9
"""ASHA's last epoch. Trials end at `stop` by themselves, and raising it must move no rung."""


class Asha:
    """Judges a trial at each rung by its best score so far, which is what ranks it in the end."""

    def __init__(self, spec: SearchSpec) -> None:
        self._spec = spec
        self._rungs = spec.rungs
        self._scheduler = ASHAScheduler(
            time_attr="epoch",
            metric="cost",
            mode="min",
            max_t=_NO_LIMIT,
            grace_period=spec.grace_period,
            reduction_factor=spec.reduction_factor,
            brackets=1,
        )

    def prunes(self, number: int, history: Sequence[Row]) -> bool:
        """Records the rungs that this history passes, and judges it if it ends at a new one.

        A rung's record is a set of scores, so histories can be replayed in any order.
        """
        # ASHA reads nothing of a trial but its id.
        stub = SimpleNamespace(trial_id=number)
        self._scheduler.on_trial_add(None, stub)
        pruned = False
        for rung in (rung for rung in self._rungs if rung <= len(history)):
            scores = [row.get(self._spec.metric) for row in history[:rung]]
            if None in scores:
                return False
            cost = min(self._spec.cost(score) for score in scores if score is not None)
            decision = self._scheduler.on_trial_result(None, stub, {"epoch": rung, "cost": cost})
            pruned = decision == TrialScheduler.STOP and rung == len(history)
        return pruned
