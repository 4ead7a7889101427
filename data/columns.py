"""Decides whether a column of a file holds numbers, dates or names, and reads it so."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from tuneyard.data import dates, numbers
from tuneyard.data.cells import (
    TEXT,
    DateOrder,
    Decimal,
    Spelling,
    any_match,
    as_text,
    full_match,
    is_missing,
    spread,
)
from tuneyard.data.names import distinct_names, is_filled
from tuneyard.data.numbers import Clock, looks_like_number, parse_numbers, units
from tuneyard.data.reading import Table
from tuneyard.errors import InputError

Kind = Literal["number", "date", "name"]

_FEW_WORDS, _MOST_BANDS = 20, 50
_FEW_CODES = 10
FEW_LEVELS = _FEW_CODES + _FEW_WORDS
_CODE = "^0[0-9]+$"
"""A leading zero marks a code, such as the postcode 02134."""
_PLAIN_UNIT = re.compile("(?:[%$€£¥₹]|USD|EUR|GBP|CHF)*")
"""The units that can only mark an amount. Others, such as the RM of RM101, may mark a code."""


@dataclass(frozen=True)
class Values:
    """A column of numbers, or of dates in seconds, with NaN for the missing."""

    values: np.ndarray
    decimal: Decimal = "point"
    date_order: DateOrder | None = None
    clock: Clock | None = None
    last_year: int | None = None


class ColumnReader:
    """Reads the columns of one table. It refuses what is ambiguous and notes what it assumes."""

    def __init__(
        self, table: Table, na_values: tuple[str, ...] = (), usual: Decimal | None = None
    ) -> None:
        """The `usual` decimal mark serves for a column that shows none."""
        self.table, self._usual = table, usual
        self.said = Spelling.of(table.frame)
        self.na_values = tuple(dict.fromkeys(self.said.na_values + na_values))
        self._parsed: dict[str, np.ndarray] = {}
        """The column that `kind` last read whole, which `numbers` need not read again."""

    def kind(self, column: str) -> Kind:
        cells = self.table.frame[column]
        if is_datetime64_any_dtype(cells):
            return "date"
        if is_bool_dtype(cells) or isinstance(cells.dtype, pd.CategoricalDtype):
            return "name"
        if is_numeric_dtype(cells):
            return "number"
        sample = spread(cells)
        if (plain := numbers.plain_numbers(sample)) is not None and not np.isnan(plain).all():
            self._parsed = {column: plain} if len(sample) == len(cells) else {}
            is_code = (whole := plain == plain.round()).any() and any_match(sample, _CODE)
            if not self._parsed and len(np.unique(plain[whole])) <= _FEW_CODES:
                is_code = is_code or ((whole | np.isnan(plain)).all() and self._has_levels(cells))
            return "name" if is_code else "number"
        few = as_text(spread(sample, 40)).tolist()
        if all(is_filled(text, self.na_values) for text in few) and not likely_kinds(few):
            return "name"
        texts = self._present(sample)
        if len(texts) < 100 and len(sample) < len(cells):
            texts = spread(self._present(cells))
        likely = likely_kinds(spread(texts, 40).tolist())
        if "number" in likely:
            values, no_number = parse_numbers(texts)
            if no_number.any():
                values = np.fmax(values, parse_numbers(texts, "comma")[0])
                no_number &= np.isnan(values)
            if _mostly_read(texts, no_number):
                is_name = any_match(texts, _CODE) or _may_be_codes(texts, values)
                is_name = is_name or (texts.nunique() <= FEW_LEVELS and self._has_levels(cells))
                return "name" if is_name or _are_bands(texts, no_number) else "number"
        if "date" in likely:
            no_date = dates.parse_dates(texts, "mdy")[1]
            if no_date.any():
                no_date &= dates.parse_dates(texts, "dmy")[1]
            if _mostly_read(texts, no_date):
                return "date"
        return "name"

    def _has_levels(self, cells: pd.Series) -> bool:
        """Whether a few whole numbers and a word all recur, as 0, 1 and Other do."""
        codes, spellings = distinct_names(cells)
        if len(spellings) > FEW_LEVELS:
            return False
        texts, counts = pd.Series(spellings, dtype=TEXT), np.bincount(codes)
        values, unread = parse_numbers(texts, na_values=self.na_values)
        levels = np.unique(values[read := np.isfinite(values)])
        few = len(levels) <= min(_FEW_CODES, counts[read].sum() / 5) and not (levels % 1).any()
        words = unread & ~full_match(texts, "[-+]?[0-9.,' ]*[0-9]").to_numpy()
        return bool(few and (words == unread).all() and (counts[words] > 1).any())

    def _present(self, cells: pd.Series) -> pd.Series:
        texts = as_text(cells)
        return texts[~is_missing(texts, self.na_values)]

    def numbers(
        self, column: str, usual: Decimal | None = None, clock: Clock | None = None
    ) -> Values:
        """`clock` and the `usual` decimal mark are the training file's. This one's mark wins."""
        cells, usual = self.table.frame[column], usual or self._usual
        if not (self.na_values or self.said.decimal or self._usual):
            plain = self._parsed[column] if column in self._parsed else numbers.plain_numbers(cells)
            if plain is not None and numbers.are_plain_decimals(cells, plain):
                return Values(plain)
        decimal = self.said.decimal or numbers.shown_decimal(cells)
        if not decimal and (position := numbers.ambiguous_number(cells)) is not None:
            guess: Decimal = "comma" if self.table.separator == ";" else "point"
            text = str(cells.iloc[position]).strip()
            # 1.234 alone is far more often a decimal, even between semicolons.
            decimal = self._decimal or usual or (guess if "," in text else "point")
            if "," in text or decimal == "comma" or guess == "comma":
                value = parse_numbers(cells.iloc[[position]], decimal)[0][0]
                instead = "point" if decimal == "comma" else "comma"
                self.table.notes.append(
                    f'{self.table.where(position)}: "{text}" in "{column}" was read as '
                    f"{value:g}. If that is wrong, add --decimal {instead}."
                )
        decimal = decimal or usual or (self._decimal if self.table.separator != "," else None)
        decimal = decimal or "point"
        values, unread = parse_numbers(cells, decimal, self.na_values, clock)
        self._refuse(column, unread, "number")
        self._note_units(column, values)
        if (infinite := np.isinf(values)).any():
            self.table.notes.append(
                f'{self.table.where(int(infinite.argmax()))}: "{column}" is infinite. '
                f"Such values ({infinite.sum():,}) count as missing."
            )
            values[infinite] = np.nan
        return Values(values, decimal=decimal, clock=clock or numbers.shown_clock(cells))

    def _note_units(self, column: str, values: np.ndarray) -> None:
        cells, notes = self.table.frame[column], self.table.notes
        found = units(cells, values)
        if unit := next((unit for unit in found if not _PLAIN_UNIT.fullmatch(unit)), None):
            at = found[unit]
            read = f'"{cells.iloc[at]}" in "{column}" was read as {values[at]:.10g} {unit}.'
            notes.append(f"{self.table.where(at)}: {read}")
        if len(mixed := list(found.values())[:2]) > 1:
            first, other = (f'"{cells.iloc[at]}" as {values[at]:g}' for at in mixed)
            notes.append(
                f'{self.table.where(mixed[1])}: "{column}" mixes units. It reads {first} and '
                f"{other}. If that is wrong, write them in one unit."
            )

    def dates(
        self,
        column: str,
        usual: DateOrder | None = None,
        last_year: int | Literal["find"] | None = "find",
    ) -> Values:
        """The `usual` order and the `last_year` of two digits are the training file's."""
        cells = self.table.frame[column]
        order = self.said.date_order or dates.shown_order(cells) or usual
        if not order and (ambiguous := dates.ambiguous_dates(cells)).any():
            position = int(ambiguous.argmax())
            raise InputError(
                f'{self.table.where(position)}: "{cells.iloc[position]}" in "{column}" may have '
                "the day or the month first. Add --date_order dmy or --date_order mdy.",
                flag="date_order",
            )
        values, unread = dates.parse_dates(cells, order or "mdy", self.na_values)
        self._refuse(column, unread, "date")
        last_year = dates.shown_last_year(cells, values) if last_year == "find" else last_year
        if last_year:
            values = dates.up_to_year(cells, values, last_year)
            note = f'Two-digit years in "{column}" were read as {last_year - 99} to {last_year}.'
            self.table.notes.append(note)
        elif (doubtful := dates.doubtful_centuries(cells, values)).any():
            at = int(doubtful.argmax())
            self.table.notes.append(
                f'{self.table.where(at)}: "{cells.iloc[at]}" in "{column}" was read as a date in '
                f"{pd.Timestamp(values[at], unit='s').year}. If that is wrong, write years in full."
            )
        return Values(values, date_order=order, last_year=last_year)

    @cached_property
    def _decimal(self) -> Decimal | None:
        """The decimal mark that the table's other numbers show."""
        frame = self.table.frame
        samples = (spread(frame[column]) for column in frame if self.kind(column) == "number")
        return numbers.common_decimal(map(numbers.shown_decimal, samples))

    def _refuse(self, column: str, unread: np.ndarray, kind: str) -> None:
        if not unread.any():
            return
        words = as_text(self.table.frame[column][unread]).unique().tolist()
        found = (
            f'{self.table.where(int(unread.argmax()))}: "{words[0]}" in "{column}" is not a '
            f"{kind}{' as the others are written' if looks_like_number(words[0]) else ''} "
            f"(such cells: {unread.sum():,} of {len(unread):,}). Correct it"
        )
        # The flag splits at commas: to list 1,5 would blank every 1 and every 5.
        if "," in words[0]:
            raise InputError(f"{found}.")
        missing = [*self.said.na_values, *(w for w in words[:_FEW_WORDS] if "," not in w)]
        quoted = ",".join(missing).replace("'", "'\\''")
        raise InputError(
            f"{found} or, if it means a missing value, add --na_values '{quoted}'. "
            "A feature can also be left out with --drop.",
            flag="na_values",
        )


def _may_be_codes(texts: pd.Series, values: np.ndarray) -> bool:
    """Tells a few names such as RM101, or 1 day beside 1 month, from amounts and durations."""
    if texts.nunique() > _FEW_WORDS or all(map(_PLAIN_UNIT.fullmatch, units(texts, values))):
        return False
    return bool(np.isnan(values).any()) or not any_match(texts, numbers.SURE_AMOUNT)


def _are_bands(texts: pd.Series, unread: np.ndarray) -> bool:
    """Whether they are a form's choices, such as <1, 1, 2 and so on up to >20."""
    few = unread.any() and texts.nunique() <= min(_MOST_BANDS, len(texts) / 5)
    return bool(few and full_match(texts[unread], r"[<>≤≥]=? ?[0-9]+|[0-9]+ ?\+").all())


def _mostly_read(texts: pd.Series, unread: np.ndarray) -> bool:
    """Tells numbers with a few stray words from names such as 1, 2, 3 and 4+."""
    if unread.mean() <= 0.05:
        return True
    if texts[unread].nunique() > _FEW_WORDS or unread.mean() >= 0.5:
        return False
    read = texts[~unread]
    return bool(read.nunique() > min(10, len(read) / 2))


def likely_kinds(texts: list[str]) -> set[str]:
    """Whether any of a few cells may be a "number" or a "date". Parsing costs far more."""
    kinds = set()
    for text in {unicodedata.normalize("NFKC", text) for text in texts}:
        if dates.looks_like_date(text) or re.search(dates.EAST_ASIAN_DATE, text):
            kinds.add("date")
        elif looks_like_number(text) or re.fullmatch(numbers.DURATION, text):
            kinds.add("number")
    return kinds
