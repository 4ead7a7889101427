"""What to do next, each with a command to paste."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from tuneyard.core.domains import Choice, Domain, Range, is_number, show
from tuneyard.report.commands import anew, launcher, needs_python, pasted, resumed
from tuneyard.report.plotting import Ruler
from tuneyard.report.review import Review
from tuneyard.report.terminal import counted, duration, number
from tuneyard.search.objective import objective_of
from tuneyard.search.samplers import planned_trials

_NEAR = 0.1
"""The share of a range that counts as its edge."""
_LEANING = 1 / 3
"""One trial in five is at an edge by chance. So the other good ones must lean that way too."""
_LEAST_TRIALS = 3


@dataclass(frozen=True)
class Edge:
    name: str
    upper: bool
    wider: Domain


def edges(review: Review) -> list[Edge]:
    champion, ranked, found = review.champion, review.ranked, []
    if champion is None or len(ranked) < _LEAST_TRIALS:
        return []
    leaders = ranked[: min(50, max(5, len(ranked) // 5), len(ranked) // 3)]
    for name in review.spec.searched:
        domain = review.spec.params[name]
        if not (isinstance(domain, Range) or _is_ladder(domain)):
            continue
        ruler = Ruler(domain, [])
        places = [ruler.place(trial.config[name]) for trial in ranked]
        own = ruler.place(champion.config[name])
        upper = own > 0.5
        end = float(upper)
        # Of a few trials, none may have fallen in the outer tenth.
        outermost = all(abs(end - place) >= abs(end - own) for place in places)
        near = 2 * _NEAR if outermost else _NEAR
        at_edge = abs(end - own) <= (near if isinstance(domain, Range) else 0)
        leaning = abs(end - statistics.median(places[: len(leaders)])) <= _LEANING
        # A setting further in that did as well shows that there is nothing to gain out there.
        matched = any(
            trial.best_score == champion.best_score and abs(end - place) > _LEANING
            for trial, place in zip(ranked, places, strict=True)
        )
        if at_edge and leaning and not matched and (wider := widened(domain, upper)):
            found.append(Edge(name, upper, wider))
    return found


def _is_ladder(domain: Domain) -> bool:
    """Of two values, the winner has to be at an edge."""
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


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    command: str
    """For a shell; or a line of Python, if the space exists only in a notebook or script."""


def advise(review: Review) -> list[Advice]:
    if review.status == "running":
        return []
    if review.status != "finished":
        return [_go_on(review)]
    found = (rule(review) for rule in (_at_an_edge, _still_improving, _out_of_time, _in_doubt))
    return [advice for advice in found if advice]


def _go_on(review: Review) -> Advice:
    file = review.spec.code.file
    if review.status == "interrupted":
        what = "confirmation" if review.state.confirming else "search"
        return Advice(f"The {what} is unfinished", "Committed work is kept.", resumed(review))
    # Named, so that the mended file is used and not the search's copy.
    mended = file and not needs_python(review.spec) and file.endswith(f"/{review.spec.space}.py")
    named = (*launcher(review), file, "--resume", review.folder.path)
    line = pasted(*named) if mended else resumed(review)
    return Advice(
        "Mend the fault, then go on", "Failed trials start afresh; the others are kept.", line
    )


def _more_time(review: Review) -> dict[str, Any]:
    """A spent budget would end a resumed search at once."""
    budget, spent = review.spec.time_budget, review.state.seconds
    if not budget or budget >= 2 * spent:
        return {}
    return {"time_budget": 2 * budget if spent < 1.5 * budget else math.ceil(2 * spent)}


def _at_an_edge(review: Review) -> Advice | None:
    spec, champion = review.spec, review.champion
    if not (champion and (found := edges(review))):
        return None
    places = []
    for edge in found:
        near = "near" if isinstance(spec.params[edge.name], Range) else "at"
        places.append(
            f"{edge.name} {show(champion.config[edge.name])} is {near} the "
            f"{'top' if edge.upper else 'bottom'} of {spec.params[edge.name]}"
        )
    text = f"Its {'; its '.join(places)}. Something better may lie beyond. "
    wider = {edge.name: edge.wider for edge in found}
    if all(isinstance(domain, Choice) for domain in wider.values()):
        more = {"trials": 2 * spec.trials} if spec.trials else {}
        line = resumed(review, wider, **more, **_more_time(review))
        text += "This adds to the same search."
    else:
        line = anew(review, "wider", wider)
        text += "A range cannot change within a search, so this starts a new one."
    return Advice("The winner sits at a range's edge", text, line)


def _still_improving(review: Review) -> Advice | None:
    spec, winner, champion = review.spec, review.state.winner, review.champion
    if not (winner and champion and winner.ending == "stop"):
        return None
    if winner.best_epoch < spec.stop - spec.stop // 10:
        return None
    text = f"Its best epoch was {winner.best_epoch} of {spec.stop}"
    earlier = winner.history[: min(winner.best_epoch - 1, spec.stop - max(1, spec.stop // 5))]
    if scores := [score for row in earlier if (score := row.get(spec.metric)) is not None]:
        gain = abs(min(scores, key=objective_of(spec).cost) - (winner.best_score or 0))
        last = spec.stop - len(earlier)
        span = "epoch" if last == 1 else counted(last, "epoch")
        text += f", and {spec.metric} improved by {number(gain)} in the last {span}"
    stop = 2 * spec.stop
    if spec.code.kind == "transformer":
        text += ". The learning rate decays to zero at --stop, so more epochs need a new search."
    elif not (spec.checkpoint_at_end and champion.checkpoints):
        text += ". No trial kept the state to go on from, so more epochs need a new search."
    else:
        line = resumed(review, stop=stop, **_more_time(review))
        return Advice("The winner was still improving", f"{text}. This trains on.", line)
    return Advice("The winner was still improving", text, anew(review, "longer", stop=stop))


def _out_of_time(review: Review) -> Advice | None:
    spec, trials = review.spec, review.state.trials.values()
    ended = sum(trial.ending not in (None, "time_budget") for trial in trials)
    if (
        not spec.time_budget
        or review.state.seconds < spec.time_budget
        or ended >= planned_trials(spec)
    ):
        return None
    planned = counted(planned_trials(spec), "trial")
    text = f"{duration(spec.time_budget)} was enough for {ended:,} of {planned}."
    return Advice("The time budget ended the search", text, resumed(review, **_more_time(review)))


def _in_doubt(review: Review) -> Advice | None:
    confirmation, path = review.confirmation, review.folder.path
    if len(review.ranked) < 2 or needs_python(review.spec):
        return None
    if confirmation is None:
        text = "Retrain the best settings on fresh seeds, to see whether the lead is real or luck."
        return Advice("Confirm the winner", text, pasted("confirm", path))
    again = ("confirm", path, "--top", confirmation.top, "--seeds")
    if confirmation.outdated or not confirmation.complete:
        text = confirmation.outdated or "It did not run all its repeats."
        return Advice("Confirm again", text, pasted(*again, confirmation.seeds))
    if not (confirmation.leader and confirmation.tied):
        return None
    # By their repeats: in the search, a finalist may have been pruned or cut short.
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
    return Advice("The finalists are tied", text, pasted(*again, 2 * confirmation.seeds))
