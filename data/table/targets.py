"""Reads a table's target columns, as numbers or as classes."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from tuneyard.data.columns import ColumnReader
from tuneyard.data.labels import clean_labels
from tuneyard.data.names import are_integers, distinct_names, label_key
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading import Table
from tuneyard.data.reading.source import CLASSES
from tuneyard.data.targets import ClassTarget, NumberTargets
from tuneyard.errors import InputError, did_you_mean

TableTarget = Annotated[NumberTargets | ClassTarget, Field(discriminator="task")]
"""The kinds of target that a table can have, as its encoder stores them."""

_FEW_CLASSES = 10


def infer_task(reader: ColumnReader, names: list[str]) -> str:
    """Names, and up to ten different whole numbers, are classes."""
    if len(names) > 1:
        return "regression"
    kind = reader.kind(names[0])
    if kind == "date":
        raise InputError(
            f'The target "{names[0]}" holds dates. Predict a number, such as the days until then.',
            flag="target",
        )
    if kind == "name":
        return "classification"
    # Notes on how the numbers were read would be false of classes.
    values = (
        ColumnReader(replace(reader.table, notes=[]), reader.na_values).numbers(names[0]).values
    )
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    few = len(distinct) <= min(_FEW_CLASSES, len(values) / 2)
    return "classification" if few and (distinct % 1 == 0).all() else "regression"


def read_numbers(reader: ColumnReader, names: list[str]) -> np.ndarray:
    """float64 [n, targets], with NaN for the missing."""
    columns = [reader.table.column(name) for name in names]
    for column in columns:
        cells = reader.table.frame[column]
        if reader.kind(column) != "number" and not any(map(_is_numeric, cells[:100])):
            fix = "Several targets must all be numbers" if len(names) > 1 else ""
            raise InputError(
                f'The target "{column}" of {reader.table.name} does not hold numbers '
                f'("{cells.iloc[0]}"). {fix or "To predict it, use --task classification"}.',
                flag="target",
            )
    return np.column_stack([reader.numbers(column).values for column in columns])


def _is_numeric(cell: object) -> bool:
    return isinstance(cell, bool) or looks_like_number(str(cell))


def find_classes(reader: ColumnReader, name: str) -> ClassTarget:
    """The labels in order, each in its commonest spelling, or as an integer or a boolean."""
    cleaned = _cleaned(reader, name)
    labels = sorted(set(cleaned.values()) - {""}, key=label_key)
    _check_count(reader, name, len(labels))
    keys = list(map(label_key, labels))
    if keys == ["false", "true"]:
        return ClassTarget(names=[name], labels=[False, True])
    if are_integers(keys):
        return ClassTarget(names=[name], labels=sorted(map(int, keys)))
    return ClassTarget(names=[name], labels=labels)


def _cleaned(reader: ColumnReader, column: str, known: list[str] | None = None) -> dict[str, str]:
    table = reader.table
    codes, texts = distinct_names(table.frame[column])
    counts = dict(zip(texts, np.bincount(codes), strict=True))

    def where(text: str) -> str:
        return table.where(int((codes == texts.index(text)).argmax()))

    return clean_labels(counts, column, table.notes, reader.na_values, known, where)


def _check_count(reader: ColumnReader, name: str, count: int) -> None:
    table, rows = reader.table, len(reader.table.frame)
    if count < 2:
        raise InputError(
            f'The target "{name}" has {"one value" if count else "no values"} in {table.name}, '
            "so there is nothing to learn. Name another with --target.",
            flag="target",
        )
    if count > CLASSES or count > max(20, rows / 2):
        fix = "Use --task regression"
        if reader.kind(name) != "number":
            fix = (
                f'Values such as "{table.frame[name].iloc[0]}" are not numbers either. Make them so'
            )
        raise InputError(
            f'The target "{name}" has {count:,} different values in {rows:,} rows: too many for '
            f"classes (at most {CLASSES:,}, with two rows each on average). "
            f"{fix}, or name another --target.",
            flag="target",
        )


def read_classes(reader: ColumnReader, target: ClassTarget) -> np.ndarray:
    """Each row's class index, or -1 where the label is missing."""
    table = reader.table
    column = table.column(target.names[0])
    codes, texts = distinct_names(table.frame[column])
    labels = [str(label) for label in target.labels]
    cleaned = _cleaned(reader, column, labels)
    for code, text in enumerate(texts):
        if text not in cleaned:
            raise InputError(
                f'{table.where(int((codes == code).argmax()))}: the label "{text}" is not among '
                f'the training labels of "{column}". {did_you_mean(text, labels)} '
                "Correct it, or skip such rows with --na_values."
            )
    indices = {label: index for index, label in enumerate(labels)} | {"": -1}
    return np.array([indices[cleaned[text]] for text in texts], dtype=np.int32)[codes]


def labelled_rows(table: Table, targets: np.ndarray) -> np.ndarray:
    """The positions of the rows that have every target. The others get a note."""
    missing = targets < 0 if targets.ndim == 1 else np.isnan(targets).any(axis=1)
    if missing.all():
        raise InputError(f"No row of {table.name} has a value for the target.")
    table.note(np.flatnonzero(missing), "dropped, no target")
    return np.flatnonzero(~missing)
