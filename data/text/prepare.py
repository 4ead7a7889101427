"""Checks a text search's data and model, and writes out all that its workers need."""

import shutil
from pathlib import Path

from tuneyard.data.text import pretrained, summary
from tuneyard.data.text.examples import check_learnable, fingerprint, read_examples
from tuneyard.data.text.restore import restored_task
from tuneyard.data.text.scores import RANKED, metric_names
from tuneyard.data.text.sequences import Parts, targets_file, tokens_file
from tuneyard.data.text.staged import Staged, read_staged
from tuneyard.data.text.task import PRETRAINED_FOLDER, TASK_FILE, TOKENIZER_FOLDER, Task, Training
from tuneyard.data.text.tokenise import (
    Facts,
    Request,
    request_for,
    tokenise,
    tokenizer_for,
    tokenizer_identity,
)
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags
from tuneyard.hooks import Prepared
from tuneyard.s3 import is_s3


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

    # Only now, with the rows known to be good, is anything downloaded or slow to import.
    request = request_for(flags, tags, restore, restored)
    facts, notes = _write_tokens(request, inputs, staged, folder)
    is_folder = (
        is_s3(flags.model_name_or_path) or Path(flags.model_name_or_path).expanduser().is_dir()
    )
    task = Task(
        kind=kind,
        inputs=parts.train.columns.inputs,
        label=parts.train.columns.label,
        labels=examples.labels,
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
    for stem in stems:
        targets[stem].write(targets_file(folder, stem))

    written = Parts.read(folder)
    # Squared error overshoots at rates that cross-entropy bears.
    low, default, high = (rate / 2 if kind == "number" else rate for rate in facts.learning_rates)
    guessed_kind = not (flags.task or flags.labels or restored or tags or staged)
    return Prepared(
        fingerprint=fingerprint(inputs, targets, examples.labels),
        rows=summary.row_counts(parts),
        metrics=metric_names(task, list(parts.val)),
        metric=RANKED[kind],
        summary=summary.describe(task, parts, written, split, request.model_name, guessed_kind),
        warnings=summary.warn(task, whole.sources, parts, written) + notes,
        ranges={"lr": (low, default, high)},
    )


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
