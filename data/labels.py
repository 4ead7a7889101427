"""Class labels as people type them, for tables and for text."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tuneyard.core.flags import SourceFlags
from tuneyard.data.cells import BLANK_WORDS, BLANKS
from tuneyard.data.names import TRUTH, label_gaps, label_key, plain_name
from tuneyard.errors import InputError

_MEANINGS = TRUTH | dict.fromkeys(["positive", "pos", "+1", "+"], 1)
_MEANINGS |= dict.fromkeys(["negative", "neg", "-1", "-"], 0)


def clean_labels(
    written: Iterable[str] | Mapping[str, int],
    column: str,
    notes: list[str],
    na_values: Sequence[str] = (),
    known: Sequence[str] | None = None,
    where: Callable[[str], str] | None = None,
) -> dict[str, str]:
    """The label that each spelling stands for, or "" if it stands for a missing one.

    Case, spacing, Unicode form, a final "." and the ".0" of a whole number make no difference.
    `written` is every cell of `column`, or each spelling's count. Each merge gets a note, which
    starts with `where(spelling)`, such as "train.csv line 7".

    A label takes its commonest spelling. If the labels are `known` already (from the training
    rows, a flag or a saved model) it takes theirs, and a spelling that fits none is left out of
    the result, for the caller to refuse.
    """
    spellings = [text for text, _ in Counter(written).most_common()]
    labels = _found_labels(spellings, column, notes, na_values) if known is None else known
    by_key = dict.fromkeys(BLANKS | BLANK_WORDS, "")
    by_key |= {label_key(label): label for label in labels} | dict.fromkeys(na_values, "")
    exact = set(labels)
    cleaned: dict[str, str] = {}
    commonest: dict[str, str] = {}
    noted = {""}
    for text in spellings:
        key = label_key(text)
        label = by_key.get(key)
        if label is None:
            label = by_key.get(key.removesuffix(".")) or by_key.get(f"{key}.")
        if label is None:
            continue
        # Known labels may differ only in case, as "a" and "A" do.
        cleaned[text] = label = text if label and text in exact else label
        first = commonest.setdefault(label, text)
        dotted = key != label_key(label)
        if label not in noted and (dotted or plain_name(text) != plain_name(first)):
            noted.add(label)
            how = "in Unicode form" if _tidy(text) == _tidy(first) else "in case or spacing"
            how = 'by a final "."' if dotted else how
            note = f'"{label}" and "{text}" in "{column}" are one label: they differ only {how}.'
            notes.append(f"{where(text)}: {note}" if where else note)
    return cleaned


def positive_class(labels: Sequence[object], classes: np.ndarray, flags: SourceFlags) -> int:
    """Of two `labels`, the index of the one to find. `classes` holds each row's index."""
    keys = [label_key(str(label)) for label in labels]
    meanings = [_MEANINGS.get(key) for key in keys]
    if flags.positive:
        wanted = label_key(flags.positive)
        if wanted in keys:
            return keys.index(wanted)
        if {*meanings} == {0, 1} and wanted in _MEANINGS:
            return meanings.index(_MEANINGS[wanted])
        raise InputError(
            f'--positive cannot be "{flags.positive}". Choose {labels[0]} or {labels[1]}.'
        )
    if {*meanings} == {0, 1}:
        return meanings.index(1)
    return int(2 * (classes == 1).sum() <= len(classes))


def _found_labels(
    spellings: list[str], column: str, notes: list[str], na_values: Sequence[str]
) -> list[str]:
    """`spellings` come commonest first."""
    labels: dict[str, str] = {}
    for text in spellings:
        labels.setdefault(label_key(text), _tidy(text))
    gaps = label_gaps(labels.keys() - set(na_values)).union(na_values)
    labels = {key: label for key, label in labels.items() if key not in gaps}
    for key in sorted(labels.keys() & (BLANK_WORDS | BLANKS) - {"-"}):
        notes.append(
            f'"{labels[key]}" in "{column}" is taken as a label. If it means a missing one, '
            f"add --na_values '{labels[key]}'."
        )
    return [label for key, label in labels.items() if not (key[-1] == "." and key[:-1] in labels)]


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", plain_name(text))
