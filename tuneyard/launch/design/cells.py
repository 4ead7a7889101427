"""Reads the numbers of a design table, whose columns are too short to show how they are spelled."""

import math
from collections.abc import Iterable
from typing import get_args

import pandas as pd

from tuneyard.data.cells.numbers import common_decimal, parse_numbers, shown_decimal
from tuneyard.data.cells.spelling import Decimal, as_text, is_missing
from tuneyard.data.reading import Table
from tuneyard.errors import InputError

_LARGEST_COUNT = 10**9


class NumberCells:
    def __init__(self, table: Table, columns: Iterable[str]) -> None:
        self._table = table
        self._shown = common_decimal(shown_decimal(table.frame[column]) for column in columns)

    def number(self, position: int, column: str) -> float | None:
        """None for an empty cell."""
        text, readings = self._readings(position, column)
        if not text:
            return None
        if not readings:
            raise InputError(
                f'"{text}" is not one number. Correct it; a row takes no list or range.'
            )
        return self._choose(text, readings)

    def count(self, position: int, column: str) -> int:
        text, readings = self._readings(position, column)
        whole = {mark: n for mark, n in readings.items() if n % 1 == 0 and 1 <= n <= _LARGEST_COUNT}
        if not whole:
            found = f'It is "{text}".' if text else "It is empty."
            raise InputError(f"It must be a whole number from 1 to {_LARGEST_COUNT:,}. {found}")
        return int(self._choose(text, whole))

    def _readings(self, position: int, column: str) -> tuple[str, dict[Decimal, float]]:
        """The cell's text, and its value under each decimal mark that gives one."""
        cell: pd.Series = self._table.frame[column].iloc[[position]]
        if is_missing(texts := as_text(cell), ()).iloc[0]:
            return "", {}
        stored = cell.iloc[0]
        # A workbook's own numbers have no spelling, even in a column that holds texts too.
        marks = get_args(Decimal) if isinstance(stored, str) else ("point",)
        values = {mark: float(parse_numbers(texts, mark)[0][0]) for mark in marks}
        return texts.iloc[0], {mark: n for mark, n in values.items() if math.isfinite(n)}

    def _choose(self, text: str, readings: dict[Decimal, float]) -> float:
        values = sorted(set(readings.values()))
        if len(values) == 1:
            return values[0]
        # Between commas, a quoted "10,000" comes from a spreadsheet that groups with commas.
        usual: Decimal | None = "point" if "," in text and self._table.separator == "," else None
        if mark := self._shown or usual:
            return readings[mark]
        low, high = values
        raise InputError(f'"{text}" may be {low:g} or {high:g}. Write it with no separator.')
