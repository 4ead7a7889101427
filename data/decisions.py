"""A classifier's calibration and threshold: how they are stored, and how the first is fitted."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

_MOST_CELLS = 100_000
"""Calibration is fitted at every epoch, so it takes a sample of a large matrix of logits."""
_STIFFNESS = 4.0
"""Holds both factors near 1 when the rows are few: a normal prior with a deviation of a half."""
_LEAST_SCALE = 0.02
"""A negative scale would turn a model's ranking upside down, to fit noise."""


@dataclass(frozen=True)
class Tuning:
    """What a search fits to each epoch's validation rows."""

    prior: np.ndarray | None
    """The training rows' log class shares, or log odds of labels. None: no calibration."""
    balanced: bool
    """Whether training weighed the classes equally, so that the logits lack the prior."""
    finds_threshold: bool
    metric: str
    """The ranked one, which the threshold is chosen for."""


class Decision(BaseModel):
    """How logits become predictions. The probabilities are those of `scale * logits + offsets`."""

    positive: int = 1
    """Of two classes, the one that the threshold and average precision are about."""
    threshold: float | None = None
    """The probability above which the positive class, or a label, is predicted."""
    scale: float = 1
    offsets: list[float] | None = None
    boosts: list[float] | None = None
    """The logs of the class weights. They move the prediction, and not the probabilities."""

    def calibrated(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits.astype(np.float64) + (self.offsets or 0)

    def boosted(self, logits: np.ndarray) -> np.ndarray:
        """The logits that the prediction is taken from."""
        return self.calibrated(logits) + (self.boosts or 0)


def best_factors(
    evidence: np.ndarray, prior: np.ndarray, truth: np.ndarray, weights: np.ndarray | None
) -> tuple[float, float]:
    """The factors of the evidence and of the prior with the least log loss, by Newton's method."""
    rows = slice(None, None, 1 + evidence.size // _MOST_CELLS)
    terms, truth = np.stack(np.broadcast_arrays(evidence[rows], prior)), truth[rows]
    if truth.ndim > 1:  # Each label of each row is a choice between no and yes.
        terms, truth = np.stack([0 * terms, terms], axis=-1).reshape(2, -1, 2), truth.ravel()
    # By class and then by row, with the true class at zero.
    terms = terms - terms[:, np.arange(len(truth)), truth.astype(np.intp), None]
    terms = np.ascontiguousarray(terms.transpose(0, 2, 1))
    counts = np.ones(len(truth)) if weights is None else weights[rows] / weights.mean()

    def cost(factors: np.ndarray) -> tuple[float, np.ndarray]:
        logits = factors[0] * terms[0] + factors[1] * terms[1]
        odds = np.exp(logits - (top := logits.max(axis=0)))
        loss = (counts * (top + np.log(total := odds.sum(axis=0)))).sum()
        return loss + _STIFFNESS / 2 * np.square(factors - 1).sum(), odds / total

    factors = np.ones(2)
    lowest, shares = cost(factors)
    for _ in range(20):
        means = np.einsum("kn,ikn->in", shares, terms)
        slope = (means * counts).sum(axis=1) + _STIFFNESS * (factors - 1)
        centred = terms - means[:, None]
        curvature = np.einsum("ikn,jkn->ij", centred * (shares * counts), centred)
        step = np.linalg.lstsq(curvature + _STIFFNESS * np.eye(2), slope, rcond=None)[0]
        while np.abs(step).max() > 1e-4 and (tried := cost(factors - step))[0] > lowest:
            step /= 2
        factors -= step
        if np.abs(step).max() <= 1e-4:
            break
        lowest, shares = tried
    return max(float(factors[0]), _LEAST_SCALE), float(factors[1])
