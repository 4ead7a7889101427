"""Which rows of --data train, validate and test: in one split, or in folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from tuneyard.core.flags import SourceFlags
from tuneyard.data.cells import as_text
from tuneyard.data.columns import ColumnReader
from tuneyard.data.names import name_keys
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading import Table
from tuneyard.errors import InputError, about_flag

_HELD_OUT = 0.1


@dataclass(frozen=True, eq=False)
class Split:
    """Positions of rows, in order. A part that comes from a file of its own is empty."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    description: str

    def without_strays(self, own: "Rule", keys: np.ndarray) -> "Split":
        """Leaves out the rows that `keys` have put into another part than their `own` rule would.

        By time, those are the rows from a later part's period.
        """
        parts, kept = [self.train, self.val, self.test], []
        for at, rows in enumerate(parts):
            if own.kind == "time":
                end = min(
                    (keys[later].min() for later in parts[at + 1 :] if len(later)), default=np.inf
                )
                kept.append(rows[own.keys[rows] < end])
            else:
                kept.append(rows[np.isin(own.keys[rows], keys[rows])])
        lost = sum(map(len, parts)) - sum(map(len, kept))
        place = "period" if own.kind == "time" else "group"
        said = f"; {lost:,} that this parts from their {place} are left out" * bool(lost)
        train, val, test = kept
        return Split(train, val, test, self.description + said)


@dataclass(frozen=True)
class Rule:
    """Which rows stay together. Under the kind `time`, the rows with the highest keys test."""

    kind: str
    column: str
    keys: np.ndarray
    """One for each row of the table."""
    copies: int = 0
    warm_up: float = 0
    """Of folds by time: the least share of the rows that the first one trains on."""

    @classmethod
    @about_flag("split")
    def given(cls, table: Table, flags: SourceFlags) -> Self:
        """That of --split. Until `auto` has looked at the rows, it is random."""
        kind, name = split_rule(flags.split)
        if not name:
            return cls("random", "", np.arange(len(table.frame)))
        column, reader = table.column(name), ColumnReader(table)
        if kind == "group":
            keys, gaps = group_keys(reader, column)
            if gaps.any():
                table.notes.append(
                    f'{table.where(int(gaps.argmax()))}: "{column}" is missing. '
                    f"Such rows ({gaps.sum():,}) form one group."
                )
        elif (gaps := np.isnan(keys := time_keys(reader, column))).any():
            raise InputError(
                f'{table.where(int(gaps.argmax()))} has no "{column}", so --split time:{column} '
                "cannot place it. Fill it in or remove the row."
            )
        return cls(kind, column, keys)

    def together(self, codes: np.ndarray) -> Self:
        """Also keeps the rows of each code together, with the first or the earliest of them."""
        keys = pd.Series(self.keys).groupby(codes).transform("min").to_numpy()
        return replace(self, keys=keys, copies=len(codes) - len(np.unique(codes)))

    def keys_of(self, rows: np.ndarray, parts: int) -> np.ndarray:
        """The keys of these rows, which are to be divided into `parts`."""
        if self.column and (distinct := len(np.unique(self.keys[rows]))) < parts:
            raise InputError(
                f"--split {self.kind}:{self.column} needs {parts} different values of "
                f'"{self.column}", and the rows have {distinct}. Name another column, or use '
                "--split random.",
                flag="split",
            )
        return self.keys[rows]


def split_rule(text: str) -> tuple[str, str | None]:
    """--split as its kind, and for `group` and `time` its column."""
    kind, _, column = (part.strip() for part in text.partition(":"))
    if (kind in ("auto", "random") and not column) or (kind in ("group", "time") and column):
        return kind, column or None
    raise InputError(
        f'--split must be auto, random, group:COL or time:COL. It is "{text}".', flag="split"
    )


def split_table(
    table: Table,
    flags: SourceFlags,
    rule: Rule,
    seed: int,
    classes: np.ndarray | None = None,
    val_size: float | None = None,
    test_size: float | None = None,
) -> Split:
    """Applies --dataset_size and --split: 80/10/10, with --test 90/10, with --val not at all.

    `classes` holds each row's class, if the task has classes.
    """
    total = len(table.frame)
    rows, sampled = np.arange(total), ""
    if flags.dataset_size and flags.dataset_size < total:
        rows = np.sort(_generator(seed, 0).choice(total, flags.dataset_size, replace=False))
        sampled = f"{len(rows):,} of {total:,} rows, "
    if test_size is None:
        test_size = 0 if flags.val or flags.test else _HELD_OUT
    wanted = {1: 0 if flags.val else val_size or _HELD_OUT, 2: test_size}
    held = {part: share for part, share in wanted.items() if share}
    if not (shares := list(held.values())):
        return Split(rows, rows[:0], rows[:0], f"{sampled}not split, as --val is given")
    if len(rows) < (fewest := len(shares) + 2):
        raise InputError(
            f"{len(rows)} rows of {table.name} are too few to split. Use {fewest} or more."
        )
    if len(rows) * (1 - sum(shares)) < 2:
        raise InputError(
            "--val_size and --test_size leave no rows to train on. Lower them.", flag="val_size"
        )
    keys = rule.keys_of(rows, len(shares) + 1)
    if rule.kind == "random":
        parts = _parts_with_copies(keys, shares, seed, None if classes is None else classes[rows])
        how = "at random" if classes is None else "at random, stratified by class"
    elif rule.kind == "group":
        parts, how = group_parts(keys, shares, seed), f'by group of "{rule.column}"'
    else:
        parts, how = time_parts(keys, shares), f'by time in "{rule.column}"'
    how += f"; repeated rows, {rule.copies:,} in all, stay with their first" * bool(rule.copies)
    parts = np.array([0, *held])[parts]
    train, val, test = (rows[parts == part] for part in range(3))
    ratio = "/".join(f"{100 * share:g}" for share in [1 - sum(shares), *shares])
    return Split(train, val, test, f"{sampled}{ratio} {how}")


def fold_splits(
    rule: Rule, seed: int, classes: np.ndarray | None, split: Split, k: int
) -> list[Split]:
    """Divides the training and validation rows into `k` folds. The test rows stay as they are.

    By time there are `k` + 1 periods, and each but the first validates a model of those before it.
    """
    kind, rows = rule.kind, np.union1d(split.train, split.val)
    keys = rule.keys_of(rows, k + (kind == "time"))
    _, first, units = np.unique(keys, return_index=True, return_inverse=True)
    if kind == "random" and len(first) < 2 * k:
        raise InputError(f"{len(first)} rows are too few for {k} folds. Lower --cv.", flag="cv")
    if kind == "time":
        periods = time_parts(keys, [min(1 / (k + 1), (1 - rule.warm_up) / k)] * k)
        pairs = [(periods < period, periods == period) for period in range(1, k + 1)]
    else:
        # Rows or groups are dealt out in the order of their class, which stratifies the folds.
        order = _generator(seed, 3).permutation(len(first))
        if classes is not None:
            order = order[np.argsort(classes[rows][first][order], kind="stable")]
        folds = (np.argsort(order) % k)[units]
        pairs = [(folds != fold, folds == fold) for fold in range(k)]
    return [Split(rows[train], rows[val], split.test, split.description) for train, val in pairs]


def random_parts(
    total: int, shares: Sequence[float], seed: int, classes: np.ndarray | None = None
) -> np.ndarray:
    """Each row's part: 0 trains, and 1 and 2 are held out, in these one or two shares.

    scikit-learn's stratified split refuses rare classes. Here each class trains on its first row,
    and the rest are held out at even steps through the rows, which are ordered by class.
    """
    generator = _generator(seed, 1)
    order = generator.permutation(total)
    sizes = [max(1, round(total * share)) for share in shares]
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
        spare = order[1:][classes[order][1:] == classes[order][:-1]]
        if len(spare) < len(shares):
            raise InputError("Nearly every row is a class of its own. Check the label column.")
        order = spare
        sizes = [max(1, min(size, size * len(spare) // sum(sizes))) for size in sizes]
    count = sum(sizes)
    steps = ((np.arange(count) + generator.random()) * len(order) / count).astype(np.intp)
    parts = np.zeros(total, dtype=np.int8)
    parts[order[steps]] = 1 + np.diff(np.arange(count + 1) * sum(sizes[1:]) // count)
    return parts


def _parts_with_copies(
    keys: np.ndarray, shares: Sequence[float], seed: int, classes: np.ndarray | None
) -> np.ndarray:
    """As `random_parts`, with the rows of each key in the part of its first."""
    _, first, units, sizes = np.unique(keys, True, True, True)
    if (alone := sizes[units] == 1).mean() < 0.8:
        strata = None if classes is None else classes[first]
        return random_parts(len(first), shares, seed, strata)[units]
    # A few copies leave the other rows where they were, but for those that restore the sizes.
    plain = random_parts(len(keys), shares, seed, classes)
    parts, spare = plain[first][units], _generator(seed, 5).permutation(np.flatnonzero(alone))
    for part in range(1, len(shares) + 1):
        lacking = int((plain == part).sum() - (parts == part).sum())
        source, goal = (0, part) if lacking > 0 else (part, 0)
        parts[spare[parts[spare] == source][: abs(lacking)]] = goal
    return parts


def group_parts(groups: np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """Each row's part, so that no group is in two of them."""
    distinct, codes = np.unique(groups, return_inverse=True)
    return time_parts(_generator(seed, 2).permutation(len(distinct))[codes], shares)


def time_parts(times: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Each row's part, the latest last, so that no moment is in two of them."""
    _, codes, counts = np.unique(times, return_inverse=True, return_counts=True)
    parts = np.zeros(len(counts), dtype=np.int8)
    end = len(counts)
    for part in range(len(shares), 0, -1):
        # Each earlier part keeps at least one value.
        sizes = np.cumsum(counts[part:end][::-1])
        taken = int(np.abs(sizes - len(times) * shares[part - 1]).argmin()) + 1
        parts[end - taken : end] = part
        end -= taken
    return parts[codes]


def _generator(seed: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, purpose])


def group_keys(reader: ColumnReader, column: str) -> tuple[np.ndarray, np.ndarray]:
    """A code for each row's value, and whether it is missing."""
    codes, keys = name_keys(reader.table.frame[column], reader.na_values)
    return codes, codes == (keys.index("") if "" in keys else -1)


def time_keys(reader: ColumnReader, column: str) -> np.ndarray:
    """Seconds or numbers, with NaN for the missing."""
    kind, cells = reader.kind(column), reader.table.frame[column]
    if kind == "name" and not as_text(cells).map(looks_like_number).any():
        raise InputError(
            f'{reader.table.where(0)}: "{cells.iloc[0]}" in "{column}" is not a number or a date, '
            "which --split time:COL needs. Write dates as 2024-01-31, or name another column."
        )
    return (reader.dates(column) if kind == "date" else reader.numbers(column)).values
