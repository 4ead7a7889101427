"""Labelled rows: what kind of answer they have, and how they are split."""

import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np

from tuneyard.data.splits import split_rule, split_table
from tuneyard.data.text import labels
from tuneyard.data.text.sequences import Targets, val_stem
from tuneyard.data.text.sources import Rows, Sources, read_sources
from tuneyard.data.text.task import Kind, Task
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags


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
        return Targets(labels.label_numbers(rows, self.labels), np.array(lengths, np.int64))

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
    return "classes" if flags.labels or sources.class_names else labels.guess_kind(sources.train)


def _label_names(
    flags: TextFlags, sources: Sources, kind: Kind, restored: Task | None
) -> list[str]:
    if kind == "number":
        return []
    if restored:
        return labels.choose_labels(sources, restored.labels, "the labels of the restored model")
    if flags.labels:
        return labels.choose_labels(sources, flags.labels, "--labels")
    return labels.choose_labels(sources, sources.class_names or None, "the data set's labels")


def _with_numbers(sources: Sources) -> Sources:
    """Reads each file's labels as numbers, once and before it is split, and drops the missing."""

    def numbered(rows: Rows) -> Rows:
        values = labels.numbers_of(rows)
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
