"""Axes that stay readable when a few trials are far worse than the rest."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tuneyard.analysis.plotting import axis, escape
from tuneyard.console.tables import number
from tuneyard.params import Choice, Domain, Range, is_number, show
from tuneyard.spec import SearchSpec
from tuneyard.store.state import Trial

_DECADES_FOR_LOG = 1.3


def score_limit(spec: SearchSpec, scores: Iterable[float]) -> float:
    """The worst of the scores that is worth room on an axis."""
    costs = sorted(map(spec.cost, scores))
    if len(costs) < 3:
        return spec.cost(costs[-1])
    best, middle, upper = costs[0], costs[len(costs) // 2], costs[(3 * (len(costs) - 1)) // 4]
    reach = best + min(4 * (upper - best), 12 * (middle - best)) if middle > best else math.inf
    return spec.cost(max(cost for cost in costs if cost <= max(reach, middle)))


def score_axis(spec: SearchSpec, shown: Sequence[float]) -> dict[str, Any]:
    """An axis that holds `shown`, and is logarithmic for a loss that spans decades."""
    low, high = min(shown), max(shown)
    log = spec.mode == "min" and low > 0 and math.log10(high / low) > _DECADES_FOR_LOG
    ticks = {"type": "log", "minorloglabels": "complete", "nticks": 4} if log else {}
    if log:
        low, high = math.log10(low), math.log10(high)
    margin = 0.06 * (high - low) or 0.05 * abs(high) or 1
    return axis(spec.metric, range=[low - margin, high + margin], **ticks)


def log_ticks(low: float, high: float, most: int = 7) -> dict[str, Any]:
    """Whole labels such as 0.02. Plotly would write a bare 2 between 0.01 and 0.1."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        values = [float(f"{step}e{decade}") for decade in decades for step in steps]
        values = [value for value in values if low / 1.05 <= value <= high * 1.05]
        if len(values) <= most:
            break
    values = values[:: math.ceil(len(values) / most)] if len(values) > 1 else [low, high]
    return {"type": "log", "tickvals": values, "ticktext": [f"{value:.3g}" for value in values]}


def _round_numbers(low: float, high: float) -> list[float]:
    """Up to five, evenly spaced between the two."""
    if high <= low:
        return []
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) < 5.01)
    return [step * at for at in range(math.ceil(low / step), math.floor(high / step) + 1)]


def ordered(domain: Choice) -> list[Any]:
    """Numbers by size; anything else as the space lists it."""
    return sorted(domain.values) if all(map(is_number, domain.values)) else domain.values


class Ruler:
    """Lays one hyperparameter's values out from 0 to 1."""

    def __init__(self, domain: Domain, values: Sequence[Any]) -> None:
        """`values` are those that trials had. They give a normal distribution its ends."""
        self._domain = domain
        self._log = isinstance(domain, Range) and domain.log
        if isinstance(domain, Choice):
            self._listed = ordered(domain)
            self._ends = (0.0, len(self._listed) - 1.0)
        elif isinstance(domain, Range):
            self._ends = (domain.low, domain.high)
        else:
            self._ends = (min(values), max(values))

    def place(self, value: Any) -> float:
        if isinstance(self._domain, Choice):
            value = self._listed.index(value)
        low, high, at = (math.log(each) if self._log else each for each in (*self._ends, value))
        return (at - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[Any]:
        if isinstance(self._domain, Choice):
            return self._listed[:: math.ceil(len(self._listed) / 16)]
        low, high = self._ends
        inner = log_ticks(low, high, 5)["tickvals"] if self._log else _round_numbers(low, high)
        values = [low, *(value for value in inner if 0.08 < self.place(value) < 0.92), high]
        whole = isinstance(self._domain, Range) and self._domain.integer
        return list(dict.fromkeys(map(round, values) if whole else values))


def hover(spec: SearchSpec, trial: Trial) -> str:
    """A trial's score and settings, as plotly text."""
    fate = f" ({trial.ending})" if trial.ending in ("pruned", "diverged", "failed") else ""
    lines = [f"<b>Trial {trial.number}</b>{fate}"]
    lines += [f"{escape(spec.metric, 40)} <b>{number(trial.best_score)}</b>"]
    lines += [escape(f"{name} {show(trial.config[name])}", 60) for name in spec.searched[:12]]
    return "<br>".join(lines)
