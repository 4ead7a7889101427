"""A prepared text data set: its task, and its token sequences."""

import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tuneyard.core.flags import TextFlags
from tuneyard.data.decisions import Decision
from tuneyard.errors import InputError

Kind = Literal["classes", "number", "tags", "multilabel"]

_FORMAT = 3
TASK_FILE = "text_task.json"
ADAPTERS_FILE = "adapters.safetensors"
TRAINING_FILE = "training.json"
PRETRAINED_FOLDER = "pretrained"
TOKENIZER_FOLDER = "tokenizer"


class Task(Decision):
    """In an export, the head holds what it can of the decision, and this holds the rest."""

    kind: Kind
    inputs: list[str]
    """The text column, the two of a pair, or the column of words."""
    label: str
    labels: list[str]
    """Class or tag names in the head's order. Empty for a number."""
    base_model: str
    """The hub name of the pretrained model. Empty for a folder, whose path is private."""
    max_length: int
    pad_id: int
    pad_left: bool
    vocabulary: int
    trust_remote_code: bool
    never_negative: bool = False
    folded: Decision | None = None
    """The decision for the trained head, if the export's head has taken it in."""

    @property
    def is_multilabel(self) -> bool:
        return self.kind == "multilabel"

    def numbers(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0].clip(0 if self.never_negative else -np.inf)

    def write(self, folder: Path) -> None:
        saved = {"format": _FORMAT} | self.model_dump(exclude_none=True)
        text = json.dumps(saved, indent=2, ensure_ascii=False)
        (folder / TASK_FILE).write_text(text, encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Task":
        if not (folder / TASK_FILE).is_file():
            raise InputError(
                f"{folder} holds no text model of Tuneyard's (it has no {TASK_FILE}). "
                "To start from any other pretrained model, use --model_name_or_path."
            )
        try:
            saved = json.loads((folder / TASK_FILE).read_text(encoding="utf-8"))
            if saved.pop("format") > _FORMAT:
                raise InputError(f"{folder} was written by a newer Tuneyard. Upgrade to read it.")
            return cls(**saved)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / TASK_FILE} is damaged. Restore it from a copy.") from error


@dataclass(frozen=True)
class Training:
    """What workers need to know beside the task."""

    val_sets: list[str]
    eval_batch_size: int
    precision: str
    balanced: bool
    """Whether every class weighs the same."""
    finds_threshold: bool
    calibrates: bool
    by_time: bool
    refits_on: list[str]
    """Which of `val` and `test` hold the latest rows, from which the export must learn too."""
    label_smoothing: float
    resets_pooler: bool
    dropout: bool
    """Off for a number: outputs learnt under dropout shift when it is taken away."""
    lr: float
    """The rate that suits this pretrained model."""
    bases: list[dict[str, Any]]
    """Each searched pairing of a pretrained model and a length limit. See `base_folder`."""

    def write(self, folder: Path) -> None:
        (folder / TRAINING_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Training":
        return cls(**json.loads((folder / TRAINING_FILE).read_text()))


@dataclass(frozen=True)
class Sequences:
    """Tokenised rows. A tagged sentence longer than the model's limit is several sequences."""

    ids: np.ndarray
    lengths: np.ndarray
    types: np.ndarray
    """Each token's segment. Empty if the tokenizer gives none."""
    word_starts: np.ndarray
    """Whether a token begins a word. Empty unless words are tagged."""
    too_long: int
    """How many rows were over the limit: truncated texts, or sentences cut into windows."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def word_numbers(self) -> np.ndarray:
        """For each token, the position of its word among all words."""
        return np.cumsum(self.word_starts) - 1

    def write(self, path: Path) -> None:
        np.savez(
            path,
            ids=self.ids,
            lengths=self.lengths,
            types=self.types,
            word_starts=self.word_starts,
            too_long=self.too_long,
        )

    @classmethod
    def read(cls, path: Path) -> "Sequences":
        with np.load(path) as file:
            arrays = {name: file[name] for name in ("ids", "lengths", "types", "word_starts")}
            return cls(**arrays, too_long=int(file["too_long"]))


@dataclass(frozen=True)
class Targets:
    """The right answers: one per row, or for tags one per word. Several labels are a row of 0/1."""

    values: np.ndarray
    sentence_lengths: np.ndarray
    """Words per sentence. Empty unless words are tagged."""

    def take(self, rows: np.ndarray) -> tuple["Targets", np.ndarray]:
        """Those of the rows that this mask keeps, and the mask over `values`."""
        if not len(lengths := self.sentence_lengths):
            return Targets(self.values[rows], lengths), rows
        words = np.repeat(rows, lengths)
        return Targets(self.values[words], lengths[rows]), words

    def write(self, path: Path) -> None:
        np.savez(path, values=self.values, sentence_lengths=self.sentence_lengths)

    @classmethod
    def read(cls, path: Path) -> "Targets":
        with np.load(path) as file:
            return cls(file["values"], file["sentence_lengths"])


@dataclass(frozen=True)
class Part:
    """The training rows, one validation set or the test rows."""

    sequences: Sequences
    targets: Targets
    inputs_file: Path
    units: np.ndarray
    """A key for each row. Rows with one key are not independent of each other."""

    def inputs(self) -> list[list[Any]]:
        """Each input column's texts, or for tags its lists of words."""
        return json.loads(self.inputs_file.read_bytes())


@dataclass(frozen=True)
class Parts:
    train: Part
    val: dict[str, Part]
    test: Part | None

    def joined(self, splits: list[str]) -> "Parts":
        """The rows of `val`, of `test` or of both train too."""
        more = {"val": [*self.val.values()], "test": [self.test] if self.test else []}
        parts = [self.train, *(part for split in splits for part in more[split])]

        def whole(pieces: list[Any]) -> Any:
            arrays = [one.name for one in fields(pieces[0]) if one.type is np.ndarray]
            each = {name: np.concatenate([getattr(one, name) for one in pieces]) for name in arrays}
            return replace(pieces[0], **each)

        tokens, targets = (
            whole([getattr(p, name) for p in parts]) for name in ("sequences", "targets")
        )
        return replace(self, train=replace(self.train, sequences=tokens, targets=targets))

    @classmethod
    def read(cls, folder: Path) -> "Parts":
        def part(stem: str) -> Part:
            tokens = Sequences.read(tokens_file(folder, stem))
            targets, units = Targets.read(targets_file(folder, stem)), units_file(folder, stem)
            return Part(tokens, targets, inputs_file(folder, stem), np.load(units))

        names = Training.read(folder).val_sets
        return cls(
            part("train"),
            {name: part(val_stem(number)) for number, name in enumerate(names)},
            part("test") if targets_file(folder, "test").exists() else None,
        )


def base_folder(folder: Path, number: int) -> Path:
    """Where all is prepared for one of `Training.bases`."""
    return folder / f"base-{number}" if number else folder


def val_stem(number: int) -> str:
    """Files are numbered because a set's name is the user's and may not suit a file system."""
    return f"val-{number}"


def tokens_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.tokens.npz"


def targets_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.targets.npz"


def units_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.units.npy"


def inputs_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.inputs.json"


def restored_task(folder: Path, flags: TextFlags, tags: bool) -> Task:
    """The task of the saved model, unless a flag asks for something else."""
    task = Task.read(folder)
    task = task.model_copy(update=dict(task.folded or {}))
    if tags != (task.kind == "tags"):
        space = "tokens" if task.kind == "tags" else "text"
        raise InputError(f"--restore: {folder} is a model of the {space} space. Use that space.")
    if (folder / ADAPTERS_FILE).exists():
        raise InputError(
            "--restore: a LoRA checkpoint lacks the pretrained weights. Name the search's best/."
        )
    for flag in flags.choices:
        raise InputError(f"The model of --restore settles {flag}, so it cannot be searched.")
    asked_as = {"number": "regression", "multilabel": "multilabel"}.get(task.kind, "classification")
    default_model = TextFlags.model_fields["model_name_or_path"].default
    model = None if flags.model_name_or_path == default_model else flags.model_name_or_path
    fixed = {
        "model_name_or_path": (model, task.base_model),
        "preprocessor": (flags.preprocessor, None),
        "labels": (flags.labels, task.labels),
        "max_length": (flags.max_length, task.max_length),
        "task": (flags.task, asked_as),
    }
    for flag, (asked, saved) in fixed.items():
        if asked is not None and asked != saved:
            has = f", which has {_shown(saved)}" if saved else ""
            raise InputError(
                f"--{flag} {_shown(asked)} conflicts with the model of --restore{has}. "
                f"Leave --{flag} out, or start a new model with --model_name_or_path {folder}."
            )
    return task


def _shown(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)
