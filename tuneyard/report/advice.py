"""What to do next, each with a command to paste."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuneyard.core.domains import Choice, Domain, Range, is_number
from tuneyard.decisions.samplers import RandomSampler, planned_trials, sampler_of
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError
from tuneyard.report.commands import (
    can_confirm,
    is_space_file,
    launcher,
    new_search,
    pasteable,
    python_call,
    resumed,
)
from tuneyard.report.plotting import Scale
from tuneyard.report.review import Review, has_metric, population, trial_limit
from tuneyard.report.terminal import counted, duration, number

_NEAR = 0.1
"""The share of a range that counts as its edge."""
_LEANING = 1 / 3
"""How near that edge the other good trials must be, as one trial in five is there by chance."""
_LEAST_TRIALS = 3


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    command: str | None = None
    """For a shell; or a line of Python, if the space exists only in a notebook or script."""


def advise(review: Review) -> list[Advice]:
    if review.status == "running":
        return []
    rules = [_used_up, _at_an_edge, _still_improving, _out_of_time, _in_doubt]
    if review.status != "finished":
        rules = [_go_on]
    elif not has_metric(review.spec):
        rules = [_out_of_time]
    return [advice for rule in (*rules, _read_the_log) if (advice := rule(review))]


def _go_on(review: Review) -> Advice:
    spec, path, line = review.spec, review.folder.path, resumed(review)
    if review.status == "interrupted":
        what = "confirmation" if review.state.confirming else "search"
        return Advice(f"The {what} is unfinished", "Committed work is kept.", line)
    text = "Failed trials go on from their checkpoints, and the others are kept."
    if spec.code.stored:
        text += f" This runs the stored code. For mended code, call Tuner.restore on {path}."
    elif is_space_file(spec, review.folder) and not spec.code.pickled:
        # Named, so that the mended file is used and not the search's copy.
        line = pasteable(*launcher(review), spec.code.file, "--resume", path)
    elif spec.code.file:
        line = python_call({"resume": str(path)}, {})
    return Advice("Mend the fault, then go on", text, line)


def first_failure(state: SearchState) -> Trial | None:
    trials = (*state.trials.values(), *state.repeats.values())
    return next((trial for trial in trials if trial.ending == "failed"), None)


def _read_the_log(review: Review) -> Advice | None:
    if (failed := first_failure(review.state)) is None:
        return None
    line = pasteable("logs", review.folder.path, "--trial", failed.key)
    return Advice(f"See why {failed.name} failed", "This shows what it printed.", line)


def more_time(state: SearchState) -> dict[str, Any]:
    """The flag that leaves an extension as much time as has been spent, if the budget does not."""
    budget, spent = state.spec.time_budget, state.seconds
    if not budget or budget >= 2 * spent:
        return {}
    return {"time_budget": 2 * budget if spent < 1.5 * budget else math.ceil(2 * spent)}


def more_trials(state: SearchState) -> dict[str, Any]:
    """The flag that doubles the trials so far.

    A whole grid has no such limit, and under PBT a trial that starts late would join no round.
    """
    spec = state.spec
    if spec.pbt or not (spec.trials and trial_limit(spec)):
        return {}
    return {"trials": max(spec.trials, 2 * len(state.trials))}


def budget_spent(state: SearchState) -> bool:
    return not state.has_time


def used_up(state: SearchState) -> str | None:
    """A sentence that says so, if a higher `--trials` would find no new setting to try."""
    spec, count = state.spec, len(state.trials)
    if spec.policy.repeats_configs or spec.pbt or not (spec.trials and count):
        return None
    ended_short = count < spec.trials and not (budget_spent(state) or state.goal_met)
    if spec.has_functions:  # The sampler needs them, and they are not at hand.
        is_used_up = ended_short and bool(state.ended and not state.ended.error)
    else:
        # A sampler that learns is slow, so it is asked only if it seems to have run out.
        is_used_up = (sampler_of if ended_short else RandomSampler)(state).propose(count) is None
    if not is_used_up:
        return None
    return (
        f"The space is used up after {counted(count, 'trial')}: every setting has been tried, so "
        "more trials would run nothing. To search further, list more values, or start a new "
        "search with wider ranges or finer steps."
    )


def cut_by_budget(state: SearchState) -> bool:
    """Whether a larger time budget alone would train anything."""
    if any(trial.ending in (None, "time_budget") for trial in state.trials.values()):
        return budget_spent(state)
    unstarted = len(population(state)) < planned_trials(state.spec) and not used_up(state)
    return budget_spent(state) and unstarted


def _used_up(review: Review) -> Advice | None:
    text = used_up(review.state)
    return Advice("No setting is left to try", text) if text else None


def _at_an_edge(review: Review) -> Advice | None:
    spec, best = review.spec, review.best_trial
    if review.state.goal_met or not (best and (found := edges(review))):
        return None
    places = []
    for edge in found:
        near = "near" if isinstance(spec.params[edge.name], Range) else "at"
        places.append(
            f"{edge.name} {spec.show(edge.name, best.config[edge.name])} is {near} the "
            f"{'top' if edge.upper else 'bottom'} of {spec.show_domain(edge.name)}"
        )
    text = f"Its {'; its '.join(places)}. Something better may lie beyond. "
    wider = {edge.name: edge.wider for edge in found}
    line = None
    if all(isinstance(domain, Choice) for domain in wider.values()) and not spec.has_functions:
        line = resumed(review, wider, **more_trials(review.state), **more_time(review.state))
        text += "This adds to the same search."
    elif spec.code.stored or spec.has_functions:  # No flag can widen what a function asks for.
        wanted = "; ".join(f"{name} {domain}" for name, domain in wider.items())
        text += f"Try {wanted} in your code, and start a new search."
    else:
        line = new_search(review, "wider", wider)
        text += "A range cannot change within a search, so this starts a new one."
    return Advice("The winner sits at a range's edge", text, line)


def _still_improving(review: Review) -> Advice | None:
    spec, winner, best = review.spec, review.state.winner, review.best_trial
    if not (winner and best and winner.ending == "stop") or review.state.goal_met:
        return None
    if winner.best_epoch < spec.stop - spec.stop // 10:
        return None
    text = f"Its best epoch was {winner.best_epoch} of {spec.stop}"
    earlier = winner.history[: min(winner.best_epoch - 1, spec.stop - max(1, spec.stop // 5))]
    if scores := [score for row in earlier if (score := row.get(spec.metric)) is not None]:
        gain = abs(min(scores, key=review.objective.cost) - (winner.best_score or 0))
        last = spec.stop - len(earlier)
        span = "epoch" if last == 1 else counted(last, "epoch")
        text += f", and {spec.metric} improved by {number(gain)} in the last {span}"
    stop = 2 * spec.stop
    if spec.code.family and spec.code.family.decays:
        text += ". The learning rate decays to zero at --stop, so more epochs need a new search."
    elif not (spec.checkpoint_at_end and best.checkpoints):
        text += ". No trial kept the state to go on from, so more epochs need a new search."
    else:
        line = resumed(review, stop=stop, **more_time(review.state))
        return Advice("The winner was still improving", f"{text}. This trains on.", line)
    return Advice("The winner was still improving", text, new_search(review, "longer", stop=stop))


def _out_of_time(review: Review) -> Advice | None:
    spec, trials = review.spec, population(review.state)
    if not (spec.time_budget and cut_by_budget(review.state)):
        return None
    ended, planned = (
        sum(one.ending not in (None, "time_budget") for one in trials),
        trial_limit(spec),
    )
    done = f"{ended:,} of {counted(planned, 'trial')}" if planned else counted(ended, "trial")
    text = f"{duration(spec.time_budget)} was enough for {done}."
    line = resumed(review, **more_time(review.state))
    return Advice("The time budget ended the search", text, line)


def _in_doubt(review: Review) -> Advice | None:
    confirmation, path = review.confirmation, review.folder.path
    if len(review.ranked) < 2 or not can_confirm(review.spec, review.folder):
        return None
    if confirmation is None:
        text = "Retrain the best settings on fresh seeds, to see whether the lead is real or luck."
        return Advice("Confirm the winner", text, pasteable("confirm", path))
    again = ("confirm", path, "--top", confirmation.top, "--seeds")
    if confirmation.outdated or not confirmation.complete:
        text = confirmation.outdated or "It did not run all its repeats."
        return Advice("Confirm again", text, pasteable(*again, confirmation.seeds))
    if not (confirmation.leader and confirmation.tied):
        return None
    # Timed on the repeats, since in the search a finalist may have been pruned or cut short.
    seconds: dict[int, list[float]] = {
        each.trial: [] for each in (confirmation.leader, *confirmation.tied)
    }
    for repeat in review.state.repeats.values():
        if repeat.number in seconds and repeat.ending and repeat.can_win:
            seconds[repeat.number].append(repeat.seconds)
    cheapest = min(seconds, key=lambda trial: statistics.mean(seconds[trial] or [math.inf]))
    text = (
        f"{confirmation.seeds} seeds cannot tell them apart. Take any: trial {cheapest} was "
        "the quickest to train. If a small difference matters, add seeds."
    )
    return Advice("The finalists are tied", text, pasteable(*again, 2 * confirmation.seeds))


@dataclass(frozen=True)
class Edge:
    name: str
    upper: bool
    wider: Domain


def edges(review: Review) -> list[Edge]:
    """The hyperparameters whose best value may lie outside the searched domain."""
    best, found = review.best_trial, []
    if best is None or review.spec.pbt:  # A copy owes its score to its ancestors' settings too.
        return []
    for name in review.spec.searched:
        domain = review.spec.params[name]
        ranked = [trial for trial in review.ranked if name in trial.config]
        if name not in best.config or len(ranked) < _LEAST_TRIALS:
            continue
        inside = all(trial.config[name] in domain for trial in ranked)
        if not (inside and (isinstance(domain, Range) or _has_edges(domain))):
            continue
        leaders = ranked[: min(50, max(5, len(ranked) // 5), len(ranked) // 3)]
        scale = Scale(domain, [])
        places = [scale.place(trial.config[name]) for trial in ranked]
        own = scale.place(best.config[name])
        upper = own > 0.5
        end = float(upper)
        # With few trials the outer tenth may be empty, so the outermost gets more leeway.
        outermost = all(abs(end - place) >= abs(end - own) for place in places)
        near = 2 * _NEAR if outermost else _NEAR
        at_edge = abs(end - own) <= (near if isinstance(domain, Range) else 0)
        leaning = abs(end - statistics.median(places[: len(leaders)])) <= _LEANING
        # A setting further in that did as well shows that there is nothing to gain out there.
        matched = any(
            trial.best_score == best.best_score and abs(end - place) > _LEANING
            for trial, place in zip(ranked, places, strict=True)
        )
        if at_edge and leaning and not matched and (wider := widened(domain, upper)):
            with suppress(InputError):  # The model may allow nothing further out.
                if (family := review.spec.code.family) and name in family.defaults:
                    family.check(name, _end(wider, upper))
                if not (family and upper and name in family.listable):  # Only `prepare` knows.
                    found.append(Edge(name, upper, wider))
    return found


def _end(domain: Domain, upper: bool) -> float:
    if isinstance(domain, Range):
        end = domain.high if upper else domain.low
        return int(end) if domain.integer else end
    assert isinstance(domain, Choice)
    return domain.values[-upper]


def _has_edges(domain: Domain) -> bool:
    """Whether it lists three or more numbers. With two, the winner is always at an edge."""
    return (
        isinstance(domain, Choice) and len(domain.values) > 2 and all(map(is_number, domain.values))
    )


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
