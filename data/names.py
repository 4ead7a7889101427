"""Names of columns, categories and labels, and when two spellings are the same name."""

import re
import string
import unicodedata
from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from tuneyard.core.declaring import split_commas
from tuneyard.data.cells import BLANK_WORDS, BLANKS, arrow_text
from tuneyard.data.numbers import looks_like_number
from tuneyard.errors import InputError, did_you_mean

_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_GAPS = BLANK_WORDS | {""}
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


def rejoined(names: str | list[str], columns: Iterable[str]) -> list[str]:
    """The names in `A,B`, with the pieces of a column such as `Price, USD` put together again.

    Pieces that are all columns themselves stay apart.
    """
    rest, found = list(filter(None, split_commas(names))), []
    divided = sorted((column for column in columns if "," in column), key=len, reverse=True)

    def comes_next(column: str) -> bool:
        pieces = rest[: column.count(",") + 1]
        spells_it = fold(",".join(pieces)).replace(" ", "") == fold(column).replace(" ", "")
        return spells_it and not {*map(fold, pieces)} <= {*map(fold, columns)}

    while rest:
        whole = next(filter(comes_next, divided), "")
        found.append(whole or rest[0])
        del rest[: whole.count(",") + 1]
    return found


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


def is_filled(text: str, na_values: tuple[str, ...]) -> bool:
    """Whether it is no spelling of a missing value, not even a word such as NA."""
    return name_key(text, na_values) not in _GAPS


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
    are_yes_no = others <= {"true", "false", "yes", "no"}
    if len(others) > 1 and (are_yes_no or all(map(looks_like_number, others))):
        return gaps
    among_marks = any(not key.strip(string.punctuation) for key in others)
    return gaps - (keys & (BLANK_WORDS | {"-", "--", "?", "."} if among_marks else BLANK_WORDS))


def listed(names: list[str], most: int = 40) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def distinct_names(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the texts that they stand for, in order of appearance."""
    encoded = pc.dictionary_encode(arrow_text(cells))
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_pylist()


def name_keys(cells: pd.Series, na_values: tuple[str, ...] = ()) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the keys that they stand for, in order of appearance."""
    codes, texts = distinct_names(cells)
    keys: dict[str, int] = {}
    key_of = partial(name_key, na_values=na_values) if na_values else name_key
    merged = [keys.setdefault(key, len(keys)) for key in map(key_of, texts)]
    return np.array(merged, dtype=np.intp)[codes], list(keys)
