"""What every exported model does."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.core.s3 import Place
from tuneyard.errors import InputError

Config = dict[str, Any]
Scores = dict[str, float]
Fit = dict[str, Any]
"""A confusion matrix or some residuals, as JSON. `data/fit.py` makes them for the report."""

FORMAT = 2
"""The newest format of the search folder, and of `best/`. It adds the spec's `backend`."""

MANIFEST = "tuneyard.json"
"""The file in a checkpoint or in `best/` that says which trial and settings it holds."""


@dataclass(frozen=True)
class Prepared:
    """What was understood of the data, once it is checked and written out for the workers."""

    fingerprint: str
    """A hash of the source rows' content. It ignores paths and library versions."""
    rows: dict[str, int]
    """`train_rows`, `val_rows` and `test_rows`."""
    metrics: list[str]
    """Every name that an epoch reports."""
    metric: str
    """The one that is ranked by default."""
    summary: list[str] = field(default_factory=list)
    """Plain lines for the user: rows, split, each column's role."""
    warnings: list[str] = field(default_factory=list)
    ranges: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """Log ranges that suit this data or model, as (low, default, high), by hyperparameter.

    Each is searched unless the space or a flag sets that hyperparameter.
    """


@dataclass(frozen=True)
class WorkerContext:
    """What stays the same for every trial that one worker runs."""

    data: Path
    """The folder that data preparation filled."""
    model: type | None = None
    """The user's `KerasModel` or `TransformerModel` subclass."""
    threads: int = 1
    gpus: float = 0
    """Per node, like `threads`."""
    nodes: int = 1
    """How many nodes one trial spans."""
    backend: str | None = None
    """The search's `--backend`, if its model has a choice."""


@dataclass(frozen=True)
class TrialContext:
    """What a built-in Trainable needs to know besides its hyperparameters."""

    workplace: WorkerContext
    trial: int | str
    """Its number, or "3r2" for a confirmation's second repeat of trial 3."""
    seed: int
    epochs: int
    enter: Callable[[], WorkerContext] | None = None
    """Readies the Ray process that calls it, on any node, and gives that node's workplace."""


Progress = Callable[[int, int], None]
"""Called inside a long epoch with the batches done and the batches in all."""


def read_manifest(file: Place, if_damaged: str) -> dict[str, Any]:
    """`if_damaged` is the fix to suggest."""
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(f"{file.parent} is from a newer Tuneyard. Upgrade Tuneyard.")
        if isinstance(manifest["kind"], str):
            return manifest
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{file} is damaged. {if_damaged}")


class Trainer(ABC):
    """Trains one trial after another on one prepared data set.

    A worker keeps its trainer between trials, so that data and compiled code are reused. The
    numbers of a trial depend on the arguments of `start` alone, never on earlier trials.
    """

    def __init__(self, workplace: WorkerContext) -> None:
        self.workplace = workplace

    @abstractmethod
    def start(self, config: Config, seed: int, epochs: int) -> None:
        """Begins a trial of at most `epochs` epochs, with new weights and a new optimizer."""

    @abstractmethod
    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        """Trains epoch number `epoch`, counted from 1, then scores the validation rows.

        Weights that have diverged give NaN scores, not an exception.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes all that `load` needs to continue exactly. It is a weights folder too."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Continues the started trial from what `save` wrote."""

    @abstractmethod
    def snapshot(self) -> Any:
        """A copy of the current weights in memory."""

    @abstractmethod
    def write_weights(self, snapshot: Any, folder: Path) -> None:
        """Writes a weights folder: the snapshot, and the preprocessing that it depends on."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Gives the started trial the weights of a weights folder or an export."""

    @abstractmethod
    def test(self) -> Scores | None:
        """Scores the test rows, if there are any. The names have no `val_` prefix."""

    @abstractmethod
    def val_fit(self) -> Fit | None:
        """How the predictions meet the rows of all validation sets. None if they have diverged."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the current weights as a model that its `Predictor` can use alone."""


class Predictor(ABC):
    """An exported model that takes raw rows."""

    def __init__(self, folder: Path, model: type | None = None) -> None:
        """`model` is the user's `KerasModel` or `TransformerModel` subclass, if there was one."""
        self.folder = folder
        self.model = model

    @abstractmethod
    def read(self, path: Path, flags: ReadFlags) -> Iterator[pd.DataFrame]:
        """The rows of a file, in order and in chunks, with their cells as they were written."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The prediction columns alone, on the frame's index, in original units and labels."""

    def warnings(self) -> list[str]:
        """What was odd about the rows predicted since the last call, with counts."""
        return []
