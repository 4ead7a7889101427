"""What may flatter a table's scores: leaks, repeated rows, unseen categories, rare classes."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tuneyard.data.names import listed
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import Category, as_numbers
from tuneyard.data.table.rows import RawRows, RawSplit
from tuneyard.data.targets import ClassTarget

_LEAK_ROWS = 20_000
"""About how many rows are checked for a feature that leaks the target."""
_BINS = 256


def table_warnings(split: RawSplit, copies_stay_together: bool) -> list[str]:
    encoder, train, sets = split.encoder, split.train, split.val
    held = {f'"{name}" validation' if len(sets) > 1 else "validation": sets[name] for name in sets}
    held |= {"test": split.test} if split.test else {}
    if encoder.array:
        return _rare_classes(encoder, train, held)
    # Whatever `--split auto` has parted is alike by chance, as new rows will be.
    own = train.columns if copies_stay_together else None
    apart = {what: rows for what, rows in held.items() if rows.columns is not own}
    return [
        *_leaks(encoder, train),
        *_duplicates(train, apart),
        *_unseen_categories(encoder, held),
        *_rare_classes(encoder, train, held),
    ]


def _leaks(encoder: TableEncoder, train: RawRows) -> list[str]:
    rows = train.positions[:: max(1, len(train.positions) // _LEAK_ROWS)]
    if len(rows) < 30:
        return []
    targets = train.targets[rows].reshape(len(rows), -1)
    warnings = []
    for feature, column in zip(encoder.inputs, train.columns, strict=True):
        values, is_category = as_numbers(column[rows]), isinstance(feature, Category)
        groups = values if is_category else _bins(values)
        if np.count_nonzero(np.bincount(groups)) > len(rows) / 5:
            continue
        for name, target in zip(encoder.target.names, targets.T, strict=True):
            if encoder.target.one_class_per_row:
                leaks = _explained_classes(groups, target) > 0.97
            else:
                leaks = _explained_variance(groups, target) > 0.995
                leaks = leaks or (not is_category and _correlation(values, target) > 0.998)
            if leaks:
                warnings.append(
                    f'"{feature.name}" alone all but gives "{name}" away. If it is not known when '
                    "you predict, add it to --drop."
                )
    return list(dict.fromkeys(warnings))


def _bins(values: np.ndarray) -> np.ndarray:
    """Bins of about equal size. A common value, such as 0 or NaN, has one to itself."""
    steps = np.sort(values)[:: max(12, len(values) // _BINS)]
    edges, repeats = np.unique(steps, return_counts=True)
    return edges.searchsorted(values, "right") + edges[repeats > 1].searchsorted(values)


def _explained_classes(groups: np.ndarray, classes: np.ndarray) -> float:
    """The share of the majority guess's errors that knowing the group removes."""
    width = int(classes.max()) + 1
    pairs, counts = np.unique(groups.astype(np.int64) * width + classes, return_counts=True)
    right = np.zeros(groups.max() + 1, dtype=np.int64)
    np.maximum.at(right, pairs // width, counts)
    errors = len(classes) - np.bincount(classes).max()
    return float(1 - (len(classes) - right.sum()) / errors) if errors >= 10 else 0.0


def _explained_variance(groups: np.ndarray, target: np.ndarray) -> float:
    means = np.bincount(groups, target) / np.bincount(groups).clip(1)
    return float(1 - np.var(target - means[groups]) / np.var(target)) if np.ptp(target) else 0.0


def _correlation(values: np.ndarray, target: np.ndarray) -> float:
    known = ~np.isnan(values)
    if known.mean() < 0.5:
        return 0.0
    with np.errstate(all="ignore"):
        return abs(float(np.corrcoef(values[known], target[known])[0, 1]))


def _duplicates(train: RawRows, held: Mapping[str, RawRows]) -> list[str]:
    known = np.sort(_row_hashes(train))
    warnings = []
    for what, rows in held.items():
        hashes = _row_hashes(rows)
        found = known[known.searchsorted(hashes).clip(max=len(known) - 1)]
        if count := int((found == hashes).sum()):
            warnings.append(
                f"{count:,} of the {len(hashes):,} {what} rows repeat a training row, which "
                "flatters their score. Remove them, or let --split auto divide one file."
            )
    return warnings


def _row_hashes(rows: RawRows) -> np.ndarray:
    hashes = np.zeros(len(rows.positions), dtype=np.uint64)
    for column in [*rows.columns, *rows.targets.reshape(len(rows.targets), -1).T]:
        values = as_numbers(column[rows.positions]).astype(np.float64)
        bits = np.where(np.isnan(values), np.inf, values).view(np.uint64)
        hashes = pd.util.hash_array(hashes ^ bits)
    return hashes


def _unseen_categories(encoder: TableEncoder, held: Mapping[str, RawRows]) -> list[str]:
    return [
        f'Most {what} rows have a "{feature.name}" that is rare or absent in the training rows.'
        for what, rows in held.items()
        for feature, column in zip(encoder.inputs, rows.columns, strict=True)
        if isinstance(feature, Category) and (column[rows.positions] == 0).mean() > 0.5
    ]


def _rare_classes(encoder: TableEncoder, train: RawRows, held: Mapping[str, RawRows]) -> list[str]:
    if not isinstance(encoder.target, ClassTarget):
        return []
    warnings = [
        f"The {what} rows all have one class, so their scores say little."
        for what, rows in held.items()
        if np.ptp(rows.targets[rows.positions]) == 0
    ]
    counts = np.bincount(train.targets[train.positions], minlength=encoder.n_outputs)
    if rare := [f"{encoder.target.labels[i]} ({counts[i]})" for i in np.flatnonzero(counts < 5)]:
        warnings.append(f"Some classes have too few training rows to learn: {listed(rare, 10)}.")
    return warnings
