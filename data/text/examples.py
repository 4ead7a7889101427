"""Labelled rows: what kind of answer they have, and how they are split."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import FoundSplit, GenerateFlags, PretrainedFlags, TextFlags
from tuneyard.data.cells import Spelling
from tuneyard.data.columns import ColumnReader
from tuneyard.data.labels import clean_labels
from tuneyard.data.leaks import Labelled, choose_split
from tuneyard.data.names import label_key, listed, plain_name, rejoined
from tuneyard.data.reading import Table
from tuneyard.data.reading.source import CLASSES
from tuneyard.data.splits import Rule, split_rule, split_table
from tuneyard.data.text import multilabel
from tuneyard.data.text.chats import held_out_rows, joined_prompts, read_responses
from tuneyard.data.text.columns import Columns, choose_columns
from tuneyard.data.text.sources import Rows, Sources, read_sources, with_text
from tuneyard.data.text.targets import TextTarget
from tuneyard.data.text.task import TARGETS, Kind, Task
from tuneyard.errors import InputError, about_flag, did_you_mean

MOST_GRADES = 20
ROWS_PER_NUMBERED_CLASS = 5
_PROBED_CHARACTERS = 2000
WITHHELD = "-1"
"""The custom in hub data sets for a row that has no label."""


def guess_kind(rows: Rows) -> Kind:
    """Whole numbers are classes if there are few, or if they count up and each has some rows."""
    reader = ColumnReader(rows.table)
    if reader.kind(rows.columns.label) != "number":
        return "classes"
    values = reader.numbers(rows.columns.label).values
    distinct = np.unique(values[~np.isnan(values)])
    if (distinct % 1).any():
        return "number"
    if len(distinct) <= MOST_GRADES:
        return "classes"
    counts_up = distinct[0] in (-1, 0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    well_filled = len(values) >= ROWS_PER_NUMBERED_CLASS * len(distinct)
    return "classes" if counts_up and well_filled else "number"


def with_numbers(rows: Rows) -> Rows:
    """Reads a file's labels as numbers, and leaves out the rows that have none."""
    values = ColumnReader(rows.table).numbers(rows.columns.label).values
    return rows.with_labels(values).without(np.isnan(values), "number as its label")


def find_labels(train: Rows) -> list[str]:
    """The training rows' labels in order, each in its commonest spelling."""
    cleaned = _cleaned(train, None)
    if train.tags:  # Every word has a tag, and "." or "-" is a part of speech.
        labels = {label or plain_name(text) for text, label in cleaned.items()}
    else:
        labels = set(cleaned.values()) - {""}
    column = f'"{train.columns.label}" in {train.table.name}'
    if len(labels) > CLASSES:
        raise InputError(
            f"{column} has {len(labels):,} different labels; the limit is {CLASSES:,}. "
            "Check --label.",
            flag="label",
        )
    others = labels - {WITHHELD}
    if WITHHELD in labels and not train.tags and len(others) > 1:
        # Beside only 0 and 1, it is as likely to be the lowest of three grades.
        if len(others) > 2 and others == set(map(str, range(len(others)))):
            labels = others
        elif not any(label.startswith("-") for label in others):
            train.table.notes.append(
                f"-1 in {column} is taken as a label. If it means a missing one, add "
                "--na_values=-1."
            )
    return sorted(labels, key=_natural_order)


def with_classes(rows: Rows, labels: list[str], origin: str, train: str) -> Rows:
    """Spells a file's labels as in `labels`, and leaves out the rows that have none.

    `origin` says where `labels` come from. It is empty if they were found in the file `train`.
    """
    written, cleaned = rows.labels(), _cleaned(rows, labels)
    if origin and not any(cleaned.values()):
        cleaned |= _named_numbers(rows, labels, origin)
    for text in dict.fromkeys(written):
        if not rows.tags and label_key(text) == WITHHELD:
            cleaned.setdefault(text, "")
        if text in cleaned and (cleaned[text] or not rows.tags):
            continue
        where = f'{rows.where_label(written.index(text))}: the label "{plain_name(text)}"'
        if origin:
            fix = "" if rows.tags else " Correct it, or skip such rows with --na_values."
            raise InputError(f"{where} is not in {origin}. {did_you_mean(text, labels)}{fix}")
        raise InputError(
            f"{where} never occurs in {train}, so it cannot be learnt. "
            "Correct it, add training rows for it, or list all labels with --labels."
        )
    if padded := [text for text in cleaned if text != text.strip() and cleaned.get(text.strip())]:
        rows.table.notes.append(
            f'{rows.where_label(written.index(padded[0]))}: "{padded[0]}" and '
            f'"{padded[0].strip()}" are one label.'
        )
    if rows.tags:
        sentences = rows.cells(rows.columns.label)
        return rows.with_labels([[cleaned[tag] for tag in tags] for tags in sentences])
    gaps = [text for text, label in cleaned.items() if text.strip() and not label]
    missing = ", ".join(f'"{text}"' for text in gaps)
    what = f"label (--labels can make one of {missing})" if missing else "label"
    names = np.array([cleaned[text] for text in written], object)
    return rows.with_labels(names).without(names == "", what)


def _named_numbers(rows: Rows, labels: list[str], origin: str) -> dict[str, str]:
    """The label that each number stands for, counted from 0, unless the labels are numbers too."""
    if any(map(str.isdigit, labels)):
        return {}
    names = {str(number): label for number, label in enumerate(labels)}
    named = {text: names[key] for text in set(rows.labels()) if (key := label_key(text)) in names}
    if named:
        pairs = listed([f"{number} = {label}" for number, label in names.items()], 8)
        rows.table.notes.append(f"The numbers in {rows.table.name} stand for {origin}: {pairs}.")
    return named


def _cleaned(rows: Rows, known: list[str] | None) -> dict[str, str]:
    written, table = rows.labels(), rows.table

    def where(text: str) -> str:
        return rows.where_label(written.index(text))

    if rows.tags:
        notes = table.notes if known else []  # Those on missing labels do not hold for tags.
        return clean_labels(written, rows.columns.label, notes, (), known, where)
    na_values = Spelling.of(table.frame).na_values
    return clean_labels(written, rows.columns.label, table.notes, na_values, known, where)


def _natural_order(label: str) -> tuple[int, float, str]:
    """Whole numbers by value, so that 10 follows 9, and then names."""
    return (0, int(label), label) if re.fullmatch("-?[0-9]+", label) else (1, 0, label)


@dataclass(frozen=True)
class Examples:
    kind: Kind
    labels: list[str]
    """Class or tag names in the head's order. Empty for a number."""
    sources: Sources
    found: FoundSplit | None = None
    """What `--split auto` found as it split them."""
    by_time: bool = False
    description: str = ""
    """How they were split."""

    @property
    def target(self) -> TextTarget:
        fields = {"names": [self.sources.train.columns.label], "labels": self.labels}
        return TARGETS[self.kind].model_validate(fields)

    def targets(self, rows: Rows) -> np.ndarray:
        return self.target.encode(rows.label_cells)

    def check_learnable(self) -> None:
        rows, flag = self.sources.train, "response" if self.target.writes else "label"
        if not np.ptp(self.targets(rows), axis=0).any():
            raise InputError(
                f'"{rows.columns.label}" is the same in all {len(rows):,} training rows of '
                f"{rows.table.name}, so there is nothing to learn. Check --{flag} and "
                "--dataset_size.",
                flag=flag,
            )

    def fingerprint(self) -> str:
        stems = self.sources.stems()
        inputs = {stem: rows.inputs() for stem, rows in stems.items()}
        answers = [self.targets(rows).tolist() for rows in stems.values()]
        return hashlib.sha256(json.dumps([inputs, answers, self.labels]).encode()).hexdigest()

    def split(self, flags: PretrainedFlags, seed: int) -> "Examples":
        """Holds out the parts that have no source of their own."""
        sources, train = self.sources, self.sources.train
        classes = self.targets(train) if self.target.one_class_per_row else None
        found, rule = None, Rule.given(train.table, flags)
        if flags.split == "auto" and not sources.val:
            found, rule = choose_split(self._labelled(), seed, flags.found_split)
        own = rule
        if self.target.writes:  # A prompt's other responses would give the answer away.
            prompts = [" ".join(one.casefold().split()) for one in joined_prompts(train.inputs())]
            rule = rule.together(pd.factorize(np.array(prompts, object))[0])
        # A data set's own splits count as --val and --test.
        given = {"val": dict.fromkeys(sources.val, "") or None, "test": sources.test and "given"}
        split = split_table(train.table, flags.model_copy(update=given), rule, seed, classes)
        if self.target.writes and rule.column:
            split = split.without_strays(own, rule.keys)
        train = replace(train, units=rule.keys)
        val = sources.val or {"val": train.take(split.val)}
        test = sources.test or (train.take(split.test) if len(split.test) else None)
        description = split.description
        if self.target.writes:
            description = description.replace("repeated rows", "rows that repeat a prompt")
        if sources.val and not flags.val:
            description = description.replace("--val is given", "the data set has its own splits")
        parts = Sources(train.take(split.train), val, test)
        by_time = rule.kind == "time" and not sources.val
        return Examples(self.kind, self.labels, parts, found, by_time, description)

    def _labelled(self) -> Labelled:
        """The training rows, as `--split auto` looks at them."""
        rows = self.sources.train
        columns = [[*map(" ".join, cells)] if rows.tags else cells for cells in rows.inputs()]
        joined = map(" ".join, zip(*columns, strict=True))
        texts = np.array([" ".join(text.casefold().split()) for text in joined], object)

        def probe(sample: np.ndarray, without: str) -> tuple[Any, Any]:
            from sklearn.feature_extraction.text import TfidfVectorizer
            from sklearn.linear_model import Ridge

            words = TfidfVectorizer(token_pattern=r"[\u3040-\u9fff]|\w+|\S", sublinear_tf=True)
            starts = [text[:_PROBED_CHARACTERS] for text in texts[sample]]
            return Ridge(0.3), words.fit_transform(starts)

        label = rows.columns.label
        used = {*rows.columns.inputs, label, *rejoined(label, rows.table.frame)}
        unused = [name for name in rows.table.frame if name not in used]
        values = self.target.by_row(rows.label_cells)
        return Labelled(ColumnReader(rows.table), [texts], values, probe, unused)


def read_examples(
    flags: TextFlags | GenerateFlags, tags: bool, restored: Task | None = None
) -> Examples:
    """The rows that the flags point to, with their labels checked. They are not split yet."""
    split_rule(flags.split)
    if isinstance(flags, GenerateFlags):
        sources, are_chats = read_responses(flags, restored)
        return Examples("chat" if are_chats else "response", [], sources)
    sources = read_sources(flags, tags, restored)
    kind = _kind(flags, sources, restored)
    if kind == "number":
        return Examples(kind, [], sources.map(with_numbers))
    labels, origin = _label_names(flags, sources, restored)
    train = sources.train
    if kind == "multilabel":
        return _with_several_labels(sources, labels, origin)
    labels = labels or find_labels(train)
    if kind == "classes" and _may_be_several(flags) and not origin:
        multilabel.refuse_joined(labels, f'"{train.columns.label}" of {train.table.name}')
    sources = sources.map(lambda rows: with_classes(rows, labels, origin, sources.train.table.name))
    if len(seen := set(sources.train.labels())) < 2:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} is always '
            f'"{seen.pop()}". Training needs two labels or more; check --label.',
            flag="label",
        )
    return Examples(kind, labels, sources)


def labelled_rows(table: Table, task: Task) -> Rows:
    """New rows for an exported model, with their labels spelt as its own are."""
    if task.target.writes:
        return held_out_rows(table, task.inputs, task.label)
    tags, origin = task.target.per_word, "the model's labels"
    table = multilabel.gathered(table, task.label)
    if tags and task.inputs[0] not in table.frame:  # CoNLL has no names to agree with a JSONL's.
        columns = choose_columns(table, None, None, None, tags)
    else:
        columns = Columns([*map(table.column, task.inputs)], table.column(task.label))
    rows = with_text(Rows(table, columns, tags))
    if task.kind == "multilabel":
        lists = multilabel.label_lists(rows.table, columns.label, task.labels, origin)
        return rows.with_labels(lists)
    return with_classes(rows, task.labels, origin, "") if task.labels else with_numbers(rows)


def _with_several_labels(sources: Sources, labels: list[str], origin: str) -> Examples:
    def lists(rows: Rows) -> list[list[str]]:
        return multilabel.label_lists(rows.table, rows.columns.label, labels, origin)

    labels = labels or sorted({*chain(*lists(sources.train))}, key=_natural_order)
    if not 2 <= len(labels) <= CLASSES:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} has {len(labels):,} '
            f"different labels; multilabel takes 2 to {CLASSES:,}. Check --label.",
            flag="label",
        )
    return Examples("multilabel", labels, sources.map(lambda rows: rows.with_labels(lists(rows))))


@about_flag("task")
def _kind(flags: TextFlags, sources: Sources, restored: Task | None) -> Kind:
    if flags.task == "regression" and (sources.train.tags or flags.labels):
        reason = "tags are classes" if sources.train.tags else "--labels lists classes"
        raise InputError(f"--task regression predicts a number, but {reason}. Leave it out.")
    if flags.task == "multilabel" and sources.train.tags:
        raise InputError("A word has one tag. For --task multilabel, use the text space.")
    if restored:
        return restored.kind
    if sources.train.tags:
        return "tags"
    if flags.task in ("classification", "regression"):
        return "number" if flags.task == "regression" else "classes"
    if flags.task or (_may_be_several(flags) and multilabel.holds_lists(sources.train.label_cells)):
        return "multilabel"
    return "classes" if flags.labels or sources.class_names else guess_kind(sources.train)


def _may_be_several(flags: TextFlags) -> bool:
    """Whether a cell that lists labels suggests several. In format 1 it was one class."""
    return not (flags.task or flags.one_label)


def _label_names(
    flags: TextFlags, sources: Sources, restored: Task | None
) -> tuple[list[str], str]:
    """The labels in the head's order, and what lists them. Both are empty if nothing does."""
    if restored:
        return restored.labels, "the labels of the restored model"
    origin = "--labels" if flags.labels else "the data set's labels"
    labels = [plain_name(label) for label in flags.labels or sources.class_names]
    if "" in labels or len(set(labels)) < len(labels):
        raise InputError(f"{origin} must name each label once; got {','.join(labels)}.")
    return labels, origin if labels else ""
