"""JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading.limits import check_width
from tuneyard.data.reading.lines import find_encoding, line_blocks, text_blocks
from tuneyard.data.reading.source import CHUNK_ROWS, LINE_ENDINGS, Source, Table, typed_column
from tuneyard.errors import InputError

Numbered = Iterable[tuple[int, Any]]


def read_json(source: Source, flags: ReadFlags) -> Iterator[Table]:
    """Either form under either ending: people call both of them JSON."""
    notes: list[str] = []
    encoding = find_encoding(source, flags.encoding, notes)
    hint = "".join(notes)
    blocks = text_blocks(source, encoding)
    if not (head := next(blocks, "")).strip():
        raise InputError(f"{source.name} is empty.")
    if _has_a_value_per_line(head.strip()):
        tables = _tables(source, lambda: _lines(source, encoding), "line", flags, notes)
    else:
        rows = _rows_of(_parse(head + "".join(blocks), source, 1), source, notes)
        tables = _tables(source, lambda: enumerate(rows, 1), "row", flags, notes)
    return (replace(table, hint=hint) for table in tables)


def _has_a_value_per_line(head: str) -> bool:
    first, _, rest = head.partition("\n")
    try:
        json.loads(first)
    except ValueError:
        return False
    return bool(rest)


def _parse(text: str, source: Source, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source.name} line {line + error.lineno - 1} is not valid JSON: {error.msg} "
            f"at character {error.colno}. Correct it."
        ) from None


def _lines(source: Source, encoding: str) -> Numbered:
    lines = (line for block in line_blocks(source, encoding) for line in block)
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, _parse(line, source, number)


def _rows_of(document: Any, source: Source, notes: list[str]) -> list[Any]:
    """The rows of a list, of an object around one, or of any layout of `DataFrame.to_json`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    flat = _flat(document)
    cells = [flat.get(name, []) for name in source.wanted]
    if cells and not any(isinstance(cell, list) for cell in cells):  # One row, however nested.
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    filled = {key: value for key, value in document.items() if isinstance(value, list) and value}
    lists = [key for key, value in filled.items() if isinstance(value[0], dict)]
    speakers = {"role", "from"}.intersection(key for name in lists for key in filled[name][0])
    if speakers and source.ending in LINE_ENDINGS:  # A file of one chat.
        return [document]
    if len(lists) > 1:
        raise InputError(
            f"{source.name} holds several tables ({', '.join(lists)}). Save each as a file."
        )
    if lists:
        notes.append(f'{source.name}: read the rows under "{lists[0]}".')
        return list(document[lists[0]])
    values = list(document.values())
    are_columns = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if are_columns and not (source.predicting and source.ending in LINE_ENDINGS):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, dict) for value in values):
        inner = dict.fromkeys(key for value in values for key in value)
        if all(key.isdecimal() for key in inner):
            return [{name: cells.get(key) for name, cells in document.items()} for key in inner]
        return values
    return [document]


def _objects(rows: Numbered, names: list[str] | None, where: str) -> Numbered:
    """Flat objects. Rows that are lists take their names from --columns or from the first."""
    for number, row in rows:
        if isinstance(row, list) and not names and all(isinstance(cell, str) for cell in row):
            names = row
        elif isinstance(row, list) and names and len(row) == len(names):
            yield number, dict(zip(map(str, names), row, strict=True))
        elif isinstance(row, dict):
            yield number, _flat(row)
        else:
            raise InputError(
                f'{where} {number} is not an object such as {{"name": value}}. '
                "For rows that are lists, name every column with --columns.",
                flag="columns",
            )


def _flat(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key.strip()}.")
        else:
            flat[prefix + key.strip()] = value
    return flat


def _tables(
    source: Source, rows: Callable[[], Numbered], unit: str, flags: ReadFlags, notes: list[str]
) -> Iterator[Table]:
    """Goes through the rows twice, so that every chunk has the same columns and types."""
    where = f"{source.name} {unit}"
    types: dict[str, set[type]] = {}
    for number, row in _objects(rows(), flags.columns, where):
        for key, value in row.items():
            types.setdefault(key, set()).add(type(value))
        check_width(f"{where} {number}", len(types))
    objects = iter(_objects(rows(), flags.columns, where))
    while chunk := list(islice(objects, CHUNK_ROWS)):
        lines, batch = zip(*chunk, strict=True)
        columns = {key: typed_column([row.get(key) for row in batch], types[key]) for key in types}
        yield Table(pd.DataFrame(columns), source.name, notes, np.array(lines), unit)
        notes = []
