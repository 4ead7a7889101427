"""The files of a checkpoint, a weights folder and an export: npz and JSON, no pickles."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.core.domains import IMPORT
from tuneyard.core.family import Config
from tuneyard.errors import InputError

WEIGHTS = "weights.npz"
STATE = "state.npz"
MODEL = "model.keras"
RECIPE = "network.json"


def read_into(variables: list[Any], path: Path) -> None:
    """Assigns the arrays that `np.savez` wrote, once all of it is known to fit."""
    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}, so it is not a saved table model.")
    with np.load(path, allow_pickle=False) as file:
        arrays = [file[f"arr_{index}"] for index in range(len(file))]
    saved = [array.shape for array in arrays]
    wanted = [tuple(variable.shape) for variable in variables]
    if saved != wanted:
        raise InputError(
            f"{path} does not fit this model: it holds arrays of shapes {saved}, and the model "
            f"needs {wanted}. Use the model and the settings that it was trained with."
        )
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


@dataclass(frozen=True)
class Recipe:
    """What builds an exported network again."""

    config: Config
    seed: int
    model: str | None
    """The name of the user's `KerasModel`, if there was one."""
    backend: str = "tensorflow"
    """The one that trained it. Format 1 had no other, and names none."""

    def save(self, folder: Path) -> None:
        text = json.dumps(vars(self), indent=2, default=_to_json)
        (folder / RECIPE).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Recipe":
        """As it is stored: a class in its config is still an import path."""
        return cls(**json.loads((folder / RECIPE).read_bytes()))


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if hasattr(value, "__qualname__"):
        return {IMPORT: f"{value.__module__}:{value.__qualname__}"}
    raise InputError(
        f"The hyperparameter value {value!r} cannot be saved with the model. "
        "Use numbers, text, lists, dicts or importable classes."
    )
