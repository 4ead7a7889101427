"""Checks a text search's data and model, and writes out all that its workers need."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuneyard.data.splits import split_rule, split_table
from tuneyard.data.text import labels, pretrained, summary
from tuneyard.data.text.restore import restored_task
from tuneyard.data.text.scores import RANKED, metric_names
from tuneyard.data.text.sequences import Parts, Targets, targets_file, tokens_file, val_stem
from tuneyard.data.text.sources import Rows, Sources, read_sources
from tuneyard.data.text.task import (
    PRETRAINED_FOLDER,
    TASK_FILE,
    TOKENIZER_FOLDER,
    Kind,
    Task,
    Training,
)
from tuneyard.data.text.tokenise import Request, tokenise
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags
from tuneyard.hooks import Prepared


def prepare_text(
    flags: TextFlags, seed: int, folder: Path, restore: Path | None = None
) -> Prepared:
    """For a text or a pair, with a class or a number. `folder` exists and is empty."""
    return _prepare(flags, seed, folder, restore, tags=False)


def prepare_tokens(
    flags: TextFlags, seed: int, folder: Path, restore: Path | None = None
) -> Prepared:
    """For words that each have a tag. `folder` exists and is empty."""
    return _prepare(flags, seed, folder, restore, tags=True)


def _prepare(
    flags: TextFlags, seed: int, folder: Path, restore: Path | None, tags: bool
) -> Prepared:
    split_rule(flags.split)
    restored = restored_task(restore, flags, tags) if restore else None
    sources = read_sources(flags, tags, restored)
    kind = _kind(flags, sources, restored)
    names = _label_names(flags, sources, kind, restored)
    if kind == "number":
        sources = _with_numbers(sources)
    parts, split = _split(sources, flags, seed, names)
    stems = {"train": parts.train}
    stems |= {val_stem(number): rows for number, rows in enumerate(parts.val.values())}
    stems |= {"test": parts.test} if parts.test else {}
    inputs = {stem: rows.inputs() for stem, rows in stems.items()}
    targets = {stem: _targets(rows, names) for stem, rows in stems.items()}
    _check_training_rows(parts.train, targets["train"], restored)

    # Only now, with the rows known to be good, is anything downloaded or slow to import.
    request = _request(flags, tags, restore, restored)
    cached, facts = tokenise(request, inputs)
    is_folder = Path(flags.model_name_or_path).expanduser().is_dir()
    task = Task(
        kind=kind,
        inputs=parts.train.columns.inputs,
        label=parts.train.columns.label,
        labels=names,
        base_model=restored.base_model if restored else "" if is_folder else request.model_name,
        max_length=facts.max_length,
        pad_id=facts.pad_id,
        pad_left=facts.pad_left,
        vocabulary=facts.vocabulary,
        trust_remote_code=flags.trust_remote_code,
    )
    task.write(folder)
    Training(list(parts.val), flags.per_device_eval_batch_size, flags.precision).write(folder)
    _link_pretrained(request.model, folder / PRETRAINED_FOLDER)
    # Copies, so that clearing the cache does not end a running search.
    shutil.copytree(cached / TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER)
    for stem in stems:
        shutil.copyfile(tokens_file(cached, stem), tokens_file(folder, stem))
        targets[stem].write(targets_file(folder, stem))

    written = Parts.read(folder)
    # Squared error overshoots at rates that cross-entropy bears.
    low, default, high = (rate / 2 if kind == "number" else rate for rate in facts.learning_rates)
    guessed_kind = not (flags.task or flags.labels or restored or tags)
    return Prepared(
        fingerprint=_fingerprint(inputs, targets, names),
        rows=summary.row_counts(parts),
        metrics=metric_names(task, list(parts.val)),
        metric=RANKED[kind],
        summary=summary.describe(task, parts, written, split, request.model_name, guessed_kind),
        warnings=summary.warn(task, sources, parts, written),
        ranges={"lr": (low, default, high)},
    )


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


def _split(sources: Sources, flags: TextFlags, seed: int, names: list[str]) -> tuple[Sources, str]:
    train = sources.train
    classes = labels.label_numbers(train, names) if names and not train.tags else None
    # A data set's own splits count as --val and --test.
    given = {"val": dict.fromkeys(sources.val, "") or None, "test": sources.test and "given"}
    split = split_table(train.table, flags.model_copy(update=given), seed, classes)
    val = sources.val or {"val": train.take(split.val)}
    test = sources.test or (train.take(split.test) if len(split.test) else None)
    description = split.description
    if sources.val and not flags.val:
        description = description.replace("--val is given", "the data set has its own splits")
    return Sources(train.take(split.train), val, test), description


def _targets(rows: Rows, names: list[str]) -> Targets:
    if not names:
        return Targets(rows.table.frame[rows.columns.label].to_numpy(), np.empty(0, np.int64))
    lengths = [len(words) for words in rows.inputs()[0]] if rows.tags else []
    return Targets(labels.label_numbers(rows, names), np.array(lengths, np.int64))


def _check_training_rows(rows: Rows, targets: Targets, restored: Task | None) -> None:
    if np.ptp(targets.values) == 0:
        raise InputError(
            f'"{rows.columns.label}" is the same in all {len(rows):,} training rows of '
            f"{rows.table.name}, so there is nothing to learn. Check --label and --dataset_size."
        )
    if restored and len(restored.inputs) != len(rows.columns.inputs):
        wanted = "a pair of texts" if len(restored.inputs) == 2 else "one text"
        raise InputError(
            f"The model of --restore takes {wanted}. Check --first_sequence and --second_sequence."
        )


def _request(flags: TextFlags, tags: bool, restore: Path | None, restored: Task | None) -> Request:
    name = str(restore.absolute()) if restore else flags.model_name_or_path
    model = pretrained.fetch_model(name)
    return Request(
        model=model,
        model_name=name,
        tokenizer=pretrained.fetch_tokenizer(flags.preprocessor) if flags.preprocessor else model,
        tokenizer_name=flags.preprocessor or name,
        tags=tags,
        max_length=restored.max_length if restored else flags.max_length,
        trust_remote_code=flags.trust_remote_code,
    )


def _link_pretrained(model: Path, folder: Path) -> None:
    folder.mkdir()
    small = [
        path
        for path in pretrained.small_files(model)
        if path.name in ("config.json", TASK_FILE) or path.name.endswith((".py", ".index.json"))
    ]
    weights = pretrained.weight_files(model)
    for path in small:
        # An index for weights of another format would lead transformers to files that are absent.
        if not path.name.endswith(".index.json") or weights[0].suffix in path.name:
            shutil.copyfile(path, folder / path.name)
    for path in weights:
        (folder / path.name).symlink_to(path.resolve())


def _fingerprint(inputs: dict[str, list], targets: dict[str, Targets], names: list[str]) -> str:
    answers = [part.values.tolist() for part in targets.values()]
    return hashlib.sha256(json.dumps([inputs, answers, names]).encode()).hexdigest()
