"""Tidies the rows below a header, and keeps count of all that it skips."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tuneyard.data import limits
from tuneyard.data.reading.layout import Layout
from tuneyard.data.reading.records import Record
from tuneyard.errors import InputError

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}


class Body:
    def __init__(self, layout: Layout, where: str, ragged: str | None) -> None:
        """`where` is "train.csv line" or "sales.xlsx row"; `ragged` is the flag."""
        self.layout, self.where, self.ragged = layout, where, ragged
        self.needed = max(layout.columns) + 1
        self.width = max(self.needed, len(layout.header or ()))
        self._events: dict[str, tuple[int, int]] = {}
        self.awaits_end: list[Record] = []
        """Lone cells that are footnotes if the file ends before another row."""

    def count(self, event: str, lines: Sequence[int] | np.ndarray) -> None:
        if len(lines):
            first, total = self._events.get(event, (int(lines[0]), 0))
            self._events[event] = min(first, int(lines[0])), total + len(lines)

    def notes(self) -> list[str]:
        """What was counted. Call it at the end of the file."""
        self.count("skipped as a note below the table", [row.line for row in self.awaits_end])
        return [
            f"{self.where} {first}{f' and {total - 1:,} more' if total > 1 else ''}: {event}."
            for event, (first, total) in self._events.items()
        ]

    def square(self, records: list[Record]) -> tuple[list[pa.Array], np.ndarray]:
        """The columns and line numbers of records that may have any number of cells."""
        rows, lines = [], []
        for record in records:
            cells: list[str] | None = record.cells
            if len(record.cells) != self.width or self.awaits_end:
                cells = self._fit(record)
            if cells is not None:
                rows.append(cells)
                lines.append(record.line)
        columns = zip(*rows, strict=True) if rows else [()] * self.width
        return [pa.array(cells, pa.string()) for cells in columns], np.array(lines, dtype=np.int64)

    def _fit(self, record: Record) -> list[str] | None:
        cells = record.cells
        if not "".join(cells).strip():
            self.count("skipped as empty", [record.line])
            return None
        if not self.needed <= len(cells) or "".join(cells[self.width :]).strip():
            if cells[0].startswith(("#", "```")):
                self.count("skipped as a comment", [record.line])
            elif len(cells) == 1 and not self.ragged and self._set_apart(record):
                self.awaits_end.append(record)
            else:
                return self._ragged(record)
            return None
        if self.awaits_end:
            self._ragged(self.awaits_end[0])
        return (cells + [""] * self.width)[: self.width]

    def _set_apart(self, record: Record) -> bool:
        """Whether a lone cell may be a footnote. It is one if no row of the table follows."""
        return len(self.awaits_end) < 10 and self.needed > 2 and " " in record.cells[0].strip()

    def _ragged(self, record: Record) -> list[str] | None:
        short = len(record.cells) < self.needed
        if self.ragged == "skip":
            self.count("skipped for the wrong number of cells", [record.line])
            return None
        if self.ragged == "pad" and short:
            self.count("padded with missing values", [record.line])
            return record.cells + [""] * (self.width - len(record.cells))
        fix = "--ragged pad to fill such rows with missing values, or " if short else ""
        raise InputError(
            f"{self.where} {record.line} has {len(record.cells)} cells, not {self.width}. "
            f"Correct it, or add {fix}--ragged skip to leave such rows out. "
            "If the file is split wrongly, set --sep."
        )

    def tidy(self, columns: list[pa.Array], lines: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        """The named columns without empty rows and repeated headers, and their line numbers."""
        self._check_lengths(columns, lines)
        keep = np.ones(len(lines), dtype=bool)
        unwanted = {"skipped as empty": [""] * self.width}
        if self.layout.header:
            unwanted["skipped as a repeated header"] = self.layout.header
        for event, cells in unwanted.items():
            found = self._rows_like(cells, columns)
            self.count(event, lines[found])
            keep[found] = False
        for at in set(range(len(columns))) - set(self.layout.columns):
            filled = np.asarray(pc.not_equal(pc.utf8_trim_whitespace(columns[at]), ""))
            self.count(f"left out a value in column {at + 1}, which has no name", lines[filled])
        table = pa.table({name: columns[at] for at, name in self.layout.columns.items()})
        return (table if keep.all() else table.filter(keep)).to_pandas(), lines[keep]

    def without_footer(
        self, frame: pd.DataFrame, lines: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Drops a spreadsheet's last rows if they are its totals, or notes set apart from it."""
        end = len(frame)
        for at in range(len(frame) - 1, max(len(frame) - 6, 1), -1):
            filled = [cell.strip() for cell in frame.iloc[at] if cell.strip()]
            label = filled[0].lower().rstrip(":") if filled else ""
            if label in _TOTALS and self._is_total(frame.iloc[: at + 1]):
                end = at
            elif len(filled) == 1 and frame.shape[1] > 2 and " " in label:
                end = at if lines[at] > lines[at - 1] + 1 else end
            else:
                break
        self.count("skipped as a total or a note below the table", lines[end:])
        return frame.iloc[:end], lines[:end]

    @staticmethod
    def _is_total(frame: pd.DataFrame) -> bool:
        """Whether the last row's label is its own, and not a category of other rows too."""
        column = next(name for name, cell in frame.iloc[-1].items() if cell.strip())
        return bool((frame[column] == frame[column].iloc[-1]).sum() == 1 and frame.shape[1] > 2)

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
            if column.nbytes > limits.CELL_CHARACTERS:
                long = np.asarray(pc.utf8_length(column)) > limits.CELL_CHARACTERS
                if long.any():
                    raise too_long(f"{self.where} {lines[long.argmax()]}")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} has a cell longer than the limit of {limits.CELL_CHARACTERS:,} characters. "
        "Shorten it, or look for a quote that is never closed."
    )
