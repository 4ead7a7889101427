"""Decides what a user can do next with a search. The terminal, the report and the app word it."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tuneyard.core.domains import Choice, Domain, Range, extremes, is_number
from tuneyard.decisions.samplers import RandomSampler, sampler_of, trial_limit
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError
from tuneyard.report import goals
from tuneyard.report.commands import Limits, needs_python
from tuneyard.report.confirmation import read_confirmation
from tuneyard.report.review import has_metric
from tuneyard.report.scales import Scale
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import population

_NEAR = 0.1
"""The share of a range that counts as its edge."""
_LEANING = 1 / 3
"""How near that edge the other good trials must be, as one trial in five is there by chance."""
_LEAST_TRIALS = 3


@dataclass(frozen=True)
class Edge:
    """A hyperparameter whose winning `value` is at one end of its domain."""

    name: str
    value: float
    upper: bool
    wider: Domain


@dataclass(frozen=True)
class Confirm:
    reason: Literal["unconfirmed", "outdated", "tied"]
    top: int
    seeds: int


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
        return (
            len(population(self.state)) < (trial_limit(self.state) or math.inf) and not self.used_up
        )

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
        if self.spec.pbt or not (self.spec.trials and trial_limit(self.state)):
            return {}
        return {"trials": max(self.spec.trials, 2 * len(self.state.trials))}

    @property
    def more_epochs(self) -> Limits:
        return {"stop": 2 * self.spec.stop} | self.more_time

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
        if spec.limited and not self.obstacle_to_more_epochs(self.state.winner):
            limits["stop"] = spec.stop if "trials" in limits else 2 * spec.stop
        if spec.time_budget and (limits or self.out_of_time):
            limits |= self.more_time or {"time_budget": spec.time_budget}
        if goal := self.state.goal_met:
            limits |= goals.raised(self.state) or {goal: spec.flag(goal)}
        return limits

    @property
    def edges(self) -> list[Edge]:
        """The ranges and lists that are worth widening."""
        return edges(self.state) if self._seeks_better else []

    @property
    def still_improving(self) -> Trial | None:
        """The winner, if `--stop` ended it with its best epoch in the last tenth."""
        last, winner = self.spec.last_evaluation, self.state.winner
        if not (self._seeks_better and winner and winner.ending == "stop"):
            return None
        return winner if winner.best_epoch >= last - last // 10 else None

    def obstacle_to_more_epochs(self, trial: Trial | None) -> Literal["decay", "no_state"] | None:
        if self.decays:
            return "decay"
        saved = self.spec.checkpoint_at_end and (trial is None or trial.checkpoints)
        return None if saved else "no_state"

    @property
    def exportable(self) -> list[Trial]:
        """The trials that a user may want as models: the Pareto front, or else the runner-up."""
        state, winner = self.state, self.state.winner
        others = [one for one in state.ranked() if winner and one.number != winner.number]
        trials = state.front() if self.spec.further_objectives else others[:1]
        return [trial for trial in trials if not state.obstacle_to_export(trial)]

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


def edges(state: SearchState) -> list[Edge]:
    spec, ranked, found = state.spec, state.ranked(), []
    if state.winner is None or spec.pbt:  # A copy owes its score to its ancestors' settings too.
        return []
    best = state.trials[state.winner.number]
    for name in spec.searched:
        domain = spec.widest.params[name]
        trials = [trial for trial in ranked if name in trial.config]
        if name not in best.config or len(trials) < _LEAST_TRIALS or not _has_edges(domain):
            continue
        upper = _favoured_end(name, domain, best, trials)
        if upper is not None and (wider := widened(domain, upper)):
            found.append(Edge(name, best.config[name], upper, wider))
    return [edge for edge in found if _model_allows(spec, edge)]


def _favoured_end(name: str, domain: Domain, best: Trial, ranked: list[Trial]) -> bool | None:
    """True if the best trials press against the top, False if against the bottom, else None."""
    if any(trial.config[name] not in domain for trial in ranked):
        return None
    scale = Scale(domain, [])
    upper = scale.place(best.config[name]) > 0.5
    own, *distances = (abs(upper - scale.place(trial.config[name])) for trial in [best, *ranked])
    # With few trials the outer tenth may be empty, so the outermost gets more leeway.
    near = 2 * _NEAR if own <= min(distances) else _NEAR
    at_edge = own <= (near if isinstance(domain, Range) else 0)
    leaders = min(50, max(5, len(ranked) // 5), len(ranked) // 3)
    leaning = statistics.median(distances[:leaders]) <= _LEANING
    # A setting further in that did as well shows that there is nothing to gain out there.
    inner = [one for one, distance in zip(ranked, distances, strict=True) if distance > _LEANING]
    matched = any(trial.best_score == best.best_score for trial in inner)
    return upper if at_edge and leaning and not matched else None


def _model_allows(spec: SearchSpec, edge: Edge) -> bool:
    if (family := spec.code.family) is None:
        return True
    furthest = extremes({edge.name: edge.wider})[-1 if edge.upper else 0]
    try:
        if edge.name in family.defaults:
            family.check(edge.name, furthest[edge.name])
    except InputError:
        return False
    return not (edge.upper and edge.name in family.listable)  # Only `prepare` knows their top.


def _has_edges(domain: Domain) -> bool:
    """Whether it is a range, or lists three numbers or more. Of two, each is at an edge."""
    if isinstance(domain, Choice):
        return len(domain.values) > 2 and all(map(is_number, domain.values))
    return isinstance(domain, Range)


def widened(domain: Domain, upper: bool) -> Domain | None:
    """The domain with room beyond one end. None if that end looks like a natural limit."""
    if isinstance(domain, Choice):
        edge, inner, further = sorted(domain.values, reverse=upper)[:3]
        whole = all(isinstance(value, int) for value in domain.values)
        even = abs((edge - inner) / (inner - further) - 1) < 0.01
        geometric = not even and edge * inner > 0
        wanted = edge * edge / inner if geometric else 2 * edge - inner
        value = _within_limits(edge, wanted, whole, geometric)
        return None if value is None else Choice(values=sorted([*domain.values, value]))
    assert isinstance(domain, Range)
    edge, other = (domain.high, domain.low) if upper else (domain.low, domain.high)
    wanted = edge * (10 if upper else 0.1) if domain.log else edge + (edge - other) / 2
    if domain.log and domain.integer:
        wanted = edge * (4 if upper else 0.25)
    value = _within_limits(edge, wanted, domain.integer, domain.log, domain.step)
    return None if value is None else domain.model_copy(update={"high" if upper else "low": value})


def _within_limits(
    edge: float, wanted: float, whole: bool, log: bool, step: float | None = None
) -> float | None:
    """Rates and sizes end at 0, and shares such as dropout at 1. Neither is crossed or reached."""
    if edge == 0 or (edge == 1 and wanted > 1 and not (whole or log)):
        return None
    if edge > 0 >= wanted:
        wanted = edge / 2
    if 0 < edge < 1 <= wanted:
        wanted = float(f"{edge**0.5:.2g}") if log else (edge + 1) / 2
    step = step or (1 if whole else None)
    value = float(f"{round(wanted / step) * step:.12g}" if step else f"{wanted:.3g}")
    if (value - edge) * (wanted - edge) <= 0 or edge > 0 >= value or 0 < edge < 1 <= value:
        return None
    return round(value) if whole else value
