"""Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.data.cells import fold
from tuneyard.data.reading.layout import HEAD_ROWS, Body, Record, find_layout
from tuneyard.data.reading.source import Source, Table, cell_text, typed_column
from tuneyard.errors import InputError, did_you_mean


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
