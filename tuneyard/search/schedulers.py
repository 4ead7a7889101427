"""Schedulers decide whether a trial goes on."""

import pkgutil
from collections.abc import Sequence
from typing import Literal, Protocol

from tuneyard.core.domains import Complete
from tuneyard.core.registry import SCHEDULERS
from tuneyard.search.objective import no_worse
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
    With several objectives, its rivals are the trials that are no worse in the further ones.
    Outside the limits, it is judged by how far outside it is.
    """

    flags = ("grace_period", "reduction_factor")

    def __init__(self, state: SearchState) -> None:
        spec, self._objective = state.spec, state.objective
        self._percentile = (1 - 1 / spec.reduction_factor) * 100
        self._spared = len(spec.portfolio)
        self._costs: dict[int, dict[int, tuple[float, ...]]] = {}
        """By rung, and then by trial: its excess over the limits, and each objective's cost."""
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
        others = [] if trial.number in rung else list(rung.values())
        self._note(trial, history)
        if trial.number not in rung or trial.number < self._spared:
            return "continue"
        excess, own, *further = rung[trial.number]
        if excess:
            own, rivals = excess, [other[0] for other in others]
        else:
            rivals = [one[1] for one in others if not one[0] and no_worse(one[2:], further)]
        if not rivals:
            return "continue"
        import numpy as np  # `status` has no need of it.

        behind = -own < np.percentile([-cost for cost in rivals], self._percentile)
        return "stop" if behind else "continue"

    def _note(self, trial: Trial, history: Sequence[Row]) -> None:
        objective = self._objective
        for rung, costs in self._costs.items():
            new = rung <= len(history) and trial.number not in costs
            if new and None not in map(objective.score, history[:rung]):
                best = min(history[:rung], key=objective.standing)
                costs[trial.number] = objective.excess(best), *objective.costs(best)
