"""Tables that people lay out by hand: CSV, TSV and their like, and xlsx sheets."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from tuneyard.core.flags import ReadFlags
from tuneyard.data.cells import fold
from tuneyard.data.reading.layout import HEAD_ROWS, Body, find_layout
from tuneyard.data.reading.lines import (
    Record,
    Splitter,
    find_encoding,
    find_separator,
    given_separator,
    line_blocks,
)
from tuneyard.data.reading.source import Source, Table, cell_text, typed_column
from tuneyard.errors import InputError, did_you_mean


def read_delimited(source: Source, flags: ReadFlags) -> Iterator[Table]:
    notes: list[str] = []
    where = f"{source.name} line"
    blocks = line_blocks(source, find_encoding(source, flags.encoding, notes))
    lines = next(blocks, [])
    if flags.sep:
        separator = given_separator(flags.sep)
    else:
        separator = find_separator(lines[:HEAD_ROWS], len(flags.columns or ()) or None)
    head = list(islice(Splitter(separator).records(lines, 1), HEAD_ROWS))
    layout = find_layout(head, flags.columns, where, notes)
    body, splitter = Body(layout, where, flags.ragged), Splitter(separator, layout.width)
    padded = all(
        cell.startswith(" ")
        for record in head
        if record.line >= layout.start
        for cell in record.cells[1:]
        if cell
    )
    lines, first = lines[layout.start - 1 :], layout.start
    while True:
        following = next(blocks, None)
        if (plain := _plain_columns(lines, separator, body.width)) and not body.awaits_end:
            columns, numbers, used = plain, np.arange(first, first + len(lines)), len(lines)
        else:
            records = list(splitter.records(lines, first, last=following is None))
            mark = re.escape(separator) + ("" if padded else "(?! )")
            doubtful = [r.line for r in records if _may_be_rows(r, lines, first, mark)]
            body.count("lines that look like rows were read as one, as quotes join them", doubtful)
            columns, numbers = body.square(records)
            used = sum(record.span for record in records)
        frame, numbers = body.tidy(columns, numbers)
        if padded:  # The separator is really ", ".
            for name in frame.columns[1:]:
                frame[name] = frame[name].str.removeprefix(" ")
        if following is None:
            frame, numbers = body.without_footer(frame, numbers)
            notes += body.notes()
        yield Table(frame, source.name, notes, numbers, "line", separator)
        if following is None:
            return
        notes, lines, first = [], lines[used:] + following, first + used


def _may_be_rows(record: Record, lines: list[str], first: int, mark: str) -> bool:
    """Whether a record of several lines may be rows between two stray quotes.

    It may if its first and last lines each have a row's separators, which `mark` matches.
    """
    if record.span == 1:
        return False
    ends = lines[record.line - first], lines[record.line - first + record.span - 1]
    if len(record.cells) == 2:
        mark += "(?!$)"  # As in "Dear Sir,".
    return all(len(re.findall(mark, line)) >= len(record.cells) - 1 for line in ends)


def _plain_columns(lines: list[str], separator: str, width: int) -> list[pa.Array] | None:
    """The fast path, for lines that have no quotes and the right number of cells."""
    text = "\n".join(lines)
    if '"' in text or "" in lines:
        return None
    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**26),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]


def read_excel(source: Source, flags: ReadFlags) -> Iterator[Table]:
    notes: list[str] = []
    rows = _load(source, flags.sheet, notes)
    width = max(map(len, rows.values()), default=0)
    rows = {number: row + (None,) * (width - len(row)) for number, row in rows.items()}
    records = [Record(number, list(map(cell_text, row))) for number, row in rows.items()]
    where = f"{source.name} row"
    layout = find_layout(records[:HEAD_ROWS], flags.columns, where, notes)
    body = Body(layout, where, flags.ragged)
    below = [record for record in records if record.line >= layout.start]
    _, lines = body.without_footer(*body.tidy(*body.square(below)))
    columns = {}
    for at, name in layout.columns.items():
        values = [rows[line][at] for line in lines]
        columns[name] = typed_column(values, set(map(type, values)))
    yield Table(pd.DataFrame(columns), source.name, notes + body.notes(), lines)


def _load(source: Source, wanted: str | None, notes: list[str]) -> dict[int, tuple[Any, ...]]:
    """The rows that hold anything, by number."""
    import openpyxl

    # openpyxl warns about styles and extensions that have no bearing on the values.
    with source.seekable() as file, warnings.catch_warnings(action="ignore"):
        source.check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # Some programs write wrong ones.
        title = _choose(source, sheets, wanted, notes)
        return {
            number: _trimmed(row)
            for number, row in enumerate(sheets[title].iter_rows(values_only=True), 1)
            if any(value is not None for value in row)
        }


def _trimmed(row: tuple[Any, ...]) -> tuple[Any, ...]:
    end = len(row)
    while row[end - 1] is None:
        end -= 1
    return tuple(row[:end])


def _choose(source: Source, sheets: dict[str, Any], wanted: str | None, notes: list[str]) -> str:
    if wanted is not None:
        for title in sheets:
            if fold(title) == fold(wanted):
                return title
        raise InputError(f'{source.name} has no sheet "{wanted}". {did_you_mean(wanted, sheets)}')
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    # A cover or a page of notes has no rows of several cells.
    tables = [title for title in visible if _rows_of_cells(sheets[title]) > 1] or visible
    title = max(tables or sheets, key=lambda title: min(_rows_of_cells(sheets[title]), 10))
    if others := [other for other in sheets if other != title]:
        notes.append(
            f'{source.name}: read the sheet "{title}". '
            f"For another ({', '.join(others)}), set --sheet."
        )
    return title


def _rows_of_cells(sheet: Any) -> int:
    rows = sheet.iter_rows(max_row=50, values_only=True)
    return sum(sum(value is not None for value in row) > 1 for row in rows)
