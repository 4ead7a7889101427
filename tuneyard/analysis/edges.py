"""Finds the ranges that were too narrow, and widens them."""

import statistics
from dataclasses import dataclass

from tuneyard.analysis.review import Review
from tuneyard.analysis.scales import Ruler
from tuneyard.params import Choice, Domain, Range, is_number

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
