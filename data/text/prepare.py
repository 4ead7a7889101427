"""Checks a text search's data and model, and writes out all that its workers need."""

import math
import shutil
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.core.declaring import checked
from tuneyard.core.family import Prepared
from tuneyard.core.flags import GenerateFlags, PretrainedFlags, TextFlags
from tuneyard.data.leaks import found_flags
from tuneyard.data.reference import Reference, keep_val_inputs
from tuneyard.data.targets import check_class_flags
from tuneyard.data.text import pretrained, task, tokenise
from tuneyard.data.text.examples import Examples, read_examples
from tuneyard.data.text.pretrained import RATE_FACTORS
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.staged import Staged, read_staged
from tuneyard.data.text.targets import TextTarget
from tuneyard.data.text.task import Part, Sequences, Task, TextData, Training, tokens_file
from tuneyard.data.text.tokenise import Facts, Request
from tuneyard.errors import InputError

LABEL_SMOOTHING = 0.1
_MODEL = "model_name_or_path"
# Short texts such as "Thanks!" repeat by chance.
HARMLESS_REPEATS = 0.05
STRETCH_TOKENS = 1_000_000
"""An epoch with more tokens is scored in stretches. MiniLM takes ten minutes for them on a core."""
WRITING_STRETCHES, MOST_STRETCHES = 4, 8


def prepare_text(
    flags: TextFlags | GenerateFlags,
    seed: int,
    folder: Path,
    restore: Path | None = None,
    tags: bool = False,
) -> Prepared:
    """Fills the empty `folder` for `TextData`. With `tags`, each word has an answer."""
    restored = task.restored_task(restore, flags, tags) if restore else None
    staged = None if tags or isinstance(flags, GenerateFlags) else read_staged(flags, restored)
    whole = staged.examples if staged else read_examples(flags, tags, restored)
    examples = whole if staged else whole.split(flags, seed)
    examples.check_learnable()
    parts, stems = examples.sources, examples.sources.stems()
    inputs = {stem: rows.inputs() for stem, rows in stems.items()}
    if writes := examples.target.writes:
        inputs = {stem: [*inputs[stem], rows.labels()] for stem, rows in stems.items()}
    elif restored and len(restored.inputs) != len(parts.train.columns.inputs):
        wanted = "a pair of texts" if len(restored.inputs) == 2 else "one text"
        raise InputError(
            f"The model of --restore takes {wanted}. Check --first_sequence and --second_sequence."
        )

    check_class_flags(flags, parts.train.columns.label, examples.target)
    recipe = _recipe(flags, examples.target)
    target = (examples if writes else restored or examples).target
    target = target.configured(flags, examples.targets(parts.train))
    decision = target.stored()
    if recipe["finds_threshold"]:
        decision["threshold"] = 0.5

    # Only now, with the rows known to be good, is anything downloaded or slow to import.
    if restore and restored:
        saved = {_MODEL: str(restore.absolute()), "max_length": restored.max_length}
        flags = flags.model_copy(update=saved)
    bases = [dict(zip(flags.choices, one, strict=True)) for one in product(*flags.choices.values())]
    revisions = flags.revisions | whole.sources.revisions
    latest = ["val"] if whole.sources.test else ["val", "test"]
    lines, notes = [], whole.sources.notes()
    for number, base in enumerate(bases):
        (into := task.base_folder(folder, number)).mkdir(exist_ok=True)
        request = _request(flags, base, revisions, target)
        facts, said = _write_tokens(request, inputs, staged, into)
        hub_name = request.model_name if _MODEL in request.revisions else ""
        Task(
            kind=examples.kind,
            inputs=parts.train.columns.inputs,
            label=parts.train.columns.label,
            labels=examples.labels,
            base_model=restored.base_model if restored else hub_name,
            trust_remote_code=flags.trust_remote_code,
            **asdict(facts),
            **decision,
        ).write(into)
        low, lr, high = (rate * target.rate_factor for rate in facts.learning_rates)
        Training(
            val_sets=list(parts.val),
            eval_batch_size=flags.per_device_eval_batch_size,
            precision=flags.precision,
            by_time=examples.by_time,
            refits_on=latest if examples.by_time and examples.found else [],
            lr=lr,
            bases=bases,
            **recipe,
        ).write(into)
        _link_pretrained(request.model, into / task.PRETRAINED_FOLDER)
        for stem, rows in stems.items():
            units = np.arange(len(rows)) if rows.units is None else rows.units
            if writes:
                answers = Sequences.read(tokens_file(into, stem)).as_answers(units)
            else:
                answers = target.answers(rows.label_cells, units)
            Part.write(into, stem, answers, inputs[stem])
        written = TextData.read(into)
        if number and writes:
            _check_losses_compare(TextData.read(folder), written, [bases[0], base])
        line, warnings = _describe_base(written, parts, request.model_name)
        lines.append(line)
        notes += warnings + said
    notes += _repeats(parts, examples.found is not None)
    _write_reference(folder, flags, examples, written)

    guessed_kind = not (flags.task or getattr(flags, "labels", None) or restored or tags or staged)
    summary = _describe(written, examples, guessed_kind) + lines
    for key, commit in revisions.items():
        name = getattr(flags, key) if key in PretrainedFlags.model_fields else key
        summary.append(f"{name} is pinned to commit {commit}.")
    # The plain accuracy would prefer the epochs that have learnt least from the weights.
    balanced = flags.class_weight and target.one_class_per_row
    return Prepared(
        fingerprint=examples.fingerprint(),
        rows=row_counts(parts),
        metrics=written.metrics,
        metric="val_balanced_accuracy" if balanced else target.ranked,
        summary=summary,
        warnings=[*(examples.found.findings if examples.found else []), *dict.fromkeys(notes)],
        ranges={"lr_factor": RATE_FACTORS} if _MODEL in flags.choices else {"lr": (low, lr, high)},
        settled=({"revisions": revisions} if revisions else {}) | found_flags(examples.found),
        eval_every=_eval_every(written, len(parts.train)),
    )


def _write_reference(
    folder: Path, flags: PretrainedFlags, examples: Examples, data: TextData
) -> None:
    train, rule = examples.sources.train, examples.found.rule if examples.found else flags.split
    units = np.arange(len(train)) if train.units is None else train.units
    reference = Reference.fit(flags, rule, units, lambda at: train.take(at).profiled(data.task))
    reference.model_copy(update={"spread": data.target.spread}).save(folder)
    if data.target.task == "regression":
        texts = np.hstack([np.array(part.inputs(), object) for part in data.val.values()])
        keep_val_inputs(
            folder, texts.shape[1], lambda at: data.task.profiled(texts[:, at].tolist())
        )


def _check_losses_compare(first: TextData, other: TextData, bases: list[dict[str, Any]]) -> None:
    pairs = zip(first.val.values(), other.val.values(), strict=True)
    if not all(np.array_equal(a.answers.targets, b.answers.targets) for a, b in pairs):
        flag = next(name for name in bases[0] if bases[0][name] != bases[1][name])
        raise InputError(
            f"With --{flag} {bases[0][flag]} and {bases[1][flag]}, the responses have different "
            "tokens, so losses per token would not compare. Run a search for each, and "
            "`tuneyard compare` them by chrF.",
            flag=flag,
        )


def _eval_every(data: TextData, rows: int) -> int:
    """A model that writes trains for few epochs, so each has several scores even if it is short."""
    long = min(math.ceil(len(data.train.sequences.ids) / STRETCH_TOKENS), MOST_STRETCHES)
    stretches = max(long, WRITING_STRETCHES if data.target.writes else 1)
    return math.ceil(rows / stretches) if stretches > 1 else 0


def _recipe(flags: TextFlags | GenerateFlags, target: TextTarget) -> dict[str, Any]:
    """The fields of `Training` that say how this target is learnt and calibrated."""
    # Weights would multiply the rare classes' share of every row's target.
    smooths = target.one_class_per_row and not flags.class_weight
    recipe = {
        "balanced": bool(flags.class_weight),
        "finds_threshold": (flags.threshold or target.default_threshold) == "best",
        "calibrates": True,
        "label_smoothing": LABEL_SMOOTHING if smooths else 0,
        "resets_pooler": target.one_class_per_row,
        "dropout": target.bears_dropout,
    }
    if isinstance(flags, GenerateFlags):
        return recipe
    if flags.label_smoothing and not smooths:
        raise InputError(
            "--label_smoothing needs one class for each text, and no --class_weight. Leave it out."
        )
    # A resumed search of an earlier format trains as it began, so that its trials compare.
    if flags.plain_recipe:
        recipe |= {"resets_pooler": False, "dropout": True}
    if flags.plain_scores:
        recipe["calibrates"] = False
        if isinstance(flags.threshold, float):  # Smoothed probabilities might never reach it.
            recipe["label_smoothing"] = 0
    if flags.label_smoothing is not None:
        recipe["label_smoothing"] = flags.label_smoothing
    return recipe


def _request(
    flags: PretrainedFlags, base: dict, revisions: dict[str, str], target: TextTarget
) -> Request:
    """Downloads one base, and adds its commits to `revisions`."""
    keys = {"preprocessor": "preprocessor", _MODEL: base.get(_MODEL, _MODEL)}
    pins = {flag: revisions[key] for flag, key in keys.items() if key in revisions}
    checked(PretrainedFlags, base)
    own = flags.model_copy(update=base | {"revisions": pins})
    request = tokenise.request_for(own, target.per_word)
    revisions |= {keys[flag]: commit for flag, commit in request.revisions.items()}
    return replace(request, writes=target.writes, are_chats=target.are_chats)


def _write_tokens(
    request: Request, inputs: dict[str, list[list]], staged: Staged | None, folder: Path
) -> tuple[Facts, list[str]]:
    """Writes the tokenizer and each part's tokens. Gives warnings too."""
    if staged:
        cached, facts = tokenise.tokenizer_for(request, len(inputs["train"]))
        if tokenise.tokenizer_identity(request, facts) == staged.tokenizer:
            shutil.copytree(cached / task.TOKENIZER_FOLDER, folder / task.TOKENIZER_FOLDER)
            for stem, sequences in staged.tokens.items():
                sequences.write(tokens_file(folder, stem))
            return facts, []
    cached, facts = tokenise.tokenise(request, inputs)
    # Copies, so that clearing the cache does not end a running search.
    shutil.copytree(cached / task.TOKENIZER_FOLDER, folder / task.TOKENIZER_FOLDER)
    for stem in inputs:
        shutil.copyfile(tokens_file(cached, stem), tokens_file(folder, stem))
    other = "The staged tokens are for another tokenizer or --max_length, so they were made anew."
    return facts, [other] if staged else []


def _link_pretrained(model: Path, folder: Path) -> None:
    folder.mkdir()
    weights = pretrained.weight_files(model)
    for path in pretrained.small_files(model):
        # An index for weights of another format would lead transformers to files that are absent.
        is_their_index = path.name.endswith(".index.json") and weights[0].suffix in path.name
        if is_their_index or path.suffix == ".py" or path.name in ("config.json", task.TASK_FILE):
            shutil.copyfile(path, folder / path.name)
    for path in weights:
        (folder / path.name).symlink_to(path.resolve())


def row_counts(rows: Sources) -> dict[str, int]:
    val = sum(map(len, rows.val.values()))
    test = len(rows.test) if rows.test else 0
    return {"train_rows": len(rows.train), "val_rows": val, "test_rows": test}


def _describe(data: TextData, examples: Examples, guessed_kind: bool) -> list[str]:
    rows = examples.sources
    train, val, test = row_counts(rows).values()
    lines = [
        f"{rows.train.table.name}: {train:,} training, {val:,} validation and {test:,} test "
        f"{'sentences' if data.target.per_word else 'rows'} ({examples.description})."
    ]
    if len(rows.val) > 1:
        sets = ", ".join(f"{name} ({len(part):,})" for name, part in rows.val.items())
        lines.append(f"Validation sets, whose mean is ranked: {sets}.")
    inputs = " and ".join(f'"{name}"' for name in data.task.inputs)
    flags, does = "--first_sequence and --label", f'Predicts "{data.task.label}" from'
    if data.target.writes:
        flags, does = "--prompt and --response, or --messages,", f'Writes "{data.task.label}" from'
        does = "Writes the assistant's replies in" if data.target.are_chats else does
    guessed = f" (guessed; {flags} choose others)" * rows.train.columns.guessed
    lines.append(f"{does} {inputs}{guessed}.")
    return [*lines, data.target.describe(data.truth, guessed_kind)]


def _describe_base(data: TextData, rows: Sources, model: str) -> tuple[str, list[str]]:
    """A line of the summary on how this model reads the rows, and warnings."""
    every, lengths = [data.train, *data.val.values(), data.test], data.train.sequences.lengths
    too_long = sum(part.sequences.too_long for part in every if part)
    fate = "split into windows" if data.target.per_word else "truncated"
    line = (
        f"{model}: {lengths.mean():.0f} tokens per row on average, {lengths.max()} at most. "
        f"Rows {fate} at {data.task.max_length} tokens: {too_long:,}."
    )
    warnings, total = [], sum(row_counts(rows).values())
    if not data.target.per_word and too_long:
        lost = "the middle of their prompts" if data.target.writes else "their ends"
        warnings.append(
            f"{too_long:,} of {total:,} rows are longer than {data.task.max_length} tokens and "
            f"were truncated. The model never sees {lost}."
        )
    if (writing := data.task.writing) and writing.cut_responses:
        warnings.append(
            f"Responses too long for {data.task.max_length} tokens: {writing.cut_responses:,}. "
            "Their ends are neither learnt nor scored. Raise --max_length, or choose a model that "
            "takes more."
        )
    if writing and writing.misspelt_responses:
        problem = (
            f"{model} has no tokens for some characters of {writing.misspelt_responses:,} "
            "responses, so it can never write those. Choose another with --model_name_or_path."
        )
        if writing.misspelt_responses > sum(len(part.sequences) for part in every if part) / 2:
            raise InputError(problem, flag=_MODEL)
        warnings.append(problem)
    val = {name: part.answers.targets for name, part in data.val.items()}
    return line, warnings + data.target.warnings(data.truth, val)


def _repeats(rows: Sources, copies_stay_together: bool) -> list[str]:
    def texts(part: Rows) -> list[str]:
        return list(map(repr, zip(*part.inputs(), strict=True)))

    train, *held_out = rows.stems().values()
    known = set(texts(train))
    # Whatever `--split auto` has parted is alike by chance, as new texts will be.
    apart = [part for part in held_out if part.units is None or not copies_stay_together]
    held = [text for part in apart for text in texts(part)]
    count = sum(text in known for text in held)
    if count <= HARMLESS_REPEATS * len(held):
        return []
    return [
        f"{count:,} of the {len(held):,} validation and test rows repeat a training text, which "
        "flatters their score. Remove them, or let --split auto divide one file."
    ]
