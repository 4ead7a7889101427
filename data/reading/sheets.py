"""Excel workbooks: which sheet to read, and its cells as they are shown."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.data.names import fold
from tuneyard.data.reading.body import Body
from tuneyard.data.reading.layout import HEAD_ROWS, Record, find_layout
from tuneyard.data.reading.limits import check_workbook, too_many_sheet_rows
from tuneyard.data.reading.source import SHEET_ROWS, Source, Table, cell_text, typed_column
from tuneyard.errors import InputError, did_you_mean

Rows = dict[int, list[Any]]
"""The rows that hold anything, by number."""

# openpyxl's streaming mode drops merged ranges and formulas, so they are found in the XML.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_UNSAVED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def read_excel(source: Source, flags: ReadFlags) -> Iterator[Table]:
    import openpyxl

    # openpyxl warns about styles and extensions that have no bearing on the values.
    with source.seekable() as file, warnings.catch_warnings(action="ignore"):
        archive = zipfile.ZipFile(file)
        check_workbook(source, archive)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # Some programs write wrong ones.
        title = _choose(source, sheets, flags)
        rows, coded = _rows(source, sheets[title])
        xml = archive.read(sheets[title]._worksheet_path)

    where, notes, hint = f"{source.name} row", [], ""
    if (others := [other for other in sheets if other != title]) and flags.sheet is None:
        hint = f'The sheet "{title}" was read. For another ({", ".join(others)}), set --sheet.'
        notes.append(f"{source.name}: {hint}")
    layout = find_layout(_records(rows)[:HEAD_ROWS], flags.columns, where, notes, source.wanted)
    rows = {number: row for number, row in rows.items() if number >= layout.start}
    if merged := _fill_merged(rows, xml):
        notes.append(f"{where} {min(merged)}: a merged cell counts in each of its rows.")
    if coded := coded & rows.keys():
        notes.append(f"{where} {min(coded)}: codes keep the zeros that their format shows.")
    body = Body(layout, where, flags.ragged, source.predicting, blank_rows=True)
    records = _records(rows)
    if source.predicting:  # Rows below the last one that shows anything are only formatted.
        shown = {record.line: record for record in records if "".join(record.cells).strip()}
        numbers = range(layout.start, max(shown, default=0) + 1)
        records = [shown.get(number, Record(number, [])) for number in numbers]
    _, lines = body.without_footer(*body.tidy(*body.square(records)))
    columns = {}
    for at, name in layout.columns.items():
        values = [rows[line][at] for line in lines]
        columns[name] = typed_column(values, set(map(type, values)))
    frame, lines = body.with_empty_rows(pd.DataFrame(columns), lines)
    table = Table(frame, source.name, notes + body.notes(), lines, hint=hint)
    _check_formulas(table, xml, layout.columns, source.wanted)
    yield table


def _rows(source: Source, sheet: Any, limit: int | None = None) -> tuple[Rows, set[int]]:
    """Rows of one width, and the numbers of those in which a number format makes a code."""
    rows, coded = {}, set()
    for number, cells in enumerate(sheet.iter_rows(max_row=limit), 1):
        if number > SHEET_ROWS + 1:
            raise too_many_sheet_rows(source)
        row = [cell.value for cell in cells]
        for at, value in enumerate(row):
            if type(value) is int and (code := _code(value, cells[at].number_format)):
                row[at] = code
                coded.add(number)
        while row and row[-1] is None:
            row.pop()
        if row:
            rows[number] = row
    width = max(map(len, rows.values()), default=0)
    return {number: row + [None] * (width - len(row)) for number, row in rows.items()}, coded


def _code(value: int, number_format: str) -> str | None:
    """What a format such as 00000 or 000-00-0000 shows, unless that is the plain number."""
    if not number_format.startswith("00") or value < 0:
        return None
    pattern = re.sub(r'[\\"]|;.*', "", number_format)
    digits = str(value).zfill(pattern.count("0"))
    # Quantities and months are often padded as 000 or 00.
    if pattern in ("00", "000") or pattern.strip("0-/ ") or len(digits) > pattern.count("0"):
        return None
    shown = pattern.replace("0", "{}").format(*digits)
    return None if shown == str(value) else shown


def _records(rows: Rows) -> list[Record]:
    return [Record(number, list(map(cell_text, row))) for number, row in rows.items()]


def _fill_merged(rows: Rows, xml: bytes) -> list[int]:
    """Copies each merged cell down its rows. Returns the rows that were copied from."""
    from openpyxl.utils import range_boundaries

    tops = []
    for cells in _MERGED.findall(xml):
        column, top, _, bottom = range_boundaries(cells.decode())
        if top in rows and column <= len(rows[top]) and rows[top][column - 1] is not None:
            for number in filter(rows.__contains__, range(top + 1, bottom + 1)):
                rows[number][column - 1] = rows[top][column - 1]
                tops.append(top)
    return tops


def _check_formulas(
    table: Table, xml: bytes, names: dict[int, str], wanted: tuple[str, ...]
) -> None:
    """Programs other than spreadsheets write formulas without working them out."""
    from openpyxl.utils import coordinate_to_tuple

    first_cells: dict[str, str] = {}
    for cell in map(bytes.decode, _UNSAVED.findall(xml)):
        if name := names.get(coordinate_to_tuple(cell)[1] - 1):
            first_cells.setdefault(name, cell)
    for name, cell in first_cells.items():
        found = f'{table.name} cell {cell}: the formulas in "{name}" have no saved values'
        fix = "Open the workbook in a spreadsheet and save it."
        if fold(name) in map(fold, wanted) and (table.frame[name] == "").all():
            raise InputError(f"{found}. {fix}")
        table.notes.append(f"{found}, so they count as missing. {fix}")


def _choose(source: Source, sheets: dict[str, Any], flags: ReadFlags) -> str:
    """The sheet of --sheet, else the first table that has the wanted columns, else the first."""
    if (named := flags.sheet) is not None:
        for title in sheets:
            if fold(title) == fold(named):
                return title
        raise InputError(
            f'{source.name} has no sheet "{named}". {did_you_mean(named, sheets)}', flag="sheet"
        )
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    heads = {title: _records(_rows(source, sheets[title], 50)[0]) for title in visible or sheets}

    def rank(title: str) -> tuple[bool, int]:
        has_wanted = False
        with suppress(InputError):
            layout = find_layout(heads[title], flags.columns, "", [], source.wanted)
            has_wanted = set(map(fold, source.wanted)) <= set(map(fold, layout.columns.values()))
        # A cover or a page of notes has no rows of several cells.
        rows = sum(sum(map(bool, record.cells)) > 1 for record in heads[title])
        return has_wanted and bool(source.wanted), min(rows, 10)

    return max(heads, key=rank)
