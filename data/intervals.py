"""How far scores on held-out rows may be from those on new rows: a jackknife over blocks of rows.

Rows that the split keeps together, such as one patient's, are one unit and fall in one block.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tuneyard.core.evaluation import LEVEL, Evaluation, Intervals
from tuneyard.core.family import Scores
from tuneyard.errors import InputError

Scoring = Callable[[str, np.ndarray], Scores]
"""A model's scores on some of the `val` or the `test` rows, given as a mask."""

_BLOCKS, _PERIODS = 20, 5
_FEW_UNITS = 5
"""With fewer in the test rows, their spread is taken from the validation rows."""
_CHOSEN_LEVEL = 0.999
"""The validation rows chose the winner among many, so its lead there needs more proof."""
_PROOF = {"test": np.log(20), "val": np.log(20_000)}
"""Log likelihood ratios that guesses reach once in 20 times at most, even the best of 1,000."""
_TINY = 1e-12

_Curve = Callable[[np.ndarray], np.ndarray]
_PLAIN: tuple[_Curve, _Curve] = (np.positive, np.positive)
_BY_CLASS = ("f1", "macro_f1", "auc", "average_precision", "balanced_accuracy")
_SHARES = ("accuracy", "micro_f1", "exact_match", *_BY_CLASS)
_SCALES: dict[str, tuple[_Curve, _Curve]] = {
    **dict.fromkeys(["loss", "rmse", "mae"], (lambda x: np.log(x.clip(_TINY)), np.exp)),
    **dict.fromkeys(
        _SHARES,
        (lambda x: np.arcsin(x.clip(0, 1) ** 0.5), lambda x: np.sin(x.clip(0, np.pi / 2)) ** 2),
    ),
    "chrf": (
        lambda x: np.arcsin((x / 100).clip(0, 1) ** 0.5),
        lambda x: 100 * np.sin(x.clip(0, np.pi / 2)) ** 2,
    ),
    "r2": (lambda x: -np.log((1 - x).clip(_TINY)), lambda x: 1 - np.exp(-x)),
    **dict.fromkeys(["pearson", "spearman"], (lambda x: np.arctanh(x * (1 - _TINY)), np.tanh)),
}
"""The way to a scale on which a metric's luck is nearly normal, and the way back."""


@dataclass(frozen=True)
class HeldOut:
    """The validation rows or the test rows."""

    units: np.ndarray
    """A key for each row. Under a split by time, it is the time."""
    classes: np.ndarray | None = None

    @cached_property
    def _codes(self) -> np.ndarray:
        return np.unique(self.units, return_inverse=True)[1]

    @property
    def count(self) -> int:
        return int(self._codes.max()) + 1

    def jackknife(self) -> list[np.ndarray]:
        """Masks that each leave out one block."""
        blocks = (np.random.default_rng(0).permutation(self.count) % _BLOCKS)[self._codes]
        return [blocks != block for block in np.unique(blocks) if self.count > 1]

    def periods(self) -> list[np.ndarray]:
        """Masks. The first period is left out, as its model may have had too little to learn."""
        periods = self._codes * _PERIODS // self.count
        return [periods == period for period in np.unique(periods)[1:]]

    def worth(self, metric: str) -> float:
        """The most trials that a share can rest on. A mean over classes rests on the rarest."""
        if self.classes is None or metric not in _BY_CLASS:
            return self.count
        counts = np.unique(self.classes, return_counts=True)[1]
        return min(self.count, len(counts) ** 2 / (1 / counts).sum())


def judge(
    models: Mapping[str, Scoring], held: Mapping[str, HeldOut], by_time: bool = False
) -> Evaluation:
    """The first model is the export. `held` has `val`, `test` or both."""
    draws = {name: _Draws(scoring, held, by_time) for name, scoring in models.items()}
    first, *others = draws
    ours, trivial = draws[first], draws.get("trivial")
    # Validation periods that differ in their level would pass for something learnt.
    telling = [split for split in held if split == "test" or not by_time]
    return Evaluation(
        intervals={name: one.intervals() for name, one in draws.items() if "test" in held},
        leads={name: {split: ours.leads(draws[name], split) for split in held} for name in others},
        has_learnt=trivial is not None
        and any(ours.evidence(trivial, split) > _PROOF[split] for split in telling),
    )


class _Draws:
    """One model's scores on all the rows, without each block, and in each period."""

    def __init__(self, scoring: Scoring, held: Mapping[str, HeldOut], by_time: bool) -> None:
        def scores(split: str, kept: np.ndarray) -> Scores:
            with suppress(InputError):  # A user's metric may fail where a class is absent.
                prefix = "val_" if split == "val" else ""
                return {name.removeprefix(prefix): x for name, x in scoring(split, kept).items()}
            return {}

        self._held = held
        self._whole = {s: scores(s, np.ones(len(held[s].units), bool)) for s in held}
        self._blocks = {s: [scores(s, kept) for kept in held[s].jackknife()] for s in held}
        self._periods = [scores("val", kept) for kept in held["val"].periods()] if by_time else []

    def intervals(self) -> Intervals:
        found = {}
        for metric, score in self._whole["test"].items():
            middle, error, quantile = self._estimate(metric, "test", None, LEVEL)
            ends = _scale(metric)[1](middle + np.array([-1, 1]) * quantile * error)
            if metric in _SHARES:
                wilson = _wilson(score, error, quantile, self._held["test"].worth(metric))
                # Wilson's never reaches 0 or 1 from within, which a drifting share does.
                both = np.append(wilson, ends if self._periods else [])
                ends = np.array([both.min(), both.max()])
            found[metric] = ends
        return _finite(found)

    def evidence(self, trivial: "_Draws", split: str) -> float:
        """The log likelihood ratio against the constant that suits these very rows best."""
        scores, rows, constant = self._whole[split], self._held[split], trivial._whole[split]
        if "r2" in scores and rows.count >= _FEW_UNITS:
            return rows.count / 2 * float(_scale("r2")[0](np.array(scores["r2"])))
        if rows.classes is None or "loss" not in scores:
            return 0
        shares = np.unique(rows.classes, return_counts=True)[1] / len(rows.classes)
        entropy = float(-shares @ np.log(shares))  # It ignores weights, and the baseline does not.
        return rows.count * (min(entropy, constant["loss"]) - scores["loss"])

    def leads(self, other: "_Draws", split: str) -> Intervals:
        """Both are scored on the same rows, so much of the rows' luck cancels."""
        found, level = {}, LEVEL if split == "test" else _CHOSEN_LEVEL
        for metric, theirs in other._whole[split].items():
            middle, error, quantile = self._estimate(metric, split, other, level)
            there, back = _scale(metric)
            ends = there(np.array(theirs)) + middle + np.array([-1, 1]) * quantile * error
            with np.errstate(over="ignore"):  # A few rows can give an end that is infinite.
                found[metric] = back(ends) - back(there(np.array(theirs)))
        return _finite(found)

    @np.errstate(all="ignore")
    def _estimate(
        self, metric: str, split: str, less: "_Draws | None", level: float
    ) -> tuple[float, float, float]:
        """A score or a lead on its normal scale, its standard error, and Student's quantile."""
        from scipy.special import stdtrit

        def values(pick: Callable[[_Draws], list[Scores]]) -> np.ndarray:
            def of(draws: _Draws) -> np.ndarray:
                scores = [one.get(metric, np.nan) for one in pick(draws)]
                return _scale(metric)[0](np.array(scores))

            found = of(self) - (of(less) if less else 0)
            return found[np.isfinite(found)]

        held, middle = self._held, values(lambda draws: [draws._whole[split]])
        source = split if held[split].count >= _FEW_UNITS else "val"
        if len(blocks := values(lambda draws: draws._blocks.get(source, []))) < 2 or not len(
            middle
        ):
            return np.nan, np.nan, np.nan
        per_unit = blocks.var() * (len(blocks) - 1) * held[source].count
        variance, freedom = per_unit / held[split].count, len(blocks) - 1.0
        if len(past := np.append(values(lambda draws: draws._periods), middle)) > 2:
            drift = past.var(ddof=1) - per_unit * _PERIODS / held["val"].count
            # So few periods may look calm by luck, so they set the degrees of freedom.
            variance, freedom = variance + max(0, drift), min(freedom, len(past) - 1)
            variance *= 2  # The next period strays from the usual as far as this one may have.
        return middle[0], variance**0.5, stdtrit(freedom, (1 + level) / 2)


def _scale(metric: str) -> tuple[_Curve, _Curve]:
    return _SCALES.get(metric.partition("/")[0], _PLAIN)


def _wilson(share: float, error: float, quantile: float, most_trials: float) -> np.ndarray:
    """Wilson's interval, on as many trials as give this error of the arcsine. It is never empty."""
    pull = quantile**2 * max(4 * error**2, 1 / most_trials)
    reach = np.sqrt(pull * max(0, share * (1 - share)) + pull**2 / 4)
    return ((share + pull / 2 + np.array([-reach, reach])) / (1 + pull)).clip(0, 1)


def _finite(found: Mapping[str, np.ndarray]) -> Intervals:
    kept = {metric: ends for metric, ends in found.items() if np.isfinite(ends).all()}
    return {metric: (float(low), float(high)) for metric, (low, high) in kept.items()}
