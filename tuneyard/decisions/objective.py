"""What "better" means: by one metric or several, and within limits."""

import math
import operator
import sys
from collections.abc import Sequence

from tuneyard.core.flags import Limit
from tuneyard.decisions.records import Row
from tuneyard.spec.search_spec import SearchSpec

Standing = tuple[float, float]
"""How far an epoch is outside the limits, and then its cost. Lower is better."""
UNSCORED: Standing = math.inf, math.inf


class Objective:
    """Ranks by the limits, and then by the first metric. The others shape the Pareto front."""

    def __init__(self, spec: SearchSpec) -> None:
        self.metric, self._target, self._rank = spec.metric, spec.target_score, spec.rank
        self._signs = {name: 1 if mode == "min" else -1 for name, mode in spec.objectives.items()}
        self.limits = [*map(Limit.parse, spec.constraint)]
        self.metrics = [*dict.fromkeys([*self._signs, *(limit.metric for limit in self.limits)])]
        """The names of all the metrics that it reads."""

    def score(self, row: Row) -> float | None:
        """The number that an epoch is ranked by. None if it is missing or not finite."""
        return row.get(self.metric)

    def cost(self, score: float) -> float:
        """The score, signed so that lower is better."""
        return self._signs[self.metric] * score

    def improves(self, score: float, best: float | None) -> bool:
        return best is None or self.cost(score) < self.cost(best)

    def costs(self, row: Row) -> tuple[float, ...]:
        """The cost of each objective. One that is missing is infinite."""
        return tuple(
            math.inf if (value := row.get(name)) is None else sign * value
            for name, sign in self._signs.items()
        )

    def excess(self, row: Row) -> float:
        """0 within the limits. Each one that is broken adds by how much, as a share of it."""
        total = sum(limit.excess(row.get(limit.metric)) for limit in self.limits)
        return min(total, sys.float_info.max)  # JSON has no infinity.

    def standing(self, row: Row) -> Standing:
        score = self.score(row)
        return UNSCORED if score is None else (self.excess(row), self.cost(score))

    def displaces(self, row: Row, held: Row) -> bool:
        """Whether a trial that was ranked by the epoch `held` is now ranked by this later one."""
        if self._rank == "last":
            return self.metric in row
        return self.standing(row) < self.standing(held)

    def ranked(self, held: Row, row: Row) -> Row:
        """The one of two epochs, the earlier first, that their trial is ranked by."""
        return row if self.displaces(row, held) else held

    def meets_target(self, standing: Standing) -> bool:
        return self._target is not None and standing <= (0, self.cost(self._target))


def no_worse(costs: Sequence[float], than: Sequence[float]) -> bool:
    return all(map(operator.le, costs, than))
