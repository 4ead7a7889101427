"""What is known about how a file spells its values."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from tuneyard.flags import ReadFlags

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
    """What the user said about a file. It travels in `DataFrame.attrs`, as far as `encode`."""

    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    na_values: tuple[str, ...] = ()
    seen_decimal: Decimal | None = None
    """Not said, but shown by the file's other numbers."""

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
