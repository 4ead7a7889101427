"""What --restore fixes for a text search."""

from pathlib import Path

from tuneyard.data.text.task import Task
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags


def restored_task(folder: Path, flags: TextFlags, tags: bool) -> Task:
    """The task of the saved model, unless a flag asks for something else."""
    task = Task.read(folder)
    if tags != (task.kind == "tags"):
        space = "tokens" if task.kind == "tags" else "text"
        raise InputError(f"--restore: {folder} is a model of the {space} space. Use that space.")
    default_model = TextFlags.model_fields["model_name_or_path"].default
    model = None if flags.model_name_or_path == default_model else flags.model_name_or_path
    fixed = {
        "model_name_or_path": (model, task.base_model),
        "preprocessor": (flags.preprocessor, None),
        "labels": (flags.labels, task.labels),
        "max_length": (flags.max_length, task.max_length),
        "task": (flags.task, "regression" if task.kind == "number" else "classification"),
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
