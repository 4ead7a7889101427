"""The kinds of column that `auto` derives for its trees. `derived.py` fits them out of fold."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import NATIVE, Category, Number
from tuneyard.data.table.regression import fit_linear
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.table.sparse import Arrays, fit_vocabulary, sparse_inputs

_SAMPLE = 20_000
"""Columns are chosen on at most this many training rows."""
_CROSSED = 16
"""Pairs are formed among this many columns: those that say most of the target alone."""
_MOST_MEANS, _MOST_PAIRS, _MOST_FORMULAS = 48, 16, 24
_PRIOR_ROWS = 4
"""A level's mean is drawn to the overall mean, as if it had this many more rows."""
_BINS = 16
_RIDGE_PENALTY = 1
_OPERATIONS = (np.subtract, np.divide, np.multiply, np.add)


class Derivation:
    """A kind of derived column. All that it learns is arrays, which an export holds."""

    def choose(self, data: TableData, answers: np.ndarray) -> Arrays:
        """What to derive, from the training rows and their targets as a matrix."""
        raise NotImplementedError

    def inputs(self, encoder: TableEncoder, chosen: Arrays, rows: Rows) -> Any:
        """A matrix for the next two methods, which knows nothing of these rows' targets."""
        raise NotImplementedError

    def fit(self, inputs: Any, answers: np.ndarray, weights: np.ndarray) -> Arrays:
        return {}

    def apply(self, inputs: Any, fitted: Arrays) -> np.ndarray:
        return inputs


class RidgeScore(Derivation):
    """The output of a ridge regression on all the columns. Prose reaches the trees through it."""

    def choose(self, data: TableData, answers: np.ndarray) -> Arrays:
        return fit_vocabulary(data)

    def inputs(self, encoder: TableEncoder, chosen: Arrays, rows: Rows) -> Any:
        return sparse_inputs(encoder, chosen, rows)

    def fit(self, inputs: Any, answers: np.ndarray, weights: np.ndarray) -> Arrays:
        start = np.zeros((inputs.shape[1], answers.shape[1]))
        return {"ridge": fit_linear(inputs, answers, weights, _RIDGE_PENALTY, start)}

    def apply(self, inputs: Any, fitted: Arrays) -> np.ndarray:
        return inputs @ fitted["ridge"]


class Means(Derivation):
    """For each level of a category with many: its share of the rows, and their mean target."""

    def choose(self, data: TableData, answers: np.ndarray) -> Arrays:
        features = enumerate(data.encoder.native_features)
        many = [at for at, one in features if isinstance(one, Category) and one.embedded]
        return {"columns": np.array([[at, at] for at in many[:_MOST_MEANS]], int).reshape(-1, 2)}

    def inputs(self, encoder: TableEncoder, chosen: Arrays, rows: Rows) -> Any:
        return _keys(rows.numbers(NATIVE), chosen["columns"])

    def fit(self, inputs: Any, answers: np.ndarray, weights: np.ndarray) -> Arrays:
        fitted, prior = {}, np.average(answers.astype(float), axis=0, weights=weights)
        weighted = (answers - prior) * weights[:, None]
        for at, keys in enumerate(inputs.T):
            codes, fitted[f"keys{at}"] = pd.factorize(keys)
            counts = np.bincount(codes, weights)
            means = [np.bincount(codes, one) / (counts + _PRIOR_ROWS) for one in weighted.T]
            table = np.column_stack([counts / weights.sum(), *means])
            fitted[f"table{at}"] = np.pad(table, [(0, 1), (0, 0)]).astype(np.float32)  # The unseen.
        return fitted

    def apply(self, inputs: Any, fitted: Arrays) -> np.ndarray:
        found = (
            pd.Index(fitted[f"keys{at}"]).get_indexer(keys) for at, keys in enumerate(inputs.T)
        )
        tables = [fitted[f"table{at}"][rows] for at, rows in enumerate(found)]
        return np.hstack([np.zeros((len(inputs), 0), np.float32), *tables])


class PairMeans(Means):
    """The same for pairs of columns, and for the exact values of a number, which may be codes.

    Those are taken that best explain what single columns leave unexplained.
    """

    def choose(self, data: TableData, answers: np.ndarray) -> Arrays:
        native, answers = _sampled(data, answers)
        levels = [pd.factorize(column, use_na_sentinel=False)[0] for column in native.T]
        recurring = [at for at, codes in enumerate(levels) if codes.max() < len(codes) / 2]
        crossed = _best(recurring, [_gain(levels[at], answers) for at in recurring], _CROSSED)
        left = _unexplained(data, native, answers)
        pairs = [*combinations(crossed, 2), *((at, at) for at in crossed)]
        gains = [_gain(pd.factorize(keys)[0], left) for keys in _keys(native, np.array(pairs)).T]
        return {"columns": np.array(_best(pairs, gains, _MOST_PAIRS), int).reshape(-1, 2)}


class Arithmetic(Derivation):
    """Differences, ratios, products and sums of two numbers that say more than either alone."""

    def choose(self, data: TableData, answers: np.ndarray) -> Arrays:
        (native, answers), encoder = _sampled(data, answers), data.encoder
        numbers = _numbers(encoder, native)
        alone = {at: _gain(_bins(values), answers) for at, values in numbers.items()}
        crossed = _best([*alone], [abs(gain) for gain in alone.values()], _CROSSED)
        formulas = [(op, *pair) for pair in combinations(crossed, 2) for op in range(4)]
        columns = (_computed(numbers, formula) for formula in formulas)
        gains = [
            _gain(_bins(values), answers) - max(alone[a], alone[b])
            for values, (_, a, b) in zip(columns, formulas, strict=True)
        ]
        return {"formulas": np.array(_best(formulas, gains, _MOST_FORMULAS), int).reshape(-1, 3)}

    def inputs(self, encoder: TableEncoder, chosen: Arrays, rows: Rows) -> Any:
        numbers = _numbers(encoder, native := rows.numbers(NATIVE))
        columns = [_computed(numbers, formula) for formula in chosen["formulas"]]
        return np.array(columns, np.float32).reshape(len(columns), len(native)).T


DERIVATIONS = {
    "linear": RidgeScore(),
    "means": Means(),
    "pairs": PairMeans(),
    "arithmetic": Arithmetic(),
}


def _keys(native: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each row and pair of columns, an integer that holds both values."""
    keys = np.empty((len(pairs), len(native)), np.int64)
    for at, pair in enumerate(pairs):
        # NaN has many bit patterns, so each becomes infinity.
        keys[at] = np.fmin(native[:, pair], np.inf, order="C").view(np.int64)[:, 0]
    return keys.T


def _numbers(encoder: TableEncoder, native: np.ndarray) -> dict[int, np.ndarray]:
    """The numbers with more than two values, in their own units, by their column."""
    features = enumerate(encoder.native_features)
    scales = {at: one.scale for at, one in features if isinstance(one, Number)}
    return {
        at: native[:, at] + np.float32(one.median) for at, one in scales.items() if one.knots[2:]
    }


@np.errstate(all="ignore")
def _computed(numbers: dict[int, np.ndarray], formula: Any) -> np.ndarray:
    operation, a, b = formula
    values = _OPERATIONS[operation](numbers[a], numbers[b])
    return np.where(np.isfinite(values), values, np.nan)


def _sampled(data: TableData, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some training rows' native columns, and their centred answers."""
    rows = slice(None, None, 1 + len(answers) // _SAMPLE)
    return data.train.numbers(NATIVE)[rows], answers[rows] - answers.mean(axis=0, dtype=float)


def _bins(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[:: 1 + len(values) // _BINS].searchsorted(values)


def _unexplained(data: TableData, native: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """The residuals of an additive model of the levels, and of the numbers in bins."""
    for feature, values in zip(data.encoder.native_features, native.T, strict=True):
        codes = values.astype(np.intp) if isinstance(feature, Category) else _bins(values)
        counts = np.bincount(codes) + _PRIOR_ROWS
        answers = (
            answers - np.array([np.bincount(codes, one) / counts for one in answers.T]).T[codes]
        )
    return answers


def _gain(codes: np.ndarray, answers: np.ndarray) -> float:
    """How well each row's answers agree with those of the other rows of its code. Noise has 0."""
    shared = sum(np.bincount(codes, one) ** 2 - np.bincount(codes, one**2) for one in answers.T)
    return float(np.sum(shared / (np.bincount(codes) + _PRIOR_ROWS)))


def _best(candidates: list[Any], gains: list[float], most: int) -> list[Any]:
    """Those with the highest gains above 0. Rounding lets every machine choose the same."""
    rounded = np.array(gains, np.float32)
    return [candidates[at] for at in np.argsort(-rounded, kind="stable")[:most] if rounded[at] > 0]
