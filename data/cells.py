"""Cells as text: their file's spelling, the gaps among them, and fast looks at a column."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tuneyard.core.flags import ReadFlags

Decimal = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]

TEXT = (
    pd.StringDtype("pyarrow_numpy")
    if pd.__version__.startswith("2.2.")
    else pd.StringDtype("pyarrow", np.nan)
)
"""The dtype "str" of pandas 3. In pandas 2 that name gives objects, and turns a gap into "nan"."""
TEXT_TYPES = {pa.string(): TEXT, pa.large_string(): TEXT}
"""For the `types_mapper` of Arrow's `to_pandas`."""

BLANKS = frozenset(
    {"", "?", "-", "--", "---", "–", "—", ".", "n/a", "n.a.", "nan", "null", "<na>", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "(null)", "(blank)"}
)
"""Missing in any column. Spellings are compared in lower case, without padding."""
BLANK_WORDS = frozenset({"na", "nat", "none", "nil", "missing"})
"""Missing among numbers and dates. Among names, they are names: NA is also Namibia."""
_PLAIN_GAPS = pa.array(["", "NA", "?"])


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
    return pd.Series(arrow_text(cells), dtype=TEXT)


def arrow_text(cells: pd.Series) -> pa.Array:
    texts = pc.utf8_trim_whitespace(_arrow(cells))
    return texts.fill_null("") if texts.null_count else texts


def _arrow(cells: pd.Series) -> pa.Array:
    """A pandas call costs 0.1 ms or more, which adds up in a table of thousands of columns."""
    if cells.dtype == object:
        cells = pd.Series([bytes_as_text(cell) for cell in cells], dtype=object)
    texts = pa.array(
        (cells if isinstance(cells.dtype, pd.StringDtype) else cells.astype(TEXT)).array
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


def any_match(cells: pd.Series, pattern: str) -> bool:
    """A fast `cells.str.contains(pattern).any()`."""
    texts = _arrow(cells)
    parts = texts[:20], texts  # If there is a match, one is usually near the top.
    return any(pc.match_substring_regex(part, pattern).true_count for part in parts)


def full_match(texts: pd.Series, pattern: str) -> pd.Series:
    """Which texts match whole. Alone, pandas 2 would anchor only the ends of "a|b"."""
    return texts.str.fullmatch(f"(?:{pattern})", na=False)


def cast_plain(cells: pd.Series, dtype: pa.DataType) -> np.ndarray | None:
    if not isinstance(cells.dtype, pd.StringDtype):
        return None
    texts = _arrow(cells)
    try:
        # A cast goes on to the end after a failure, so a few cells are tried first.
        for part in (texts[:20], texts):
            if (gaps := pc.is_in(part, _PLAIN_GAPS)).true_count:
                part = pc.if_else(gaps, pa.scalar(None, part.type), part)
            values = cast_texts(part, dtype)
    except pa.ArrowInvalid:
        return None
    return values


def cast_texts(texts: pa.Array, dtype: pa.DataType) -> np.ndarray:
    return np.array(pc.cast(texts, dtype).to_numpy(zero_copy_only=False))
