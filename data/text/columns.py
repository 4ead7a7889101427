"""Finds the text and label columns, and reads their cells."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.data.cells import TEXT, as_text, bytes_as_text, spread
from tuneyard.data.names import fold
from tuneyard.data.reading import Table
from tuneyard.data.text.conll import TAG_NAMES, WORD_NAMES
from tuneyard.errors import InputError

TEXT_NAMES = ("text", "sentence")
PAIR_NAMES = [
    *[("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")],
    *[("question", "sentence"), ("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b")],
]
LABEL_NAMES = ("label", "labels", "gold_label", "category", "class", "target", "score")
RESPONSE_NAMES = ("response", "completion", "answer", "output")
ID_NAMES = ("id", "idx", "index", "unnamed_1", "unnamed: 0")
PROSE_WORDS = 3
SEPARATOR = re.compile(r"\s*[,;|]\s*")
"""What stands between several labels in one cell."""
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_TO_GENERATE = "To train a model that writes, use the generate space"
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9]++""")
_ARRAY = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s++|(?=\])))++\]")


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    label: str
    guessed: bool = False


def choose_columns(
    table: Table, first: str | None, second: str | None, label: str | None, tags: bool
) -> Columns:
    """The columns that the flags name. Those that they leave out are guessed if it is obvious."""
    if second and (tags or not first):
        problem = "has no meaning for tags" if tags else "needs --first_sequence too"
        raise InputError(f"--second_sequence {problem}.", flag="second_sequence")
    given = {"first_sequence": first, "second_sequence": second}
    inputs = [table.column(name, flag) for flag, name in given.items() if name]
    target = table.column(label, "label") if label else None
    free = [name for name in table.frame.columns if name not in [*inputs, target]]
    inputs = inputs or (guess_words(free) if tags else _guess_texts(table, free))
    if not inputs:
        raise unclear(table, "words" if tags else "text", "first_sequence")
    if target is None:
        rest = [name for name in free if name not in inputs and fold(name) not in ID_NAMES]
        candidates = rest if len(rest) == 1 else named(rest, TAG_NAMES if tags else LABEL_NAMES)
        if len(candidates) != 1:
            raise unclear(table, "tags" if tags else "labels", "label")
        target = candidates[0]
    if len({*inputs, target}) <= len(inputs):
        raise InputError(
            "--first_sequence, --second_sequence and --label must name different columns; "
            f"got {', '.join([*inputs, target])}.",
            flag="first_sequence",
        )
    return Columns(inputs, target, guessed=not (first and label))


def matching_columns(
    table: Table, training: Columns, renamed: list[str | None], tags: bool
) -> Columns:
    """The training columns in another file. `renamed` is (first, second, label) from the flags."""
    first, second, label = renamed
    if second and len(training.inputs) == 1:
        raise InputError("--val_second_sequence is given, but training has one text column.")
    wanted = [new or old for new, old in zip([first, second], training.inputs, strict=False)]
    try:
        return Columns([*map(table.column, wanted)], table.column(label or training.label))
    except InputError as error:
        if tags and training.guessed and not any(renamed):  # CoNLL beside JSONL, say.
            return choose_columns(table, None, None, None, tags)
        raise InputError(
            f"{error} Validation files may name their columns with --val_first_sequence, "
            "--val_second_sequence and --val_label."
        ) from error


def guess_words(columns: list[str]) -> list[str]:
    found = columns if len(columns) == 1 else named(columns, WORD_NAMES)
    return found if len(found) == 1 else []


def _guess_texts(table: Table, columns: list[str]) -> list[str]:
    for pair in PAIR_NAMES:
        found = [name for part in pair for name in named(columns, [part])]
        if len(found) == 2:
            return found
    for candidates in (named(columns, TEXT_NAMES), _prose(table, columns), columns):
        if len(candidates) == 1:
            return candidates
    return []


def _prose(table: Table, columns: list[str]) -> list[str]:
    spaces = {name: as_text(spread(table.frame[name])).str.count(r"\s+").mean() for name in columns}
    return [name for name in columns if spaces[name] + 1 >= PROSE_WORDS]


def named(columns: list[str], names: Iterable[str]) -> list[str]:
    return [column for column in columns if fold(column) in names]


def unclear(table: Table, role: str, flag: str) -> InputError:
    return InputError(
        f"It is not clear which column of {table.name} holds the {role}. Name it with --{flag}. "
        f"The columns are: {', '.join(table.frame.columns[:20])}.",
        flag=flag,
    )


def chat_columns(table: Table) -> list[str]:
    """The columns whose first filled cell is a list of messages, or its text."""
    firsts = {name: cells.dropna()[:1] for name, cells in table.frame.items()}
    return [name for name, first in firsts.items() if any(_CHAT.match(str(x)) for x in first)]


def refuse_responses(table: Table, columns: Columns | None) -> None:
    """Refuses what `generate` is for. `columns` is None if it is not clear which they are."""
    if chats := [name for name in chat_columns(table) if not columns or name in columns.inputs]:
        raise InputError(
            f'"{chats[0]}" in {table.name} holds chats. {_TO_GENERATE}: --messages {chats[0]}.'
        )
    names = [columns.label] if columns else list(table.frame)
    written = [name for name in names if _is_written(name, table.frame[name])]
    others = [name for name in names if fold(name) not in ID_NAMES]
    is_all_prose = len(_prose(table, others)) == len(others) > 1
    if written and (columns or named(written, RESPONSE_NAMES) or is_all_prose):
        response = (named(written, RESPONSE_NAMES) or written)[-1]
        raise InputError(
            f'"{response}" in {table.name} holds texts that mostly differ, not labels. '
            f"{_TO_GENERATE}: --prompt COL --response {response}. To classify, name the columns "
            "with --first_sequence and --label, and insist with --task if need be.",
            flag="label",
        )


def _is_written(name: str, cells: pd.Series) -> bool:
    """Whether most cells differ, and they are sentences or go by a response's name."""
    texts = cells.dropna().astype(TEXT)
    if texts.nunique() <= len(texts) / 2:  # In a sample, many classes would seem to differ too.
        return False
    texts = spread(texts)
    if texts.str.match(r"\s*(\[|[-+]?[\d.,]+([eE][-+]?\d+)?\s*$)").mean() > 0.5:
        return False  # Lists or numbers.
    if texts.str.split(SEPARATOR).explode().nunique() <= len(texts) / 2:
        return False  # Several labels in each cell.
    return texts.str.count(r"\s+").mean() + 1 >= PROSE_WORDS or fold(name) in RESPONSE_NAMES


def texts_of(cells: pd.Series, where: Callable[[int], str]) -> list[str]:
    """The cells as they were written; a null is empty."""
    if cells.dtype == object:
        for row, cell in enumerate(cells):
            if isinstance(cell, list | tuple | np.ndarray):
                raise InputError(
                    f'{where(row)}: "{cells.name}" holds a list, where one value is expected. '
                    "For several labels, give --task multilabel. For a tag on each word, use "
                    "the tokens space.",
                    flag="task",
                )
        cells = pd.Series([bytes_as_text(cell) for cell in cells], dtype=object)
    return cells.astype(TEXT).fillna("").tolist()


def lists_of(cells: pd.Series) -> list[list[str]]:
    """Each cell's words or tags. A cell is a list, the text of one, or words between spaces."""

    def words(cell: Any) -> list[str]:
        return [] if pd.isna(cell) else str(cell).split()

    return [words(cell) if (items := parsed_list(cell)) is None else items for cell in cells]


def parsed_list(cell: Any) -> list[str] | None:
    """None unless the cell is a list, or the text of one."""
    if isinstance(cell, list | tuple | np.ndarray):
        return ["" if item is None else str(item) for item in cell]
    text = str(cell).strip()
    if text.startswith("[") and text.endswith("]"):
        # `datasets` saves ['a' 'b'] to CSV, which Python would read as ['ab'].
        if _ARRAY.fullmatch(text):
            text = f"[{','.join(_ITEM.findall(text))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                if isinstance(items := parse(text), list):
                    return parsed_list(items)
    return None
