"""Finds the hyperparameters whose best value may lie beyond their domain, and widens those."""

import statistics
from dataclasses import dataclass

from tuneyard.core.domains import Choice, Domain, Range, is_number
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError
from tuneyard.report.scales import Scale
from tuneyard.spec.search_spec import SearchSpec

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


def edges(state: SearchState) -> list[Edge]:
    spec, ranked, found = state.spec, state.ranked(), []
    if state.winner is None or spec.pbt:  # A copy owes its score to its ancestors' settings too.
        return []
    best = state.trials[state.winner.number]
    for name in spec.searched:
        domain = spec.params[name]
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
    matched = any(
        trial.best_score == best.best_score and distance > _LEANING
        for trial, distance in zip(ranked, distances, strict=True)
    )
    return upper if at_edge and leaning and not matched else None


def _model_allows(spec: SearchSpec, edge: Edge) -> bool:
    if (family := spec.code.family) is None:
        return True
    try:
        if edge.name in family.defaults:
            family.check(edge.name, _end(edge.wider, edge.upper))
    except InputError:
        return False
    return not (edge.upper and edge.name in family.listable)  # Only `prepare` knows their top.


def _end(domain: Domain, upper: bool) -> float:
    if isinstance(domain, Range):
        end = domain.high if upper else domain.low
        return int(end) if domain.integer else end
    assert isinstance(domain, Choice)
    return domain.values[-1 if upper else 0]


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
