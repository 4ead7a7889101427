"""The records that pass between the service and the built-in Trainables."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
class Workplace:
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

    workplace: Workplace
    trial: int | str
    """Its number, or "3r2" for a confirmation's second repeat of trial 3."""
    seed: int
    epochs: int
    enter: Callable[[], Workplace] | None = None
    """Readies the Ray process that calls it, on any node, and gives that node's workplace."""


Progress = Callable[[int, int], None]
"""Called inside a long epoch with the batches done and the batches in all."""
