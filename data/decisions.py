"""Turns a classifier's logits into calibrated probabilities and predictions, for every family."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from tuneyard.data.metrics import best_threshold, log_softmax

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
    """The probabilities are those of `scale * logits + offsets`."""

    positive: int = 1
    """Of two classes, the one that the threshold and average precision are about."""
    threshold: float | None = None
    """The probability above which the positive class, or a label, is predicted."""
    scale: float = 1
    offsets: list[float] | None = None
    boosts: list[float] | None = None
    """The logs of the class weights. They move the prediction, and not the probabilities."""

    @property
    def is_multilabel(self) -> bool:
        return False

    def calibrated(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits.astype(np.float64) + (self.offsets or 0)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self._shares(self.calibrated(logits))

    def _shares(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits) if self.is_multilabel else log_softmax(logits))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Each row's class, or for several labels a boolean for each."""
        boosted = self.calibrated(logits) + (self.boosts or 0)
        if self.threshold is None:
            return boosted.argmax(axis=1)
        above = self._shares(boosted) > self.threshold
        if self.is_multilabel:
            return above
        return np.where(above[:, self.positive], self.positive, 1 - self.positive)

    def margins(self, count: int) -> np.ndarray:
        """Added to calibrated logits, they make the plain rule decide as `decide` does."""
        odds = np.log(self.threshold / (1 - self.threshold)) if self.threshold else 0
        cut = self.is_multilabel | (np.arange(count) == self.positive)
        return (self.boosts or 0) - odds * cut.astype(float)

    def tuned(
        self, how: Tuning, logits: np.ndarray, truth: np.ndarray, weights: np.ndarray | None = None
    ) -> Self:
        """With the calibration and the threshold that suit these held-out rows."""
        if not np.isfinite(logits).all():
            return self
        found: dict[str, Any] = {"scale": 1, "offsets": None, "boosts": None}
        if (prior := how.prior) is not None:
            learnt = 0 * prior if how.balanced else prior
            scale, pull = _calibrate(logits - learnt, prior, truth, weights)
            found |= {"scale": scale, "offsets": (pull * prior - scale * learnt).tolist()}
            # A threshold says all that there is to say of two classes, and of a fixed cut.
            free = how.finds_threshold if self.is_multilabel else not self.threshold
            found["boosts"] = (-prior).tolist() if how.balanced and free else None
        tuned = self.model_copy(update=found)
        if not how.finds_threshold:
            return tuned
        if self.is_multilabel:
            given = self._shares(tuned.calibrated(logits) + (tuned.boosts or 0))
            cut = best_threshold(truth.ravel() == 1, given.ravel(), "micro_f1")
            return tuned.model_copy(update={"threshold": cut})
        given = tuned.probabilities(logits)[:, self.positive]
        metric = how.metric.partition("/")[0].removeprefix("val_")
        cut = best_threshold(truth == self.positive, given, metric, weights)
        return tuned.model_copy(update={"threshold": cut, "boosts": None})


def _calibrate(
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
        step = np.linalg.lstsq(curvature + _STIFFNESS * np.eye(2), slope)[0]
        while np.abs(step).max() > 1e-4 and (tried := cost(factors - step))[0] > lowest:
            step /= 2
        factors -= step
        if np.abs(step).max() <= 1e-4:
            break
        lowest, shares = tried
    return max(float(factors[0]), _LEAST_SCALE), float(factors[1])
