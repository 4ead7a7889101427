"""Names of columns, categories and labels, which are the same whatever their padding or case."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tuneyard.data.cells.spelling import BLANKS, as_text
from tuneyard.errors import InputError, did_you_mean

_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")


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


def name_key(text: str, na_values: tuple[str, ...] = ()) -> str:
    """What identifies a category or label. It is empty for a missing one."""
    key = fold(text)
    # pandas turns 3 into 3.0 when the column has a gap.
    if whole := _WHOLE.fullmatch(key):
        key = whole[1]
    return "" if key in BLANKS or key in na_values else key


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
