"""Which role each input column gets, and why some are left out."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from tuneyard.data.cells import any_match, as_text, is_missing, spread
from tuneyard.data.columns import FEW_LEVELS, ColumnReader, likely_kinds
from tuneyard.data.names import distinct_names, listed, name_keys, yes_no_keys
from tuneyard.data.numbers import looks_like_number, parse_numbers
from tuneyard.data.table.features import Array, Category, Date, Feature, Number, Text
from tuneyard.errors import InputError

_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|index|key|no|nr|row|uuid|unnamed.*)$)|[a-z]I[dD]$")
_ENOUGH_ROWS = 20
"""In fewer rows, any column's values may all differ by chance."""
_DISTINCT = 0.9
"""The share of an identifier's values that differ: some may be missing or repeated."""
_WORD_BREAK = r"[\s|;,]+|[\x{0E00}-\x{0E7F}\x{3040}-\x{9FFF}]{2}"
"""Two characters count as a word in the scripts that have no spaces: Thai, Japanese and Chinese."""


@dataclass
class Roles:
    features: list[Feature] = field(default_factory=list)
    raws: list[np.ndarray] = field(default_factory=list)
    """Each feature's raw values, for all the rows."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason, by column."""


def fit_roles(
    reader: ColumnReader,
    columns: list[str],
    train: np.ndarray,
    named: bool,
    rich: bool = False,
    folds: int = 1,
) -> Roles:
    """Fits on the rows at `train`. Numbers `named` by --features are never taken for IDs.

    `rich` keeps what only `auto` learns from: prose, and the rare levels of categories. With
    more `folds`, less of a long text is read.
    """
    if arrays := [column for column in columns if column in reader.table.arrays]:
        if len(arrays) > 1:
            raise InputError(
                f"A model takes one array. Name {' or '.join(arrays)} in --features.",
                flag="features",
            )
        array = Array(name=arrays[0], shape=reader.table.frame[arrays[0]].iloc[0].shape)
        others = {column: "beside an array" for column in columns if column != array.name}
        return Roles([array], read_raws(reader, [array]), others)
    roles = Roles()
    for column in columns:
        kind = reader.kind(column)
        if kind == "name":
            fitted = _category(reader, column, train, rich)
        else:
            fitted = _measured(reader, column, kind, train, named)
        if not isinstance(fitted, str):
            roles.features.append(fitted[0])
            roles.raws.append(fitted[1])
        if rich and kind == "name" and _has_words(reader, column, train, fitted):
            roles.features.append(text := Text.fit(column, len(train), folds))
            roles.raws += read_raws(reader, [text])
        elif isinstance(fitted, str):
            roles.left_out[column] = fitted
    return roles


def _has_words(
    reader: ColumnReader, column: str, train: np.ndarray, fitted: tuple[Feature, np.ndarray] | str
) -> bool:
    """Whether it is prose, or a category of many names that may share words.

    Values that nearly all differ need three words each, since "Invoice 1041" is an ID.
    """
    if isinstance(fitted, tuple):
        fewest = 0.5 if isinstance(fitted[0], Category) and fitted[0].embedded else None
    else:
        fewest = {"free text": 0, "ID-like": 2}.get(fitted)
    if fewest is None:
        return False
    texts = as_text(spread(reader.table.frame[column].iloc[train])).drop_duplicates()
    return bool(texts.str.count(_WORD_BREAK).mean() >= fewest)


def read_raws(reader: ColumnReader, features: list[Feature]) -> list[np.ndarray]:
    """The raw values of a validation or test file. Unreadable cells are refused, as in training."""
    raws = []
    for feature in features:
        column = reader.table.column(feature.name)
        if isinstance(feature, Number):
            reader.table.frame[column] = feature.as_digits(reader.table.frame[column])
            raws.append(reader.numbers(column, feature.decimal, feature.clock).values)
        elif isinstance(feature, Date):
            raws.append(reader.dates(column, feature.order, feature.last_year).values)
        elif isinstance(feature, Array | Text):
            said = replace(reader.said, na_values=reader.na_values)
            raws.append(feature.read(reader.table.frame[column], said)[0])
        else:
            raws.append(feature.recode(*name_keys(reader.table.frame[column], reader.na_values)))
    return raws


def _measured(
    reader: ColumnReader, column: str, kind: str, train: np.ndarray, named: bool
) -> tuple[Feature, np.ndarray] | str:
    noted = len(reader.table.notes)
    read = reader.numbers(column) if kind == "number" else reader.dates(column)
    values = read.values[train]
    gaps = np.isnan(values)
    if gaps.all():
        return "empty"
    if not gaps.any() and values.min() == values.max():
        del reader.table.notes[noted:]  # How it was read makes no difference.
        return "constant"
    if kind == "date":
        return Date.fit(column, read, train), read.values
    if not named and _is_identifier(column, values[~gaps], len(read.values)):
        return "ID-like"
    return Number.fit(column, read, train), read.values


def _is_identifier(name: str, values: np.ndarray, total: int) -> bool:
    """Whole numbers that nearly all differ, under a name such as user_id or numbering the rows."""
    if len(values) < _ENOUGH_ROWS or (values != values.round()).any():
        return False
    numbered = (np.diff(values) > 0).all() and np.ptp(values) < total and values[0] < 10
    differ = len(np.unique(values)) > _DISTINCT * len(values)
    return bool(numbered or (_ID_NAME.search(name) and differ))


def _category(
    reader: ColumnReader, column: str, train: np.ndarray, keeps_rare: bool
) -> tuple[Feature, np.ndarray] | str:
    cells = reader.table.frame[column]
    written, spellings = distinct_names(cells)
    filled = train[np.array(list(map(bool, spellings)))[written[train]]]
    if len(filled) >= _ENOUGH_ROWS:
        distinct = len(np.unique(written[filled])) / len(filled)
        may_be_text = distinct > 0.5 and any_match(cells, r"\s")
        if may_be_text and as_text(spread(cells.iloc[filled])).str.count(r"\s+").mean() >= 3:
            return "free text"
        if distinct > _DISTINCT:
            _note_numbers(reader, column, spellings)
            return "ID-like"
    codes, keys = name_keys(cells, reader.na_values)
    same = yes_no_keys(keys)
    if other := next((key for key in keys if same.get(key, key) != key), None):
        codes = np.array([keys.index(same.get(key, key)) for key in keys])[codes]
        note = f'"{same[other]}" and "{other}" in "{column}" were read as one value.'
        reader.table.notes.append(note)
    feature = Category.fit(column, codes[train], keys, keeps_rare)
    if not feature.embedded and len(feature.levels) == 1:
        return "constant" if feature.levels[0] else "empty"
    if not feature.levels or (not feature.n_common and _ID_NAME.search(column)):
        return "ID-like"
    _note_numbers(reader, column, spellings)
    if (merged := len(spellings) - len(keys)) > 0:
        reader.table.notes.append(
            f'"{column}" has values that differ only in case or spacing, or in how they say '
            f'"missing". They were merged: {merged + len(keys):,} spellings, {len(keys):,} values.'
        )
    return feature, feature.recode(codes, keys)


def _note_numbers(reader: ColumnReader, column: str, spellings: list[str]) -> None:
    """Says why a column that is mostly numbers was not read as numbers."""
    if not likely_kinds(spellings[:20]):
        return
    texts = as_text(reader.table.frame[column])
    # Of a few different values, each is looked at, however rare it is.
    rare = [texts.drop_duplicates()] if len(spellings) <= FEW_LEVELS else []
    texts = pd.concat([spread(texts, 200), *rare])
    texts = texts[~is_missing(texts, reader.na_values)]
    numeric = np.array([looks_like_number(text) for text in texts], dtype=bool)
    if len(texts) and 0.5 < numeric.mean() < 1:
        position, word = next(texts[~numeric].items())
        reader.table.notes.append(
            f'{reader.table.where(position)}: "{column}" has words such as "{word}" '
            "among its numbers, so it was read as names. If they mean a missing value, list them "
            "in --na_values."
        )
    elif len(texts) and any_match(texts[:1], r"[\pL:]") and not parse_numbers(texts[:1])[1][0]:
        reader.table.notes.append(
            f'"{column}" was read as names, as values such as "{texts.iloc[0]}" may be codes. If '
            "they are amounts, write them as plain numbers."
        )


def describe(features: list[Feature], left_out: dict[str, str]) -> list[str]:
    """A line for each role, with its columns."""
    roles = {role: list[str]() for role in ("Numbers", "Dates", "Categories", "Text", "Array")}
    for feature in features:
        if isinstance(feature, Category):
            embedded = ", embedded" if feature.embedded else ""
            roles["Categories"].append(f"{feature.name} ({len(feature.levels):,}{embedded})")
        elif isinstance(feature, Text):
            roles["Text"].append(feature.name)
        elif isinstance(feature, Array):
            roles["Array"].append(f"{feature.name} {feature.shape}")
        else:
            gaps = " (some missing)" if feature.has_gaps else ""
            roles["Dates" if isinstance(feature, Date) else "Numbers"].append(feature.name + gaps)
    roles["Left out"] = [f"{column} ({reason})" for column, reason in left_out.items()]
    return [f"{role}: {listed(columns)}" for role, columns in roles.items() if columns]
