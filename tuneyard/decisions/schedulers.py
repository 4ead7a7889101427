"""Schedulers decide whether a trial goes on."""

import pkgutil
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Literal

from tuneyard.core.domains import Complete
from tuneyard.core.registry import SCHEDULERS
from tuneyard.decisions.objective import no_worse
from tuneyard.decisions.records import Exchanged
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import Rungs
from tuneyard.decisions.trial import Trial
from tuneyard.spec.search_spec import NO_LIMIT, SearchSpec

Decision = Literal["continue", "stop"]


class Scheduler:
    """Prunes or pauses trials. It goes by the search's seed and trials, and never by the clock."""

    rungs: Sequence[int] = ()
    """The times at which a worker saves, and waits for `decide`. Usually in evaluations."""
    synchronous: bool = True
    """Whether a paused trial waits for all the others."""
    description: str = ""
    """What the plan says of it."""
    flags: tuple[str, ...] = ()
    """The search flags that only schedulers read, and this one does."""

    def __init__(self, state: SearchState) -> None:
        """`state` holds the trials of earlier runs, and goes on changing as the search runs."""

    def decide(self, trial: Trial) -> Decision:
        """Called for each commit, with a copy of the trial that has the new epochs."""
        return "continue"

    def rungs_of(self, trial: Trial) -> Rungs:
        return Rungs(times=list(self.rungs))

    def is_paused(self, trial: Trial) -> bool:
        """A paused trial gives up its worker, and waits for `exchange`."""
        return False

    def exchange(self, complete: Complete) -> Exchanged:
        """Called once every unfinished trial is paused, or any if it is not synchronous."""
        raise NotImplementedError


def scheduler_of(state: SearchState) -> Scheduler:
    return pkgutil.resolve_name(SCHEDULERS[state.spec.schedule])(state)


def rungs(spec: SearchSpec) -> Sequence[int]:
    return scheduler_of(SearchState(spec)).rungs


class ToTheEnd(Scheduler):
    """Runs every trial to its last epoch."""


class Asha(Scheduler):
    """Stops a trial at a rung unless its score so far is among the best to have come there.

    The cut-off is that of Ray's `ASHAScheduler`. A higher `stop` adds rungs and moves none.
    With several objectives, its rivals are the trials that are no worse in the further ones.
    Outside the limits, it is judged by how far outside it is.

    A clock that counts steps may pass several rungs in one epoch. As in Ray, each epoch is then
    judged at the highest rung that the trial has passed and not yet been judged at.
    """

    flags = ("grace_period", "reduction_factor")

    def __init__(self, state: SearchState) -> None:
        spec, self._state = state.spec, state
        self._percentile = (1 - 1 / spec.reduction_factor) * 100
        self._costs: dict[int, dict[int, tuple[float, ...] | None]] = {}
        """By rung, and then by trial: its excess over the limits, and each objective's cost."""
        self._seen: Counter[int] = Counter()
        """How many of each trial's epochs have been entered at the rungs."""
        self._unfinished: set[int] = set()
        clock, rung = spec.policy.clock, spec.evaluations_in(spec.grace_period)
        limit = spec.last_evaluation if clock == "epoch" else spec.policy.stop_at[clock]
        while rung <= limit:
            self._costs[rung] = {}
            rung *= spec.reduction_factor
        self.rungs = list(self._costs)
        if early := [str(spec.true_epoch(rung)) for rung in self.rungs if rung < limit]:
            shown = early if limit < NO_LIMIT else [*early[:4], "..."]
            self.description = f"ASHA prunes after {clock} {', '.join(shown)}"
        for trial in state.trials.values():
            self._note(trial)

    def decide(self, trial: Trial) -> Decision:
        self._note_ends()
        rung = self._note(trial)
        if not (costs := rung.get(trial.number)) or trial.number < len(self._state.spec.portfolio):
            return "continue"
        others = [one for number, one in rung.items() if one and number != trial.number]
        excess, own, *further = costs
        if excess:
            own, rivals = excess, [other[0] for other in others]
        else:
            rivals = [one[1] for one in others if not one[0] and no_worse(one[2:], further)]
        if not rivals:
            return "continue"
        import numpy as np  # `status` has no need of it.

        with np.errstate(invalid="ignore"):  # A cost may be infinite.
            behind = -own < np.percentile([-cost for cost in rivals], self._percentile)
        return "stop" if behind else "continue"

    def _note(self, trial: Trial) -> dict[int, tuple[float, ...] | None]:
        """Enters the trial's new epochs. Returns the rung that the last of them has entered."""
        rung: dict[int, tuple[float, ...] | None] = {}
        while self._seen[trial.number] < trial.epoch:
            self._seen[trial.number] += 1
            self._unfinished.add(trial.number)
            rung = self._enter(trial, self._seen[trial.number])
        return rung

    def _note_ends(self) -> None:
        """Ray enters the last epoch once more, of a trial that it prunes or that returns."""
        for trial in filter(None, map(self._state.trials.get, [*self._unfinished])):
            if trial.ending:
                self._unfinished.remove(trial.number)
                if trial.ending == "pruned" or trial.returned is not None:
                    self._enter(trial, trial.epoch)

    def _enter(self, trial: Trial, epoch: int) -> dict[int, tuple[float, ...] | None]:
        time = self._state.spec.time_of(trial.history[epoch - 1]) or 0
        for rung, costs in reversed(self._costs.items()):
            if rung <= time and trial.number not in costs:
                costs[trial.number] = self._costs_at(trial, epoch)
                return costs
        return {}

    def _costs_at(self, trial: Trial, epoch: int) -> tuple[float, ...] | None:
        """None for a NaN, which is neither pruned nor a rival."""
        objective, rows = self._state.objective, trial.history[:epoch]
        if objective.score(rows[-1]) is None:
            reported = str(trial.result(epoch)[objective.metric])
            if reported not in ("Infinity", "-Infinity"):
                return None
            return 0, objective.cost(float(reported)), *objective.costs(rows[-1])[1:]
        ranked = reduce(objective.ranked, rows)
        return objective.excess(ranked), *objective.costs(ranked)
