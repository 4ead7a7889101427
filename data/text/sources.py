"""A text search's training, validation and test rows, with their columns found."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import PretrainedFlags, TextFlags
from tuneyard.data import drift
from tuneyard.data.cells import TEXT
from tuneyard.data.names import fold, rejoined
from tuneyard.data.reading import Table
from tuneyard.data.text.columns import (
    Columns,
    choose_columns,
    lists_of,
    matching_columns,
    refuse_responses,
    texts_of,
)
from tuneyard.data.text.conll import where_word
from tuneyard.data.text.datasets import read_file, read_training
from tuneyard.data.text.multilabel import gathered, holds_lists, switch_columns
from tuneyard.data.text.task import Task, val_stem
from tuneyard.errors import InputError, about_flag

VAL_SPLITS = ("val", "dev")


@dataclass(frozen=True)
class Rows:
    table: Table
    columns: Columns
    tags: bool
    units: np.ndarray | None = None
    """Once they are split: a key for each row, shared by those that were kept together."""

    def __len__(self) -> int:
        return len(self.table.frame)

    def take(self, positions: np.ndarray) -> "Rows":
        units = None if self.units is None else self.units[positions]
        return replace(self, table=self.table.take(positions), units=units)

    def without(self, gaps: np.ndarray, what: str) -> "Rows":
        """Leaves out the rows that have no `what`, with a note."""
        if gaps.all():
            names = " and ".join(f'"{name}"' for name in [*self.columns.inputs, self.columns.label])
            raise InputError(
                f"No row of {self.table.name} has {names} filled in. Check the columns."
            )
        if gaps.any():
            self.table.notes.append(
                f"{self.table.where(int(gaps.argmax()))} has no {what}. "
                f"Such rows ({gaps.sum():,}) are left out."
            )
        return self.take(np.flatnonzero(~gaps))

    @property
    def label_cells(self) -> pd.Series:
        return self.table.frame[self.columns.label]

    def with_labels(self, labels: Any) -> "Rows":
        frame = self.table.frame.assign(**{self.columns.label: labels})
        return replace(self, table=replace(self.table, frame=frame))

    def cells(self, column: str) -> list:
        """Texts, or for tags lists of them."""
        cells = self.table.frame[column]
        return lists_of(cells) if self.tags else texts_of(cells, self.table.where)

    def inputs(self) -> list[list]:
        return [self.cells(column) for column in self.columns.inputs]

    def labels(self) -> list[str]:
        """One for each row, or for tags each word, as written."""
        cells = self.cells(self.columns.label)
        return [tag for tags in cells for tag in tags] if self.tags else cells

    def profiled(self, task: Task) -> drift.Columns:
        """The inputs and the cleaned labels, under the names that the task has for them."""
        return task.profiled(self.inputs()) | task.target.profiled(self.label_cells)

    def where_label(self, position: int) -> str:
        if not self.tags:
            return self.table.where(position)
        ends = np.cumsum([0, *map(len, self.cells(self.columns.label))])
        row = int(np.searchsorted(ends, position, "right")) - 1
        return where_word(self.table, row, position - ends[row])


@dataclass(frozen=True)
class Sources:
    train: Rows
    val: dict[str, Rows]
    test: Rows | None
    class_names: list[str] = field(default_factory=list)
    """The label names in order, if the data set lists them."""
    revisions: dict[str, str] = field(default_factory=dict)

    def stems(self) -> dict[str, Rows]:
        """Each part, by the name that its files have."""
        val = {val_stem(number): rows for number, rows in enumerate(self.val.values())}
        return {"train": self.train} | val | ({"test": self.test} if self.test else {})

    def notes(self) -> list[str]:
        return [note for rows in self.stems().values() for note in rows.table.notes]

    def map(self, change: Callable[[Rows], Rows]) -> "Sources":
        train, val = change(self.train), {name: change(rows) for name, rows in self.val.items()}
        return replace(self, train=train, val=val, test=change(self.test) if self.test else None)


ColumnsOf = Callable[[Table, Rows, bool], Rows]
"""Finds the columns of a held-out table, given the training rows and whether it validates."""


def read_parts(
    flags: PretrainedFlags,
    tags: bool,
    training: Callable[[Table], Rows],
    held_out: ColumnsOf,
    has_answers: Callable[[Table, Rows], bool],
) -> Sources:
    """The training, validation and test rows of the flags' files or data set."""
    dataset = read_training(flags, tags)
    splits = dataset.splits
    if "train" not in splits and len(splits) > 1:
        raise InputError(f'The data set has no "train" split. It has: {", ".join(splits)}.')
    train = training(splits["train"] if "train" in splits else splits.pop(next(iter(splits))))
    notes = train.table.notes
    with about_flag("val" if flags.val else None):
        tables = {
            name: read_file(path, flags, tags, name if len(flags.val or ()) > 1 else None)
            for name, path in (flags.val or {}).items()
        } or {name: table for name, table in splits.items() if name.startswith(VAL_SPLITS)}
        val = {name: held_out(table, train, True) for name, table in tables.items()}
    test = None
    if flags.test:
        with about_flag("test"):
            test = held_out(read_file(flags.test, flags, tags), train, False)
    elif "test" in splits and has_answers(splits["test"], train):
        test = held_out(splits["test"], train, False)
    elif "test" in splits:
        notes.append(f"{splits['test'].name} has no labels, so it is not used.")
    if unused := [n for n in splits if n not in ("train", "test") and not n.startswith(VAL_SPLITS)]:
        notes.append(f"These splits are not used: {', '.join(unused)}.")
    class_names = dataset.class_names.get(train.columns.label, [])
    return Sources(train, val, test, class_names, dataset.revisions)


def read_sources(flags: TextFlags, tags: bool, restored: Task | None) -> Sources:
    """The labelled rows that have a text. What was left out is in each table's notes."""
    renamed = [flags.val_first_sequence, flags.val_second_sequence, flags.val_label]

    def training(table: Table) -> Rows:
        columns = None
        try:
            table, columns = _training_columns(table, flags, tags, restored)
        finally:  # If the columns are not clear, this may be why.
            if not (tags or restored or flags.task or flags.labels or flags.plain_scores):
                refuse_responses(table, columns)
        return Rows(table, columns, tags)

    def held_out(table: Table, train: Rows, is_val: bool) -> Rows:
        # A test file has the training file's names, or else those of the validation files.
        columns = train.columns
        wanted = set(map(fold, [*columns.inputs, columns.label]))
        table = gathered(table, flags.val_label or columns.label)
        own = not is_val and wanted <= set(map(fold, table.frame.columns))
        found = matching_columns(table, columns, [None, None, None] if own else renamed, tags)
        return Rows(table, found, tags)

    sources = read_parts(flags, tags, training, held_out, _has_labels)
    if any(renamed) and not sources.val and not flags.test:
        raise InputError("--val_first_sequence, --val_second_sequence and --val_label need --val.")
    return sources.map(with_text)


def _training_columns(
    table: Table, flags: TextFlags, tags: bool, restored: Task | None
) -> tuple[Table, Columns]:
    """Several 0/1 columns of labels become one, so the table is given too."""
    first, second, label = flags.first_sequence, flags.second_sequence, flags.label
    names = set(table.frame.columns)
    if restored and not first and not second and set(restored.inputs) <= names:
        first, second = restored.inputs[0], next(iter(restored.inputs[1:]), None)
    if restored and not label and _has_column(table, restored.label):
        label = restored.label
    try:
        table = gathered(table, label)
        return table, choose_columns(table, first, second, label, tags)
    except InputError as error:
        if label or tags or len(switches := switch_columns(table)) < 2:
            raise
        if flags.task != "multilabel":
            raise InputError(
                f"{error} If each 0/1 column is a label: --task multilabel.", flag="task"
            ) from None
    table = gathered(table, label := ",".join(sorted(switches)))
    return table, replace(choose_columns(table, first, second, label, tags), guessed=True)


def _has_column(table: Table, label: str) -> bool:
    names = set(table.frame.columns)
    return label in names or names.issuperset(rejoined(label, names))


def _has_labels(table: Table, train: Rows) -> bool:
    column, tags = train.columns.label, train.tags
    if not _has_column(table, column):
        return False
    if (cells := table.frame.get(column)) is None:  # Several 0/1 columns.
        return bool(set(switch_columns(table)) & set(rejoined(column, table.frame)))
    if not tags and holds_lists(cells):
        return cells.map(str).nunique() > 1
    labels = Rows(table, Columns([], column), tags).labels()
    # Scores that are withheld are all -1 or all 0.
    return len(set(labels)) > 1


def with_text(rows: Rows) -> Rows:
    if rows.tags:
        _check_sentences(rows)
        return rows.without(np.array([not words for words in rows.inputs()[0]]), "words")
    blank = [pd.Series(texts, dtype=TEXT).str.strip() == "" for texts in rows.inputs()]
    return rows.without(np.all(blank, axis=0), "text")


def _check_sentences(rows: Rows) -> None:
    sentences = rows.inputs()[0]
    if len(sentences) > 1 and max(map(len, sentences)) == 1:
        raise InputError(
            f"Each sentence of {rows.table.name} is a single word. Put a whole sentence in each "
            "row, or save the file as .conll, with a blank line only after each sentence."
        )
    distinct = {word for words in sentences for word in words}
    if "O" in distinct and all(word.startswith(("B-", "I-")) for word in distinct - {"O"}):
        raise InputError(
            f'"{rows.columns.inputs[0]}" in {rows.table.name} holds tags, not words. Name the '
            "columns with --first_sequence and --label, or for CoNLL with --columns tags,tokens.",
            flag="first_sequence",
        )
    pairs = zip(sentences, rows.cells(rows.columns.label), strict=True)
    for row, (words, tags) in enumerate(pairs):
        if len(words) != len(tags):
            raise InputError(
                f"{rows.table.where(row)} has {len(words)} words and {len(tags)} tags. "
                "Each word needs one tag."
            )
        if "" in tags:
            raise InputError(
                f"{where_word(rows.table, row, tags.index(''))} has no tag. "
                "Use O for a word outside any entity."
            )
