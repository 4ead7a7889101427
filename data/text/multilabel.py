"""Several labels for one text: lists in a column, or a 0/1 column for each label."""

import re
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.data.cells import TEXT, Spelling, full_match
from tuneyard.data.labels import clean_labels
from tuneyard.data.names import label_key, rejoined
from tuneyard.data.reading import Table
from tuneyard.data.text.columns import SEPARATOR, parsed_list
from tuneyard.errors import InputError, did_you_mean

_WORDS = {"false": False, "no": False, "": False, "true": True, "yes": True}


def _switch(text: str) -> bool | None:
    """None for a cell that says neither yes nor no."""
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return _WORDS.get(label_key(text))


def _switches(cells: pd.Series) -> list[bool | None]:
    texts = cells.astype(TEXT).fillna("")
    meanings = {text: _switch(text) for text in set(texts)}
    return [meanings[text] for text in texts]


def switch_columns(table: Table) -> list[str]:
    """Those that are mostly 0 or 1, so that a slip in one is refused and does not hide it."""
    found = {str(name): _switches(cells) for name, cells in table.frame.items()}
    return [name for name, one in found.items() if any(one) and one.count(None) < len(one) / 2]


def gathered(table: Table, label: str | None) -> Table:
    """Where `label` is "A,B" and those are 0/1 columns, it becomes a column of lists."""
    if not label or "," not in label or label in table.frame.columns:
        return table
    names = rejoined(label, table.frame)
    columns = [table.column(name, "label") for name in names]
    values = [_switches(table.frame[column]) for column in columns]
    for column, switches in zip(columns, values, strict=True):
        if None in switches:
            row = switches.index(None)
            raise InputError(
                f'{table.where(row)}: "{column}" holds "{table.frame[column].iloc[row]}". Make it '
                "0 or 1, or name only the label columns in --label.",
                flag="label",
            )
    frame = table.frame.drop(columns=columns)
    frame[label] = [list(compress(names, row)) for row in zip(*values, strict=True)]
    return replace(table, frame=frame)


def holds_lists(cells: pd.Series) -> bool:
    """Beside lists, a single label may stand bare. One such as (10,20] makes them all ranges."""
    if any(isinstance(cell, list | np.ndarray) for cell in cells):
        return True
    texts = cells.dropna().astype(TEXT).str.strip()
    listed = texts.map(parsed_list).notna()
    unquoted = full_match(texts, r"\[[^]\d]*\]")
    if texts[unquoted].str.contains(",").any():  # [a, b] is a list, but [a] alone may be a class.
        listed |= unquoted
    bare = texts[~listed & (texts != "")]
    return len(bare) < listed.sum() and not bare.str.contains(r"[\]()]").any()


def refuse_joined(labels: list[str], column: str) -> None:
    """Joined labels could also be classes, so the user is asked."""
    alone = set(labels)
    for label in labels:
        if len(parts := SEPARATOR.split(label)) > 1 and alone.issuperset(parts):
            raise InputError(
                f'"{label}" in {column} looks like several labels. Add --task multilabel, or '
                "--task classification to make it a class of its own.",
                flag="task",
            )


def _items(cell: Any) -> list[str]:
    if (items := parsed_list(cell)) is not None:
        return items
    text = "" if pd.isna(cell) else str(cell).strip()
    return SEPARATOR.split(text[1:-1] if re.fullmatch(r"\[.*]", text) else text)


def _positions(table: Table, rows: list[list[str]], width: int | None) -> list[list[str]]:
    """Where the lists have a 0 or 1 for each label, such as [0, 1, 0], the places of the ones."""
    meaning = {text: _switch(text) for text in {*chain(*rows)}}
    filled = [len(row) for row in rows if any(row)]
    # Lists of the labels 0 and 1 would often be of one item.
    if None in meaning.values() or not filled or np.median(filled) < 2:
        return rows
    width = width or filled[0]
    for at, row in enumerate(rows):
        if any(row) and len(row) != width:
            raise InputError(
                f"{table.where(at)} has {len(row)} values of 0 or 1 for {width} labels. Correct "
                "it, or --labels."
            )
    return [[str(at) for at, text in enumerate(row) if meaning[text]] for row in rows]


def label_lists(table: Table, column: str, known: list[str], origin: str) -> list[list[str]]:
    """Each row's labels, spelt as in `known`. If `origin` lists those, numbers are places in it."""
    rows = _positions(table, [*map(_items, table.frame[column])], len(known) if origin else None)
    written, na_values = [*chain(*rows)], Spelling.of(table.frame).na_values
    # The training rows are read twice, and give their notes once the labels are known.
    cleaned = clean_labels(written, column, table.notes if known else [], na_values, known or None)
    if origin and not any(map(str.isdigit, known)):
        cleaned = {str(at): label for at, label in enumerate(known)} | cleaned
    for at, row in enumerate(rows):
        for text in set(row) - cleaned.keys():
            raise InputError(
                f'{table.where(at)}: the label "{text}" is not in {origin or "any training row"}. '
                f"{did_you_mean(text, known)}"
            )
    return [sorted({cleaned[text] for text in row} - {""}) for row in rows]
