"""Finds the header of a text file or a sheet, and tidies the rows below it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tuneyard.data.cells import BLANK_WORDS, BLANKS
from tuneyard.data.dates import looks_like_date
from tuneyard.data.names import fold
from tuneyard.data.numbers import looks_like_number
from tuneyard.data.reading.source import CELL_CHARACTERS, COLUMNS, rows_note
from tuneyard.errors import InputError

HEAD_ROWS = 300
_EMPTY, _FOOTNOTE = "skipped as empty", "skipped as a note below the table"


class Record(NamedTuple):
    line: int
    cells: list[str]
    """A blank line has none."""
    span: int = 1
    """How many lines it takes."""


@dataclass(frozen=True)
class Layout:
    columns: dict[int, str]
    """Names by position. A position without a name or any value is not here."""
    width: int
    """The usual number of cells in a row."""
    header: list[str] | None
    """As written, so that it is known when it comes again."""
    start: int
    """The first line of the data."""


def find_layout(
    head: list[Record],
    given: list[str] | None,
    where: str,
    notes: list[str],
    wanted: Sequence[str] = (),
) -> Layout:
    """`where` is "train.csv line" or "sales.xlsx row"; `given` is --columns.

    The `wanted` columns settle which of two header rows has the names.
    """
    rows = [record for record in head if "".join(record.cells).strip()]
    if not rows:
        raise InputError(f"{where.rpartition(' ')[0]} is empty.")
    skipped = _count_titles(rows, headed=not given)
    if not given and (two := _two_row_header(rows, skipped, wanted)):
        skipped, joined = two
        notes.append(f"{where} {joined.line} and the next were read as one header.")
        rows = [*rows[:skipped], joined, *rows[skipped + 2 :]]
    if skipped:
        title = " ".join(" ".join(rows[0].cells).split())[:60]
        notes.append(
            rows_note(f"{where} {rows[0].line}", skipped, f'skipped as a title ("{title}")')
        )
    first, *body = rows[skipped:]
    if len(first.cells) > COLUMNS:
        raise too_wide(f"{where} {first.line}", len(first.cells))
    body = [row for row in body if row.cells != first.cells]
    width = Counter(len(row.cells) for row in [first, *body]).most_common(1)[0][0]
    used = [at for at in range(len(first.cells)) if _is_used(at, [first, *body])]
    after = first.line + first.span
    if not given:
        if clue := _sign_of_data(first, body):
            raise InputError(
                f'{where} {first.line} looks like data, not a header ("{clue[:40]}"). Name the '
                f"{len(used)} columns with --columns A,B,... or, if it is split wrongly, set --sep."
            )
        names = unique_names([first.cells[at] for at in used], f"{where} {first.line}", notes)
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    if len(given) == len(first.cells):
        used = list(range(len(given)))
    if len(given) != len(used):
        raise InputError(
            f"--columns names {len(given)} columns, but {where} {first.line} has {len(used)}. "
            "Name them all or, if it is split wrongly, set --sep."
        )
    columns = dict(zip(used, unique_names(given, "--columns", notes), strict=True))
    written = [first.cells[at] for at in used]
    if sorted(map(fold, written)) == sorted(map(fold, given)):
        spelled = {fold(name): name for name in given}
        names = unique_names([spelled[fold(cell)] for cell in written], "--columns", [])
        return Layout(dict(zip(used, names, strict=True)), width, first.cells, after)
    valued = _valued_columns(first, body)
    if valued and not any(_is_value(first.cells[at]) or _is_gap(first.cells[at]) for at in valued):
        notes.append(f"{where} {first.line} is a header. The names of --columns replace it.")
        return Layout(columns, width, first.cells, after)
    return Layout(columns, width, None, first.line if skipped else head[0].line)


def _filled(record: Record) -> list[int]:
    return [at for at, cell in enumerate(record.cells) if cell.strip()]


def _is_used(at: int, rows: list[Record]) -> bool:
    return any(row.cells[at].strip() for row in rows if at < len(row.cells))


def _two_row_header(
    rows: list[Record], first: int, wanted: Sequence[str]
) -> tuple[int, Record] | None:
    """The position and the names of a header that takes two rows, in or above row `first`."""
    names = set(map(fold, wanted))
    if not names <= set(map(fold, rows[first].cells)):
        for at in range(max(first - 1, 0), min(first + 1, len(rows) - 2)):
            upper, lower, *body = rows[at:]
            # Without numbers below, this may be a legend whose first entry is the wanted name.
            is_header = at < first or bool(_valued_columns(lower, body))
            is_header = is_header and not any(map(_is_value, lower.cells))
            if is_header and names <= set(map(fold, _joined(upper, lower).cells)):
                return at, _joined(upper, lower)
    if len(rows) < first + 4 or any(map(_is_value, rows[first + 1].cells)):
        return None
    upper, lower, *body = rows[first:]
    valued = _valued_columns(lower, body)
    if lower.cells == upper.cells or sum(not _is_gap(lower.cells[at]) for at in valued) < 2:
        return None
    # Now `lower` has words above numbers. So has the data row "Bob, absent, absent".
    if len(set(upper.cells)) < len(upper.cells) or "" in upper.cells[1:]:
        joined = _joined(upper, lower)
        return (first, joined) if names <= set(map(fold, joined.cells)) else None
    others = [cell.strip() for at, cell in enumerate(lower.cells) if at not in valued]
    is_units = all(_is_gap(cell) or cell[0] in "([" for cell in others)
    return (first, _joined(upper, lower._replace(cells=[]))) if is_units else None


def _joined(upper: Record, lower: Record) -> Record:
    """The lower names. The upper row fills their gaps, and tells apart those that repeat."""
    counts, group, names = Counter(lower.cells), "", []
    for above, below in zip_longest(upper.cells, lower.cells, fillvalue=""):
        group = above.strip() or group  # A merged cell has its text in its first column only.
        names.append(
            above if not below.strip() else below if counts[below] == 1 else f"{group} {below}"
        )
    return Record(upper.line, names, lower.line + lower.span - upper.line)


def _count_titles(rows: list[Record], headed: bool) -> int:
    """How many rows come before the table: titles, comments and lines such as "Date:, today"."""
    lower = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in lower).most_common(1)[0][0]
    full = max(sum(map(bool, map(str.strip, r.cells))) for r in rows if len(r.cells) == width)
    for count, (row, following) in enumerate(zip(rows, rows[1:], strict=False)):
        filled, narrow = _filled(row), len(row.cells) < width
        apart = following.line > row.line + row.span
        if row.cells[0].startswith(("# ", "sep=")) and (len(row.cells) != width or apart):
            continue
        if not headed:
            is_title = narrow and len(filled) == 1 and full > 1
            is_title = is_title or (apart and len(filled) <= full / 2)
        elif len(filled) >= full:
            is_title = apart and len(row.cells) != width
        else:
            # pandas writes its index under an empty name.
            indexed = filled == list(range(1, full))
            is_title = not indexed and (len(filled) <= full / 2 or apart)
        if not is_title:
            return count
    return len(rows) - 1


def _is_value(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_date(cell)


def _is_gap(cell: str) -> bool:
    return fold(cell) in BLANKS or fold(cell) in BLANK_WORDS


def _is_valued(body: list[Record], at: int) -> bool:
    """Whether this column holds numbers or dates."""
    cells = [row.cells[at] for row in body[:50] if at < len(row.cells)]
    cells = [cell for cell in cells if not _is_gap(cell)]
    return sum(map(_is_value, cells)) > 0.8 * len(cells)


def _valued_columns(first: Record, body: list[Record]) -> list[int]:
    return [at for at in range(len(first.cells)) if _is_valued(body, at)]


def _sign_of_data(first: Record, body: list[Record]) -> str | None:
    """A cell that shows the first row to be data like the rest."""
    above = []
    for at, cell in enumerate(first.cells):
        if not _is_gap(cell) and (not body or _is_valued(body, at)):
            if not _is_value(cell):
                return None
            above.append(cell.strip())
    if above:
        return None if _counts_up(above) else above[0]
    for at in _filled(first):
        cell = first.cells[at]
        again = sum(row.cells[at : at + 1] == [cell] for row in body)
        if again > 1 or len(cell.split()) > 20:
            return cell.strip()
    return None


def begins_with_data(rows: list[Record]) -> bool:
    """Whether the first of these rows is no header. Neither is a lone row with a number."""
    first, *body = rows
    return bool(_sign_of_data(first, body)) if body else any(map(_is_value, first.cells))


def _counts_up(cells: list[str]) -> bool:
    """Names such as 0, 1, 2, as pandas writes them, or a run of years."""
    if len(cells) < 3 or not (cells[0] == "0" or (len(cells[0]) == 4 and cells[0].isdecimal())):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def unique_names(written: Sequence[object], where: str, notes: list[str]) -> list[str]:
    """Column names without padding. One that is empty or taken gets a number."""
    if len(written) > COLUMNS:
        raise too_wide(where, len(written))
    names: dict[str, None] = {}
    for position, cell in enumerate(written, 1):
        plain = " ".join(str(cell).split()) or f"unnamed_{position}"
        name, number = plain, 1
        while name in names:
            number += 1
            name = f"{plain}_{number}"
        if name != plain:
            notes.append(f'{where}: column {position} is a second "{plain}". It is now "{name}".')
        names[name] = None
    return list(names)


def too_wide(where: str, count: int) -> InputError:
    return InputError(
        f"{where} has {count:,} columns; the limit is {COLUMNS:,}. Keep fewer of them."
    )


class Body:
    """The rows below the header. It fits them to the layout and counts those that it skips."""

    def __init__(
        self, layout: Layout, where: str, ragged: str | None, predicting: bool, blank_rows: bool
    ) -> None:
        """`where` is "train.csv line" or "sales.xlsx row"; `ragged` is the flag.

        When `predicting`, empty rows are set aside for `with_empty_rows`. With `blank_rows`, so
        are blank lines.
        """
        self.layout, self.where, self.ragged = layout, where, ragged
        self.predicting, self.blank_rows = predicting, blank_rows
        self._empty: list[int] = []
        """The lines of the empty rows that are set aside."""
        self._end = 0
        """The line of the last row that was written out, as `,,` is and a blank line is not."""
        self.needed = max(layout.columns) + 1
        self.width = max(self.needed, len(layout.header or ()))
        self._events: dict[str, tuple[int, int]] = {}
        self.footnotes: list[Record] = []
        """Lone cells that are footnotes if the file ends before another row."""

    def count(self, event: str, lines: Sequence[int] | np.ndarray) -> None:
        if len(lines):
            first, total = self._events.get(event, (int(lines[0]), 0))
            self._events[event] = min(first, int(lines[0])), total + len(lines)

    def notes(self) -> list[str]:
        """What was counted. Call it at the end of the file."""
        self.count(_FOOTNOTE, [row.line for row in self.footnotes])
        return [
            rows_note(f"{self.where} {first}", total, event)
            for event, (first, total) in self._events.items()
        ]

    def square(self, records: list[Record]) -> tuple[list[pa.Array], np.ndarray]:
        """The columns and line numbers of records that may have any number of cells."""
        rows, lines = [], []
        for record in records:
            cells: list[str] | None = record.cells
            if len(record.cells) != self.width or self.footnotes:
                cells = self._fit(record)
            if cells is not None:
                rows.append(cells)
                lines.append(record.line)
        columns = zip(*rows, strict=True) if rows else [()] * self.width
        return [pa.array(cells, pa.string()) for cells in columns], np.array(lines, dtype=np.int64)

    def _fit(self, record: Record) -> list[str] | None:
        cells = record.cells
        if not "".join(cells).strip():
            if len(cells) > 1 and not self.footnotes:
                return [""] * self.width
            if self.predicting and self.blank_rows:
                self._empty.append(record.line)
            else:
                self.count(_EMPTY, [record.line])
            return None
        if not self.needed <= len(cells) or "".join(cells[self.width :]).strip():
            if cells[0].startswith(("#", "```")):
                self.count("skipped as a comment", [record.line])
            elif len(cells) == 1 and not self.ragged and self._may_be_footnote(record):
                self.footnotes.append(record)
            else:
                return self._ragged(record)
            return None
        if self.footnotes:
            self._ragged(self.footnotes[0])
        return (cells + [""] * self.width)[: self.width]

    def _may_be_footnote(self, record: Record) -> bool:
        return len(self.footnotes) < 10 and self.needed > 2 and " " in record.cells[0].strip()

    def _ragged(self, record: Record) -> list[str] | None:
        short = len(record.cells) < self.needed
        if self.ragged == "skip":
            self.count("skipped for the wrong number of cells", [record.line])
            return None
        if self.ragged == "pad" and short:
            self.count("padded with missing values", [record.line])
            return record.cells + [""] * (self.width - len(record.cells))
        fix = "--ragged pad to fill such rows with missing values, or " if short else ""
        if len(record.cells) == self.layout.width > self.width:
            raise InputError(
                f"{self.where} {record.line} has {len(record.cells)} cells, as most rows have, and "
                f"the header has {self.width}. Name every column in it, row names too. If the "
                "file is split wrongly, set --sep."
            )
        raise InputError(
            f"{self.where} {record.line} has {len(record.cells)} cells, not {self.width}. "
            f"Correct it, or add {fix}--ragged skip to leave such rows out. "
            "If the file is split wrongly, set --sep."
        )

    def tidy(self, columns: list[pa.Array], lines: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        """The named columns without empty rows and repeated headers, and their line numbers."""
        self._check_lengths(columns, lines)
        keep = np.ones(len(lines), dtype=bool)
        keep[empty := self._rows_like([""] * self.width, columns)] = False
        if self.predicting:
            self._empty += lines[empty].tolist()
            self._end = lines.max(initial=self._end)
        else:
            self.count(_EMPTY, lines[empty])
        # In a file of one column, a row may well hold the word that names the column.
        if self.layout.header and not (self.predicting and self.width == 1):
            keep[again := self._rows_like(self.layout.header, columns)] = False
            self.count("skipped as a repeated header", lines[again])
        for at in set(range(len(columns))) - set(self.layout.columns):
            filled = np.asarray(pc.not_equal(pc.utf8_trim_whitespace(columns[at]), ""))
            self.count(f"left out a value in column {at + 1}, which has no name", lines[filled])
        table = pa.table({name: columns[at] for at, name in self.layout.columns.items()})
        return (table if keep.all() else table.filter(keep)).to_pandas(), lines[keep]

    def without_footer(
        self, frame: pd.DataFrame, lines: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Drops a spreadsheet's last rows if they are notes that an empty row sets apart."""
        end = len(frame)
        for at in range(len(frame) - 1, max(len(frame) - 6, 1), -1):
            filled = [cell.strip() for cell in frame.iloc[at] if cell.strip()]
            if len(filled) != 1 or frame.shape[1] <= 2 or " " not in filled[0]:
                break
            if self.predicting and _may_be_row(frame, at):
                break
            if lines[at] > lines[at - 1] + 1:
                end = at
        self.count(_FOOTNOTE, lines[end:])
        if end < len(frame) or self.footnotes:  # The empty rows above a note only set it apart.
            self._end = lines[:end].max(initial=0)
        return frame.iloc[:end], lines[:end]

    def with_empty_rows(
        self, frame: pd.DataFrame, lines: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Puts back the empty rows that were set aside. Blank lines wait for a row below them."""
        empty = np.array(self._empty, dtype=np.int64)
        if not (due := empty <= self._end).any():
            return frame, lines
        self._empty, every = empty[~due].tolist(), np.union1d(lines, empty[due])
        texts = dict.fromkeys(frame.columns[frame.dtypes == "str"], "")
        return frame.set_axis(lines).reindex(every).fillna(texts), every

    def _rows_like(self, cells: list[str], columns: list[pa.Array]) -> np.ndarray:
        rows = np.arange(len(columns[0]))
        for at in self.layout.columns:
            if not len(rows):
                break
            texts = pc.utf8_trim_whitespace(columns[at].take(rows))
            rows = rows[np.asarray(pc.equal(texts, cells[at].strip()))]
        return rows

    def _check_lengths(self, columns: list[pa.Array], lines: np.ndarray) -> None:
        for column in columns:
            if column.nbytes > CELL_CHARACTERS:
                long = np.asarray(pc.utf8_length(column)) > CELL_CHARACTERS
                if long.any():
                    raise too_long(f"{self.where} {lines[long.argmax()]}")


def _may_be_row(frame: pd.DataFrame, at: int) -> bool:
    """Whether a row with one cell may be data. Words below a first column of numbers are not."""
    above = frame.iloc[max(at - 50, 0) : at].to_numpy().tolist()
    cells = [first for first, *rest in above if "".join(rest).strip() and not _is_gap(first)]
    cell = str(frame.iloc[at, 0])
    return _is_gap(cell) or _is_value(cell) or not (cells and all(map(_is_value, cells)))


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} has a cell longer than the limit of {CELL_CHARACTERS:,} characters. "
        "Shorten it, or look for a quote that is never closed."
    )
