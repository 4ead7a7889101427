"""Tells rows that are copies of each other from rows that are alike by chance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

_FEWEST_DISTINCT = 10


def first_copies(inputs: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """For each row, the position of the first row that it is a copy of, which may be itself.

    Where inputs have few values, rows are alike by chance, and so will new rows be. Holding those
    out together would make the score too low.
    """
    total, columns = len(targets), [c for one in inputs for c in one.reshape(len(one), -1).T]
    alone = np.arange(total)
    if ((first := _first_equal(columns)) == alone).all():
        return alone
    first, labels = _beyond_chance(first, columns), _first_equal([*targets.reshape(total, -1).T])
    later, counts = first != alone, np.bincount(labels)
    by_chance = np.square(counts / total).sum()
    if not later.any() or (labels == labels[first])[later].mean() < (1 + by_chance) / 2:
        # Equal inputs are then new observations, unless they share a rare target too.
        columns.append(np.where(counts[labels] * 20 > total, alone, labels))
        first = _beyond_chance(_first_equal(columns[::-1]), columns)
    return first if (first == alone).sum() >= _FEWEST_DISTINCT else alone


def _beyond_chance(first: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """`first`, unless independent columns would give nearly as many equal rows."""
    alone, sizes = np.arange(total := len(first)), np.bincount(first)[first]
    matches = np.full(total, float(total))
    for codes in map(codes_of, columns if sizes.max() > 1 else ()):
        matches *= (np.bincount(codes)[codes] - sizes) / total
    if (sizes > 1).sum() < 1.5 * -np.expm1(-matches).sum():
        return alone
    # A row that fills much of the table is a common case, and sooner so if most rows recur.
    most = max(20, total // (20 if (sizes == 1).mean() > 0.25 else 100))
    return np.where(sizes > most, alone, first)


def codes_of(values: np.ndarray) -> np.ndarray:
    return pd.factorize(values, use_na_sentinel=False)[0]


def _first_equal(columns: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the first that equals it. A row is looked at only while it has a match."""
    first = np.arange(total := len(columns[0]))
    rows, groups = first.copy(), np.zeros(total, dtype=np.int64)
    for column in columns:
        groups = codes_of(groups * total + codes_of(column[rows]))
        matched = np.bincount(groups)[groups] > 1
        rows, groups = rows[matched], groups[matched]
        if not len(rows):
            return first
    _, starts, codes = np.unique(groups, return_index=True, return_inverse=True)
    first[rows] = rows[starts][codes]
    return first
