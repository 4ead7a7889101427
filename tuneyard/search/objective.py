"""What "better" means."""

from dataclasses import dataclass
from typing import Protocol

from tuneyard.search.records import Row
from tuneyard.spec.search_spec import SearchSpec


class Objective(Protocol):
    def score(self, row: Row) -> float | None:
        """The number that an epoch is ranked by. None if it is missing or not finite."""

    def cost(self, score: float) -> float:
        """The score, signed so that lower is better."""

    def improves(self, score: float, best: float | None) -> bool:
        return best is None or self.cost(score) < self.cost(best)


@dataclass(frozen=True)
class OneMetric(Objective):
    metric: str
    mode: str

    def score(self, row: Row) -> float | None:
        return row.get(self.metric)

    def cost(self, score: float) -> float:
        return score if self.mode == "min" else -score


def objective_of(spec: SearchSpec) -> Objective:
    return OneMetric(spec.metric, spec.mode)
