"""`--split auto`: finds the copies, entities and times by which a random split would flatter."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import FoundSplit
from tuneyard.data.columns import ColumnReader
from tuneyard.data.splits import Rule, group_keys, group_parts, time_keys, time_parts
from tuneyard.errors import InputError

_WHO = "patient|subject|participant|person|user|customer|client|account|author|speaker|shop|store"
_WHO += "|site|hospital|school|company|device|sensor|machine|unit|session"
_ENTITY = f"{_WHO}|id|key"
_STAMP = "date|datetime|timestamp|ts|day|week"
_STEP = "time|t|step|period|month|year|at|created|dt|unix|epoch"
"""These may as well be a duration or an age. They are a time only if their values show it."""
_TIME = f"{_STAMP}|{_STEP}"
_CALENDAR = ("year", "month", "week", "day")
_NOT_THE_ROWS_TIME = "birth|birthday|birthdate|born|dob|built|founded|expiry|expires|expiration"

_STRETCHES, _STRETCH_ROWS = 50, 60
"""A large table is probed on runs of neighbouring rows, since a random sample would part them."""
_FEWEST_ROWS, _MOST_COLUMNS, _MOST_PROBES, _MOST_OUTPUTS = 40, 300, 3, 30
_FEWEST_DISTINCT = 10
_FOLDS, _LATEST = 5, [0.1] * 3
_CERTAIN = 2.5
"""In standard errors."""
_UNLIKELY, _ORDERED, _DISTINCT = 0.002, 0.6, 0.97
_WORSE, _MUCH_WORSE = 1.05, 1.25
"""Ratios of mean errors. A column with few values may be a mere category, and needs the second."""


@dataclass(frozen=True)
class Labelled:
    """The rows that are to be split."""

    reader: ColumnReader
    inputs: Sequence[np.ndarray]
    """Each input column's values."""
    targets: np.ndarray
    """A class index for each row, or a row of numbers."""
    probe: Callable[[np.ndarray, str], tuple[Any, Any]]
    """For some rows, and without one column: a quick scikit-learn regressor, and its features."""
    unused: Sequence[str]
    """The columns that are neither input nor target."""
    features: Sequence[str] = ()
    """The input columns that may hold an entity or a time."""


def is_telling(name: str) -> bool:
    """Whether a column's name suggests an entity or a time."""
    return _is_named(name, _ENTITY) or _has_word(name, _TIME)


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _has_word(name: str, words: str) -> bool:
    return any(re.fullmatch(words, word) for word in _words(name))


def _is_named(name: str, words: str) -> bool:
    """Whether it ends in one of the words, as `shop` and `shop_no` do and `shop_size` does not."""
    ending = f"(^| )({words})( ?(id|name|no|nr|number|code))?$"
    return bool(re.search(ending, " ".join(_words(name))))


def choose_split(rows: Labelled, seed: int, found: FoundSplit | None) -> tuple[FoundSplit, Rule]:
    """A resumed search has `found` already, and is not probed again."""
    quiet = ColumnReader(replace(rows.reader.table, notes=[]), rows.reader.na_values)
    first = _first_copies(rows.inputs, rows.targets)
    if found is None:
        found = _probe(replace(rows, reader=quiet), first, seed)
        found.copies = int((first != np.arange(len(first))).sum())
    kind, _, column = found.rule.partition(":")
    keys = {"group": entity_keys, "time": _times}[kind](quiet, column)[first] if column else first
    return found, Rule(kind, column, keys, found.copies, warm_up=0.5)


def found_flags(found: FoundSplit | None) -> dict[str, Any]:
    """What the spec keeps of it."""
    return {"found_split": found.model_dump()} if found else {}


def entity_keys(reader: ColumnReader, column: str) -> np.ndarray:
    """A row whose entity is missing is one of its own."""
    codes, gaps = group_keys(reader, column)
    return np.where(gaps, len(codes) + np.arange(len(codes)), codes)


def _times(reader: ColumnReader, column: str) -> np.ndarray:
    """A row with no time counts as the earliest, so it only trains."""
    times, calendar = time_keys(reader, column), _calendar(reader)
    for part in calendar[1:] if calendar[:1] == [column] else ():
        times = 1000 * times + time_keys(reader, part)
    return np.where(np.isnan(times), -np.inf, times)


@dataclass(frozen=True)
class _Gap:
    """A quick model's scores on the same rows, split at random and split by a column."""

    column: str
    ratio: float
    """Of its mean errors."""
    finding: str
    is_doubtful: bool
    """Whether the column, with its few values and its name, may be a mere category."""


def _probe(rows: Labelled, first: np.ndarray, seed: int) -> FoundSplit:
    distinct = np.flatnonzero(first == np.arange(len(first)))
    if len(distinct) < _FEWEST_ROWS:
        return FoundSplit()
    frame, generator = rows.reader.table.frame, np.random.default_rng([seed % 2**64, 4])
    looked_at = rows.unused[:_MOST_COLUMNS]
    unused = [c for c in looked_at if frame[c][:50].map(pd.api.types.is_scalar).all()]
    times = _time_columns(rows.reader, [*rows.features, *unused])

    def widest(columns: dict[str, np.ndarray], by_time: bool) -> _Gap | None:
        some = list(columns.items())[:_MOST_PROBES]
        gaps = (_gap(rows, name, keys, distinct, by_time, generator) for name, keys in some)
        return max(filter(None, gaps), key=lambda gap: gap.ratio, default=None)

    time, entity = widest(times, True), widest(_entity_columns(rows, unused, distinct), False)
    found = FoundSplit()
    if time and _sorts_classes(times[time.column], rows.targets):
        found.findings.append(
            f'{time.finding} But the latest rows lack common classes, so "{time.column}" may '
            "follow from the target, and the split is not by it. If new rows do come later, add "
            f"--split time:{time.column}."
        )
        time = None
    if entity and not entity.is_doubtful and not (time and time.ratio > entity.ratio * _WORSE):
        found.rule = f"group:{entity.column}"
        found.findings.append(f'{entity.finding} So the rows are split by "{entity.column}".')
        return found
    if time:
        found.rule = f"time:{time.column}"
        found.findings.append(f'{time.finding} So the rows are split by time in "{time.column}".')
    features = [name for name in rows.features if not (name in times or _has_word(name, _TIME))]
    if entity := entity or widest(_entity_columns(rows, features, distinct), False):
        found.entity = entity.column
        found.findings.append(f'{entity.finding} The test score is for a known "{entity.column}".')
    return found


def _sorts_classes(times: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the time seems to follow from the class, as when customers who left were last seen.

    The latest rows then lack common classes. In a log, which is kept in the order of time, that is
    taken for drift, unless the classes simply come one after another.
    """
    if targets.ndim > 1:
        return False
    if _order(times) > _ORDERED and np.count_nonzero(np.diff(targets)) > 2 * len(set(targets)):
        return False
    latest = targets[time_parts(times, [0.2]) == 1]
    absent = 1 - np.isin(targets, latest).mean()
    return bool(absent > 0.5 or (np.ptp(latest) == 0 and absent * len(latest) > 3))


def _order(times: np.ndarray) -> float:
    """From 0 for a shuffled file to 1 for one that is sorted by these times, either way."""
    steps = np.sign(np.diff(times[np.isfinite(times)]))
    return abs(steps.sum()) / max(1, np.count_nonzero(steps))


def _time_columns(reader: ColumnReader, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Dates, and numbers that are named as a time. Those that order the file come first."""
    found, order, calendar = {}, {}, _calendar(reader)
    for column in columns:
        if column in calendar[1:] or _has_word(column, _NOT_THE_ROWS_TIME):
            continue
        with suppress(InputError):  # A column that was dropped need not be readable.
            is_date = reader.kind(column) == "date" or (column in calendar and len(calendar) > 1)
            if not (is_date or _has_word(column, _TIME)):
                continue
            times = _times(reader, column)
            known, order[column] = times[np.isfinite(times)], _order(times)
            if (count := len(np.unique(known))) < 2 * _FOLDS or 2 * len(known) <= len(times):
                continue
            # Days of a month and weeks of a year come round again.
            is_stamp = re.fullmatch(f"(.*[^a-z])?({_STAMP})", column.lower()) and count > 53
            is_unix = any(unit < known.min() and known.max() < 3 * unit for unit in (1e9, 1e12))
            if is_date or is_stamp or is_unix or order[column] > _ORDERED:
                found[column] = times
    return {column: found[column] for column in sorted(found, key=lambda name: -order[name])}


def _calendar(reader: ColumnReader) -> list[str]:
    """The columns that give a date in parts, from the largest that varies: year, month, day."""
    frame = reader.table.frame
    parts = [name for part in _CALENDAR for name in frame if name.lower() == part]
    return [name for name in parts if reader.kind(name) == "number" and frame[name].nunique() > 1]


def _entity_columns(
    rows: Labelled, columns: Sequence[str], distinct: np.ndarray
) -> dict[str, np.ndarray]:
    """Those whose rows have like targets, the most alike first."""
    found, likeness = {}, {}
    for column in columns:
        if (cells := rows.reader.table.frame[column]).nunique() > _DISTINCT * len(cells):
            continue  # Matching the spellings of a million IDs would take seconds.
        keys = entity_keys(rows.reader, column)
        sample = _stretches(keys, distinct)
        groups, targets = _codes_of(keys[sample]), rows.targets[sample]
        count, total = groups.max() + 1, len(sample)
        fewest = _FOLDS if _is_named(column, _WHO) else 2 * _FOLDS
        if not fewest <= count < _DISTINCT * total or _restates(column, groups, targets):
            continue
        alike = _likeness(groups, _outputs(targets))
        if alike and not _is_measurement(rows, column, sample):
            found[column], likeness[column] = keys, alike
    return {column: found[column] for column in sorted(found, key=lambda name: -likeness[name])}


def _likeness(groups: np.ndarray, values: np.ndarray) -> float:
    """The share of the variance that lies between the groups, or 0 if that may be luck.

    It is a one-way analysis of variance, on ranks so that outliers do not decide it.
    """
    from scipy.special import fdtrc

    ranks, count, total = pd.DataFrame(values).rank(), len(np.unique(groups)), len(groups)
    within = np.square(ranks - ranks.groupby(groups).transform("mean")).to_numpy().sum() + 1e-9
    between, spread = ranks.var().sum() * (total - 1) - within, within / (total - count)
    is_luck = not fdtrc(count - 1, total - count, between / (count - 1) / spread) < _UNLIKELY
    share = 0 if is_luck else 1 - spread / ranks.var().sum()
    return share if share > 0.01 else 0


def _is_measurement(rows: Labelled, column: str, sample: np.ndarray) -> bool:
    """Whether it holds fractions, or scattered numbers whose neighbours have like targets."""
    if _is_named(column, _ENTITY) or rows.reader.kind(column) != "number":
        return False
    with suppress(InputError):
        values = rows.reader.numbers(column).values
        means = pd.DataFrame(_outputs(rows.targets[sample])).groupby(values[sample]).mean()
        is_smooth = np.square(means.diff()).mean().sum() < means.var().sum()
        is_scattered = np.count_nonzero(np.diff(values)) > 2 * len(np.unique(values))
        return bool((values % 1 > 0).any() or (is_smooth and is_scattered))
    return False


def _restates(column: str, groups: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the groups are the classes under other names, or bands of the number."""
    if targets.ndim == 1:
        each = len(np.unique([groups, targets], axis=1).T) / len(np.unique(targets))
        return each == 1 or (each < 3 and not _is_named(column, _WHO))
    bands = np.count_nonzero(np.diff(groups[np.lexsort((groups, targets[:, 0]))])) + 1
    return bool(bands == groups.max() + 1 < len(np.unique(targets[:, 0])))


def _stretches(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    ordered = rows[np.argsort(keys[rows], kind="stable")]
    if len(rows) <= _STRETCHES * _STRETCH_ROWS:
        return ordered
    starts = np.linspace(0, len(rows) - _STRETCH_ROWS, _STRETCHES).astype(np.intp)
    return ordered[(starts[:, None] + np.arange(_STRETCH_ROWS)).ravel()]


def _outputs(targets: np.ndarray) -> np.ndarray:
    """Standardised numbers, or classes as one-hot rows. Very many classes share columns."""
    if targets.ndim == 1:
        codes = _codes_of(targets) % _MOST_OUTPUTS
        return np.eye(codes.max() + 1)[codes]
    numbers = targets[:, :_MOST_OUTPUTS]
    return (numbers - numbers.mean(axis=0)) / numbers.std(axis=0).clip(1e-300)


def _gap(
    rows: Labelled,
    column: str,
    keys: np.ndarray,
    distinct: np.ndarray,
    by_time: bool,
    generator: np.random.Generator,
) -> _Gap | None:
    """None unless the errors under a split by these keys are surely and materially larger."""
    sample = _stretches(keys, distinct)
    keys, truth = keys[sample], _outputs(rows.targets[sample])
    if (count := len(np.unique(keys))) < _FOLDS:
        return None
    probe, folds = rows.probe(sample, ""), 1 + generator.permutation(len(sample)) % _FOLDS
    if by_time:
        parts = time_parts(keys, _LATEST)
    else:
        parts = 1 + group_parts(keys, [1 / _FOLDS] * (_FOLDS - 1), int(generator.integers(2**32)))
    # Both splits train on four fifths of the rows, on average.
    both = np.array([_held_out(probe, truth, folds), _held_out(probe, truth, parts, by_time)])
    both, tested = both[:, parts > 0], truth[parts > 0]
    errors = np.linalg.norm(both - tested, axis=2)
    added, ratio = errors[1] - errors[0], errors[1].mean() / max(errors[0].mean(), 1e-9)
    needed = _WORSE if by_time or count >= 50 or _is_named(column, _ENTITY) else _MUCH_WORSE
    explained = 1 - np.square(errors).mean(axis=1) / (tested.var(axis=0).sum() or 1)
    if (varies := tested.var(axis=0).any()) and explained[1] > 0.99:
        return None
    fault = "A random split flatters"
    if ratio < needed or added.mean() * len(added) ** 0.5 <= _CERTAIN * added.std():
        if not by_time or (rows.targets.ndim > 1 and ratio < 1 / _WORSE):
            return None
        # The latest rows may happen to be calm. What a model cannot explain shows drift in any.
        unexplained = truth - _held_out(rows.probe(sample, column), truth, folds)
        if not _likeness(time_parts(keys, [0.1] * 9), unexplained):
            return None
        fault = "The target drifts, which a random split hides"
    metric, scores = "accuracy", (both.argmax(axis=2) == tested.argmax(axis=1)).mean(axis=1)
    if rows.targets.ndim > 1 or (varies and scores[0] - scores[1] < 0.02 and ratio >= needed):
        metric, scores = "R²", explained
    others = "later rows" if by_time else f'rows of a new "{column}"'
    said = f"a quick model has {metric} {scores[0]:.2f} under it, and {scores[1]:.2f} on {others}"
    return _Gap(column, ratio, f"{fault}: {said}.", count < 20 and not _is_named(column, _ENTITY))


def _held_out(
    probe: tuple[Any, Any], truth: np.ndarray, parts: np.ndarray, forward: bool = False
) -> np.ndarray:
    """Predicts each part above 0 from the other parts, or `forward` from the earlier ones."""
    (model, features), predicted = probe, np.zeros_like(truth)
    for part in np.unique(parts[parts > 0]):
        train, test = parts < part if forward else parts != part, parts == part
        model.fit(features[train], truth[train].squeeze())
        predicted[test] = model.predict(features[test]).reshape(test.sum(), -1)
    return predicted


def _first_copies(inputs: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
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
    for codes in map(_codes_of, columns if sizes.max() > 1 else ()):
        matches *= (np.bincount(codes)[codes] - sizes) / total
    if (sizes > 1).sum() < 1.5 * -np.expm1(-matches).sum():
        return alone
    # A row that fills much of the table is a common case, and sooner so if most rows recur.
    most = max(20, total // (20 if (sizes == 1).mean() > 0.25 else 100))
    return np.where(sizes > most, alone, first)


def _codes_of(values: np.ndarray) -> np.ndarray:
    return pd.factorize(values, use_na_sentinel=False)[0]


def _first_equal(columns: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the first that equals it. A row is looked at only while it has a match."""
    first = np.arange(total := len(columns[0]))
    rows, groups = first.copy(), np.zeros(total, dtype=np.int64)
    for column in columns:
        groups = _codes_of(groups * total + _codes_of(column[rows]))
        matched = np.bincount(groups)[groups] > 1
        rows, groups = rows[matched], groups[matched]
        if not len(rows):
            return first
    _, starts, codes = np.unique(groups, return_index=True, return_inverse=True)
    first[rows] = rows[starts][codes]
    return first
