"""Finds totals, subtotals and averages by their arithmetic, in any language.

One row can equal a sum by chance. So rows count as summaries only if they account for the whole
table: every other row must lie above one of them, or every other row below one.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from tuneyard.data.cells import (
    as_text,
    looks_like_date,
    looks_like_number,
    parse_numbers,
    shown_decimal,
    spread,
)
from tuneyard.data.reading.source import SHEET_ROWS, Table

SKIPPED = "skipped as a total or an average of other rows"

_COLUMNS = 20
"""How many columns are looked at, from each side of a wide table."""
_FEW = 10
"""Among fewer rows, chance explains a match in one column."""
_LONG = 20_000
"""A longer table is searched only if a quick look at its ends finds something."""
_FOOTER = 5
"""The most rows that follow a table: its total, average, median and so on."""


def without_summaries(table: Table) -> Table:
    frame = table.frame
    if not 3 < len(frame) <= SHEET_ROWS:
        return table
    if frame.shape[1] > 2 * _COLUMNS:
        frame = frame.iloc[:, np.r_[:_COLUMNS, -_COLUMNS:0]]
    if len(frame) > _LONG and not _has_an_odd_end(frame):
        return table
    values, content = _as_arrays(frame)
    if not len(values):
        return table
    found = _Scan(values, content).summaries()
    if not found.any():
        found = _Scan(values[:, ::-1], content[:, ::-1]).summaries()[::-1]
    if found.any():
        table.note(np.flatnonzero(found), SKIPPED)
        return table.take(np.flatnonzero(~found))
    last, largest = np.abs(values[:, -1]), np.fmax.reduce(np.abs(values[:, :-1]), axis=1)
    if len(frame) > _FEW and (last > 3 * largest).sum() > np.isfinite(last).sum() / 2:
        doubt = "kept, as it is not the sum of the others. If it is a total, delete it"
        table.note(np.array([len(frame) - 1]), doubt)
    return table


def _as_arrays(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The `values` and `content` that `_Scan` takes."""
    numbers = {name: _numbers(cells) for name, cells in frame.items() if _has_numbers(cells)}
    values = np.array(list(numbers.values())).reshape(-1, len(frame))
    texts = [as_text(cells) for name, cells in frame.items() if name not in numbers]
    levels = [(t != "").to_numpy(np.int8) + t.str.contains("[0-9]").to_numpy() for t in texts]
    return values, np.array([*np.isfinite(values), *levels], dtype=np.int8)


def _has_an_odd_end(frame: pd.DataFrame) -> bool:
    """Whether the first or last row is emptier or larger than the others. It reads a sample."""
    values, content = _as_arrays(frame.iloc[np.linspace(0, len(frame) - 1, 1000).astype(int)])
    sizes, ends = np.nan_to_num(np.abs(values)), [0, -1]
    emptier = content[:, ends] < np.median(content, axis=1, keepdims=True)
    larger = sizes[:, ends] > 2 * np.median(sizes, axis=1, keepdims=True)
    return bool(emptier.any() or (2 * larger.sum(axis=0) > len(values)).any())


def _has_numbers(cells: pd.Series) -> bool:
    if is_numeric_dtype(cells):
        return True
    texts = [text for text in as_text(spread(cells, 50)).tolist() if text]
    return sum(looks_like_number(t) and not looks_like_date(t) for t in texts) > len(texts) / 2


def _numbers(cells: pd.Series) -> np.ndarray:
    values = parse_numbers(cells, shown_decimal(spread(cells)) or "point")[0]
    return np.where(np.isfinite(values), values, np.nan)


def _equal_sums(cells: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Within 0.1%, as a sheet adds up more decimals than it shows."""
    return np.abs(cells - sums) <= 1e-3 * np.abs(cells)


class _Scan:
    """Looks for summaries below their rows, one group of rows at a time."""

    def __init__(self, values: np.ndarray, content: np.ndarray) -> None:
        """Both are [columns, rows]. `content` is 0 for an empty cell, and for text 1, or 2 with
        digits. A row stands out if it has less in some column than all the rows above it."""
        self.values, self.content = values, content
        self.found = np.zeros(values.shape[1], dtype=bool)

    def summaries(self) -> np.ndarray:
        """A mask of the rows."""
        total, start = len(self.found), 0
        starts: list[int] = []
        sums = np.zeros((len(self.values), 0))  # From each of `starts` to here.
        while start < total:
            row = next((r for r in self._candidates(start) if self._summarises(start, r)), None)
            if row is None:
                footer = range(start, total)
                if len(footer) > _FOOTER or not all(self._stands_out(0, r) for r in footer):
                    return np.zeros(total, dtype=bool)
                self.found[start:] = True
                break
            starts.append(start)
            group = np.nansum(self.values[:, start:row], axis=1, keepdims=True)
            sums = np.hstack([sums + group, group])
            self.found[row] = True
            # The next rows may summarise this group again, several groups, or all of them.
            while (row := row + 1) < total:
                likely = _equal_sums(self.values[:, [row]], sums).sum(axis=0).argmax()
                tried = {start, starts[likely]} | ({0} if row >= total - _FOOTER else set())
                if not any(self._summarises(first, row) for first in tried):
                    break
                self.found[row] = True
            start = row
        return self.found

    def _candidates(self, start: int) -> Iterator[int]:
        """The rows that are sums, stand out or end the table. Near ones cost little to find."""
        total, done, size = len(self.found), start, 256
        while done < total:
            end = min(start + size, total)
            cells, content = self.values[:, start:end], self.content[:, start:end]
            summed = _equal_sums(cells[:, 1:], np.nancumsum(cells[:, :-1], axis=1))
            summed &= cells[:, 1:] != 0
            likely = 2 * summed.sum(axis=0) > (np.abs(cells[:, 1:]) > 0).sum(axis=0)
            likely |= (content[:, 1:] < np.minimum.accumulate(content, axis=1)[:, :-1]).any(axis=0)
            rows = np.arange(start + 1, end)
            yield from rows[(likely | (rows >= total - _FOOTER)) & (rows >= done)].tolist()
            done, size = end, size * 16

    def _stands_out(self, start: int, row: int) -> bool:
        above = self.content[:, start:row][:, ~self.found[start:row]]
        return start < row and bool((self.content[:, row] < above.min(axis=1)).any())

    def _summarises(self, start: int, row: int) -> bool:
        """Whether `row` holds the sums or means of the data rows from `start` up to it."""
        stands_out, is_data = self._stands_out(start, row), ~self.found[start:row]
        filled = matches = proofs = 0
        for cell, column in zip(self.values[:, row], self.values[:, start:row], strict=True):
            terms = column[is_data & ~np.isnan(column)]
            if np.isnan(cell) or not len(terms):
                continue
            filled += 1
            is_new = cell not in terms
            if _equal_sums(cell, terms.sum()):
                matches += 1
                is_long = np.count_nonzero(terms) >= _FEW
                proofs += is_new * (2 if is_long else len(terms) > 2 or stands_out)
            elif (unit := _rounding(cell, terms.mean())) is not None:
                matches += 1
                # A coarse mean, such as 3 among ratings, is also an ordinary value.
                proofs += is_new and (stands_out or unit < terms.std() / 100)
        if not stands_out:
            return matches > filled / 2 and proofs >= 2
        if len(self.found) <= _FEW:
            return matches >= filled / 2 and proofs >= 2
        is_copy = is_data.sum() == 1 and matches == filled > 0  # The subtotal of a single row.
        return is_copy or (matches >= filled / 2 and proofs >= 1)


def _rounding(cell: float, mean: float) -> float | None:
    """The place, such as 0.01, to which `mean` is rounded in `cell`, if it is."""
    places = next((n for n in range(9) if round(cell, n) == cell), 9)
    return 10.0**-places if abs(cell - mean) <= 0.501 * 10.0**-places else None
