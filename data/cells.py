"""Cells as people write them: numbers, dates and names, in the spelling of their file."""

import re
import string
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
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
    if cells.dtype == object:
        cells = pd.Series([bytes_as_text(cell) for cell in cells], dtype=object)
    return cells.reset_index(drop=True).astype("str").fillna("").str.strip()


def is_missing(texts: pd.Series, na_values: tuple[str, ...]) -> pd.Series:
    """Which of these texts stand for no number or date."""
    return texts.str.lower().isin([*BLANKS, *BLANK_WORDS, *na_values])


def spread(cells: pd.Series, count: int = 2000) -> pd.Series:
    """About `count` cells from all over a column, for a quick look."""
    return cells.iloc[:: max(1, len(cells) // count)]


_SPACES = " \u00a0\u202f\u2009"
_EACH_UNIT = ("%", "[$]|USD", "€|EUR", "£|GBP", "¥", "₹", "CHF")
_UNITS = f"[{_SPACES}]*(?:{'|'.join(_EACH_UNIT)})[{_SPACES}]*"
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_INFINITE = "[-+]?(?i:inf|infinity)"
_LARGEST = 1e307
"""Programs write 1.8e308 for infinity or for no data, and it would overflow a mean."""
_PLAIN_GAPS = pa.array(["", "NA", "?"])
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_LOOSE = re.compile(f"[-+−(]?(?:{_UNITS})?-?[.,]?[0-9][-+0-9.,'’eE{_SPACES}]*(?:{_UNITS})?\\)?")


def looks_like_number(text: str) -> bool:
    """A quick and lenient test, for telling a header from data."""
    return bool(_LOOSE.fullmatch(text.strip()))


def parse_numbers(
    cells: pd.Series, decimal: Decimal = "point", na_values: tuple[str, ...] = ()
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
        values = _parse(texts.mask(missing), decimal)
        unread = np.isnan(values) & ~missing.to_numpy()
    sentinels = [float(word) for word in na_values if re.fullmatch(_PLAIN, word)]
    values[np.isin(values, sentinels)] = np.nan
    values[np.abs(values) > _LARGEST] *= np.inf
    return values, unread


def plain_numbers(cells: pd.Series) -> np.ndarray | None:
    """The fast path: the values if every cell is a number as a program writes it, or a gap."""
    if not isinstance(cells.dtype, pd.StringDtype):
        return None
    texts = pa.array(cells)
    try:
        # A cast goes on to the end after a failure, so a few cells are tried first.
        for part in (texts[:100], texts):
            values = _cast(pc.if_else(pc.is_in(part, _PLAIN_GAPS), None, part))
    except pa.ArrowInvalid:
        return None
    return values


def _parse(texts: pd.Series, decimal: Decimal) -> np.ndarray:
    if decimal == "point" and (plain := plain_numbers(texts)) is not None:
        return plain
    mark, group = _MARKS[decimal]
    if texts.str.contains("[０-９]").any():
        texts = texts.str.normalize("NFKC")
    percent = texts.str.contains("%", regex=False).to_numpy()
    texts = texts.str.replace(_UNITS, "", regex=True).str.replace("^[−–]", "-", regex=True)
    texts = texts.str.replace(r"^\((.+)\)$|^([^-]+)-$", r"-\1\2", regex=True)
    groups = f"[{group}'’{_SPACES}]"
    # Groups of two are Indian: 12,34,567.
    grouped = (
        f"[-+]?[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{2,3}})*{groups}[0-9]{{3}}(?:[{mark}][0-9]*)?"
    )
    texts = texts.mask(texts.str.fullmatch(grouped), texts.str.replace(groups, "", regex=True))
    if decimal == "comma":
        texts = texts.mask(texts.str.contains(".", regex=False)).str.replace(",", ".", regex=False)
    values = _cast(pa.array(texts.where(texts.str.fullmatch(f"{_PLAIN}|{_INFINITE}"))))
    return np.where(percent, values / 100, values)


def _cast(texts: pa.Array) -> np.ndarray:
    return np.array(pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False))


def shown_decimal(cells: pd.Series) -> Decimal | None:
    """The decimal mark that these cells prove: 1,5 does and 1,500 does not."""
    if is_numeric_dtype(cells):
        return None
    texts = cells.astype("str")
    marked = texts[texts.str.contains("[.,]")]
    if marked.empty:
        return None
    if not marked.str.contains(",", regex=False).any() and (
        marked[:100].str.contains(r"^ ?-?[0-9]*\.(?:[0-9]{1,2}|[0-9]{4,})$|^ ?-?0\.").any()
    ):
        return "point"
    marked = as_text(marked.drop_duplicates())
    point, comma = (int(np.isfinite(_parse(marked, mark)).sum()) for mark in _MARKS)
    return None if point == comma else "point" if point > comma else "comma"


def common_decimal(shown: Iterable[Decimal | None]) -> Decimal | None:
    """The mark of the columns that prove one, if they agree."""
    marks = {mark for mark in shown if mark}
    return marks.pop() if len(marks) == 1 else None


def ambiguous_number(cells: pd.Series) -> int | None:
    """The position of the first cell such as 1,234, whose value depends on the decimal mark."""
    if is_numeric_dtype(cells):
        return None
    found = np.flatnonzero(cells.astype("str").str.contains("[1-9][0-9]{0,2}[.,][0-9]{3}"))
    return int(found[0]) if len(found) else None


def mixed_units(cells: pd.Series, read: np.ndarray) -> tuple[int, int] | None:
    """The positions of two `read` cells in different units: $5 and €5, or 5% and 5."""
    if is_numeric_dtype(cells) or not (texts := cells.astype("str")).str.contains(_UNITS).any():
        return None
    marked = [texts.str.contains(unit).to_numpy() & read for unit in _EACH_UNIT]
    if marked[0].any():
        # Zero is the same with or without a per cent sign.
        marked.append(~marked[0] & read & texts.str.contains("[1-9]").to_numpy())
    firsts = sorted({int(found.argmax()) for found in marked if found.any()})
    return (firsts[0], firsts[1]) if len(firsts) > 1 else None


_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_YEAR_LAST = r"^([0-9]{1,2})[-/.] ?([0-9]{1,2})[-/.] ?([0-9]{4}|[0-9]{2})($|[ T,].*)"
_DATE = "|".join(
    [
        r"^[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}(?:$|[ T,])",
        r"^(?:19|20)[0-9]{2}-(?:0[1-9]|1[0-2])$",
        r"^[0-9]{8}T[0-9]{4}",
        r"^[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.] ?(?:[0-9]{4}|[0-9]{2})(?:$|[ T,])",
        rf"^(?:[A-Za-z]+,? )?[0-9]{{1,2}}[a-z.]{{0,2}}[-/ ]?{_MONTH},?[-/ ]?[0-9]{{2}}",
        rf"^(?:[A-Za-z]+,? )?{_MONTH}[- ](?:[0-9]{{1,2}}[a-z]{{0,2}},?[- ])?[0-9]{{4}}",
    ]
)
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
"""Those of RFC 2822. Other abbreviations each stand for several zones."""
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
    codes, distinct = pd.factorize(as_text(cells))
    texts = pd.Series(distinct, dtype="str")
    missing = is_missing(texts, na_values)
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


def shown_order(cells: pd.Series) -> DateOrder | None:
    """The order that these cells prove: 13/01/2024 does, and so does 01.02.2024 by its points."""
    if is_datetime64_any_dtype(cells):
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
    if is_datetime64_any_dtype(cells) or not as_text(cells).str.fullmatch(_YEAR_LAST).any():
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
_YES_NO = {"true", "false", "yes", "no"}


def fold(name: str) -> str:
    """The form in which two spellings of a name are equal."""
    if not (name.isascii() and name.isprintable()):
        name = unicodedata.normalize("NFKC", name).translate(_INVISIBLE)
    return " ".join(name.casefold().split())


def find_column(name: str, columns: Iterable[str], owner: str) -> str:
    """The column that `name` stands for, among those of the table called `owner`."""
    columns = list(columns)
    if name in columns:
        return name
    for form in (fold, lambda text: re.sub(r"[-_ ]", "", fold(text))):
        alike = [column for column in columns if form(column) == form(name)]
        if len(alike) == 1:
            return alike[0]
    raise InputError(f'{owner} has no column "{name}". {did_you_mean(name, columns)}'.strip())


def plain_name(text: str) -> str:
    """Without padding, and 3 for the 3.0 that pandas writes when a column has a gap."""
    whole = _WHOLE.fullmatch(text := text.strip())
    return whole[1] if whole else text


def are_integers(names: Iterable[str]) -> bool:
    """Whether int64 holds them all, and would spell them the same: not so 007."""
    return all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)


def label_key(text: str) -> str:
    return plain_name(fold(text))


def name_key(text: str, na_values: tuple[str, ...] = ()) -> str:
    """What identifies a category. It is empty for a missing one."""
    key = label_key(text)
    return "" if key in BLANKS or key in na_values else key


def label_gaps(keys: Iterable[str]) -> frozenset[str]:
    """The keys that mean "no label", given those of a training column.

    NA is a label among names but not among numbers, and "-" is one beside "+".
    """
    keys, gaps = set(keys), BLANKS | BLANK_WORDS
    others = keys - gaps
    if len(others) > 1 and (others <= _YES_NO or all(map(looks_like_number, others))):
        return gaps
    among_marks = any(not key.strip(string.punctuation) for key in others)
    return gaps - (keys & (BLANK_WORDS | {"-", "--", "?", "."} if among_marks else BLANK_WORDS))


def listed(names: list[str], most: int = 40) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def distinct_names(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the texts that they stand for, in order of appearance."""
    codes, texts = pd.factorize(as_text(cells))
    return codes, texts.tolist()


def name_keys(cells: pd.Series, na_values: tuple[str, ...] = ()) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the keys that they stand for, in order of appearance."""
    codes, texts = distinct_names(cells)
    keys: dict[str, int] = {}
    merged = [keys.setdefault(name_key(text, na_values), len(keys)) for text in texts]
    return np.array(merged, dtype=np.intp)[codes], list(keys)
