"""Schedulers decide whether a trial goes on."""

import pkgutil
from collections.abc import Sequence
from typing import Literal, Protocol

from tuneyard.core.domains import Complete
from tuneyard.core.registry import SCHEDULERS
from tuneyard.search.records import Exchanged, Row
from tuneyard.search.state import SearchState, Trial
from tuneyard.spec.search_spec import SearchSpec

Decision = Literal["continue", "stop"]


class Scheduler(Protocol):
    """Its decisions depend on the search's seed and its trials, and never on the clock."""

    rungs: Sequence[int] = ()
    """The epochs after which a worker saves, and waits for `decide`."""
    description: str = ""
    """Its part of the plan."""
    flags: tuple[str, ...] = ()
    """The search flags that only schedulers read, and this one does."""

    def __init__(self, state: SearchState) -> None:
        """`state` holds the trials of earlier runs, and goes on changing as the search runs."""

    def decide(self, trial: Trial, history: Sequence[Row]) -> Decision:
        """Called for each commit. `history` is the trial's, with the new epochs."""

    def is_paused(self, trial: Trial) -> bool:
        """A paused trial gives up its worker, and waits for `exchange`."""
        return False

    def exchange(self, complete: Complete) -> Exchanged:
        """Called once every unfinished trial is paused. The record lets them go on."""
        raise NotImplementedError


def scheduler_of(state: SearchState) -> Scheduler:
    return pkgutil.resolve_name(SCHEDULERS[state.spec.schedule])(state)


def rungs(spec: SearchSpec) -> Sequence[int]:
    return scheduler_of(SearchState(spec)).rungs


class ToTheEnd(Scheduler):
    """Runs every trial to its last epoch."""

    def __init__(self, state: SearchState) -> None: ...

    def decide(self, trial: Trial, history: Sequence[Row]) -> Decision:
        return "continue"


class Asha(Scheduler):
    """Stops a trial at a rung unless its best score so far is among the best to have come there.

    The cut-off is that of Ray's `ASHAScheduler`. A higher `stop` adds rungs and moves none.
    """

    flags = ("grace_period", "reduction_factor")

    def __init__(self, state: SearchState) -> None:
        spec, self._objective = state.spec, state.objective
        self._percentile = (1 - 1 / spec.reduction_factor) * 100
        self._spared = len(spec.portfolio)
        self._costs: dict[int, dict[int, float]] = {}
        """By rung, and then by trial."""
        rung = spec.grace_period
        while rung <= spec.stop:
            self._costs[rung] = {}
            rung *= spec.reduction_factor
        self.rungs = list(self._costs)
        if early := [str(rung) for rung in self.rungs if rung < spec.stop]:
            shown = early if spec.limited else [*early[:4], "..."]
            self.description = f"ASHA prunes after epoch {', '.join(shown)}"
        for trial in state.trials.values():
            self._note(trial, trial.history)

    def decide(self, trial: Trial, history: Sequence[Row]) -> Decision:
        rung = self._costs.get(len(history), {})
        rewards = [] if trial.number in rung else [-cost for cost in rung.values()]
        self._note(trial, history)
        if not rewards or trial.number not in rung or trial.number < self._spared:
            return "continue"
        import numpy as np  # `status` has no need of it.

        behind = -rung[trial.number] < np.percentile(rewards, self._percentile)
        return "stop" if behind else "continue"

    def _note(self, trial: Trial, history: Sequence[Row]) -> None:
        for rung, costs in self._costs.items():
            if rung <= len(history) and trial.number not in costs:
                scores = [self._objective.score(row) for row in history[:rung]]
                if None not in scores:
                    costs[trial.number] = min(self._objective.cost(one or 0) for one in scores)
