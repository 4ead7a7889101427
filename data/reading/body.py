"""The rows below the header of a text file or a sheet: ragged and empty ones, and footnotes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tuneyard.data.cells import TEXT, TEXT_TYPES
from tuneyard.data.reading.layout import Layout, Record, is_gap, is_value
from tuneyard.data.reading.limits import CELL_CHARACTERS, too_long
from tuneyard.data.reading.source import rows_note
from tuneyard.errors import InputError

_EMPTY, _FOOTNOTE = "skipped as empty", "skipped as a note below the table"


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
            is_regular = len(record.cells) == self.width and not self.footnotes
            cells = record.cells if is_regular else self._fit(record)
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
                "file is split wrongly, set --sep.",
                flag="sep",
            )
        raise InputError(
            f"{self.where} {record.line} has {len(record.cells)} cells, not {self.width}. "
            f"Correct it, or add {fix}--ragged skip to leave such rows out. "
            "If the file is split wrongly, set --sep.",
            flag="ragged",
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
        kept = table if keep.all() else table.filter(keep)
        return kept.to_pandas(types_mapper=TEXT_TYPES.get), lines[keep]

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
        texts = dict.fromkeys(frame.columns[frame.dtypes == TEXT], "")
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
    cells = [first for first, *rest in above if "".join(rest).strip() and not is_gap(first)]
    cell = str(frame.iloc[at, 0])
    return is_gap(cell) or is_value(cell) or not (cells and all(map(is_value, cells)))
