"""Numbers as people write them: decimal marks, groups, currencies, percentages and durations."""

import decimal
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_numeric_dtype

from tuneyard.data.cells import (
    TEXT,
    Decimal,
    any_match,
    as_text,
    cast_plain,
    cast_texts,
    full_match,
    is_missing,
)

Clock = Literal["hours", "minutes"]
"""What the 13 of 13:00 counts."""

_SPACES = " \u00a0\u202f\u2009"
_SIGN = "[$¢-¥֏؋৳฿៛₠-⃀﷼￠￡￥￦]"
_CODES = (
    "AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTC BTN "
    "BWP BYN BZD CAD CDF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB FJD FKP GEL GHS "
    "GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF "
    "KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN "
    "MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RMB RON RSD RUB RWF SAR "
    "SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH "
    "UGX UYU UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG Ft lei TL KSh Fr R"
).replace(" ", "|")
"""ISO 4217 and short names. They need a space before a number, or PEN001 would be an amount."""
_UNIT = (
    rf"%|[A-Z]{{0,3}}{_SIGN}|USD|EUR|GBP|CHF|S/\.?|RM|(?:[Kk]r|Rs|Rp|zł|Kč|руб|грн|лв)\.?|[円元원đ]"
)
_BEFORE = rf"(?:{_UNIT}|(?:{_CODES})\.?[{_SPACES}])[{_SPACES}]*"
_AFTER = rf"[{_SPACES}]*(?:{_UNIT}|[{_SPACES}](?:{_CODES})\.?)"
_LETTERS = rf"(?i:{_CODES}|USD|EUR|GBP|CHF|RM|Rs|Rp|kr)"
_CENTS = rf"(?:0|[1-9][0-9.,'’{_SPACES}]*)[.,][0-9]{{2}}"
_PRICE = rf"{_LETTERS} ?{_CENTS}|{_CENTS} ?{_LETTERS}"
"""With two decimals, a currency needs no space and may be in any case."""
_SAME_UNIT = {"USD": "$", "EUR": "€", "GBP": "£"}
_AMOUNT = r"[0-9]+(?:\.[0-9]+|,[0-9]{1,2})?"
_TIME_UNIT = "(?i:weeks?|days?|hours?|hrs?|minutes?|mins?|seconds?|secs?)|ms|[wdhms]"
SURE_AMOUNT = (
    rf"{_SIGN}|[円元원]|[0-9][.,'’{_SPACES}][0-9]|[0-9][^0-9]+[0-9]+[^0-9]"
    "|[0-9] ?(?i:week|day|hour|hr|min|sec|ms)"
)
"""What codes such as RM101, 20s and 16:10 lack: a sign, decimals, several parts or a word."""
_CLOCK = r"[0-9]+:[0-5][0-9](?::[0-5][0-9])?(?:[.,][0-9]+)?"
DURATION = (
    rf"-?(?:(?:{_AMOUNT} ?(?:{_TIME_UNIT}),? ?)+(?:\+?{_CLOCK})?|{_CLOCK})"
    rf"|P(?:[0-9]+[WD])?T(?:{_AMOUNT}[HMS])+|P[0-9]+D"
)
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_INFINITE = "[-+]?(?i:inf|infinity)"
_LARGEST = 1e307
"""Programs write 1.8e308 for infinity or for no data, and it would overflow a mean."""
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_LOOSE = re.compile(
    rf"[-+−–(]?(?:{_BEFORE})?[-+−(]?[.,]?[0-9][-+–0-9.,'’eE{_SPACES}]*(?:{_AFTER})?[-)]?"
    rf"|[-+−–(]?(?:{_PRICE})[-)]?"
)
_PROVES_POINT = r"^ ?-?[0-9]*\.(?:[0-9]{1,2}|[0-9]{4,})$|^ ?-?0\."
_NOT_PLAIN = "[^-+0-9.,eE ]"


class TypedNumber(str):
    """A number of JSON or a sheet in a column that also has text. Its point is a decimal one."""


def typed_numbers(cells: pd.Series) -> np.ndarray:
    """A mask of the cells that hold a number itself, in a column that may also hold text."""
    if cells.dtype != object and not isinstance(cells.dtype, pd.CategoricalDtype):
        return np.zeros(len(cells), dtype=bool)
    kinds = (TypedNumber, float, np.floating, decimal.Decimal)
    return np.array([isinstance(cell, kinds) for cell in cells], dtype=bool)


def written(cells: pd.Series) -> pd.Series:
    """The cells with their typed numbers emptied, as those have no spelling to go by."""
    return as_text(cells).mask(typed, "") if (typed := typed_numbers(cells)).any() else cells


def looks_like_number(text: str) -> bool:
    """A quick and lenient test, for telling a header from data."""
    return bool(_LOOSE.fullmatch(text.strip()))


def parse_numbers(
    cells: pd.Series,
    decimal: Decimal = "point",
    na_values: tuple[str, ...] = (),
    clock: Clock | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The float64 values, NaN where there is none, and a mask of the cells that are no numbers."""
    if is_numeric_dtype(cells):
        values = cells.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
        unread = np.zeros(len(values), dtype=bool)
    elif decimal == "point" and (plain := plain_numbers(cells)) is not None:
        values, unread = plain, np.zeros(len(plain), dtype=bool)
    else:
        texts = as_text(cells)
        missing = is_missing(texts, na_values)
        values = _parse(texts.mask(missing), decimal, clock)
        if (typed := typed_numbers(cells) & ~missing.to_numpy()).any():
            values = np.where(typed, _parse(texts.where(typed), "point"), values)
        unread = np.isnan(values) & ~missing.to_numpy()
    sentinels = [float(word) for word in na_values if re.fullmatch(_PLAIN, word)]
    values[np.isin(values, sentinels)] = np.nan
    values[np.abs(values) > _LARGEST] *= np.inf
    return values, unread


def plain_numbers(cells: pd.Series) -> np.ndarray | None:
    """The fast path: the values if every cell is a number as a program writes it, or a gap."""
    return cast_plain(cells, pa.float64())


def are_plain_decimals(cells: pd.Series, values: np.ndarray) -> bool:
    """Whether `plain_numbers` are finite and prove a decimal point, so that nothing is in doubt."""
    return not (np.abs(values) > _LARGEST).any() and any_match(cells, _PROVES_POINT)


def _parse(texts: pd.Series, decimal: Decimal, clock: Clock | None = None) -> np.ndarray:
    if decimal == "point" and (plain := plain_numbers(texts)) is not None:
        return plain
    mark, group = _MARKS[decimal]
    if texts.str.contains("[０-９]").any():
        texts = texts.str.normalize("NFKC")
    seconds, percent = _durations(texts, clock), texts.str.contains("%", regex=False).to_numpy()
    if any_match(texts, _NOT_PLAIN):
        if any_match(texts, _PRICE):
            texts = texts.str.replace(rf"^([-+−–(]?){_LETTERS} ?([0-9])", r"\1\2", regex=True)
            texts = texts.str.replace(rf"([0-9]) ?{_LETTERS}([-)]?)$", r"\1\2", regex=True)
        texts = texts.str.replace(rf"^([-+−–(]?){_BEFORE}", r"\1", regex=True)
        texts = texts.str.replace(rf"{_AFTER}([-)]?)$", r"\1", regex=True)
        texts = texts.str.replace("^[−–]", "-", regex=True)
    texts = texts.str.replace("([0-9][.,])[-–]+$", r"\1", regex=True)  # 100,- is a round 100.
    texts = texts.str.replace(r"^\((.+)\)$|^([^-]+)-$", r"-\1\2", regex=True)
    groups = f"[{group}'’{_SPACES}]"
    # Groups of two are Indian: 12,34,567.
    grouped = (
        f"[-+]?[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{2,3}})*{groups}[0-9]{{3}}(?:[{mark}][0-9]*)?"
    )
    texts = texts.mask(full_match(texts, grouped), texts.str.replace(groups, "", regex=True))
    if decimal == "comma":
        has_point = texts.str.contains(".", regex=False, na=False)
        texts = texts.mask(has_point).str.replace(",", ".", regex=False)
    readable = texts.where(full_match(texts, f"{_PLAIN}|{_INFINITE}"))
    values = cast_texts(pa.array(readable), pa.float64())
    return np.where(np.isnan(values), seconds, np.where(percent, values / 100, values))


def _durations(texts: pd.Series, clock: Clock | None) -> np.ndarray:
    """Seconds, or NaN. A `clock` is that of a training column of durations."""
    seconds, found = np.full(len(texts), np.nan), are_durations(texts)
    if found.any() and not clock and not any_match(texts[found], "[:hH]|[0-9] ?(?i:s|min)"):
        # Except beside hours or seconds, 5m may be months, metres or millions.
        found = found & ~texts.str.contains("[0-9] ?m(?:$|[^s])").to_numpy()
    if found.any():
        texts = texts[found].str.replace("([0-9]),([0-9])", r"\1.\2", regex=True)
        if (clock or shown_clock(texts)) == "hours":
            texts = texts.str.replace("^(-?[0-9]+:[0-9]+)$", r"\1:00", regex=True)
        for sign in ("", "-"):
            texts = texts.str.replace(f"^{sign}([0-9]+:[0-9.]+)$", rf"{sign}0:\1", regex=True)
        texts = texts.str.replace("(?i)(hr|min|sec)s", r"\1", regex=True)
        texts = texts.str.replace("(?i)w(?:eeks?)?", "W", regex=True)
        texts = texts.str.replace("([0-9] ?)d($|[^a])", r"\1D\2", regex=True)
        seconds[found] = pd.to_timedelta(texts, errors="coerce").dt.total_seconds()
    return seconds


def shown_clock(cells: pd.Series) -> Clock | None:
    """13:00 is hours and minutes, except beside 24:00 or 1:23.4. None if there is no duration."""
    if not (found := are_durations(cells)).any():
        return None
    minutes = "^-?(?:0*(?:2[4-9]|[3-9][0-9]|[1-9][0-9]{2,}):[0-9]+|[0-9]+:[0-9]+[.,][0-9]+)$"
    return "minutes" if any_match(as_text(cells[found]), minutes) else "hours"


def are_durations(cells: pd.Series) -> np.ndarray:
    if is_numeric_dtype(cells) or not any_match(cells, "[:a-zA-Z]"):
        return np.zeros(len(cells), dtype=bool)
    return full_match(as_text(cells), DURATION).to_numpy()


def shown_decimal(cells: pd.Series) -> Decimal | None:
    """The decimal mark that these cells prove: 1,5 does and 1,500 does not."""
    if is_numeric_dtype(cells) or not any_match(cells := written(cells), "[.,]"):
        return None
    if not any_match(cells, ",") and any_match(cells, _PROVES_POINT):
        return "point"
    marked = cells[cells.astype(TEXT).str.contains("[.,]", na=False).to_numpy()]
    marked = as_text(marked.drop_duplicates())
    point, comma = (int(np.isfinite(_parse(marked, mark)).sum()) for mark in _MARKS)
    return None if point == comma else "point" if point > comma else "comma"


def common_decimal(shown: Iterable[Decimal | None]) -> Decimal | None:
    """The mark of the columns that prove one, if they agree."""
    marks = {mark for mark in shown if mark}
    return marks.pop() if len(marks) == 1 else None


def ambiguous_number(cells: pd.Series) -> int | None:
    """The position of the first cell such as 1,234, whose value depends on the decimal mark."""
    if is_numeric_dtype(cells) or not any_match(cells := written(cells), "[.,]"):
        return None
    found = np.flatnonzero(
        cells.astype(TEXT).str.contains("^[^:]*[1-9][0-9]{0,2}[.,][0-9]{3}", na=False)
    )
    return int(found[0]) if len(found) else None


def units(cells: pd.Series, values: np.ndarray) -> dict[str, int]:
    """Where each unit first comes, among the cells that were read as these `values`.

    A duration has the unit "seconds". A bare number counts, as "", only beside durations and
    percentages: 5 beside $5 is plain enough.
    """
    if is_numeric_dtype(cells) or not any_match(cells, _NOT_PLAIN):
        return {}
    number = rf"[0-9０-９][eE][-+]?[0-9０-９]|[-+−–－()0-9０-９.,．，'’{_SPACES}]"
    marks = as_text(cells).str.replace(number, "", regex=True).replace(_SAME_UNIT)
    marks = marks.mask(are_durations(cells), "seconds")
    firsts = marks[np.isfinite(values) & ((values != 0) | (marks != ""))].drop_duplicates()
    found = dict(zip(firsts, firsts.index, strict=True))
    if not found.keys() & {"%", "seconds"}:
        found.pop("", None)
    return found
