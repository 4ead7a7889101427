"""Prediction intervals for numbers: split conformal, on residuals divided by a fitted scale."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from tuneyard.data.drift import Columns, Profile
from tuneyard.errors import InputError

_MOST_SCORES = 1999
_STEPS = 15
"""Scores are rounded to this part of their mean size, so that none can be traced to its row."""
_MOST_PROFILES = 300
_FOLDS = 5
_PENALTY = 0.5
"""The lasso's, as a share of the penalty that would keep out all the traits that tell nothing."""
_CUSHION = 0.3
"""This share of the mean error is added to each, so that one near zero has a tame logarithm."""
_POWERS = np.linspace(0, 3, 31)


class Conformal(BaseModel):
    """One target's intervals. A row's log scale is a sum over its traits and its prediction."""

    terms: list[tuple[Profile, list[float]]]
    """Each profile of an input or of the prediction, with a weight for each of its traits."""
    slope: float
    shift: float
    """`slope` is the weight of the logarithm of `shift` plus the prediction's size."""
    scores: list[float]
    """The scaled residuals in order, or even quantiles of them if they are many."""
    never_negative: bool

    @classmethod
    def fit(
        cls,
        profiles: Sequence[Profile],
        columns: Columns,
        predicted: np.ndarray,
        truth: np.ndarray,
        folds: np.ndarray,
        never_negative: bool,
    ) -> Self:
        """Takes rows that the model has not learnt from. `folds` are from `folds_of`."""
        own = Profile.fit("", "number", predicted, np.arange(len(truth)))
        profiles = [one for one in profiles if one.key in columns]
        profiles = [own, *profiles[:: 1 + len(profiles) // _MOST_PROFILES]]
        columns = {**columns, own.key: predicted}
        shift = float(np.abs(predicted).mean() / 20) or 1.0
        blocks = [one.traits(columns[one.key]) for one in profiles]
        inputs = np.column_stack([*blocks, np.log(shift + np.abs(predicted)).astype(np.float32)])
        weights, logs = _log_scales(inputs, np.abs(truth - predicted), folds)
        *each, [slope] = np.split(weights, np.cumsum([block.shape[1] for block in blocks]))
        count = min(len(truth), _MOST_SCORES)
        levels = np.arange(1, count + 1) / (count + 1)
        scores = np.quantile((truth - predicted) / np.exp(logs), levels, method="weibull")
        step = np.abs(scores).mean() / _STEPS or 1.0
        return cls(
            terms=[(one, x.tolist()) for one, x in zip(profiles, each, strict=True) if x.any()],
            slope=slope,
            shift=shift,
            scores=[float(f"{score:.4g}") for score in step * np.round(scores / step)],
            never_negative=never_negative,
        )

    def for_later_rows(self, growth: float) -> Self:
        """Widened by `growth`, and alike on both sides: the next period may err the other way."""
        both = np.sort([*self.scores, *np.negative(self.scores)])
        ends = np.r_[both[: len(both) // 2 : 2], both[len(both) // 2 :][::-2][::-1]]
        return self.model_copy(update={"scores": [float(f"{growth * x:.4g}") for x in ends]})

    def rank(self, level: float) -> int:
        """How far from either end of the scores an interval at this level ends."""
        if not (rank := int((len(self.scores) + 1) * (1 - level) / 2 + 1e-9)):
            needed, held = np.ceil(2 / (1 - level) - 1 - 1e-6), len(self.scores)
            most = (held - 1) * 1000 // (held + 1) / 1000
            more = ", or search with more rows" * (held < _MOST_SCORES)
            raise InputError(
                f"An interval of {level:g} needs the errors of {needed:,.0f} validation rows, and "
                f"this model has {held:,}. Ask for at most {most:g}{more}.",
                flag="interval",
            )
        return rank

    def bounds(self, columns: Columns, predicted: np.ndarray, level: float) -> list[np.ndarray]:
        """The low and the high ends, which always hold the prediction between them."""
        columns = {**columns, ("", "number"): predicted}
        logs = self.slope * np.log(self.shift + np.abs(predicted))
        for profile, weights in self.terms:
            # A refit may have left out a column, which then counts as it did on average.
            known = profile.key in columns
            logs += (
                profile.traits(columns[profile.key]) if known else np.array(profile.shares)
            ) @ weights
        rank, scales = self.rank(level), np.exp(logs)
        low = predicted + scales * min(self.scores[rank - 1], 0)
        high = predicted + scales * max(self.scores[-rank], 0)
        return [np.maximum(low, np.minimum(predicted, 0)) if self.never_negative else low, high]


def folds_of(units: np.ndarray, by_time: bool) -> np.ndarray:
    """Each row's fold. A unit stays whole, and by time each fold is one period."""
    codes = np.unique(units, return_inverse=True)[1]
    count = codes.max() + 1
    order = np.arange(count) if by_time else np.random.default_rng(0).permutation(count)
    return order[codes] * _FOLDS // count


def _log_scales(
    inputs: np.ndarray, errors: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs' weights in the log scale, and each row's from a fit without its fold."""
    from sklearn.linear_model import Lasso
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    if not (np.ptp(folds) and np.ptp(errors)):
        return np.zeros(inputs.shape[1]), np.zeros(len(errors))
    means, spreads = inputs.mean(axis=0, dtype=float), inputs.std(axis=0, dtype=float)
    spreads[spreads < 1e-6] = np.inf
    standard = ((inputs - means) / spreads).astype(np.float32)
    logs = np.log(errors + _CUSHION * errors.mean())
    logs -= logs.mean()
    penalty = _PENALTY * logs.std() * np.sqrt(2 * np.log(inputs.shape[1]) / len(logs))
    lasso = Lasso(penalty, fit_intercept=False, tol=1e-3, selection="random", random_state=0)
    crossed = cross_val_predict(lasso, standard, logs, cv=PredefinedSplit(folds)).astype(float)
    # The lasso shrinks what it finds, and may find noise. The likeliest power corrects both.
    costs = [np.mean(errors * np.exp(-power * (crossed - crossed.mean()))) for power in _POWERS]
    power = _POWERS[np.argmin(costs)]
    weights = power * lasso.fit(standard, logs).coef_ / spreads
    return weights, power * crossed + weights @ means
