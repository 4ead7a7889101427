"""A prepared text data set: its task, and its token sequences."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from tuneyard.core.flags import PretrainedFlags
from tuneyard.data.decisions import Decision, Tuning
from tuneyard.data.drift import Columns, of_texts
from tuneyard.data.scoring import Scorer, epoch_metrics
from tuneyard.data.targets import Answers
from tuneyard.data.text.responses import Replies, Responses
from tuneyard.data.text.targets import Classes, Number, SeveralLabels, Tags, TextTarget
from tuneyard.errors import InputError

Kind = Literal["classes", "number", "tags", "multilabel", "response", "chat"]
TARGETS: dict[Kind, type[TextTarget]] = {
    "classes": Classes,
    "number": Number,
    "multilabel": SeveralLabels,
    "tags": Tags,
    "response": Responses,
    "chat": Replies,
}
_FORMAT = 3
TASK_FILE = "text_task.json"
ADAPTERS_FILE = "adapters.safetensors"
TRAINING_FILE = "training.json"
PRETRAINED_FOLDER = "pretrained"
TOKENIZER_FOLDER = "tokenizer"
_ARRAYS = ("ids", "lengths", "types", "answered", "rows")


class Writing(BaseModel):
    """What a model that writes needs to know of its data, besides the tokens."""

    decoder_start: int | None = None
    """The token that a sequence-to-sequence model begins with. None for a causal model."""
    has_template: bool
    end_tokens: list[int]
    most_tokens: int
    """The longest answer that it may write."""
    cut_responses: int
    misspelt_responses: int = 0
    """How many have characters that the tokenizer lacks."""


class Task(Decision):
    """What a text model takes and predicts, as it is stored beside the weights.

    In an export, the head holds what it can of the decision, and this holds the rest.
    """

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
    writing: Writing | None = None
    folded: Decision | None = None
    """The decision for the trained head, if the export's head has taken it in."""

    @property
    def target(self) -> TextTarget:
        """Each kind takes those fields that it has."""
        fields = dict(self) | {"names": [self.label], "never_negative": [self.never_negative]}
        return TARGETS[self.kind].model_validate(fields)

    def profiled(self, inputs: list[list[Any]]) -> Columns:
        """Each input column's texts, or its lists of words, as profiles take them."""
        columns = Columns()
        for name, cells in zip(self.inputs, inputs, strict=True):
            columns |= of_texts(name, [*map(" ".join, cells)] if self.kind == "tags" else cells)
        return columns

    def unfolded(self) -> Self:
        """With the decision for the head as it was trained."""
        return self.model_copy(update=dict(self.folded or {}))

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
    lr: float
    """The rate that suits this pretrained model."""
    bases: list[dict[str, Any]]
    """Each searched pairing of a pretrained model and a length limit. See `base_folder`."""

    def folder_for(self, prepared: Path, config: Mapping[str, Any]) -> Path:
        """Where the rows are as the pretrained model of a trial with this config reads them."""
        wanted = {name: config.get(name, first) for name, first in self.bases[0].items()}
        return base_folder(prepared, self.bases.index(wanted))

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
    too_long: int
    """How many rows were over the limit: truncated texts, or sentences cut into windows."""
    types: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))
    """Each token's segment. Empty if the tokenizer gives none."""
    answered: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    """Whether a token has an answer: it begins a tagged word, or is of a response. Or empty."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """For responses, the row that each sequence is from. A chat may be several."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def answer_numbers(self) -> np.ndarray:
        """For each token, the position of its answer among all answers."""
        return np.cumsum(self.answered) - 1

    @cached_property
    def answers(self) -> np.ndarray:
        """How many answers each sequence has: one, unless single tokens are answered."""
        if not len(self.answered):
            return np.ones(len(self), np.int64)
        return np.add.reduceat(self.answered, self.offsets, dtype=np.int64)

    def as_answers(self, units: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays of `Answers` for the tokens of responses, from their rows' units."""
        rows = np.repeat(self.rows, self.answers)
        return {
            "targets": self.ids[self.answered].astype(np.int64),
            "rows": rows,
            "units": units[rows],
        }

    def write(self, path: Path) -> None:
        np.savez(path, too_long=self.too_long, **{name: getattr(self, name) for name in _ARRAYS})

    @classmethod
    def read(cls, path: Path) -> "Sequences":
        with np.load(path) as file:
            return cls(too_long=int(file["too_long"]), **{name: file[name] for name in _ARRAYS})

    @classmethod
    def joined(cls, parts: list["Sequences"]) -> "Sequences":
        arrays = {name: np.concatenate([getattr(one, name) for one in parts]) for name in _ARRAYS}
        return cls(too_long=sum(one.too_long for one in parts), **arrays)


@dataclass(frozen=True)
class Part:
    """The training rows, one validation set or the test rows."""

    sequences: Sequences
    answers: Answers
    inputs: Callable[[], list[list[Any]]]
    """Gives each input column's texts, or for tags its lists of words. Responses come last."""

    @staticmethod
    def write(folder: Path, stem: str, answers: dict[str, Any], inputs: list[list[Any]]) -> None:
        """All but the tokens, which come from the cache."""
        np.savez(folder / f"{stem}.answers.npz", **answers)
        (folder / f"{stem}.inputs.json").write_text(json.dumps(inputs))

    @classmethod
    def read(cls, folder: Path, stem: str) -> Self:
        with np.load(folder / f"{stem}.answers.npz") as file:
            answers = Answers(dict(file).__getitem__)
        sequences = Sequences.read(tokens_file(folder, stem))
        texts = folder / f"{stem}.inputs.json"
        return cls(sequences, answers, lambda: json.loads(texts.read_bytes()))


@dataclass(frozen=True)
class TextData:
    """A prepared folder: all the rows, as one pretrained model reads them."""

    task: Task
    training: Training
    train: Part
    val: dict[str, Part]
    test: Part | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        training = Training.read(folder)
        val = {name: Part.read(folder, val_stem(at)) for at, name in enumerate(training.val_sets)}
        test = Part.read(folder, "test") if tokens_file(folder, "test").exists() else None
        return cls(Task.read(folder), training, Part.read(folder, "train"), val, test)

    @property
    def truth(self) -> np.ndarray:
        """The training rows' answers."""
        return self.train.answers.targets

    @cached_property
    def target(self) -> TextTarget:
        return self.task.target.scaled_to(self.truth)

    @property
    def metrics(self) -> list[str]:
        """Every name that an epoch reports. Models that are searched are compared by cost too."""
        names = epoch_metrics(self.target, self.val, self.training.finds_threshold)
        return [*names, "parameters", "rows_per_second"] if len(self.training.bases) > 1 else names

    def scorer(self, metric: str) -> Scorer[TextTarget]:
        """`metric` is the ranked one, which a threshold is chosen for."""
        target, training, prior = self.target, self.training, None
        if training.calibrates and isinstance(target, Classes) and target.has_probabilities:
            prior = target.log_prior(self.truth)
            if target.one_class_per_row and not training.balanced:
                prior *= 0  # A temperature alone, which a head with no bias can hold too.
        return Scorer(
            target,
            Tuning(prior, training.balanced, training.finds_threshold, metric),
            val={name: part.answers for name, part in self.val.items()},
            test=self.test.answers if self.test else None,
            by_time=training.by_time,
        )

    def for_refit(self) -> Self:
        """The latest rows train too."""
        held = {"val": [*self.val.values()], "test": [self.test] if self.test else []}
        parts = [self.train, *(part for split in self.training.refits_on for part in held[split])]
        sequences = Sequences.joined([part.sequences for part in parts])
        answers = Answers.joined([part.answers for part in parts])
        return replace(self, train=replace(self.train, sequences=sequences, answers=answers))


def base_folder(folder: Path, number: int) -> Path:
    """Where all is prepared for one of `Training.bases`."""
    return folder / f"base-{number}" if number else folder


def val_stem(number: int) -> str:
    """Files are numbered because a set's name is the user's and may not suit a file system."""
    return f"val-{number}"


def tokens_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.tokens.npz"


def restored_task(folder: Path, flags: PretrainedFlags, tags: bool) -> Task:
    """The task of the saved model, unless a flag asks for something else."""
    task = Task.read(folder).unfolded()
    if tags != task.target.per_word:
        space = "text" if tags else "tokens"
        raise InputError(f"--restore: {folder} is a model of the {space} space. Use that space.")
    if (folder / ADAPTERS_FILE).exists():
        raise InputError(
            "--restore: a LoRA checkpoint lacks the pretrained weights. Name the search's best/."
        )
    for flag in flags.choices:
        raise InputError(f"The model of --restore settles {flag}, so it cannot be searched.")
    default_model = type(flags).model_fields["model_name_or_path"].default
    model = None if flags.model_name_or_path == default_model else flags.model_name_or_path
    fixed = {
        "model_name_or_path": (model, task.base_model),
        "preprocessor": (flags.preprocessor, None),
        "labels": (getattr(flags, "labels", None), task.labels),
        "max_length": (flags.max_length, task.max_length),
        "task": (flags.task, task.target.task),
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
