"""Decides what the labels are, and refuses those that would spoil training unseen."""

import re

import numpy as np

from tuneyard.data import limits
from tuneyard.data.cells.kinds import ColumnReader
from tuneyard.data.cells.names import are_integers, fold, plain_name
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.task import Kind
from tuneyard.errors import InputError, did_you_mean

MOST_GRADES = 20
ROWS_PER_NUMBERED_CLASS = 5


def guess_kind(rows: Rows) -> Kind:
    """Whole numbers are classes if there are few, or if they count up and each has some rows."""
    reader = ColumnReader(rows.table)
    if reader.kind(rows.columns.label) != "number":
        return "classes"
    values = reader.numbers(rows.columns.label).values
    distinct = np.unique(values[~np.isnan(values)])
    if (distinct % 1).any():
        return "number"
    if len(distinct) <= MOST_GRADES:
        return "classes"
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    well_filled = len(values) >= ROWS_PER_NUMBERED_CLASS * len(distinct)
    return "classes" if counts_up and well_filled else "number"


def numbers_of(rows: Rows) -> np.ndarray:
    """NaN where the label is missing."""
    return ColumnReader(rows.table).numbers(rows.columns.label).values


def choose_labels(sources: Sources, listed: list[str] | None, lister: str) -> list[str]:
    """The label names in the head's order. `lister` says where `listed` comes from."""
    if listed is not None:
        listed = [plain_name(label) for label in listed]
        if "" in listed or len(set(listed)) < len(listed):
            raise InputError(f"{lister} must name each label once; got {','.join(listed)}.")
    seen = {plain_name(label) for label in set(sources.train.labels())}
    if len(seen) > limits.CLASSES:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} has {len(seen):,} '
            f"different labels; the limit is {limits.CLASSES:,}. Check --label."
        )
    _refuse_near_twins(sources.all(), listed or [])
    labels = listed or sorted(seen, key=_natural_order)
    known = set(labels)
    for rows in sources.all():
        for label, position in _first_positions(rows).items():
            if plain_name(label) in known:
                continue
            where = f'{rows.where_label(position)}: the label "{plain_name(label)}"'
            if listed:
                raise InputError(f"{where} is not in {lister}. {did_you_mean(label, labels)}")
            raise InputError(
                f"{where} never occurs in {sources.train.table.name}, so it cannot be learnt. "
                "Correct it, add training rows for it, or list all labels with --labels."
            )
    if len(seen) < 2:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} is always '
            f'"{seen.pop()}". Training needs two labels or more; check --label.'
        )
    return labels


def _first_positions(rows: Rows) -> dict[str, int]:
    first: dict[str, int] = {}
    for position, label in enumerate(rows.labels()):
        first.setdefault(label, position)
    return first


def _refuse_near_twins(sources: list[Rows], listed: list[str]) -> None:
    first: dict[str, tuple[str, Rows, int]] = {}
    for rows in sources:
        for label, at in _first_positions(rows).items():
            key = fold(plain_name(label)).replace(" ", "")
            other, other_rows, position = first.setdefault(key, (label, rows, at))
            if label == other or {plain_name(label), plain_name(other)} <= set(listed):
                continue
            if (
                plain_name(label) == plain_name(other) and label.strip() != other.strip()
            ):  # 3 and 3.0
                continue
            raise InputError(
                f'{rows.where_label(at)}: the label "{label}" differs from '
                f'"{other}" ({other_rows.where_label(position)}) only by case or spaces. '
                "Spell them alike or, if they do differ, list all labels with --labels."
            )


def _natural_order(label: str) -> tuple[int, float, str]:
    """Whole numbers by value, so that 10 follows 9, and then names."""
    return (0, int(label), label) if re.fullmatch("-?[0-9]+", label) else (1, 0, label)


def label_numbers(rows: Rows, labels: list[str]) -> np.ndarray:
    written = rows.labels()
    numbers = {label: labels.index(plain_name(label)) for label in set(written)}
    return np.array([numbers[label] for label in written], np.int64)


def typed_labels(labels: list[str]) -> np.ndarray:
    """The labels as predictions: integers or booleans if that is what they all spell."""
    if are_integers(labels):
        return np.array([int(label) for label in labels])
    if set(labels) == {"True", "False"}:
        return np.array([label == "True" for label in labels])
    return np.array(labels, dtype=object)
