"""Labelled rows: what kind of answer they have, and how they are split."""

import hashlib
import json
import re
from dataclasses import dataclass, replace

import numpy as np

from tuneyard.core.flags import TextFlags
from tuneyard.data.cells import are_integers, fold, plain_name
from tuneyard.data.columns import ColumnReader
from tuneyard.data.reading.source import CLASSES
from tuneyard.data.splits import split_rule, split_table
from tuneyard.data.text.sources import Rows, Sources, read_sources
from tuneyard.data.text.task import Kind, Targets, Task, val_stem
from tuneyard.errors import InputError, did_you_mean

MOST_GRADES = 20
ROWS_PER_NUMBERED_CLASS = 5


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
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    well_filled = len(values) >= ROWS_PER_NUMBERED_CLASS * len(distinct)
    return "classes" if counts_up and well_filled else "number"


def numbers_of(rows: Rows) -> np.ndarray:
    """NaN where the label is missing."""
    return ColumnReader(rows.table).numbers(rows.columns.label).values


def choose_labels(sources: Sources, listed: list[str] | None, lister: str) -> list[str]:
    """The label names in the head's order. `lister` says where `listed` comes from."""
    if listed is not None:
        listed = [plain_name(label) for label in listed]
        if "" in listed or len(set(listed)) < len(listed):
            raise InputError(f"{lister} must name each label once; got {','.join(listed)}.")
    seen = {plain_name(label) for label in set(sources.train.labels())}
    if len(seen) > CLASSES:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} has {len(seen):,} '
            f"different labels; the limit is {CLASSES:,}. Check --label."
        )
    _refuse_near_twins(sources.all(), listed or [])
    labels = listed or sorted(seen, key=_natural_order)
    known = set(labels)
    for rows in sources.all():
        for label, position in _first_positions(rows).items():
            if plain_name(label) in known:
                continue
            where = f'{rows.where_label(position)}: the label "{plain_name(label)}"'
            if listed:
                raise InputError(f"{where} is not in {lister}. {did_you_mean(label, labels)}")
            raise InputError(
                f"{where} never occurs in {sources.train.table.name}, so it cannot be learnt. "
                "Correct it, add training rows for it, or list all labels with --labels."
            )
    if len(seen) < 2:
        raise InputError(
            f'"{sources.train.columns.label}" in {sources.train.table.name} is always '
            f'"{seen.pop()}". Training needs two labels or more; check --label.'
        )
    return labels


def _first_positions(rows: Rows) -> dict[str, int]:
    first: dict[str, int] = {}
    for position, label in enumerate(rows.labels()):
        first.setdefault(label, position)
    return first


def _refuse_near_twins(sources: list[Rows], listed: list[str]) -> None:
    first: dict[str, tuple[str, Rows, int]] = {}
    for rows in sources:
        for label, at in _first_positions(rows).items():
            key = fold(plain_name(label)).replace(" ", "")
            other, other_rows, position = first.setdefault(key, (label, rows, at))
            if label == other or {plain_name(label), plain_name(other)} <= set(listed):
                continue
            if (
                plain_name(label) == plain_name(other) and label.strip() != other.strip()
            ):  # 3 and 3.0
                continue
            raise InputError(
                f'{rows.where_label(at)}: the label "{label}" differs from '
                f'"{other}" ({other_rows.where_label(position)}) only by case or spaces. '
                "Spell them alike or, if they do differ, list all labels with --labels."
            )


def _natural_order(label: str) -> tuple[int, float, str]:
    """Whole numbers by value, so that 10 follows 9, and then names."""
    return (0, int(label), label) if re.fullmatch("-?[0-9]+", label) else (1, 0, label)


def label_numbers(rows: Rows, labels: list[str]) -> np.ndarray:
    written = rows.labels()
    numbers = {label: labels.index(plain_name(label)) for label in set(written)}
    return np.array([numbers[label] for label in written], np.int64)


def typed_labels(labels: list[str]) -> np.ndarray:
    """The labels as predictions: integers or booleans if that is what they all spell."""
    if are_integers(labels):
        return np.array([int(label) for label in labels])
    if set(labels) == {"True", "False"}:
        return np.array([label == "True" for label in labels])
    return np.array(labels, dtype=object)


@dataclass(frozen=True)
class Examples:
    kind: Kind
    labels: list[str]
    """Class or tag names in the head's order. Empty for a number."""
    sources: Sources

    def stems(self) -> dict[str, Rows]:
        """Each part, by the name that its files have."""
        sources = self.sources
        val = {val_stem(number): rows for number, rows in enumerate(sources.val.values())}
        return {"train": sources.train} | val | ({"test": sources.test} if sources.test else {})

    def targets(self, rows: Rows) -> Targets:
        if not self.labels:
            return Targets(rows.table.frame[rows.columns.label].to_numpy(), np.empty(0, np.int64))
        lengths = [len(words) for words in rows.inputs()[0]] if rows.tags else []
        return Targets(label_numbers(rows, self.labels), np.array(lengths, np.int64))

    def split(self, flags: TextFlags, seed: int) -> tuple["Examples", str]:
        """Holds out the parts that have no source of their own, and says how."""
        sources, train = self.sources, self.sources.train
        classes = self.targets(train).values if self.kind == "classes" else None
        # A data set's own splits count as --val and --test.
        given = {"val": dict.fromkeys(sources.val, "") or None, "test": sources.test and "given"}
        split = split_table(train.table, flags.model_copy(update=given), seed, classes)
        val = sources.val or {"val": train.take(split.val)}
        test = sources.test or (train.take(split.test) if len(split.test) else None)
        description = split.description
        if sources.val and not flags.val:
            description = description.replace("--val is given", "the data set has its own splits")
        return replace(self, sources=Sources(train.take(split.train), val, test)), description


def read_examples(flags: TextFlags, tags: bool, restored: Task | None = None) -> Examples:
    """The rows that the flags point to, with their labels checked. They are not split yet."""
    split_rule(flags.split)
    sources = read_sources(flags, tags, restored)
    kind = _kind(flags, sources, restored)
    names = _label_names(flags, sources, kind, restored)
    return Examples(kind, names, _with_numbers(sources) if kind == "number" else sources)


def check_learnable(rows: Rows, targets: Targets) -> None:
    if np.ptp(targets.values) == 0:
        raise InputError(
            f'"{rows.columns.label}" is the same in all {len(rows):,} training rows of '
            f"{rows.table.name}, so there is nothing to learn. Check --label and --dataset_size."
        )


def fingerprint(inputs: dict[str, list], targets: dict[str, Targets], names: list[str]) -> str:
    answers = [part.values.tolist() for part in targets.values()]
    return hashlib.sha256(json.dumps([inputs, answers, names]).encode()).hexdigest()


def _kind(flags: TextFlags, sources: Sources, restored: Task | None) -> Kind:
    if flags.task == "regression" and (sources.train.tags or flags.labels):
        reason = "tags are classes" if sources.train.tags else "--labels lists classes"
        raise InputError(f"--task regression predicts a number, but {reason}. Leave it out.")
    if restored:
        return restored.kind
    if sources.train.tags:
        return "tags"
    if flags.task:
        return "number" if flags.task == "regression" else "classes"
    return "classes" if flags.labels or sources.class_names else guess_kind(sources.train)


def _label_names(
    flags: TextFlags, sources: Sources, kind: Kind, restored: Task | None
) -> list[str]:
    if kind == "number":
        return []
    if restored:
        return choose_labels(sources, restored.labels, "the labels of the restored model")
    if flags.labels:
        return choose_labels(sources, flags.labels, "--labels")
    return choose_labels(sources, sources.class_names or None, "the data set's labels")


def _with_numbers(sources: Sources) -> Sources:
    """Reads each file's labels as numbers, once and before it is split, and drops the missing."""

    def numbered(rows: Rows) -> Rows:
        values = numbers_of(rows)
        if (gaps := np.isnan(values)).all():
            raise InputError(f'"{rows.columns.label}" in {rows.table.name} holds no number.')
        if gaps.any():
            rows.table.notes.append(
                f"{rows.table.where(int(gaps.argmax()))} has no number as its label. "
                f"Such rows ({gaps.sum():,}) are left out."
            )
        frame = rows.table.frame.copy()
        frame[rows.columns.label] = values
        return replace(rows, table=replace(rows.table, frame=frame)).take(np.flatnonzero(~gaps))

    val = {name: numbered(rows) for name, rows in sources.val.items()}
    return Sources(numbered(sources.train), val, numbered(sources.test) if sources.test else None)
