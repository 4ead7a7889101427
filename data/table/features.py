"""The kinds of input column. Each reads cells into raw values, and turns those into inputs."""

from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from pydantic import BaseModel, Field

from tuneyard.data.cells.dates import parse_dates, shown_order, two_way_dates
from tuneyard.data.cells.kinds import Values
from tuneyard.data.cells.names import name_keys
from tuneyard.data.cells.numbers import parse_numbers, shown_decimal
from tuneyard.data.cells.spelling import DateOrder, Decimal, Spelling, as_text
from tuneyard.data.table.scaling import Scale
from tuneyard.errors import InputError

Cycle = Literal["year", "week", "day"]

_DAY = 86_400
_PERIODS: dict[Cycle, float] = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_ONE_HOT_LEVELS = 20
_EMBEDDED_LEVELS = 50_000
_PANDAS_GAPS = ("", "na", "none")
"""`pandas.read_csv` reads all of these as missing, so a typed frame cannot tell them apart."""


class _Measured(BaseModel):
    """A column on one scale, with an indicator if some of its training values were missing."""

    name: str
    scale: Scale
    has_gaps: bool

    @property
    def n_continuous(self) -> int:
        return 1

    @property
    def n_binary(self) -> int:
        return int(self.has_gaps)

    def continuous(self, raw: np.ndarray, scaling: str) -> list[np.ndarray]:
        return [self.scale.apply(raw, scaling)]

    def binary(self, raw: np.ndarray) -> list[np.ndarray]:
        return [np.isnan(raw)] if self.has_gaps else []

    def _oddities(self, raw: np.ndarray, unread: np.ndarray, kind: str) -> Counter[str]:
        gaps = 0 if self.has_gaps else int((np.isnan(raw) & ~unread).sum())
        counts = {
            f'values of "{self.name}" far outside the training range': self.scale.far_out(raw),
            f'cells of "{self.name}" that are not {kind}, taken as missing': int(unread.sum()),
            f'missing values of "{self.name}", which had none in training': gaps,
        }
        return +Counter(counts)


class Number(_Measured):
    kind: Literal["number"] = "number"
    decimal: Decimal

    @classmethod
    def fit(cls, name: str, column: Values, train: np.ndarray) -> Self:
        values = column.values[train]
        gaps = bool(np.isnan(values).any())
        return cls(name=name, scale=Scale.fit(values), has_gaps=gaps, decimal=column.decimal)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Counter[str]]:
        shown = said.decimal or shown_decimal(cells) or said.seen_decimal
        raw, unread = parse_numbers(cells, shown or self.decimal, said.na_values)
        assumed = Counter[str]()
        if not shown and not is_numeric_dtype(cells):
            mark = "," if self.decimal == "point" else "."
            phrase = f'values of "{self.name}" read as --decimal {self.decimal}, as in training'
            assumed[phrase] = int((as_text(cells).str.contains(mark, regex=False) & ~unread).sum())
        unread |= np.isinf(raw)
        raw[unread] = np.nan
        return raw, self._oddities(raw, unread, "numbers") + assumed


class Date(_Measured):
    """A trend, and the place in each cycle that the training dates move through."""

    kind: Literal["date"] = "date"
    order: DateOrder | None
    cycles: list[Cycle]

    @classmethod
    def fit(cls, name: str, column: Values, train: np.ndarray) -> Self:
        values = column.values[train]
        known = values[~np.isnan(values)]
        cycles = [
            cycle
            for cycle, period in _PERIODS.items()
            if np.ptp(known) > period / 2 and np.ptp(known % period) > 0
        ]
        return cls(
            name=name,
            scale=Scale.fit(values),
            has_gaps=len(known) < len(values),
            order=column.date_order,
            cycles=cycles,
        )

    @property
    def n_continuous(self) -> int:
        return 1 + 2 * len(self.cycles)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Counter[str]]:
        order, assumed = said.date_order or shown_order(cells), Counter[str]()
        if not order and (two_way := two_way_dates(cells)).any():
            if not self.order:
                raise InputError(
                    f'"{cells[two_way].iloc[0]}" in "{self.name}" may have the day or the month '
                    "first. Write dates as 2024-01-31, or add --date_order dmy or --date_order mdy."
                )
            phrase = f'dates of "{self.name}" read as --date_order {self.order}, as in training'
            assumed[phrase] = int(two_way.sum())
        raw, unread = parse_dates(cells, order or self.order or "mdy", said.na_values)
        return raw, self._oddities(raw, unread, "dates") + assumed

    def continuous(self, raw: np.ndarray, scaling: str) -> list[np.ndarray]:
        angles = [2 * np.pi * (raw % _PERIODS[c]) / _PERIODS[c] for c in self.cycles]
        waves = [np.nan_to_num(wave(angle)) for angle in angles for wave in (np.sin, np.cos)]
        return super().continuous(raw, scaling) + waves


class Category(BaseModel):
    """Its raw values are codes: 1 for the first level and so on, and 0 for any other."""

    kind: Literal["category"] = "category"
    name: str
    levels: list[str]
    """The commonest first. The empty one is the missing value."""
    embedded: bool

    @classmethod
    def fit(cls, name: str, codes: np.ndarray, keys: list[str]) -> Self:
        """`codes` are those of the training rows, and index `keys`."""
        seen, first, counts = np.unique(codes, return_index=True, return_counts=True)
        # Ties go by first appearance, so that the order does not depend on spelling.
        order = np.lexsort((first, -counts))
        embedded = len(seen) > _ONE_HOT_LEVELS
        if embedded:
            # Rare levels share code 0, which thereby learns what to make of an unseen one.
            order = order[counts[order] >= (2 if len(codes) < 10_000 else 5)][:_EMBEDDED_LEVELS]
        return cls(name=name, levels=[keys[code] for code in seen[order]], embedded=embedded)

    @property
    def n_continuous(self) -> int:
        return 0

    @property
    def n_binary(self) -> int:
        return 0 if self.embedded else len(self.levels)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Counter[str]]:
        raw = self.recode(*name_keys(cells, said.na_values))
        what = "unseen or rare" if self.embedded else "unseen"
        return raw, +Counter({f'{what} categories in "{self.name}"': int((raw == 0).sum())})

    def recode(self, codes: np.ndarray, keys: list[str]) -> np.ndarray:
        known = {level: code for code, level in enumerate(self.levels, 1)}
        # What pandas makes of a level when it types a column: 007 is 7, and NA is missing.
        for level, code in list(known.items()):
            if level.isdecimal():
                known.setdefault(level.lstrip("0") or "0", code)
            elif level in _PANDAS_GAPS:
                known = dict.fromkeys(_PANDAS_GAPS, code) | known
        return np.array([known.get(key, 0) for key in keys], dtype=np.int32)[codes]

    def continuous(self, raw: np.ndarray, scaling: str) -> list[np.ndarray]:
        return []

    def binary(self, raw: np.ndarray) -> list[np.ndarray]:
        return [raw == code for code in range(1, self.n_binary + 1)]


Feature = Annotated[Number | Date | Category, Field(discriminator="kind")]
