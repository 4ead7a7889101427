"""The two ways to scale a number column, fitted on its training values."""

from statistics import NormalDist
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

Scaling = Literal["standard", "quantile"]
SCALINGS: tuple[Scaling, ...] = ("standard", "quantile")

_KNOTS = 256
_CLIP = 8.0


class Scale(BaseModel):
    median: float
    bend: float | None
    """For a skewed column, the distance from the median beyond which it is scaled as by a log."""
    mean: float
    deviation: float
    knots: list[float]
    """Quantiles, from the least training value to the greatest."""
    normal: list[float]
    """The normal score of each knot."""

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        values = np.sort(values[~np.isnan(values)])
        median = float(values[len(values) // 2])
        distances = np.abs(values - median)
        typical = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        centred = (values - median) / (distances.max() or 1)
        z = (centred - centred.mean()) / (centred.std() or 1)
        bend = typical if abs((z * z * z).mean()) > 2 or np.abs(z).max() > _CLIP else None
        bent = _bent(values, median, bend)
        knots = np.unique(values[np.linspace(0, len(values) - 1, _KNOTS).round().astype(np.intp)])
        # Equal values share the middle of their ranks.
        ranks = values.searchsorted(knots, "left") + values.searchsorted(knots, "right")
        return cls(
            median=median,
            bend=bend,
            mean=float(bent.mean()),
            deviation=float(bent.std()) or 1.0,
            knots=knots.tolist(),
            normal=[NormalDist().inv_cdf(rank) for rank in ranks / (2 * len(values))],
        )

    def apply(self, values: np.ndarray, scaling: str) -> np.ndarray:
        """A missing value becomes 0, the middle of either scale."""
        if scaling == "quantile":
            scaled = np.interp(values, self.knots, self.normal)
        elif scaling == "standard":
            scaled = (_bent(values, self.median, self.bend) - self.mean) / self.deviation
        else:
            raise ValueError(f'scaling must be "standard" or "quantile", not {scaling!r}')
        return np.where(np.isnan(values), 0, scaled.clip(-_CLIP, _CLIP))

    def far_out(self, values: np.ndarray) -> int:
        """How many values lie outside the training range by more than half its width."""
        low, high = self.knots[0], self.knots[-1]
        margin = (high - low) / 2
        return int(((values < low - margin) | (values > high + margin)).sum())


def _bent(values: np.ndarray, median: float, bend: float | None) -> np.ndarray:
    return values - median if bend is None else np.arcsinh((values - median) / bend)
