"""The kinds of input column, and how the cells of each become inputs."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like, is_numeric_dtype
from pydantic import BaseModel, Field

from tuneyard.data.cells import TEXT, DateOrder, Decimal, Spelling, as_text, is_missing
from tuneyard.data.columns import Values
from tuneyard.data.dates import ambiguous_dates, parse_dates, shown_order, up_to_year
from tuneyard.data.names import TRUTH, distinct_names, label_key, name_keys, yes_no_keys
from tuneyard.data.numbers import Clock, parse_numbers, shown_decimal, written
from tuneyard.errors import InputError

Scaling = Literal["standard", "quantile"]
SCALINGS: tuple[Scaling, ...] = ("standard", "quantile")
NATIVE = "native"
"""In the place of a scaling, for trees: numbers keep their gaps, and a category is one code."""
Oddities = dict[str, np.ndarray]
"""A mask of the rows that have each oddity, such as `unseen categories in "city"`."""

_KNOTS = 256
_CLIP = 8.0


class Scale(BaseModel):
    median: float
    bend: float | None
    """For a skewed column, the distance from the median beyond which it is scaled as by a log."""
    mean: float
    deviation: float
    knots: list[float]
    """Quantiles, from the least training value to the greatest."""
    normal: list[float]
    """The normal score of each knot."""

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        values = np.sort(values[~np.isnan(values)])
        median = float(values[len(values) // 2])
        distances = np.abs(values - median)
        apart = np.sort(distances[distances > 0])  # `np.median` takes several times as long.
        middle = len(apart) // 2
        typical = float((apart[middle] + apart[-1 - middle]) / 2) if len(apart) else 1.0
        centred = (values - median) / (distances.max() or 1)
        z = (centred - centred.mean()) / (centred.std() or 1)
        bend = typical if abs((z * z * z).mean()) > 2 or np.abs(z).max() > _CLIP else None
        bent = _bent(values, median, bend)
        # Dividing by a power of two is exact, and keeps the sums from overflowing.
        unit = 2.0 ** np.frexp(np.abs(bent).max())[1]
        knots = np.unique(values[_quantile_positions(len(values))])
        # Equal values share the middle of their ranks.
        ranks = values.searchsorted(knots, "left") + values.searchsorted(knots, "right")
        return cls(
            median=median,
            bend=bend,
            mean=float((bent / unit).mean() * unit),
            deviation=float((bent / unit).std() * unit) or 1.0,
            knots=knots.tolist(),
            normal=list(map(NormalDist().inv_cdf, (ranks / (2 * len(values))).tolist())),
        )

    def apply(self, values: np.ndarray, scaling: str) -> np.ndarray:
        """A missing value becomes 0, the middle of either scale."""
        if scaling == "quantile":
            scaled = np.interp(values, self.knots, self.normal)
        elif scaling == "standard":
            scaled = (_bent(values, self.median, self.bend) - self.mean) / self.deviation
        else:
            raise ValueError(f'scaling must be "standard" or "quantile", not {scaling!r}')
        return np.where(np.isnan(values), 0, scaled.clip(-_CLIP, _CLIP))

    def far_out(self, values: np.ndarray) -> np.ndarray:
        """Which values lie outside the training range by more than half its width."""
        low, high = self.knots[0], self.knots[-1]
        margin = (high - low) / 2
        return (values < low - margin) | (values > high + margin)


@lru_cache
def _quantile_positions(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, _KNOTS).round().astype(np.intp)


def _bent(values: np.ndarray, median: float, bend: float | None) -> np.ndarray:
    return values - median if bend is None else np.arcsinh((values - median) / bend)


Cycle = Literal["year", "week", "day"]

_DAY = 86_400
_PERIODS: dict[Cycle, float] = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_ONE_HOT_LEVELS = 20
_MOST_LEVELS = 50_000
_MOST_CHARACTERS, _LEAST_REACH = 40_000_000, 40
"""What is read of a text column's training rows in all, with one fold, and at least of each."""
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

    def native(self, raw: np.ndarray) -> list[np.ndarray]:
        return [raw - self.scale.median]  # Near zero, float32 keeps more digits.

    def _oddities(self, raw: np.ndarray, unread: np.ndarray, kind: str) -> Oddities:
        gaps = np.isnan(raw) & ~unread & (not self.has_gaps)
        return {
            f'values of "{self.name}" far outside the training range': self.scale.far_out(raw),
            f'cells of "{self.name}" that are not {kind}, taken as missing': unread,
            f'missing values of "{self.name}", which had none in training': gaps,
        }


class Number(_Measured):
    kind: Literal["number"] = "number"
    decimal: Decimal
    clock: Clock | None = None

    @classmethod
    def fit(cls, name: str, column: Values, train: np.ndarray) -> Self:
        values = column.values[train]
        scale, gaps = Scale.fit(values), bool(np.isnan(values).any())
        return cls(
            name=name, scale=scale, has_gaps=gaps, decimal=column.decimal, clock=column.clock
        )

    def as_digits(self, cells: pd.Series) -> pd.Series:
        """A column that was all 0 and 1 in training takes any spelling of no and yes."""
        if self.scale.knots != [0, 1] or is_numeric_dtype(cells):
            return cells
        codes, texts = distinct_names(cells)
        digits = pd.array([str(TRUTH.get(label_key(text), text)) for text in texts], dtype=TEXT)
        return pd.Series(digits.take(codes), index=cells.index)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Oddities]:
        cells = self.as_digits(cells)
        shown = said.decimal or shown_decimal(cells) or said.seen_decimal
        raw, unread = parse_numbers(cells, shown or self.decimal, said.na_values, self.clock)
        assumed = Oddities()
        if not shown and not is_numeric_dtype(cells):
            mark = "," if self.decimal == "point" else "."
            phrase = f'values of "{self.name}" read as --decimal {self.decimal}, as in training'
            marked = as_text(written(cells)).str.contains(mark, regex=False)
            assumed[phrase] = np.asarray(marked) & ~unread
        unread |= np.isinf(raw)
        raw[unread] = np.nan
        return raw, self._oddities(raw, unread, "numbers") | assumed


class Date(_Measured):
    """A trend, and the place in each cycle that the training dates move through."""

    kind: Literal["date"] = "date"
    order: DateOrder | None
    cycles: list[Cycle]
    last_year: int | None = None
    """The latest year that two digits stand for, if the training dates showed one."""

    @classmethod
    def fit(cls, name: str, column: Values, train: np.ndarray) -> Self:
        values = column.values[train]
        known = values[~np.isnan(values)]
        spanned = [cycle for cycle, period in _PERIODS.items() if np.ptp(known) > period / 2]
        cycles = [cycle for cycle in spanned if np.ptp(known % _PERIODS[cycle]) > 0]
        return cls(
            name=name,
            scale=Scale.fit(values),
            has_gaps=len(known) < len(values),
            order=column.date_order,
            cycles=cycles,
            last_year=column.last_year,
        )

    @property
    def n_continuous(self) -> int:
        return 1 + 2 * len(self.cycles)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Oddities]:
        order, assumed = said.date_order or shown_order(cells), Oddities()
        if not order and (ambiguous := ambiguous_dates(cells)).any():
            if not self.order:
                raise InputError(
                    f'"{cells[ambiguous].iloc[0]}" in "{self.name}" may have the day or the month '
                    "first. Write dates as 2024-01-31, or add --date_order dmy or --date_order mdy."
                )
            phrase = f'dates of "{self.name}" read as --date_order {self.order}, as in training'
            assumed[phrase] = ambiguous
        raw, unread = parse_dates(cells, order or self.order or "mdy", said.na_values)
        raw = up_to_year(cells, raw, self.last_year)
        return raw, self._oddities(raw, unread, "dates") | assumed

    def continuous(self, raw: np.ndarray, scaling: str) -> list[np.ndarray]:
        angles = [2 * np.pi * (raw % _PERIODS[c]) / _PERIODS[c] for c in self.cycles]
        waves = [np.nan_to_num(wave(angle)) for angle in angles for wave in (np.sin, np.cos)]
        return super().continuous(raw, scaling) + waves

    def native(self, raw: np.ndarray) -> list[np.ndarray]:
        return super().native(raw) + [raw % _PERIODS[cycle] for cycle in self.cycles]


class Category(BaseModel):
    """Its raw values are codes: 1 for the first level and so on, and 0 for any other."""

    kind: Literal["category"] = "category"
    name: str
    levels: list[str]
    """The commonest first. The empty one is the missing value."""
    embedded: bool
    rare_share: float | None = None
    """The share of the training rows whose level is rare. Format 1 did not save it."""
    n_rare: int = 0
    """How many of the last levels are too rare for a network, which takes them as unseen."""
    n_continuous: ClassVar[int] = 0

    @classmethod
    def fit(cls, name: str, codes: np.ndarray, keys: list[str], keeps_rare: bool = False) -> Self:
        """`codes` are those of the training rows, and index `keys`."""
        seen, first, counts = np.unique(codes, return_index=True, return_counts=True)
        # Ties go by first appearance, so that the order does not depend on spelling.
        embedded = len(seen) > _ONE_HOT_LEVELS
        if embedded and keeps_rare:  # In a sorted file, that order would tell trees the target.
            first = np.random.RandomState(0).permutation(len(seen))
        order = np.lexsort((first, -counts))[:_MOST_LEVELS]
        # Rare levels share a network's code 0, which thereby learns what to make of an unseen one.
        common = order[counts[order] >= (2 if len(codes) < 10_000 else 5)] if embedded else order
        kept = order if keeps_rare else common
        return cls(
            name=name,
            levels=[keys[code] for code in seen[kept]],
            embedded=embedded,
            rare_share=1 - counts[common].sum() / len(codes),
            n_rare=len(kept) - len(common),
        )

    @property
    def n_common(self) -> int:
        return len(self.levels) - self.n_rare

    @property
    def n_binary(self) -> int:
        return 0 if self.embedded else len(self.levels)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Oddities]:
        raw = self.recode(*name_keys(cells, said.na_values))
        what = "unseen or rare" if self.embedded and not self.n_rare else "unseen"
        return raw, {f'{what} categories in "{self.name}"': raw == 0}

    def recode(self, codes: np.ndarray, keys: list[str]) -> np.ndarray:
        known = {level: code for code, level in enumerate(self.levels, 1)}
        known = {word: known[key] for word, key in yes_no_keys(self.levels).items()} | known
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

    def native(self, raw: np.ndarray) -> list[np.ndarray]:
        return [raw]


class Text(BaseModel):
    """Prose, whose raw values are strings. A model that reads no n-grams gets its length."""

    kind: Literal["text"] = "text"
    name: str
    reach: int
    """How many characters of each text are read."""
    n_continuous: ClassVar[int] = 1
    n_binary: ClassVar[int] = 0

    @classmethod
    def fit(cls, name: str, n_rows: int, folds: int) -> Self:
        return cls(
            name=name, reach=max(_LEAST_REACH, _MOST_CHARACTERS // (n_rows * (1 + folds // 2)))
        )

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Oddities]:
        if cells.dtype == object:
            cells = cells.map(lambda one: " ".join(map(str, one)) if is_list_like(one) else one)
        texts = as_text(cells).str[: self.reach]
        return texts.mask(is_missing(texts, said.na_values), "").to_numpy(dtype=object), {}

    def continuous(self, raw: np.ndarray, scaling: str) -> list[np.ndarray]:
        return [np.log1p(self.native(raw)[0]) / 2 - 2]  # Near 0 for a sentence.

    def binary(self, raw: np.ndarray) -> list[np.ndarray]:
        return []

    def native(self, raw: np.ndarray) -> list[np.ndarray]:
        return [np.fromiter(map(len, raw), float, len(raw))]


class Array(BaseModel):
    """An image or a sequence in each row. It is a model's only input, flat and unscaled."""

    kind: Literal["array"] = "array"
    name: str
    shape: tuple[int, ...]
    n_binary: ClassVar[int] = 0

    @property
    def n_continuous(self) -> int:
        return math.prod(self.shape)

    def read(self, cells: pd.Series, said: Spelling) -> tuple[np.ndarray, Oddities]:
        if other := {np.shape(cell) for cell in cells} - {self.shape}:
            raise InputError(
                f'The rows of "{self.name}" have the shape {other.pop()}, and the model takes '
                f"{self.shape}. Give arrays like those that it was trained on."
            )
        try:
            raw = np.array(cells.tolist(), dtype=np.float32).reshape(len(cells), self.n_continuous)
        except (ValueError, TypeError) as error:
            raise InputError(f'"{self.name}" must hold numbers: {error}.') from None
        if (bad := ~np.isfinite(raw).all(axis=1)).any():
            raise InputError(
                f"{self.name}[{cells.index[bad.argmax()]}] holds NaN or infinity. Fill it in, or "
                "remove the row."
            )
        return raw, {}


Feature = Annotated[Number | Date | Category | Text | Array, Field(discriminator="kind")]


def as_numbers(raw: np.ndarray) -> np.ndarray:
    """Raw values in a form that can be compared and hashed: each text becomes a number."""
    return pd.util.hash_array(raw).astype(np.float64) if raw.dtype == object else raw
