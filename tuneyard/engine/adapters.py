"""Any Trainable, built-in or plain, as the engine drives it: one epoch at a time."""

import math
import pickle
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune import Trainable
from ray.tune.trainable.trainable import _DICT_CHECKPOINT_FILE_NAME

from tuneyard.core.domains import flatten
from tuneyard.core.family import Config, Fit, Progress, Scores, TrialContext
from tuneyard.engine.faults import saving
from tuneyard.search.records import Row

_FRAMEWORKS = ("torch", "keras")


class Subject:
    """A new instance of the Trainable for each trial, so that a reused actor hands nothing down.

    Built-in Trainables keep what is costly to make in their process, and have private hooks for
    snapshots and export. A plain one has Ray's four hooks, or only `setup` and `step`.
    """

    def __init__(self, trainable: type, config: Config, context: TrialContext, logdir: str) -> None:
        self._context = context
        self.built_in = hasattr(trainable, "_trainer_path")
        self.can_save = all(
            getattr(trainable, hook) is not getattr(Trainable, hook)
            for hook in ("save_checkpoint", "load_checkpoint")
        )
        name = f"trial_{context.trial}"
        members = {
            "_context": context,
            "trial_id": name,
            "trial_name": name,
            # Ray would make a folder under ~/ray_results for each instance.
            "_setup_logdir": lambda instance: setattr(instance, "_logdir", logdir),
        }
        wrapped = type(trainable)(trainable.__name__, (trainable,), members)
        seeded = self._seed(0)
        self._instance = wrapped(dict(config))
        if seeded != self._seed(0):
            # `setup` imported a framework and drew from it unseeded, as no later trial will.
            self._instance.stop()
            self._seed(0)
            self._instance = wrapped(dict(config))

    def _seed(self, epoch: int) -> list[str]:
        """Seeds the global generators. Returns the frameworks that are loaded."""
        if self.built_in:
            return []
        seed = random.Random(f"epoch/{self._context.seed}/{epoch}").getrandbits(31)
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        if "keras" in sys.modules:
            sys.modules["keras"].utils.set_random_seed(seed)
        return [name for name in _FRAMEWORKS if name in sys.modules]

    def train(self, epoch: int, progress: Progress) -> tuple[Row, bool]:
        """Runs one epoch. Returns its row, and whether the Trainable said it is done."""
        self._seed(epoch)
        self._instance._iteration = epoch - 1
        if self.built_in:
            self._instance._progress = progress
        result = self._instance.step()
        self._instance._iteration = epoch
        if not isinstance(result, Mapping):
            raise TypeError(f"step() must return a dict of metrics, not {type(result).__name__}.")
        metrics = finite(flatten(result))
        for control in ("epoch", "done", "should_checkpoint"):
            metrics.pop(control, None)
        return {"epoch": epoch, **metrics}, bool(result.get("done"))

    def save(self, folder: Path) -> None:
        with saving(folder):
            self._instance.save(str(folder))

    def load(self, folder: Path, epoch: int) -> None:
        self._instance._iteration = epoch
        # Where Ray's `save` puts a dict that `save_checkpoint` returns.
        pickled = folder / _DICT_CHECKPOINT_FILE_NAME
        self._instance.load_checkpoint(
            pickle.loads(pickled.read_bytes()) if pickled.exists() else str(folder)
        )

    def start_from(self, folder: Path) -> None:
        """Takes another trial's weights, and stays at epoch 0."""
        if self.built_in:
            self._instance._load_weights(folder)
        else:
            self.load(folder, 0)

    def snapshot(self) -> Any:
        return self._instance._snapshot()

    def write_snapshot(self, snapshot: Any, folder: Path) -> None:
        with saving(folder):
            self._instance._write_snapshot(snapshot, folder)

    def export(self, folder: Path) -> Scores | None:
        """Writes the current weights as a usable model, and returns their test scores."""
        return self._instance._export(folder)

    def val_fit(self) -> Fit | None:
        return self._instance._val_fit()

    def inputs(self, export: Path) -> list[str]:
        return self._instance._inputs(export)

    def baselines(self) -> dict[str, dict[str, Scores]]:
        return self._instance._baselines(self._context.workplace.data)

    def close(self) -> None:
        self._instance.stop()


def finite(values: Mapping[str, Any]) -> dict[str, float | None]:
    """The entries that are single numbers, of any framework. A non-finite one becomes None."""
    numbers = {}
    for name, value in values.items():
        numeric = (
            hasattr(value, "__float__")
            and getattr(getattr(value, "dtype", 0), "kind", "f") in "biufV"
        )
        if numeric and math.prod(getattr(value, "shape", ())) == 1:
            number = float(value.item() if hasattr(value, "item") else value)
            numbers[str(name)] = number if math.isfinite(number) else None
    return numbers
