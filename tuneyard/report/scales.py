"""Where scores and hyperparameters lie along an axis, and which ticks it gets."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tuneyard.core.domains import Choice, Computed, Domain, Range, choice, is_number
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.trial import Trial
from tuneyard.report.plotting import axis
from tuneyard.report.terminal import number
from tuneyard.spec.search_spec import SearchSpec

_DECADES_FOR_LOG = 1.3


def score_limit(objective: Objective, scores: Iterable[float]) -> float:
    """The worst score that an axis should show. Outliers beyond it would flatten the plot."""
    ranked = sorted(scores, key=objective.cost)
    costs = list(map(objective.cost, ranked))
    if len(costs) < 3:
        return ranked[-1]
    best, middle, upper = costs[0], costs[len(costs) // 2], costs[(3 * (len(costs) - 1)) // 4]
    reach = best + min(4 * (upper - best), 12 * (middle - best)) if middle > best else math.inf
    return ranked[bisect.bisect_right(costs, max(reach, middle)) - 1]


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
    texts = [f"{value:.3g}" if value < 1000 else number(round(value)) for value in values]
    return {"type": "log", "tickvals": values, "ticktext": texts}


def _round_numbers(low: float, high: float) -> list[float]:
    """Up to five, evenly spaced between the two."""
    if high <= low:
        return []
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) < 5.01)
    return [step * at for at in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Scale:
    """Maps one hyperparameter's values to positions from 0 to 1."""

    def __init__(self, domain: Domain, values: Sequence[Any]) -> None:
        """`values` are those that trials had. PBT or a function may take them beyond the domain."""
        own = domain.values if isinstance(domain, Choice) else []
        strays = [value for value in values if value not in own]
        known = [*own, *strays, *([domain.low, domain.high] if isinstance(domain, Range) else [])]
        numbers = all(map(is_number, known))
        self.listed: list[Any] = []
        """The values in their order, if they are categories and not a span of numbers."""
        self.log = False
        if not numbers or (own and not strays):
            self.listed = sorted(own) if numbers else choice([*own, *strays]).values
            self._ends = (0.0, len(self.listed) - 1.0)
            return
        low, high = self._ends = (min(known), max(known))
        spans_decades = isinstance(domain, Choice | Computed) and high >= 100 * low
        self.log = low > 0 and (domain.log if isinstance(domain, Range) else spans_decades)
        whole = all(isinstance(value, int) for value in values)
        self._whole = domain.integer if isinstance(domain, Range) else whole

    def place(self, value: Any) -> float:
        if self.listed:
            value = self.listed.index(value)
        low, high, at = (math.log(each) if self.log else each for each in (*self._ends, value))
        return (at - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[Any]:
        if self.listed:
            return self.listed[:: math.ceil(len(self.listed) / 16)]
        low, high = self._ends
        inner = log_ticks(low, high, 5)["tickvals"] if self.log else _round_numbers(low, high)
        values = [low, *(value for value in inner if 0.08 < self.place(value) < 0.92), high]
        return list(dict.fromkeys(map(round, values) if self._whole else values))


def scales_of(spec: SearchSpec, trials: Sequence[Trial]) -> dict[str, Scale]:
    """A scale for each searched hyperparameter that any of these trials had."""
    had = {name: [t.config[name] for t in trials if name in t.config] for name in spec.searched}
    return {name: Scale(spec.widest.params[name], values) for name, values in had.items() if values}
