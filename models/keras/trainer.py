"""Trains Keras models on a prepared table."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tuneyard.core.family import Config, Fit, Progress, Scores, Trainer, WorkerContext
from tuneyard.data.metrics import confusion, merge_sets, residuals
from tuneyard.data.table.encoder import Rows, TableData
from tuneyard.models.keras import files, settings
from tuneyard.models.keras.backend import CompiledEpoch, runner_class
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import (
    Inputs,
    built_in_network,
    column_scaling,
    named_inputs,
    passes,
)
from tuneyard.models.keras.steps import BuiltInStep, OwnStep

MAX_PROGRAMS = 12
MAX_WEIGHTS = 4_000_000
"""With more compiled epochs, or more weights in them, a worker drops them all."""


def shuffled_batches(n_rows: int, size: int, seed: int, epoch: int) -> np.ndarray:
    """The row numbers of each batch of an epoch. The last row repeats to fill the last batch."""
    order = np.random.default_rng([seed, epoch]).permutation(n_rows).astype(np.int32)
    size = min(size, n_rows)
    return np.pad(order, (0, -n_rows % size), mode="edge").reshape(-1, size)


class KerasTrainer(Trainer):
    """The built-in MLP, or the worker's `KerasModel`."""

    _epoch: CompiledEpoch

    def __init__(self, worker: WorkerContext, devices: Sequence[Any] = ()) -> None:
        """`devices` are those that share each batch, if not the worker's GPUs."""
        super().__init__(worker)
        self._runner = runner_class(worker.backend)(worker.gpus, worker.threads, devices)
        self._data = TableData(worker.data)
        self._encoder = self._data.encoder
        self._model = None if worker.model is KerasModel else worker.model
        self._targets = self._runner.resident(self._data.train.targets)
        self._inputs: dict[str, Inputs] = {}
        self._scored: dict[tuple[int, str], list[Inputs]] = {}
        self._epochs: dict[Hashable, CompiledEpoch] = {}
        self._programs: set[Hashable] = set()

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed = settings.complete(config), seed
        self._scaling = column_scaling(self._config)
        if self._scaling not in self._inputs:
            self._inputs[self._scaling] = self._resident(self._arrays(self._data.train))
        vars(self).pop("_epoch", None)
        self._epoch = self._built_in_epoch() if self._model is None else self._own_epoch()

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        n_rows = len(self._data.train.targets)
        batches = shuffled_batches(n_rows, self._config["batch_size"], self._seed, epoch)
        loss, hits = self._epoch.train(self._inputs[self._scaling], self._targets, batches)
        scores = {"loss": loss / n_rows}
        if self._encoder.task == "classification":
            scores["mean_accuracy"] = hits / n_rows
        by_set = {name: self._score(rows) for name, rows in self._data.val.items()}
        return scores | merge_sets(by_set)

    def save(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        files.write_arrays(folder / files.STATE, [v.numpy() for v in self._other_state()])

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        files.read_into(self._other_state(), folder / files.STATE)

    def snapshot(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self._epoch.step.network.weights]

    def write_weights(self, snapshot: list[np.ndarray], folder: Path) -> None:
        files.write_arrays(folder / files.WEIGHTS, snapshot)
        self._encoder.save(folder)

    def load_weights(self, folder: Path) -> None:
        files.read_into(self._epoch.step.network.weights, folder / files.WEIGHTS)

    def test(self) -> Scores | None:
        return None if self._data.test is None else self._score(self._data.test)

    def val_fit(self) -> Fit | None:
        sets, target = self._data.val.values(), self._encoder.target
        truth = np.concatenate([rows.targets for rows in sets])
        outputs = np.concatenate([self._outputs(rows) for rows in sets])
        if target.task == "classification":
            return confusion(truth, outputs, target.labels)
        truth, outputs = (self._encoder.decode(each).to_numpy() for each in (truth, outputs))
        return residuals(truth, outputs, target.names)

    def export(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        name = None if self._model is None else self._model.__name__
        files.Recipe(self._config, self._seed, name, keras.backend.backend()).save(folder)
        if self._model is None:
            stock = built_in_network(self._encoder, self._config, self._seed)
            files.read_into(stock.weights, folder / files.WEIGHTS)
            stock.as_one_model(self._encoder).save(folder / files.MODEL)

    def _built_in_epoch(self) -> CompiledEpoch:
        config = self._config
        with self._runner.scope():
            step = BuiltInStep(self._encoder, config, self._seed)
        xla = self._runner.uses_xla(step, len(self._data.train.targets) // config["batch_size"])
        key = (
            tuple(config["layers"]),
            config["scaling"] == "embedding",
            config["optimizer"],
            # The rates are variables, but at 0 their work is left out of the trace.
            config["dropout"] > 0,
            config["weight_decay"] > 0,
            # A user's optimizer may turn its learning rate into constants.
            None if isinstance(config["optimizer"], str) else config["lr"],
            xla,
        )
        self._make_room_for((key, config["batch_size"] if xla else None))
        if epoch := self._epochs.get(key):
            for kept, new in zip(epoch.step.variables, step.variables, strict=True):
                kept.assign(new)
        else:
            epoch = self._epochs[key] = self._runner.compile(step, xla)
        return epoch

    def _make_room_for(self, program: Hashable) -> None:
        """All compiled epochs go at once, since TensorFlow cannot free just one."""
        n_weights = sum(epoch.step.network.n_weights for epoch in self._epochs.values())
        is_full = len(self._programs) >= MAX_PROGRAMS or n_weights > MAX_WEIGHTS
        if is_full and program not in self._programs:
            self._epochs.clear()
            self._programs.clear()
            self._runner.free()
        self._programs.add(program)

    def _own_epoch(self) -> CompiledEpoch:
        # `build` may turn any setting or random draw into a constant, so its trace is not reused.
        assert self._model is not None
        self._runner.free()
        with self._runner.scope():
            step = OwnStep(self._model, self._encoder, self._config, self._seed)
        return self._runner.compile(step, xla=False)

    def _other_state(self) -> list:
        weights = self._epoch.step.network.weights
        # TensorFlow's epoch lists the `tf.Variable` inside each of Keras's, which is its `value`.
        known = {id(each) for weight in weights for each in (weight, weight.value)}
        return [variable for variable in self._epoch.variables if id(variable) not in known]

    def _resident(self, inputs: Inputs) -> Inputs:
        return {name: self._runner.resident(x) for name, x in inputs.items()}

    def _outputs(self, rows: Rows) -> np.ndarray:
        if (key := (id(rows), self._scaling)) not in self._scored:
            self._scored[key] = [self._resident(part) for part in passes(self._arrays(rows))]
        return np.concatenate([self._epoch.forward(part) for part in self._scored[key]])

    def _arrays(self, rows: Rows) -> Inputs:
        return named_inputs(rows.numbers(self._scaling), rows.categories)

    def _score(self, rows: Rows) -> Scores:
        return self._encoder.scores(rows, self._outputs(rows))
