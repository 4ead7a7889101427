"""Numbers as people write them: 1,234.5 or 1.234,5 or $ 12 or 15%."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_numeric_dtype

from tuneyard.data.cells.spelling import Decimal, as_text, is_missing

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


def two_way_number(cells: pd.Series) -> int | None:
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
