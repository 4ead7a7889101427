"""Decides what a user can do next with a search. The terminal, the report and the app word it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tuneyard.core.domains import Choice
from tuneyard.decisions.samplers import RandomSampler, planned_trials, sampler_of
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import goals
from tuneyard.report.commands import Limits, needs_python
from tuneyard.report.confirmation import read_confirmation
from tuneyard.report.edges import Edge, edges
from tuneyard.report.review import has_metric, population, trial_limit
from tuneyard.store.folder import SearchFolder


@dataclass(frozen=True)
class Confirm:
    reason: Literal["unconfirmed", "outdated", "tied"]
    top: int
    seeds: int


@dataclass(frozen=True)
class Widen:
    edges: list[Edge]
    by: Literal["resume", "new_search", "editing_code"]
    limits: Limits
    """The trials and the time that a resume needs for the new values."""


@dataclass(frozen=True)
class TrainLonger:
    winner: Trial
    limits: Limits
    obstacle: Literal["decay", "no_state"] | None
    """Why it takes a new search, if it does."""


class NextSteps:
    """Each step is worked out when it is asked for, and is empty or None if it is of no use."""

    def __init__(self, state: SearchState, folder: SearchFolder) -> None:
        self.state, self.spec = state, state.spec
        self.failed = bool(state.ended and state.ended.error)
        self.finished = bool(state.ended) and not self.failed
        """If not, the step to take is to go on, with mended code if it `failed`."""
        self.open_shortlist = state.shortlist if state.confirming and not self.finished else None
        """Set if what has to go on is a confirmation."""
        self.can_confirm = self.finished and not (self.spec.pbt or needs_python(self.spec, folder))
        self.can_predict = self.finished and self.spec.code.family is not None
        self._seeks_better = has_metric(self.spec) and not state.goal_met
        self.decays = bool(self.spec.code.family and self.spec.code.family.decays)
        """Whether the learning rate reaches zero at `--stop`, which then cannot be raised."""

    @cached_property
    def used_up(self) -> bool:
        """Whether a higher `--trials` would find no new setting to try."""
        state, spec, count = self.state, self.spec, len(self.state.trials)
        if spec.policy.repeats_configs or spec.pbt or not (spec.trials and count):
            return False
        ended_short = count < spec.trials and state.has_time and not state.goal_met
        if spec.has_functions:  # The sampler needs them, and they are not at hand.
            return ended_short and self.finished
        # A sampler that learns is slow, so it is asked only if it seems to have run out.
        return (sampler_of if ended_short else RandomSampler)(state).propose(count) is None

    @property
    def out_of_time(self) -> bool:
        """Whether a larger time budget alone would train anything."""
        if self.state.has_time:
            return False
        if any(trial.ending in (None, "time_budget") for trial in self.state.trials.values()):
            return True
        return len(population(self.state)) < planned_trials(self.spec) and not self.used_up

    @property
    def more_time(self) -> Limits:
        """A budget that leaves as much time as has been spent, if the present one does not."""
        budget, spent = self.spec.time_budget, self.state.seconds
        if not budget or (budget >= 2 * spent and self.state.has_time):
            return {}
        return {"time_budget": 2 * budget if spent < 1.5 * budget else math.ceil(2 * spent)}

    @property
    def more_trials(self) -> Limits:
        """Twice the trials so far.

        A whole grid has no such limit, and under PBT a trial that starts late would join no round.
        """
        if self.spec.pbt or not (self.spec.trials and trial_limit(self.spec)):
            return {}
        return {"trials": max(self.spec.trials, 2 * len(self.state.trials))}

    @property
    def further(self) -> Limits:
        """The limits with which a resume tries more of the same space."""
        goal = goals.raised(self.state)
        limits = ({} if self.used_up else self.more_trials) | goal
        if not (limits or self.out_of_time) or (self.state.goal_met and not goal):
            return {}
        return limits | self.more_time

    @property
    def raisable(self) -> Limits:
        """Every limit that is worth raising, with the value to propose. It may be as it is."""
        spec = self.spec
        limits = {} if self.used_up else self.more_trials
        if spec.limited and not self._obstacle_to_more_epochs(self.state.winner):
            limits["stop"] = spec.stop if "trials" in limits else 2 * spec.stop
        if spec.time_budget and (limits or self.out_of_time):
            limits |= self.more_time or {"time_budget": spec.time_budget}
        if goal := self.state.goal_met:
            limits |= goals.raised(self.state) or {goal: spec.flag(goal)}
        return limits

    @property
    def growable(self) -> list[str]:
        """The hyperparameters by whose further values a grid or a used-up space can grow."""
        spec = self.spec
        if spec.has_functions or not (spec.sampler == "grid" or self.used_up):
            return []
        return [name for name in spec.searched if isinstance(spec.params[name], Choice)]

    @property
    def widen(self) -> Widen | None:
        """If the winner is at the edge of a range or a list."""
        if not (self._seeks_better and (found := edges(self.state))):
            return None
        if self.spec.has_functions:  # No flag can widen what a function asks for.
            return Widen(found, "editing_code", {})
        if all(isinstance(edge.wider, Choice) for edge in found):
            return Widen(found, "resume", self.more_trials | self.more_time)
        return Widen(found, "editing_code" if self.spec.code.stored else "new_search", {})

    @property
    def train_longer(self) -> TrainLonger | None:
        """If `--stop` ended the winner, with its best epoch in the last tenth."""
        stop, winner = self.spec.stop, self.state.winner
        if not (self._seeks_better and winner and winner.ending == "stop"):
            return None
        if winner.best_epoch < stop - stop // 10:
            return None
        # The winner may be a repeat, and only the search's own trials go on.
        obstacle = self._obstacle_to_more_epochs(self.state.trials[winner.number])
        return TrainLonger(winner, {"stop": 2 * stop} | self.more_time, obstacle)

    def _obstacle_to_more_epochs(self, trial: Trial | None) -> Literal["decay", "no_state"] | None:
        if self.decays:
            return "decay"
        saved = self.spec.checkpoint_at_end and (trial is None or trial.checkpoints)
        return None if saved else "no_state"

    @property
    def confirm(self) -> Confirm | None:
        """If fresh seeds may still change which trial wins."""
        if not (self.can_confirm and has_metric(self.spec) and len(self.state.ranked()) > 1):
            return None
        if (last := read_confirmation(self.state)) is None:
            return Confirm("unconfirmed", TOP, SEEDS)
        if last.outdated or not last.complete:
            return Confirm("outdated", last.top, last.seeds)
        if last.tied and len(set(last.finalists[0].scores)) > 1:
            return Confirm("tied", last.top, 2 * last.seeds)
        return None
