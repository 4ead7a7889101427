"""Finds totals, subtotals and averages by their arithmetic, in any language.

One row can equal a sum by chance. So rows count as summaries only if long sums prove one of them,
or if they account for the whole table: every other row lies above one, or every other below one.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from tuneyard.data.cells import as_text, spread
from tuneyard.data.dates import looks_like_date
from tuneyard.data.numbers import looks_like_number, parse_numbers, shown_decimal
from tuneyard.data.reading.source import SHEET_ROWS, Table

_COLUMNS = 20
"""How many columns are looked at, from each side of a wide table."""
_FEW = 10
"""Among fewer rows, chance explains a match in one column."""
_LONG = 20_000
"""A longer table is searched only if a quick look at its ends finds something."""
_FOOTER = 6
"""The most rows that follow a table: its total, average, median and so on."""
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}
"""A large last row with such a label is skipped, even if it is not the sum of the others."""
_LIKELY, _PROVED = 1, 2


def without_summaries(table: Table) -> Table:
    frame = table.frame
    if len(frame) <= 3:
        return table
    if frame.shape[1] > 2 * _COLUMNS:
        frame = frame.iloc[:, np.r_[:_COLUMNS, -_COLUMNS:0]]
    if len(frame) > _LONG and not _has_an_odd_end(frame):
        return table
    values, content = _as_arrays(frame)
    if not len(values):
        return table
    order, found = max(_scans(values, content), key=lambda scan: scan[1].sum())
    skipped, doubted = np.sort(order[found]), _rest_of_footer(values[:, order], found)
    table.note(np.sort(order[doubted]), "kept. If it is a part of the footer, delete it")
    last, largest = np.abs(values[:, -1]), np.fmax.reduce(np.abs(values[:, :-1]), axis=1)
    is_large = (last > 3 * largest).sum() > np.isfinite(last).sum() / 2
    if is_large and len(frame) > _FEW and not found.any():
        skipped = np.array([len(frame) - 1])
        label = next(filter(None, as_text(frame.iloc[-1])), "")
        if label.lower().rstrip(":") not in _TOTALS:
            event = "kept, as it is not the sum of the others. If it is a total, delete it"
            table.note(skipped, event)
            return table
    if not len(skipped):
        return table
    table.note(skipped, "skipped as a total or an average of other rows")
    return table.take(np.delete(np.arange(len(frame)), skipped))


def _scans(values: np.ndarray, content: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each order of the rows that may put summaries below their rows, and a mask of them in it."""
    for rows in (np.arange(values.shape[1]), np.arange(values.shape[1])[::-1]):
        # A grand total may stand at the other end than its subtotals.
        leads = (np.nan_to_num(np.abs(values)).argmax(axis=1) == rows[0]).any()
        for order in [rows, np.roll(rows, -1)] if leads else [rows]:
            arrays = values.take(order, axis=1), content.take(order, axis=1)
            found = _Scan(*arrays).summaries()
            if order is rows or found[-1]:
                yield order, found


def _rest_of_footer(values: np.ndarray, found: np.ndarray) -> list[int]:
    """The rows that follow the summaries, and other statistics just above them."""
    total = len(found)
    footer = [row for row in range(max(total - _FOOTER, 1), total) if found[row]]
    if not footer:
        return []
    rest = list(range(footer[-1] + 1, total))
    for row in range(footer[0] - 1, max(total - _FOOTER, _FEW) - 1, -1):
        if not _is_statistic(values[:, row], values[:, :row]):
            break
        rest.append(row)
    return rest


def _is_statistic(cells: np.ndarray, data: np.ndarray) -> bool:
    """Whether each filled cell is its column's count, minimum, maximum, median or deviation."""
    with warnings.catch_warnings(action="ignore"):  # A column may be empty.
        known = [np.isfinite(data).sum(axis=1), *np.nanquantile(data, [0, 0.5, 1], axis=1)]
        is_deviation = np.isclose(cells, np.nanstd(data, axis=1, ddof=1), rtol=0.01)
    is_known = np.isclose(cells, known, rtol=1e-4).any(axis=0) | is_deviation
    return bool((is_known | np.isnan(cells)).all())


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
    # In a table that no sheet holds, a search takes too long to start it for every gap.
    is_emptier = emptier.any() and len(frame) <= SHEET_ROWS
    return bool(is_emptier or (2 * larger.sum(axis=0) > len(values)).any())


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

    def __init__(self, values: np.ndarray, content: np.ndarray, copies: bool = True) -> None:
        """Both are [columns, rows]. `content` is 0 for an empty cell, and for text 1, or 2 with
        digits. A row stands out if it has less in some column than all the rows above it.
        With `copies`, a row that repeats the one above may be the subtotal of a group of one."""
        self.values, self.content, self.copies = values, content, copies
        self.proved = False
        self.found = np.zeros(values.shape[1], dtype=bool)

    def summaries(self) -> np.ndarray:
        """A mask of the rows."""
        sizes = self._groups()
        if self.copies and max(sizes, default=0) == 1:  # Paired rows, such as before and after.
            return _Scan(self.values, self.content, copies=False).summaries()
        total = len(self.found)
        self._past_other_statistics()
        rest = range(np.flatnonzero(self.found).max(initial=-1) + 1, total)
        if len(rest) <= _FOOTER and all(self._stands_out(0, row) for row in rest):
            self.found[rest] = True
        return self.found & (self.proved or self.found[-1])

    def _groups(self) -> list[int]:
        """Finds each group's summaries, up to a group with none. Returns the groups' sizes."""
        total, start = len(self.found), 0
        starts: list[int] = []
        sizes = []
        sums = np.zeros((len(self.values), 0))  # From each of `starts` to here.
        while row := next((r for r in self._candidates(start) if self._summarises(start, r)), 0):
            sizes.append(row - start)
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
        return sizes

    def _past_other_statistics(self) -> None:
        """Finds a summary in the footer that leaves out rows above it, such as a count, too."""
        total = len(self.found)
        for end in range(total - 2, max(total - _FOOTER, _FEW) - 1, -1):
            data = self.values[:, :end][:, ~self.found[:end]]
            sums, counts = np.nansum(data, axis=1), np.isfinite(data).sum(axis=1).clip(1)
            slack = (np.fmax.reduce(data, axis=1) - np.fmin.reduce(data, axis=1)) / 400
            for row in (np.flatnonzero(~self.found[end:]) + end).tolist():
                cells = self.values[:, row]
                near = _equal_sums(cells, sums) | (np.abs(cells - sums / counts) <= slack)
                if near.any() and self._evidence(0, end, row) == _PROVED:
                    # A sum whose range falls short leaves out ordinary rows.
                    others = self.values[:, end:row][:, ~self.found[end:row]].T
                    if all(_is_statistic(other, data) for other in others):
                        self.found[end : row + 1] = self.proved = True

    def _candidates(self, start: int) -> Iterator[int]:
        """The rows that are sums, stand out or end the table. Near ones cost little to find."""
        total, done, size = len(self.found), start, 256
        while done < total:
            end = min(start + size, total)
            cells, content = self.values[:, start:end], self.content[:, start:end]
            summed = _equal_sums(cells[:, 1:], np.nancumsum(cells[:, :-1], axis=1))
            summed &= cells[:, 1:] != 0
            likely = 2 * summed.sum(axis=0) > (np.abs(cells[:, 1:]) > 0).sum(axis=0)
            likely |= summed.sum(axis=0) >= 2
            likely |= (content[:, 1:] < np.minimum.accumulate(content, axis=1)[:, :-1]).any(axis=0)
            rows = np.arange(start + 1, end)
            yield from rows[(likely | (rows >= total - _FOOTER)) & (rows >= done)].tolist()
            done, size = end, size * 16

    def _stands_out(self, start: int, row: int) -> bool:
        above = self.content[:, start:row][:, ~self.found[start:row]]
        return start < row and bool((self.content[:, row] < above.min(axis=1)).any())

    def _summarises(self, start: int, row: int) -> bool:
        """Whether `row` holds the sums or means of the data rows from `start` up to it."""
        evidence = self._evidence(start, row, row)
        self.proved |= evidence == _PROVED
        return evidence >= _LIKELY

    def _evidence(self, start: int, end: int, row: int) -> int:
        """How surely `row` summarises the data rows from `start` to `end`; 0 if it does not."""
        stands_out, is_data = self._stands_out(start, row), ~self.found[start:end]
        filled = matches = proofs = long_sums = fine_means = large = 0
        for cell, column in zip(self.values[:, row], self.values[:, start:end], strict=True):
            terms = column[is_data & ~np.isnan(column)]
            if np.isnan(cell) or not len(terms):
                continue
            filled += 1
            is_new, is_long = cell not in terms, int(np.count_nonzero(terms)) >= _FEW
            if _equal_sums(cell, terms.sum()):
                matches += 1
                # In a series that doubles, each value is about the sum of those before.
                is_new &= not (is_long and _equal_sums(cell, 2 * terms.max()))
                proofs += is_new * (2 if is_long else len(terms) > 2 or stands_out)
                long_sums += is_new and is_long
                large += abs(cell) > 3 * np.abs(terms).max()
            elif (unit := _rounding(cell, terms.mean())) is not None:
                matches += 1
                # A coarse mean, such as 3 among ratings, is also an ordinary value.
                is_fine = is_new and unit < terms.std() / 100
                proofs += is_fine or (is_new and stands_out)
                fine_means += is_fine and is_long
        by_means = fine_means >= 2 and matches > filled / 2 and row >= len(self.found) - _FOOTER
        if long_sums >= 2 or long_sums == large == filled == 1 or by_means:
            return _PROVED
        if not stands_out:
            return matches > filled / 2 and proofs >= 2
        if len(self.found) <= _FEW:
            return matches >= filled / 2 and proofs >= 2
        is_copy = self.copies and is_data.sum() == 1 and matches == filled > 0
        return is_copy or (matches >= filled / 2 and proofs >= 1)


def _rounding(cell: float, mean: float) -> float | None:
    """The place, such as 0.01, to which `mean` is rounded in `cell`, if it is."""
    places = next((n for n in range(9) if round(cell, n) == cell), 9)
    return 10.0**-places if abs(cell - mean) <= 0.501 * 10.0**-places else None
