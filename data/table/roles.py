"""Gives each column its role: a number, a date, a category, or left out for a reason."""

import re
from dataclasses import dataclass, field

import numpy as np

from tuneyard.data.cells.kinds import ColumnReader
from tuneyard.data.cells.names import distinct_names, listed, name_keys
from tuneyard.data.cells.numbers import looks_like_number
from tuneyard.data.cells.spelling import as_text, is_missing, spread
from tuneyard.data.table.features import Category, Date, Feature, Number

_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|index|key|no|nr|row|uuid|unnamed.*)$)|[a-z]I[dD]$")
_ENOUGH_ROWS = 20
"""With fewer, values that all differ are no sign of an identifier."""
_DISTINCT = 0.9
"""An identifier still has the odd gap or repeated row."""


@dataclass
class Roles:
    features: list[Feature] = field(default_factory=list)
    raws: list[np.ndarray] = field(default_factory=list)
    """Each feature's raw values, for all the rows."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason, by column."""


def fit_roles(reader: ColumnReader, columns: list[str], train: np.ndarray, named: bool) -> Roles:
    """Fits on the rows at `train`. Numbers `named` by --features are never taken for IDs."""
    roles = Roles()
    for column in columns:
        kind = reader.kind(column)
        if kind == "name":
            fitted = _category(reader, column, train)
        else:
            fitted = _measured(reader, column, kind, train, named)
        if isinstance(fitted, str):
            roles.left_out[column] = fitted
        else:
            roles.features.append(fitted[0])
            roles.raws.append(fitted[1])
    return roles


def read_raws(reader: ColumnReader, features: list[Feature]) -> list[np.ndarray]:
    """Another file's raw values, held to the same standard as the training file's."""
    raws = []
    for feature in features:
        column = reader.table.column(feature.name)
        if isinstance(feature, Number):
            raws.append(reader.numbers(column, feature.decimal).values)
        elif isinstance(feature, Date):
            raws.append(reader.dates(column, feature.order).values)
        else:
            raws.append(feature.recode(*name_keys(reader.table.frame[column], reader.na_values)))
    return raws


def _measured(
    reader: ColumnReader, column: str, kind: str, train: np.ndarray, named: bool
) -> tuple[Feature, np.ndarray] | str:
    read = reader.numbers(column) if kind == "number" else reader.dates(column)
    values = read.values[train]
    gaps = np.isnan(values)
    if gaps.all():
        return "empty"
    if not gaps.any() and values.min() == values.max():
        return "constant"
    if kind == "date":
        return Date.fit(column, read, train), read.values
    if not named and _counts_rows(column, values[~gaps], len(read.values)):
        return "ID-like"
    return Number.fit(column, read, train), read.values


def _counts_rows(name: str, values: np.ndarray, total: int) -> bool:
    """Whole numbers that nearly all differ, under a name such as user_id or numbering the rows."""
    if len(values) < _ENOUGH_ROWS or (values != values.round()).any():
        return False
    numbered = (np.diff(values) > 0).all() and np.ptp(values) < total and values[0] < 10
    differ = len(np.unique(values)) > _DISTINCT * len(values)
    return bool(numbered or (_ID_NAME.search(name) and differ))


def _category(
    reader: ColumnReader, column: str, train: np.ndarray
) -> tuple[Feature, np.ndarray] | str:
    cells = reader.table.frame[column]
    texts = as_text(cells).iloc[train]
    texts = texts[texts != ""]
    if len(texts) >= _ENOUGH_ROWS:
        distinct = texts.nunique() / len(texts)
        if distinct > 0.5 and spread(texts).str.count(r"\s+").mean() >= 3:
            return "free text"
        if distinct > _DISTINCT:
            _note_numbers(reader, column)
            return "ID-like"
    codes, keys = name_keys(cells, reader.na_values)
    feature = Category.fit(column, codes[train], keys)
    if not feature.embedded and len(feature.levels) == 1:
        return "constant" if feature.levels[0] else "empty"
    if not feature.levels:
        return "ID-like"
    _note_numbers(reader, column)
    if (merged := len(distinct_names(cells)[1]) - len(keys)) > 0:
        reader.table.notes.append(
            f'"{column}" has values that differ only in case or spacing, or in how they say '
            f'"missing". They were merged: {merged + len(keys):,} spellings, {len(keys):,} values.'
        )
    return feature, feature.recode(codes, keys)


def _note_numbers(reader: ColumnReader, column: str) -> None:
    """Says why a column that is mostly numbers was not read as numbers."""
    texts = spread(as_text(reader.table.frame[column]), 200)
    texts = texts[~is_missing(texts, reader.na_values)]
    numeric = np.array([looks_like_number(text) for text in texts], dtype=bool)
    if len(texts) and 0.5 < numeric.mean() < 1:
        position = int(texts.index[numeric.argmin()])
        reader.table.notes.append(
            f'{reader.table.where(position)}: "{column}" has words such as "{texts[position]}" '
            "among its numbers, so it was read as names. If they mean a missing value, list them "
            "in --na_values."
        )


def describe(features: list[Feature], left_out: dict[str, str]) -> list[str]:
    """A line for each role, with its columns."""
    roles: dict[str, list[str]] = {"Numbers": [], "Dates": [], "Categories": []}
    for feature in features:
        if isinstance(feature, Category):
            embedded = ", embedded" if feature.embedded else ""
            roles["Categories"].append(f"{feature.name} ({len(feature.levels):,}{embedded})")
        else:
            gaps = " (some missing)" if feature.has_gaps else ""
            roles["Dates" if isinstance(feature, Date) else "Numbers"].append(feature.name + gaps)
    roles["Left out"] = [f"{column} ({reason})" for column, reason in left_out.items()]
    return [f"{role}: {listed(columns)}" for role, columns in roles.items() if columns]
