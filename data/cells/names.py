"""Names of columns, categories and labels, which are the same whatever their padding or case."""

import re
import string
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tuneyard.data.cells.numbers import looks_like_number
from tuneyard.data.cells.spelling import BLANK_WORDS, BLANKS, as_text
from tuneyard.errors import InputError, did_you_mean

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
