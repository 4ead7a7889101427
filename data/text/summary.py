"""Tells the user how their text data was understood."""

import numpy as np

from tuneyard.data.cells.names import listed
from tuneyard.data.text.sequences import Part, Parts
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.task import Task

SHOWN_LABELS = 8
# Short texts such as "Thanks!" repeat by chance.
HARMLESS_REPEATS = 0.05


def row_counts(rows: Sources) -> dict[str, int]:
    return {
        "train_rows": len(rows.train),
        "val_rows": sum(map(len, rows.val.values())),
        "test_rows": len(rows.test) if rows.test else 0,
    }


def describe(
    task: Task, rows: Sources, parts: Parts, split: str, model: str, guessed_kind: bool
) -> list[str]:
    train, val, test = row_counts(rows).values()
    lines = [
        f"{rows.train.table.name}: {train:,} training, {val:,} validation and {test:,} test "
        f"{'sentences' if task.kind == 'tags' else 'rows'} ({split})."
    ]
    if len(rows.val) > 1:
        sets = ", ".join(f"{name} ({len(part):,})" for name, part in rows.val.items())
        lines.append(f"Validation sets, whose mean is ranked: {sets}.")
    inputs = " and ".join(f'"{name}"' for name in task.inputs)
    guessed = " (guessed; --first_sequence and --label choose others)" * rows.train.columns.guessed
    lines.append(f'Predicts "{task.label}" from {inputs}{guessed}.')
    lines.append(_describe_labels(task, parts.train, guessed_kind))
    lengths, too_long = parts.train.sequences.lengths, _too_long(parts)
    fate = "split into windows" if task.kind == "tags" else "truncated"
    lines.append(
        f"{model}: {lengths.mean():.0f} tokens per row on average, {lengths.max()} at most. "
        f"Rows {fate} at {task.max_length} tokens: {too_long:,}."
    )
    return lines


def _describe_labels(task: Task, train: Part, guessed_kind: bool) -> str:
    if task.kind == "number":
        values = train.targets.values
        other = " (--task classification would make them classes)"
        hint = other if guessed_kind and not (values % 1).any() else ""
        return f"Numbers from {values.min():g} to {values.max():g}{hint}."
    numeric = guessed_kind and len(task.labels) > 2 and all(map(str.isdigit, task.labels))
    hint = " (--task regression would make them numbers)" if numeric else ""
    return f"{len(task.labels)} {task.kind}: {listed(task.labels, SHOWN_LABELS)}{hint}."


def warn(task: Task, sources: Sources, rows: Sources, parts: Parts) -> list[str]:
    """`sources` are the files as they were read, and `rows` the same after splitting."""
    warnings = [note for source in sources.all() for note in source.table.notes]
    total = sum(row_counts(rows).values())
    if task.kind != "tags" and (too_long := _too_long(parts)):
        warnings.append(
            f"{too_long:,} of {total:,} rows are longer than {task.max_length} tokens and were "
            "truncated. The model never sees their ends."
        )
    if task.labels:
        counts = np.bincount(parts.train.targets.values, minlength=len(task.labels))
        if absent := [task.labels[number] for number in np.flatnonzero(counts == 0)]:
            warnings.append(f"No training row has these labels: {listed(absent, SHOWN_LABELS)}.")
        if task.kind == "classes" and np.median(counts) < 2:
            warnings.append(f'Most labels in "{task.label}" occur only once. Check --label.')
        if task.kind == "tags" and all(map(str.isdigit, task.labels)):
            warnings.append(
                "The tags are numbers, so val_f1 scores single words. "
                "For entities, use names such as B-PER, I-PER and O."
            )
    return list(dict.fromkeys(warnings + _repeats(rows)))


def _repeats(rows: Sources) -> list[str]:
    def texts(part: Rows) -> list[str]:
        return list(map(repr, zip(*part.inputs(), strict=True)))

    known = set(texts(rows.train))
    held = [text for part in rows.held_out() for text in texts(part)]
    count = sum(text in known for text in held)
    if count <= HARMLESS_REPEATS * len(held):
        return []
    return [
        f"{count:,} of the {len(held):,} validation and test rows repeat a training text, which "
        "flatters their score. If they are copies, remove them or use --split group:COL."
    ]


def _too_long(parts: Parts) -> int:
    every = [parts.train, *parts.val.values(), parts.test]
    return sum(part.sequences.too_long for part in every if part)
