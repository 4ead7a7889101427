"""Dates as people write them, and the order of day and month that a column proves."""

import re
import threading
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_datetime64_any_dtype

from tuneyard.data.cells import (
    TEXT,
    DateOrder,
    any_match,
    as_text,
    cast_plain,
    full_match,
    is_missing,
)

_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_YEAR_LAST = r"^([0-9]{1,2})[-/.] ?([0-9]{1,2})[-/.] ?([0-9]{4}|[0-9]{2})($|[ T,].*)"
_DATE = (
    r"^[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}(?:$|[ T,])"
    r"|^(?:19|20)[0-9]{2}-(?:0[1-9]|1[0-2])$"
    r"|^[0-9]{4} ?[年년] ?[0-9]{1,2} ?[月월] ?[0-9]"
    r"|^[0-9]{8}T[0-9]{4}"
    r"|^[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.] ?(?:[0-9]{4}|[0-9]{2})(?:$|[ T,])"
    rf"|^(?:[A-Za-z]+,? )?[0-9]{{1,2}}[a-z.]{{0,2}}[-/ ]?{_MONTH},?[-/ ]?[0-9]{{2}}"
    rf"|^(?:[A-Za-z]+,? )?{_MONTH}[- ](?:[0-9]{{1,2}}[a-z]{{0,2}},?[- ])?[0-9]{{4}}"
)
_QUIET = threading.Lock()
"""Two threads inside `catch_warnings` could leave the whole process without warnings."""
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
    if not na_values and (plain := cast_plain(cells, pa.timestamp("us"))) is not None:
        elapsed = (plain - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        return elapsed, np.zeros(len(cells), dtype=bool)
    codes, distinct = pd.factorize(as_text(cells))
    texts = pd.Series(distinct, dtype=TEXT)
    missing = is_missing(texts, na_values)
    if any_match(texts, EAST_ASIAN_DATE):
        texts = _from_east_asian(texts)
    texts = _year_first(texts.where(texts.str.contains(_DATE) & ~missing), order)
    seconds = _seconds(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    # The rest goes cell by cell. 2024-13-01 is left out, or it would be read as 13 January.
    rest = np.isnan(seconds) & texts.str.contains("[A-Za-z,]", na=False).to_numpy()
    if rest.any():
        zoned = texts[rest]
        for zone, offset in _ZONES.items():
            zoned = zoned.str.replace(rf" {zone}$", f" {offset:+03}00", regex=True)
        with _QUIET, warnings.catch_warnings(action="ignore"):
            slow = pd.to_datetime(zoned, format="mixed", utc=True, errors="coerce")
        seconds[rest] = _seconds(slow)
    return seconds[codes], (np.isnan(seconds) & ~missing.to_numpy())[codes]


def _from_east_asian(texts: pd.Series) -> pd.Series:
    """2024年3月5日(火) 午後2時30分 becomes 2024-3-5 2:30 PM, and likewise in Chinese and Korean."""
    texts = texts.str.normalize("NFKC").str.replace("元年", "1年")
    era_year = f"^({'|'.join(_ERAS)}) ?([0-9]+)"
    texts = texts.str.replace(era_year, lambda era: str(_ERAS[era[1]] + int(era[2])), regex=True)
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
    year_last = full_match(texts, _YEAR_LAST)
    if not year_last.any():
        return texts
    year_first = r"\3-\2-\1\4" if order == "dmy" else r"\3-\1-\2\4"
    turned = texts.str.replace(_YEAR_LAST, year_first, regex=True)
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
    texts = texts[full_match(texts, _YEAR_LAST)]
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


def _short_years(cells: pd.Series, seconds: np.ndarray) -> pd.Series:
    """The dates whose year has two digits, by position."""
    short = ~as_text(cells).str.contains("[0-9]{4}|[年년]").to_numpy() & ~np.isnan(seconds)
    return pd.to_datetime(pd.Series(seconds)[short], unit="s")


def shown_last_year(cells: pd.Series, seconds: np.ndarray) -> int | None:
    """The latest year that two digits stand for, if the usual one would cut these dates in two.

    Birthdays from 50 to 99 are not those of 1970 to 1999 and of 2050 to 2069. The century ends in
    the middle of the longest run of years that have no date.
    """
    if is_datetime64_any_dtype(cells) or not (seconds >= _DOUBTFUL_FROM).any():
        return None
    years = np.unique(_short_years(cells, seconds).dt.year)
    gaps = np.diff(years)
    if not len(gaps) or gaps.max() <= years[0] + 100 - years[-1]:
        return None
    last = int(years[gaps.argmax()] + gaps.max() // 2)
    return last if last >= 2000 else None


def up_to_year(cells: pd.Series, seconds: np.ndarray, last_year: int | None) -> np.ndarray:
    """Moves the dates whose two-digit year came out after `last_year` back a century."""
    if last_year is None or is_datetime64_any_dtype(cells):
        return seconds
    dates = _short_years(cells, seconds)
    late, moved = dates[dates.dt.year > last_year], seconds.copy()
    moved[late.index] = _seconds(late.dt.tz_localize("UTC") - pd.DateOffset(years=100))
    return moved


def doubtful_centuries(cells: pd.Series, seconds: np.ndarray) -> np.ndarray:
    """A mask of the dates such as 3/25/65, read as 2065, that may well be birthdays."""
    late = seconds >= _DOUBTFUL_FROM
    if is_datetime64_any_dtype(cells) or not late.any():
        return np.zeros(len(cells), dtype=bool)
    return late & ~as_text(cells).str.contains("[0-9]{4}").to_numpy()
