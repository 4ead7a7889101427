"""Trains Keras models on a prepared table, in terms that hold for either backend."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
from keras import ops

from tuneyard.core.family import Config, Progress, Scores, WorkerContext
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.folds import Model
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.errors import InputError
from tuneyard.models.keras import files
from tuneyard.models.keras.backend import CompiledEpoch, runner_class
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import Inputs, built_in_network
from tuneyard.models.keras.own_model import OwnStep, own_network
from tuneyard.models.keras.patches import private_seeds
from tuneyard.models.keras.settings import SETTINGS
from tuneyard.models.keras.step import BuiltInStep, Step
from tuneyard.models.settings import saved_config
from tuneyard.models.table.learner import Learner
from tuneyard.models.table.trainer import TableTrainer

MAX_PROGRAMS = 12
MAX_WEIGHTS = 4_000_000
"""With more compiled epochs, or more weights in them, a worker drops them all."""
_ROWS_PER_PASS = 4096
_ONE_AT_A_TIME = threading.Lock()
"""Keras's layers store things on themselves during a call, and a user's layers may store more."""


def shuffled_batches(n_rows: int, size: int, seed: int, epoch: int) -> np.ndarray:
    """The row numbers of each batch of an epoch. The last row repeats to fill the last batch."""
    order = np.random.default_rng([seed, epoch]).permutation(n_rows).astype(np.int32)
    size = min(size, n_rows)
    return np.pad(order, (0, -n_rows % size), mode="edge").reshape(-1, size)


def _column_scaling(config: Config) -> str:
    """How the encoder scales numbers. Those that are embedded go in as quantiles."""
    return "standard" if config["scaling"] == "standard" else "quantile"


def input_arrays(rows: Rows, scaling: str) -> Inputs:
    both = {"numbers": rows.numbers(scaling), "categories": rows.categories}
    return {name: array for name, array in both.items() if array.shape[1]}


def _passes(rows: Rows, scaling: str) -> Iterator[Inputs]:
    """The rows in parts, so that a forward pass over any number takes bounded memory."""
    inputs = input_arrays(rows, scaling)
    n_rows = len(next(iter(inputs.values())))
    for start in range(0, max(n_rows, 1), _ROWS_PER_PASS):
        yield {name: x[start : start + _ROWS_PER_PASS] for name, x in inputs.items()}


class KerasTrainer(TableTrainer):
    def learner_for(self, config: Config) -> type[Learner]:
        return KerasLearner


class KerasLearner(Learner):
    """The built-in MLP, or the worker's `KerasModel`."""

    compiles = True
    _epoch: CompiledEpoch

    def __init__(self, worker: WorkerContext, data: TableData) -> None:
        super().__init__(worker, data)
        self._runner = runner_class(worker.backend)(worker.gpus, worker.threads)
        if worker.cache:
            self._runner.share_programs(worker.cache)
        self._encoder, weights = data.encoder, data.weights()
        self._weights = {} if weights is None else {"weights": weights[:, None]}
        self._model = None if worker.model is KerasModel else worker.model
        self._targets = self._runner.resident(self.data.train.targets)
        self._inputs: dict[str, Inputs] = {}
        self._scored: WeakKeyDictionary[Rows, dict[str, list[Inputs]]] = WeakKeyDictionary()
        self._epochs: dict[Hashable, CompiledEpoch] = {}
        self._programs: set[Hashable] = set()

    @classmethod
    def open(cls, folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        """The built-in MLP opens from model.keras; a user's model is built again by their class."""
        recipe, on_device = files.Recipe.load(folder), _working_device()
        if recipe.model is None:
            with on_device():
                network = keras.saving.load_model(folder / files.MODEL, compile=False)
        elif model is None:
            raise InputError(
                f"The model in {folder} was built by the class {recipe.model}, and needs it to "
                "predict. Pass that class as `model`."
            )
        else:
            with on_device(), private_seeds():
                network = own_network(model, encoder, _config_to_build(recipe.config), recipe.seed)
                files.read_into(network.weights, folder / files.WEIGHTS)

        def predict(rows: Rows) -> np.ndarray:
            parts = _passes(rows, _column_scaling(recipe.config))
            with on_device():
                return np.concatenate([_eagerly(network, part) for part in parts])

        return predict

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed = SETTINGS.complete(config), seed
        self._scaling = _column_scaling(self._config)
        if self._scaling not in self._inputs:
            arrays = input_arrays(self.data.train, self._scaling) | self._weights
            self._inputs[self._scaling] = self._resident(arrays)
        vars(self).pop("_epoch", None)
        if self._model:
            self._runner.free()
        new_step = partial(OwnStep, self._model) if self._model else BuiltInStep
        with self._runner.scope():
            step = new_step(self._encoder, self._config, self._seed)
        step.weighted = bool(self._weights)
        # `build` may turn any setting or random draw into a constant, so its trace is not reused.
        self._epoch = self._runner.compile(step, xla=False) if self._model else self._reused(step)

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        n_rows = len(self.data.train.targets)
        batches = shuffled_batches(n_rows, self._config["batch_size"], self._seed, epoch)
        loss, hits = self._epoch.train(self._inputs[self._scaling], self._targets, batches)
        scores = {"loss": loss / n_rows}
        if self._encoder.task == "classification":
            scores["mean_accuracy"] = hits / n_rows
        return scores

    def outputs(self, rows: Rows) -> np.ndarray:
        if self._scaling not in (parts := self._scored.setdefault(rows, {})):
            parts[self._scaling] = [self._resident(part) for part in _passes(rows, self._scaling)]
        return np.concatenate([self._epoch.forward(part) for part in parts[self._scaling]])

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        """Not compiled, as the export is not."""
        network, row = self._epoch.step.scored, self.data.train.first()
        return network.n_weights, partial(_eagerly, network, input_arrays(row, self._scaling))

    def save(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        np.savez(folder / files.STATE, *(variable.numpy() for variable in self._other_state()))

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        files.read_into(self._other_state(), folder / files.STATE)

    def snapshot(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self._epoch.step.scored.weights]

    def write_weights(self, snapshot: list[np.ndarray], folder: Path) -> None:
        np.savez(folder / files.WEIGHTS, *snapshot)
        self._encoder.save(folder)

    def load_weights(self, folder: Path) -> None:
        for network in filter(None, [self._epoch.step.network, self._epoch.step.average]):
            files.read_into(network.weights, folder / files.WEIGHTS)

    def export(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        name = None if self._model is None else self._model.__name__
        files.Recipe(self._config, self._seed, name, keras.backend.backend()).save(folder)
        if self._model is None:
            stock = built_in_network(self._encoder, self._config, self._seed)
            files.read_into(stock.weights, folder / files.WEIGHTS)
            stock.as_one_model(self._encoder).save(folder / files.MODEL)

    def _reused(self, step: Step) -> CompiledEpoch:
        """The built-in MLP's epoch. An earlier trial's serves, if it has the same program."""
        config = self._config
        xla = self._runner.uses_xla(step, len(self.data.train.targets) // config["batch_size"])
        key = (
            tuple(config["layers"]),
            config["scaling"] == "embedding",
            config["optimizer"],
            config["average_weights"],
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
        """All compiled epochs go at once, since TensorFlow cannot free the kernels of just one."""
        n_weights = sum(epoch.step.network.n_weights for epoch in self._epochs.values())
        is_full = len(self._programs) >= MAX_PROGRAMS or n_weights > MAX_WEIGHTS
        if is_full and program not in self._programs:
            self._epochs.clear()
            self._programs.clear()
            self._runner.free()
        self._programs.add(program)

    def _other_state(self) -> list:
        weights = self._epoch.step.scored.weights
        # TensorFlow's epoch lists the `tf.Variable` inside each of Keras's, which is its `value`.
        known = {id(each) for weight in weights for each in (weight, weight.value)}
        return [variable for variable in self._epoch.variables if id(variable) not in known]

    def _resident(self, inputs: Inputs) -> Inputs:
        return {name: self._runner.resident(x) for name, x in inputs.items()}


def _config_to_build(stored: Config) -> Config:
    try:
        return saved_config(stored)
    except InputError:  # If it is the optimizer that cannot be imported, predictions need none.
        return saved_config(stored | {"optimizer": SETTINGS.defaults["optimizer"]})


def _working_device() -> Callable[[], AbstractContextManager]:
    """The backend's own choice, or the CPU if that is a card which it has no kernels for."""
    try:
        ops.convert_to_numpy(ops.exp(ops.matmul(ops.ones((2, 2)), ops.ones((2, 2)))))
    except Exception:  # Each backend has errors of its own.
        return partial(keras.device, "cpu:0")
    return nullcontext


def _eagerly(network: Any, inputs: Inputs) -> np.ndarray:
    with _ONE_AT_A_TIME:
        outputs = network({name: ops.convert_to_tensor(x) for name, x in inputs.items()})
    return ops.convert_to_numpy(ops.cast(outputs, "float32"))
