"""Checks a text search's data and model, and writes out all that its workers need."""

import json
import shutil
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.core.family import Prepared
from tuneyard.core.flags import TextFlags, checked
from tuneyard.data.labels import check_class_flags, positive_class
from tuneyard.data.leaks import found_flags
from tuneyard.data.names import listed
from tuneyard.data.text import pretrained
from tuneyard.data.text.examples import check_learnable, fingerprint, read_examples
from tuneyard.data.text.pretrained import RATE_FACTORS
from tuneyard.data.text.scores import RANKED, metric_names
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.staged import Staged, read_staged
from tuneyard.data.text.task import (
    PRETRAINED_FOLDER,
    TASK_FILE,
    TOKENIZER_FOLDER,
    Part,
    Parts,
    Task,
    Training,
    base_folder,
    inputs_file,
    restored_task,
    targets_file,
    tokens_file,
    units_file,
)
from tuneyard.data.text.tokenise import (
    Facts,
    Request,
    request_for,
    tokenise,
    tokenizer_for,
    tokenizer_identity,
)
from tuneyard.errors import InputError

SHOWN_LABELS = 8
LABEL_SMOOTHING = 0.1
_MODEL = "model_name_or_path"
# Short texts such as "Thanks!" repeat by chance.
HARMLESS_REPEATS = 0.05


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
    restored = restored_task(restore, flags, tags) if restore else None
    staged = None if tags else read_staged(flags, restored)
    whole = staged.examples if staged else read_examples(flags, tags, restored)
    examples, split = (whole, "as staged") if staged else whole.split(flags, seed)
    kind, parts, stems = examples.kind, examples.sources, examples.stems()
    inputs = {stem: rows.inputs() for stem, rows in stems.items()}
    targets = {stem: examples.targets(rows) for stem, rows in stems.items()}
    check_learnable(parts.train, targets["train"])
    if restored and len(restored.inputs) != len(parts.train.columns.inputs):
        wanted = "a pair of texts" if len(restored.inputs) == 2 else "one text"
        raise InputError(
            f"The model of --restore takes {wanted}. Check --first_sequence and --second_sequence."
        )

    count = len(examples.labels)
    check_class_flags(flags, parts.train.columns.label, kind, count)
    smoothing = _smoothing(flags, kind)
    # A restored model keeps its threshold, but that of several labels suits only its own weights.
    threshold = flags.threshold or (
        "best" if kind == "multilabel" else restored and restored.threshold
    )
    known, positive = targets["train"].values, 1
    if restored and restored.threshold and not (flags.threshold or flags.positive):
        positive = restored.positive
    elif kind == "classes":
        positive = positive_class(examples.labels, known, flags)

    # Only now, with the rows known to be good, is anything downloaded or slow to import.
    bases = [dict(zip(flags.choices, one, strict=True)) for one in product(*flags.choices.values())]
    revisions = flags.revisions | whole.sources.revisions
    lines, notes = [], []
    for number, base in enumerate(bases):
        (into := base_folder(folder, number)).mkdir(exist_ok=True)
        request = _request(flags, base, revisions, tags, restore, restored)
        facts, said = _write_tokens(request, inputs, staged, into)
        hub_name = request.model_name if _MODEL in request.revisions else ""
        task = Task(
            kind=kind,
            inputs=parts.train.columns.inputs,
            label=parts.train.columns.label,
            labels=examples.labels,
            base_model=restored.base_model if restored else hub_name,
            max_length=facts.max_length,
            pad_id=facts.pad_id,
            pad_left=facts.pad_left,
            vocabulary=facts.vocabulary,
            trust_remote_code=flags.trust_remote_code,
            threshold=0.5 if threshold == "best" else threshold or None,
            positive=positive,
            never_negative=kind == "number" and not flags.plain_scores and bool(known.min() >= 0),
        )
        # Numbers and tags overshoot at rates that classes bear.
        factor = 0.5 if kind in ("number", "tags") else 1
        low, lr, high = (rate * factor for rate in facts.learning_rates)
        training = Training(
            val_sets=list(parts.val),
            eval_batch_size=flags.per_device_eval_batch_size,
            precision=flags.precision,
            balanced=bool(flags.class_weight),
            finds_threshold=threshold == "best",
            calibrates=not flags.plain_scores,
            by_time=examples.by_time,
            refits_on=["val", *["test"] * (not whole.sources.test)]
            * bool(examples.by_time and examples.found),
            label_smoothing=smoothing,
            resets_pooler=kind == "classes" and not flags.plain_recipe,
            dropout=kind != "number" or flags.plain_recipe,
            lr=lr,
            bases=bases,
        )
        task.write(into)
        training.write(into)
        _link_pretrained(request.model, into / PRETRAINED_FOLDER)
        for stem, rows in stems.items():
            np.save(
                units_file(into, stem), np.arange(len(rows)) if rows.units is None else rows.units
            )
            targets[stem].write(targets_file(into, stem))
            inputs_file(into, stem).write_text(json.dumps(inputs[stem]))
        written = Parts.read(into)
        lines.append(_describe_tokens(task, written, request.model_name))
        notes += warn(task, whole.sources, parts, written) + said
    notes += _repeats(parts, examples.found is not None)

    guessed_kind = not (flags.task or flags.labels or restored or tags or staged)
    summary = describe(task, parts, written, split, guessed_kind) + lines
    summary += [
        f"{_pinned(flags, key)} is pinned to commit {sha}." for key, sha in revisions.items()
    ]
    # The plain accuracy would prefer the epochs that have learnt least from the weights.
    balanced = flags.class_weight and kind == "classes"
    return Prepared(
        fingerprint=fingerprint(inputs, targets, examples.labels),
        rows=row_counts(parts),
        metrics=metric_names(task, training),
        metric="val_balanced_accuracy" if balanced else RANKED[kind],
        summary=summary,
        warnings=[*(examples.found.findings if examples.found else []), *dict.fromkeys(notes)],
        ranges={"lr_factor": RATE_FACTORS} if _MODEL in flags.choices else {"lr": (low, lr, high)},
        settled=({"revisions": revisions} if revisions else {}) | found_flags(examples.found),
    )


def _smoothing(flags: TextFlags, kind: str) -> float:
    # Weights would multiply the rare classes' share of every row's target.
    suits = kind == "classes" and not flags.class_weight
    if flags.label_smoothing and not suits:
        raise InputError(
            "--label_smoothing needs one class for each text, and no --class_weight. Leave it out."
        )
    if flags.label_smoothing is not None:
        return flags.label_smoothing
    # Without calibration, smoothed probabilities might never reach a fixed threshold.
    unreachable = flags.plain_scores and isinstance(flags.threshold, float)
    return LABEL_SMOOTHING if suits and not unreachable else 0


def _request(
    flags: TextFlags,
    base: dict[str, Any],
    revisions: dict[str, str],
    tags: bool,
    restore: Path | None,
    restored: Task | None,
) -> Request:
    """Downloads one base, and adds its commits to `revisions`."""
    keys = {"preprocessor": "preprocessor", _MODEL: base.get(_MODEL, _MODEL)}
    pins = {flag: revisions[key] for flag, key in keys.items() if key in revisions}
    checked(TextFlags, base)
    own = flags.model_copy(update=base | {"revisions": pins})
    request = request_for(own, tags, restore, restored)
    revisions |= {keys[flag]: commit for flag, commit in request.revisions.items()}
    return request


def _pinned(flags: TextFlags, key: str) -> str:
    return getattr(flags, key) if key in TextFlags.model_fields else key


def _write_tokens(
    request: Request, inputs: dict[str, list[list]], staged: Staged | None, folder: Path
) -> tuple[Facts, list[str]]:
    """Writes the tokenizer and each part's tokens. Gives warnings too."""
    if staged:
        cached, facts = tokenizer_for(request, len(inputs["train"]))
        if tokenizer_identity(request, facts) == staged.tokenizer:
            shutil.copytree(cached / TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER)
            for stem, sequences in staged.tokens.items():
                sequences.write(tokens_file(folder, stem))
            return facts, []
    cached, facts = tokenise(request, inputs)
    # Copies, so that clearing the cache does not end a running search.
    shutil.copytree(cached / TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER)
    for stem in inputs:
        shutil.copyfile(tokens_file(cached, stem), tokens_file(folder, stem))
    other = "The staged tokens are for another tokenizer or --max_length, so they were made anew."
    return facts, [other] if staged else []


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


def row_counts(rows: Sources) -> dict[str, int]:
    return {
        "train_rows": len(rows.train),
        "val_rows": sum(map(len, rows.val.values())),
        "test_rows": len(rows.test) if rows.test else 0,
    }


def describe(task: Task, rows: Sources, parts: Parts, split: str, guessed_kind: bool) -> list[str]:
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
    return [*lines, _describe_labels(task, parts.train, guessed_kind)]


def _describe_tokens(task: Task, parts: Parts, model: str) -> str:
    lengths, too_long = parts.train.sequences.lengths, _too_long(parts)
    fate = "split into windows" if task.kind == "tags" else "truncated"
    return (
        f"{model}: {lengths.mean():.0f} tokens per row on average, {lengths.max()} at most. "
        f"Rows {fate} at {task.max_length} tokens: {too_long:,}."
    )


def _describe_labels(task: Task, train: Part, guessed_kind: bool) -> str:
    if task.kind == "number":
        values = train.targets.values
        other = " (--task classification would make them classes)"
        hint = other if guessed_kind and not (values % 1).any() else ""
        return f"Numbers from {values.min():g} to {values.max():g}{hint}."
    if task.kind == "multilabel":
        each = f"{train.targets.values.sum(axis=1).mean():.1f} to a row on average"
        return f"{len(task.labels)} labels, {each}: {listed(task.labels, SHOWN_LABELS)}."
    numeric = guessed_kind and len(task.labels) > 2 and all(map(str.isdigit, task.labels))
    hint = " (--task regression would make them numbers)" if numeric else ""
    if task.kind == "classes" and len(task.labels) == 2:
        hint = f"; {task.labels[task.positive]} is positive"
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
        counts = _label_counts(task, parts.train)
        if absent := [task.labels[number] for number in np.flatnonzero(counts == 0)]:
            warnings.append(f"No training row has these labels: {listed(absent, SHOWN_LABELS)}.")
        for name, part in parts.val.items():
            if lacking := [*np.flatnonzero((counts > 0) & (_label_counts(task, part) == 0))]:
                which = f"of {name} " if len(parts.val) > 1 else ""
                labels = listed([task.labels[number] for number in lacking], SHOWN_LABELS)
                warnings.append(
                    f"No validation row {which}has these labels, so trials are ranked without "
                    f"them: {labels}."
                )
        if task.kind == "classes" and np.median(counts) < 2:
            warnings.append(f'Most labels in "{task.label}" occur only once. Check --label.')
        if task.kind == "tags" and all(map(str.isdigit, task.labels)):
            warnings.append(
                "The tags are numbers, so val_f1 scores single words. "
                "For entities, name them in order: --labels O,B-PER,I-PER."
            )
    return warnings


def _label_counts(task: Task, part: Part) -> np.ndarray:
    values = part.targets.values
    return (
        values.sum(axis=0) if values.ndim > 1 else np.bincount(values, minlength=len(task.labels))
    )


def _repeats(rows: Sources, copies_stay_together: bool) -> list[str]:
    def texts(part: Rows) -> list[str]:
        return list(map(repr, zip(*part.inputs(), strict=True)))

    known = set(texts(rows.train))
    # Whatever `--split auto` has parted is alike by chance, as new texts will be.
    apart = [part for part in rows.held_out() if part.units is None or not copies_stay_together]
    held = [text for part in apart for text in texts(part)]
    count = sum(text in known for text in held)
    if count <= HARMLESS_REPEATS * len(held):
        return []
    return [
        f"{count:,} of the {len(held):,} validation and test rows repeat a training text, which "
        "flatters their score. Remove them, or let --split auto divide one file."
    ]


def _too_long(parts: Parts) -> int:
    every = [parts.train, *parts.val.values(), parts.test]
    return sum(part.sequences.too_long for part in every if part)
