"""What a text model is for. The record travels with the prepared data and with all weights."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from tuneyard.errors import InputError

Kind = Literal["classes", "number", "tags"]

TASK_FILE = "text_task.json"
TRAINING_FILE = "training.json"
PRETRAINED_FOLDER = "pretrained"
TOKENIZER_FOLDER = "tokenizer"


@dataclass(frozen=True)
class Task:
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

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": 1, **asdict(self)}, indent=2, ensure_ascii=False)
        (folder / TASK_FILE).write_text(text, encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Task":
        if not (folder / TASK_FILE).is_file():
            raise InputError(
                f"{folder} holds no text model of Tuneyard's (it has no {TASK_FILE}). "
                "To start from any other pretrained model, use --model_name_or_path."
            )
        try:
            fields = json.loads((folder / TASK_FILE).read_text(encoding="utf-8"))
            if fields.pop("format") != 1:
                raise InputError(f"{folder} was written by a newer Tuneyard. Upgrade to read it.")
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / TASK_FILE} is damaged. Restore it from a copy.") from error


@dataclass(frozen=True)
class Training:
    """What workers need to know beside the task."""

    val_sets: list[str]
    eval_batch_size: int
    precision: str

    def write(self, folder: Path) -> None:
        (folder / TRAINING_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Training":
        return cls(**json.loads((folder / TRAINING_FILE).read_text()))
