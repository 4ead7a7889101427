"""The learners that `auto` chooses among. A new one is one file, and one line in `LEARNERS`."""

from __future__ import annotations

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuneyard.core.domains import Choice
from tuneyard.core.family import Config, Scores, Trainer, WorkerContext
from tuneyard.core.process import importing
from tuneyard.models.settings import Settings, one_of

if TYPE_CHECKING:
    import numpy as np

    from tuneyard.data.table.derived import Derived
    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.folds import Model
    from tuneyard.data.table.rows import Rows, TableData

LEARNERS = [
    "tuneyard.models.trees.boosting:LIGHTGBM",
    "tuneyard.models.trees.forest:FOREST",
    "tuneyard.models.keras.mlp:MLP",
    "tuneyard.models.linear.ridge:LINEAR",
    "tuneyard.models.linear.kernel:KERNEL",
]
"""A seeded search depends on their order, so add at the end."""

DEFAULT_LEARNER = "lightgbm"


def _kinds_of_column(name: str, value: Any) -> str:
    """`none`, or names from `DERIVATIONS` in data/table/derivations.py, joined by +."""
    kinds = ("linear", "means", "pairs", "arithmetic")
    given = [one_of("none", *kinds)(name, part.strip()) for part in str(value).split("+")]
    return "+".join(kind for kind in kinds if kind in given) or "none"


DERIVED = Settings(derived=("none", _kinds_of_column))
"""The setting of each learner that calls `derive`. The next line is its range."""
DERIVED_RANGE = Choice(
    values=[
        "none",
        "means",
        "means+arithmetic",
        "linear+means",
        "linear+means+pairs",
        "linear+means+arithmetic",
        "linear+means+pairs+arithmetic",
    ]
)


@dataclass(frozen=True, kw_only=True)
class LearnerKind:
    """All that the family, the space, the trainer and the predictor know of one learner.

    Listing hyperparameters or writing a report imports its file, so that file imports its
    library, and anything from `tuneyard.data`, only inside functions.
    """

    name: str
    """The value of the hyperparameter `family` that chooses it."""
    settings: Settings
    """Its hyperparameters. Learners that share a name share its declaration and its range."""
    ranges: Mapping[str, Any]
    """What `auto` searches: a `Range`, a `Choice` or a constant for some of the settings."""
    only_if: Mapping[str, Config] = field(default_factory=dict)
    """Conditions among its own settings, as in `SearchSpace`."""
    portfolio: Mapping[int, Config]
    """Known good settings, by rank. `auto` begins with those of all learners, the lowest first."""
    seconds: Callable[[int, int, int], float] = lambda rows, columns, outputs: 0
    """Roughly how long a trial takes on one core. `rows` are the training rows of all the folds."""
    learner: type[Learner] | str
    """Its class, or the import path of a class whose own file imports a framework."""
    file: str
    """A file that its exports hold, and those of no other learner."""
    libraries: tuple[str, ...] = ()
    """The packages that it needs besides Tuneyard's own."""
    device_flags: tuple[str, ...] = ()
    """Which of `gpu` and `backend` have an effect on it."""

    @cached_property
    def learner_class(self) -> type[Learner]:
        if not isinstance(self.learner, str):
            return self.learner
        with importing():
            return pkgutil.resolve_name(self.learner)


def learner_kinds() -> dict[str, LearnerKind]:
    return {kind.name: kind for kind in map(pkgutil.resolve_name, LEARNERS)}


class Learner(Trainer):
    """Trains one kind of model on one split. Its `train_epoch` gives the training scores alone."""

    compiles = False
    """Whether a worker keeps it during other learners' trials, for what it has compiled."""

    def __init__(self, worker: WorkerContext, data: TableData) -> None:
        super().__init__(worker)
        self.data = data
        self.derived: list[Derived] = []
        self._every_derived: dict[str, Derived] = {}

    def derive(self, setting: str) -> None:
        """Gives the trial the derived columns that its setting `derived` names."""
        from tuneyard.data.table.derived import Derived

        cache = (self.worker.cache or self.worker.data) / "derived"
        self.derived = [
            self._every_derived.setdefault(kind, Derived.of(self.data, kind, cache))
            for kind in setting.split("+")
            if kind != "none"
        ]

    def tree_inputs(self, rows: Rows) -> np.ndarray:
        """The native columns, and then the trial's derived ones."""
        from tuneyard.data.table.derived import with_derived

        return native_inputs(with_derived(rows, self.derived))

    @classmethod
    @abstractmethod
    def open(cls, folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        """Opens an exported folder, given its encoder and the user's model class, if any.

        The `native_inputs` of the rows that the model is then given end with its derived columns.
        """

    @abstractmethod
    def outputs(self, rows: Rows) -> np.ndarray:
        """Logits or standardised numbers, for the split's rows or others encoded like them."""

    def predict_one(self) -> np.ndarray:
        """For timing. The row is taken anew, so that nothing derived from it is remembered."""
        return self.outputs(self.data.train.first())

    def training_scores(self, targets: np.ndarray, outputs: np.ndarray) -> Scores:
        scores = {"loss": self.data.encoder.target.loss(targets, outputs)}
        if self.data.encoder.task == "classification":
            scores["mean_accuracy"] = float((outputs.argmax(axis=1) == targets).mean())
        return scores


def native_inputs(rows: Rows) -> np.ndarray:
    """The columns as trees take them: numbers unscaled and with their gaps, categories as codes."""
    from tuneyard.data.table.features import NATIVE

    return rows.numbers(NATIVE)


def as_outputs(raw: np.ndarray, encoder: TableEncoder) -> np.ndarray:
    """A model's raw scores as `outputs`. For two classes, it has only the second's logit."""
    from tuneyard.data.table.regression import as_logits

    return as_logits(raw) if encoder.task == "classification" else raw
