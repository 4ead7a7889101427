"""Fits ridge or logistic regression on one split of a table. It reads prose, as n-grams."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuneyard.core.domains import Choice
from tuneyard.core.family import Config, Progress, Scores
from tuneyard.models.settings import Settings, number
from tuneyard.models.table.learner import Learner, LearnerKind, as_outputs

if TYPE_CHECKING:
    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.folds import Model
    from tuneyard.data.table.rows import Rows


class LinearLearner(Learner):
    """Each epoch goes on with a lower penalty, so that the best epoch has the best penalty."""

    penalties = 300 / 3.0 ** np.arange(11)
    arrays: dict[str, np.ndarray]
    """The `coefficients`, and all that `inputs_of` needs."""

    @staticmethod
    def kind() -> LearnerKind:
        return LINEAR

    @staticmethod
    def inputs_of(encoder: TableEncoder, arrays: dict[str, np.ndarray], rows: Rows) -> Any:
        from tuneyard.data.table.sparse import sparse_inputs

        return sparse_inputs(encoder, arrays, rows, int(arrays["knots"]))

    def first_arrays(self) -> dict[str, np.ndarray]:
        from tuneyard.data.table.sparse import fit_vocabulary

        return {"knots": np.array(self.settings["knots"]), **fit_vocabulary(self.data)}

    @classmethod
    def products(cls, encoder: TableEncoder, arrays: dict[str, np.ndarray], rows: Rows) -> Any:
        return cls.inputs_of(encoder, arrays, rows) @ arrays["coefficients"]

    @classmethod
    def open(cls, folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        arrays = dict(np.load(folder / cls.kind().file))
        return lambda rows: as_outputs(cls.products(encoder, arrays, rows), encoder)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self.settings, self.seed, self.arrays = self.kind().settings.values(config), seed, {}
        self._inputs: dict[Rows, Any] = {}

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        train, encoder = self.data.train, self.data.encoder
        self.arrays = self.arrays or self.first_arrays()
        self._inputs = self._inputs or {
            rows: self.inputs_of(encoder, self.arrays, rows)
            for rows in (train, *self.data.val.values())
        }
        width = encoder.n_outputs - (encoder.task == "classification" and encoder.n_outputs == 2)
        inputs = self._inputs[train]
        start = self.arrays.setdefault("coefficients", np.zeros((inputs.shape[1], width)))
        before, penalty = self._val_loss(), self.penalties[min(epoch, len(self.penalties)) - 1]
        self.arrays = self.arrays | {"coefficients": self.solve(inputs, penalty, start)}
        # Once the validation loss has turned, lower penalties would only take longer.
        done = epoch >= len(self.penalties) or (epoch > 2 and self._val_loss() > before)
        return self.training_scores(train.targets, self.outputs(train)) | {"done": done}

    def solve(self, inputs: Any, penalty: float, start: np.ndarray) -> np.ndarray:
        from tuneyard.data.table.regression import fit_linear

        return fit_linear(inputs, self.data.train.targets, self.data.weights(), penalty, start)

    def _val_loss(self) -> float:
        loss = self.data.encoder.target.loss
        return sum(loss(rows.targets, self.outputs(rows)) for rows in self.data.val.values())

    def outputs(self, rows: Rows) -> np.ndarray:
        encoder, arrays = self.data.encoder, self.arrays
        if rows in self._inputs:
            return as_outputs(self._inputs[rows] @ arrays["coefficients"], encoder)
        return as_outputs(self.products(encoder, arrays, rows), encoder)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        return self.arrays["coefficients"].size, self.predict_one

    def snapshot(self) -> dict[str, np.ndarray]:
        return self.arrays

    def write_weights(self, snapshot: dict[str, np.ndarray], folder: Path) -> None:
        np.savez(folder / self.kind().file, **snapshot)  # type: ignore[arg-type]

    def load_weights(self, folder: Path) -> None:
        self.arrays, self._inputs = dict(np.load(folder / self.kind().file)), {}


_KNOTS = number("0, or a whole number from 2 to 256", lambda n: n in (0, *range(2, 257)), int)

LINEAR = LearnerKind(
    name="linear",
    settings=Settings(knots=(0, _KNOTS)),
    ranges={"knots": Choice(values=[0, 4, 8, 16])},
    portfolio={20: {"knots": 0}, 175: {"knots": 8}},
    seconds=lambda rows, columns, outputs: rows * (columns + 10) * outputs * 1e-7,
    learner=LinearLearner,
    file="linear.npz",
)
