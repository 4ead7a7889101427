"""Cells as people write them: numbers, dates and names, in the spelling of their file."""

import re
import string
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from tuneyard.core.flags import ReadFlags
from tuneyard.errors import InputError, did_you_mean

Decimal = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]
Clock = Literal["hours", "minutes"]
"""What the 13 of 13:00 counts."""

BLANKS = frozenset(
    {"", "?", "-", "--", "---", "–", "—", ".", "n/a", "n.a.", "nan", "null", "<na>", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "(null)", "(blank)"}
)
"""Missing in any column. Spellings are compared in lower case, without padding."""
BLANK_WORDS = frozenset({"na", "nat", "none", "nil", "missing"})
"""Missing among numbers and dates. Among names, they are names: NA is also Namibia."""


@dataclass(frozen=True)
class Spelling:
    """The flags that say how cells are spelled. They travel in `DataFrame.attrs`."""

    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    na_values: tuple[str, ...] = ()
    seen_decimal: Decimal | None = None
    """The decimal mark that the file's other columns prove, if no flag gives one."""

    @staticmethod
    def mark(frame: pd.DataFrame, flags: ReadFlags) -> None:
        said = flags.model_dump(include={"decimal", "date_order", "na_values"}, exclude_none=True)
        frame.attrs = {"spelling": said} if said else {}

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Spelling":
        said = frame.attrs.get("spelling", {})
        words = tuple(word.strip().lower() for word in said.get("na_values", ()))
        return cls(said.get("decimal"), said.get("date_order"), words)


def bytes_as_text(cell: object) -> object:
    """Parquet has bytes for old strings, and for images and shapes. Other cells pass through."""
    if not isinstance(cell, bytes):
        return cell
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()


def as_text(cells: pd.Series) -> pd.Series:
    """Any cells as strings without padding, on a fresh index; a null is empty."""
    return pd.Series(_arrow_text(cells), dtype="str")


def _arrow_text(cells: pd.Series) -> pa.Array:
    texts = pc.utf8_trim_whitespace(_arrow(cells))
    return texts.fill_null("") if texts.null_count else texts


def _arrow(cells: pd.Series) -> pa.Array:
    """A pandas call costs 0.1 ms or more, which adds up in a table of thousands of columns."""
    if cells.dtype == object:
        cells = pd.Series([bytes_as_text(cell) for cell in cells], dtype=object)
    texts = pa.array(
        (cells if isinstance(cells.dtype, pd.StringDtype) else cells.astype("str")).array
    )
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def is_missing(texts: pd.Series, na_values: tuple[str, ...]) -> pd.Series:
    """Which of these texts stand for no number or date."""
    words = pa.array([*BLANKS, *BLANK_WORDS, *na_values])
    found = pc.is_in(pc.utf8_lower(pa.array(texts.array)), words)
    return pd.Series(found.to_numpy(zero_copy_only=False), texts.index)


def spread(cells: pd.Series, count: int = 2000) -> pd.Series:
    """About `count` cells from all over a column, for a quick look."""
    return cells.iloc[::step] if (step := len(cells) // count) > 1 else cells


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
_DURATION = (
    rf"-?(?:(?:{_AMOUNT} ?(?:{_TIME_UNIT}),? ?)+(?:\+?{_CLOCK})?|{_CLOCK})"
    rf"|P(?:[0-9]+[WD])?T(?:{_AMOUNT}[HMS])+|P[0-9]+D"
)
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_INFINITE = "[-+]?(?i:inf|infinity)"
_LARGEST = 1e307
"""Programs write 1.8e308 for infinity or for no data, and it would overflow a mean."""
_PLAIN_GAPS = pa.array(["", "NA", "?"])
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_LOOSE = re.compile(
    rf"[-+−–(]?(?:{_BEFORE})?[-+−(]?[.,]?[0-9][-+–0-9.,'’eE{_SPACES}]*(?:{_AFTER})?[-)]?"
    rf"|[-+−–(]?(?:{_PRICE})[-)]?"
)
_PROVES_POINT = r"^ ?-?[0-9]*\.(?:[0-9]{1,2}|[0-9]{4,})$|^ ?-?0\."
_NOT_PLAIN = "[^-+0-9.,eE ]"


def any_match(cells: pd.Series, pattern: str) -> bool:
    """A fast `cells.str.contains(pattern).any()`."""
    texts = _arrow(cells)
    parts = texts[:20], texts  # If there is a match, one is usually near the top.
    return any(pc.match_substring_regex(part, pattern).true_count for part in parts)


def looks_like_number(text: str) -> bool:
    """A quick and lenient test, for telling a header from data."""
    return bool(_LOOSE.fullmatch(text.strip()))


def likely_kinds(texts: list[str]) -> set[str]:
    """Whether any of a few cells may be a "number" or a "date". Parsing costs far more."""
    kinds = set()
    for text in {unicodedata.normalize("NFKC", text) for text in texts}:
        if looks_like_date(text) or re.search(EAST_ASIAN_DATE, text):
            kinds.add("date")
        elif looks_like_number(text) or re.fullmatch(_DURATION, text):
            kinds.add("number")
    return kinds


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
        unread = np.isnan(values) & ~missing.to_numpy()
    sentinels = [float(word) for word in na_values if re.fullmatch(_PLAIN, word)]
    values[np.isin(values, sentinels)] = np.nan
    values[np.abs(values) > _LARGEST] *= np.inf
    return values, unread


def plain_numbers(cells: pd.Series) -> np.ndarray | None:
    """The fast path: the values if every cell is a number as a program writes it, or a gap."""
    return _plain(cells, pa.float64())


def are_plain_decimals(cells: pd.Series, values: np.ndarray) -> bool:
    """Whether `plain_numbers` are finite and prove a decimal point, so that nothing is in doubt."""
    return not (np.abs(values) > _LARGEST).any() and any_match(cells, _PROVES_POINT)


def _plain(cells: pd.Series, dtype: pa.DataType) -> np.ndarray | None:
    if not isinstance(cells.dtype, pd.StringDtype):
        return None
    texts = _arrow(cells)
    try:
        # A cast goes on to the end after a failure, so a few cells are tried first.
        for part in (texts[:20], texts):
            if (gaps := pc.is_in(part, _PLAIN_GAPS)).true_count:
                part = pc.if_else(gaps, pa.scalar(None, part.type), part)
            values = _cast(part, dtype)
    except pa.ArrowInvalid:
        return None
    return values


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
    texts = texts.mask(texts.str.fullmatch(grouped), texts.str.replace(groups, "", regex=True))
    if decimal == "comma":
        texts = texts.mask(texts.str.contains(".", regex=False)).str.replace(",", ".", regex=False)
    values = _cast(
        pa.array(texts.where(texts.str.fullmatch(f"{_PLAIN}|{_INFINITE}"))), pa.float64()
    )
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
        texts = texts.str.replace(r"^(-?)([0-9]+:[0-9.]+)$", r"\g<1>0:\2", regex=True)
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
    return as_text(cells).str.fullmatch(f"(?:{_DURATION})").to_numpy()


def _cast(texts: pa.Array, dtype: pa.DataType) -> np.ndarray:
    return np.array(pc.cast(texts, dtype).to_numpy(zero_copy_only=False))


def shown_decimal(cells: pd.Series) -> Decimal | None:
    """The decimal mark that these cells prove: 1,5 does and 1,500 does not."""
    if is_numeric_dtype(cells) or not any_match(cells, "[.,]"):
        return None
    if not any_match(cells, ",") and any_match(cells, _PROVES_POINT):
        return "point"
    marked = cells[cells.astype("str").str.contains("[.,]").to_numpy()]
    marked = as_text(marked.drop_duplicates())
    point, comma = (int(np.isfinite(_parse(marked, mark)).sum()) for mark in _MARKS)
    return None if point == comma else "point" if point > comma else "comma"


def common_decimal(shown: Iterable[Decimal | None]) -> Decimal | None:
    """The mark of the columns that prove one, if they agree."""
    marks = {mark for mark in shown if mark}
    return marks.pop() if len(marks) == 1 else None


def ambiguous_number(cells: pd.Series) -> int | None:
    """The position of the first cell such as 1,234, whose value depends on the decimal mark."""
    if is_numeric_dtype(cells) or not any_match(cells, "[.,]"):
        return None
    found = np.flatnonzero(cells.astype("str").str.contains("^[^:]*[1-9][0-9]{0,2}[.,][0-9]{3}"))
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


_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_YEAR_LAST = r"^([0-9]{1,2})[-/.] ?([0-9]{1,2})[-/.] ?([0-9]{4}|[0-9]{2})($|[ T,].*)"
_DATE = "|".join(
    [
        r"^[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}(?:$|[ T,])",
        r"^(?:19|20)[0-9]{2}-(?:0[1-9]|1[0-2])$",
        r"^[0-9]{4} ?[年년] ?[0-9]{1,2} ?[月월] ?[0-9]",
        r"^[0-9]{8}T[0-9]{4}",
        r"^[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.] ?(?:[0-9]{4}|[0-9]{2})(?:$|[ T,])",
        rf"^(?:[A-Za-z]+,? )?[0-9]{{1,2}}[a-z.]{{0,2}}[-/ ]?{_MONTH},?[-/ ]?[0-9]{{2}}",
        rf"^(?:[A-Za-z]+,? )?{_MONTH}[- ](?:[0-9]{{1,2}}[a-z]{{0,2}},?[- ])?[0-9]{{4}}",
    ]
)
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
"""Those of RFC 2822. Other abbreviations each stand for several zones."""
_ERAS = {"令和": 2018, "平成": 1988, "昭和": 1925, "大正": 1911, "民國": 1911, "民国": 1911}
"""The year before each era's first, in Japan and Taiwan."""
EAST_ASIAN_DATE = r"[0-9０-９元] ?[年년]|^[0-9]{4}\. [0-9]"
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("us")
_DOUBTFUL_FROM = pd.Timestamp("2040").timestamp()


def looks_like_date(text: str) -> bool:
    return bool(re.match(_DATE, text.strip()))


def parse_dates(
    cells: pd.Series, order: DateOrder = "mdy", na_values: tuple[str, ...] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970 in UTC, NaN where there is no date, and a mask of the unreadable."""
    if is_datetime64_any_dtype(cells):
        return _seconds(pd.to_datetime(cells, utc=True)), np.zeros(len(cells), dtype=bool)
    if not na_values and (plain := _plain(cells, pa.timestamp("us"))) is not None:
        elapsed = (plain - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        return elapsed, np.zeros(len(cells), dtype=bool)
    codes, distinct = pd.factorize(as_text(cells))
    texts = pd.Series(distinct, dtype="str")
    missing = is_missing(texts, na_values)
    if any_match(texts, EAST_ASIAN_DATE):
        texts = _from_east_asian(texts)
    texts = _year_first(texts.where(texts.str.contains(_DATE) & ~missing), order)
    seconds = _seconds(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    # The rest goes cell by cell. 2024-13-01 is left out, or it would be read as 13 January.
    rest = np.isnan(seconds) & texts.str.contains("[A-Za-z,]").to_numpy()
    if rest.any():
        zoned = texts[rest]
        for zone, offset in _ZONES.items():
            zoned = zoned.str.replace(rf" {zone}$", f" {offset:+03}00", regex=True)
        with warnings.catch_warnings(action="ignore"):
            slow = pd.to_datetime(zoned, format="mixed", utc=True, errors="coerce")
        seconds[rest] = _seconds(slow)
    return seconds[codes], (np.isnan(seconds) & ~missing.to_numpy())[codes]


def _from_east_asian(texts: pd.Series) -> pd.Series:
    """2024年3月5日(火) 午後2時30分 becomes 2024-3-5 2:30 PM, and likewise in Chinese and Korean."""
    texts = texts.str.normalize("NFKC").str.replace("元年", "1年")
    texts = texts.str.replace(
        f"^({'|'.join(_ERAS)}) ?([0-9]+)", lambda era: str(_ERAS[era[1]] + int(era[2])), regex=True
    )
    for pattern, plain in {
        r"\(.\)|.曜日|.요일|星期.|[周週].": " ",
        "^([0-9]{4}) ?[年년] ?([0-9]+) ?[月월]$": r"\1-\2-1",
        r"^([0-9]{4}) ?[年년.] ?([0-9]+) ?[月월.] ?([0-9]+) ?[日일号號.]? *": r"\1-\2-\3 ",
        "([0-9]+)[時时点點시] ?([0-9]+)[分분] ?([0-9]+)[秒초]": r"\1:\2:\3",
        "([0-9]+)[時时点點시] ?([0-9]+)[分분]?": r"\1:\2",
        "([0-9]+)[時时点點시]": r"\1:00",
        "(?:午前|上午|오전) ?(.+)": r"\1 AM",
        "(?:午後|下午|오후) ?(.+)": r"\1 PM",
    }.items():
        texts = texts.str.replace(pattern, plain, regex=True)
    return texts.str.strip()


def _year_first(texts: pd.Series, order: DateOrder) -> pd.Series:
    year_last = texts.str.fullmatch(_YEAR_LAST)
    if not year_last.any():
        return texts
    turned = texts.str.replace(
        _YEAR_LAST, r"\3-\2-\1\4" if order == "dmy" else r"\3-\1-\2\4", regex=True
    )
    turned = turned.str.replace(r"^([0-6][0-9]-)", r"20\1", regex=True)
    return texts.mask(year_last, turned.str.replace(r"^([7-9][0-9]-)", r"19\1", regex=True))


def _seconds(times: pd.Series) -> np.ndarray:
    elapsed = times.dt.as_unit("us") - _EPOCH
    return elapsed.dt.total_seconds().to_numpy(dtype=np.float64, na_value=np.nan, copy=True)


def _has_year_last(cells: pd.Series) -> bool:
    return not is_datetime64_any_dtype(cells) and any_match(cells, r"^\W*[0-9]{1,2}[-/.]")


def shown_order(cells: pd.Series) -> DateOrder | None:
    """The order that these cells prove: 13/01/2024 does, and so does 01.02.2024 by its points."""
    if not _has_year_last(cells):
        return None
    texts = as_text(cells)
    texts = texts[texts.str.fullmatch(_YEAR_LAST)]
    over_12 = "(?:1[3-9]|2[0-9]|3[01])[-/.]"
    day_first = texts.str.match(over_12).sum()
    month_first = texts.str.match(f"[0-9]{{1,2}}[-/.] ?{over_12}").sum()
    if day_first != month_first:
        return "dmy" if day_first > month_first else "mdy"
    return "dmy" if texts.str.match(r"[0-9]+\.").any() else None


def ambiguous_dates(cells: pd.Series) -> np.ndarray:
    """A mask of the cells such as 01/02/2024, whose value depends on the order."""
    if not _has_year_last(cells):
        return np.zeros(len(cells), dtype=bool)
    return np.abs(parse_dates(cells, "dmy")[0] - parse_dates(cells, "mdy")[0]) > 0


def doubtful_centuries(cells: pd.Series, seconds: np.ndarray) -> np.ndarray:
    """A mask of the dates such as 3/25/65, read as 2065, that may well be birthdays."""
    late = seconds >= _DOUBTFUL_FROM
    if is_datetime64_any_dtype(cells) or not late.any():
        return np.zeros(len(cells), dtype=bool)
    return late & ~as_text(cells).str.contains("[0-9]{4}").to_numpy()


_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_PAIRS = (
    "1/0 true/false yes/no y/n t/f y/no yes/n t/false true/f on/off wahr/falsch ja/nein ja/nee "
    "vrai/faux oui/non verdadero/falso sí/no si/no sim/não да/нет 是/否 はい/いいえ 예/아니요"
)
_YES_NO = [pair.split("/") for pair in _PAIRS.split()]
TRUTH = {word: truth for yes, no in _YES_NO for word, truth in [(yes, 1), (no, 0)]}
"""The spellings of yes and no."""


def fold(name: str) -> str:
    """The form in which two spellings of a name are equal."""
    if not (name.isascii() and name.isprintable()):
        name = unicodedata.normalize("NFKC", name).translate(_INVISIBLE)
    return " ".join(name.casefold().split())


def find_column(name: str, columns: Iterable[str], owner: str, hint: str = "") -> str:
    """The column that `name` stands for, among those of the table called `owner`."""
    columns = list(columns)
    if name in columns:
        return name
    for form in (fold, lambda text: re.sub(r"[-_ ]", "", fold(text))):
        alike = [column for column in columns if form(column) == form(name)]
        if len(alike) == 1:
            return alike[0]
    nearest = did_you_mean(name, columns)
    raise InputError(f'{owner} has no column "{name}". {nearest} {hint}'.strip())


def plain_name(text: str) -> str:
    """Without padding, and 3 for the 3.0 that pandas writes when a column has a gap."""
    whole = _WHOLE.fullmatch(text := text.strip())
    return whole[1] if whole else text


def are_integers(names: Iterable[str]) -> bool:
    """Whether int64 holds them all, and would spell them the same: not so 007."""
    return all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)


def label_key(text: str) -> str:
    return plain_name(fold(text))


@lru_cache(2**14)  # The columns of a wide table share their values.
def name_key(text: str, na_values: tuple[str, ...] = ()) -> str:
    """What identifies a category. It is empty for a missing one."""
    key = label_key(text)
    return "" if key in BLANKS or key in na_values else key


def yes_no_keys(keys: Iterable[str]) -> dict[str, str]:
    """For each spelling of yes and no, the first of `keys` that means the same.

    It is empty unless all the keys are such spellings, or gaps. If two mean the same, each key
    must have its own opposite beside it: in 0, 1, T the T may stand for anything.
    """
    keys = [key for key in keys if key and key not in BLANK_WORDS]
    if not TRUTH.keys() >= set(keys):
        return {}
    first = {TRUTH[key]: key for key in reversed(keys)}
    paired = {word for pair in _YES_NO if set(pair) <= set(keys) for word in pair}
    if len(first) < len(keys) and paired != set(keys):
        return {}
    return {word: first[truth] for word, truth in TRUTH.items() if truth in first}


def label_gaps(keys: Iterable[str]) -> frozenset[str]:
    """The keys that mean "no label", given those of a training column.

    NA is a label among names but not among numbers, and "-" is one beside "+".
    """
    keys, gaps = set(keys), BLANKS | BLANK_WORDS
    others = keys - gaps
    if len(others) > 1 and (
        others <= {"true", "false", "yes", "no"} or all(map(looks_like_number, others))
    ):
        return gaps
    among_marks = any(not key.strip(string.punctuation) for key in others)
    return gaps - (keys & (BLANK_WORDS | {"-", "--", "?", "."} if among_marks else BLANK_WORDS))


def listed(names: list[str], most: int = 40) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def distinct_names(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the texts that they stand for, in order of appearance."""
    encoded = pc.dictionary_encode(_arrow_text(cells))
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_pylist()


def name_keys(cells: pd.Series, na_values: tuple[str, ...] = ()) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the keys that they stand for, in order of appearance."""
    codes, texts = distinct_names(cells)
    keys: dict[str, int] = {}
    key_of = partial(name_key, na_values=na_values) if na_values else name_key
    merged = [keys.setdefault(key, len(keys)) for key in map(key_of, texts)]
    return np.array(merged, dtype=np.intp)[codes], list(keys)
