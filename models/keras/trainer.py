"""Trains Keras models on a prepared table, in terms that hold for either backend."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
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
from tuneyard.models.keras.family import SETTINGS
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import (
    Inputs,
    Network,
    VariableDropout,
    attach_rate,
    built_in_network,
    column_scaling,
    named_inputs,
    own_network,
    passes,
    table_inputs,
)
from tuneyard.models.keras.patches import private_seeds
from tuneyard.models.table.trainer import Learner, TableTrainer

MAX_PROGRAMS = 12
MAX_WEIGHTS = 4_000_000
"""With more compiled epochs, or more weights in them, a worker drops them all."""
AVERAGE_RECENCY = 9
"""After t steps, the average moves 9 / (t + 8) of the way to the weights. So it spans about the
last tenth of the steps, however many there are (Shamir and Zhang 2013)."""
_ONE_AT_A_TIME = threading.Lock()
"""Keras's layers store things on themselves during a call, and a user's layers may store more."""


class Step(ABC):
    """A network with its loss and its optimizers. A runner supplies the gradients."""

    encoder: TableEncoder
    network: Network
    average: Network | None = None
    """A twin of the network that holds a running average of its weights."""
    optimizers: list[keras.Optimizer]
    takes_padding = False
    """Whether rows with a share of 0 leave no trace. Batch normalisation would count them."""
    has_train_step = False
    weighted = False
    """Whether its inputs include each row's weight in the loss."""

    @abstractmethod
    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        """The batch's loss and outputs, in training mode.

        `shares` is each row's part in the mean loss: equal, or 0 for a row that pads the batch.
        """

    @property
    def scored(self) -> Network:
        """The network that is validated, kept and exported."""
        return self.average or self.network

    def update_average(self) -> None:
        """A runner calls it after each step of the optimizer."""
        if self.average:
            steps = ops.cast(self.optimizers[0].iterations, "float32")
            share = AVERAGE_RECENCY / (steps + AVERAGE_RECENCY - 1)
            for mean, weight in zip(self.average.weights, self.network.weights, strict=True):
                mean.assign_add(share * ops.subtract(weight, mean))

    @property
    def variables(self) -> list[keras.Variable]:
        """All that decides the next step: weights, random state and the optimizers' state."""
        state = self.network.front_weights + self.network.body.variables
        return state + [variable for each in self.optimizers for variable in each.variables]

    @property
    def inputs(self) -> dict[str, keras.KerasTensor]:
        weights = {"weights": keras.KerasTensor((None, 1))} if self.weighted else {}
        return table_inputs(self.encoder) | weights

    def plain_loss(self, inputs: Inputs, targets: Any, outputs: Any, shares: Any) -> Any:
        if self.encoder.task == "classification":
            by_row = ops.sparse_categorical_crossentropy(targets, outputs, from_logits=True)
        else:
            by_row = ops.mean(ops.square(outputs - targets), axis=1)
        return ops.sum(by_row * (shares * inputs["weights"][:, 0] if self.weighted else shares))

    def totals(self, loss: Any, outputs: Any, targets: Any, real: Any) -> tuple[Any, Any]:
        """A batch's part in the epoch's summed loss, and in its count of right classes."""
        hits = 0
        if self.encoder.task == "classification":
            hits = ops.sum(ops.cast((ops.argmax(outputs, axis=1) == targets) & real, "int32"))
        return ops.cast(loss, "float32") * ops.sum(ops.cast(real, "float32")), hits


class BuiltInStep(Step):
    """Trains the built-in MLP. Its rates are variables, so one trace serves many trials."""

    takes_padding = True

    def __init__(self, encoder: TableEncoder, config: Config, seed: int) -> None:
        self.encoder = encoder
        self.network = built_in_network(encoder, config, seed, VariableDropout)
        if config["average_weights"]:
            self.average = built_in_network(encoder, config | {"dropout": 0}, seed)
        self.optimizers = [optimizer := _optimizer(config)]
        self._decay = attach_rate(optimizer, "weight_decay", config["weight_decay"])
        if not config["weight_decay"]:
            optimizer.weight_decay = None
        optimizer.build(self.network.trainable_weights)

    @property
    def variables(self) -> list[keras.Variable]:
        layers = self.network.body.layers
        rates = [layer.rate for layer in layers if isinstance(layer, VariableDropout)]
        return [
            *super().variables,
            *rates,
            self._decay,
            *(self.average.weights if self.average else []),
        ]

    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        outputs = self.network(inputs, training=True)
        return self.plain_loss(inputs, targets, outputs, shares), outputs


class OwnStep(Step):
    """Trains a user's model, with whichever of loss, optimizer and `train_step` it brings."""

    def __init__(
        self, model: type[KerasModel], encoder: TableEncoder, config: Config, seed: int
    ) -> None:
        self.network = own_network(model, encoder, config, seed)
        self.encoder = encoder
        body = self.network.body
        optimizer = getattr(body, "optimizer", None) or _optimizer(config)
        if getattr(body, "loss", None) is None:
            # A subclass may have given `compile` other arguments.
            keras.Model.compile(body, optimizer, _keras_loss(encoder.task))
        elif body.optimizer is None:
            body.optimizer = optimizer
        self.optimizers = [body.optimizer]
        self.has_train_step = type(body).train_step is not keras.Model.train_step
        if not self.has_train_step:
            body.optimizer.build(self.network.trainable_weights)
        elif self.network.front_weights:
            self.optimizers.append(_optimizer(config))
            self.optimizers[1].build(self.network.front_weights)

    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        body, matrix = self.network.body, self.network.matrix(inputs)
        outputs = body(matrix, training=True)
        weights = inputs["weights"][:, 0] if self.weighted else None
        return body.compute_loss(
            x=matrix, y=targets, y_pred=outputs, sample_weight=weights
        ), outputs


def _optimizer(config: Config) -> keras.Optimizer:
    kind = config["optimizer"]
    kind = getattr(keras.optimizers, kind) if isinstance(kind, str) else kind
    optimizer = kind(learning_rate=config["lr"])
    # Set afterwards: AdamW's constructor refuses None, and a subclass's may not take it at all.
    optimizer.weight_decay = config["weight_decay"] or None
    return optimizer


def _keras_loss(task: str) -> keras.Loss:
    if task == "classification":
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return keras.losses.MeanSquaredError()


def shuffled_batches(n_rows: int, size: int, seed: int, epoch: int) -> np.ndarray:
    """The row numbers of each batch of an epoch. The last row repeats to fill the last batch."""
    order = np.random.default_rng([seed, epoch]).permutation(n_rows).astype(np.int32)
    size = min(size, n_rows)
    return np.pad(order, (0, -n_rows % size), mode="edge").reshape(-1, size)


class KerasTrainer(TableTrainer):
    def __init__(self, worker: WorkerContext, devices: Sequence[Any] = ()) -> None:
        """`devices` are those that share each batch, if not the worker's GPUs."""
        super().__init__(worker)
        self._devices = devices

    def new_learner(self, kind: str, data: TableData) -> Learner:
        return KerasLearner(self.worker, data, self._devices)


class KerasLearner(Learner):
    """The built-in MLP, or the worker's `KerasModel`."""

    _epoch: CompiledEpoch

    def __init__(self, worker: WorkerContext, data: TableData, devices: Sequence[Any] = ()) -> None:
        super().__init__(worker, data)
        self._runner = runner_class(worker.backend)(worker.gpus, worker.threads, devices)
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

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed = SETTINGS.complete(config), seed
        self._scaling = column_scaling(self._config)
        if self._scaling not in self._inputs:
            self._inputs[self._scaling] = self._resident(
                self._arrays(self.data.train) | self._weights
            )
        vars(self).pop("_epoch", None)
        self._epoch = self._built_in_epoch() if self._model is None else self._own_epoch()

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
            parts[self._scaling] = [self._resident(part) for part in passes(self._arrays(rows))]
        return np.concatenate([self._epoch.forward(part) for part in parts[self._scaling]])

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        """Not compiled, as the export is not."""
        network = self._epoch.step.scored
        return network.n_weights, partial(_eagerly, network, self._arrays(self.data.train.first()))

    def save(self, folder: Path) -> None:
        self.write_weights(self.snapshot(), folder)
        files.write_arrays(folder / files.STATE, [v.numpy() for v in self._other_state()])

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        files.read_into(self._other_state(), folder / files.STATE)

    def snapshot(self) -> list[np.ndarray]:
        return [weight.numpy() for weight in self._epoch.step.scored.weights]

    def write_weights(self, snapshot: list[np.ndarray], folder: Path) -> None:
        files.write_arrays(folder / files.WEIGHTS, snapshot)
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

    def _built_in_epoch(self) -> CompiledEpoch:
        config = self._config
        with self._runner.scope():
            step = BuiltInStep(self._encoder, config, self._seed)
        step.weighted = bool(self._weights)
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
        step.weighted = bool(self._weights)
        return self._runner.compile(step, xla=False)

    def _other_state(self) -> list:
        weights = self._epoch.step.scored.weights
        # TensorFlow's epoch lists the `tf.Variable` inside each of Keras's, which is its `value`.
        known = {id(each) for weight in weights for each in (weight, weight.value)}
        return [variable for variable in self._epoch.variables if id(variable) not in known]

    def _resident(self, inputs: Inputs) -> Inputs:
        return {name: self._runner.resident(x) for name, x in inputs.items()}

    def _arrays(self, rows: Rows) -> Inputs:
        return named_inputs(rows.numbers(self._scaling), rows.categories)


def open_network(folder: Path, encoder: TableEncoder, model: type | None) -> Model:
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
            network = own_network(model, encoder, recipe.config, recipe.seed)
            files.read_into(network.weights, folder / files.WEIGHTS)

    def predict(rows: Rows) -> np.ndarray:
        inputs = named_inputs(rows.numbers(column_scaling(recipe.config)), rows.categories)
        with on_device():
            return np.concatenate([_eagerly(network, part) for part in passes(inputs)])

    return predict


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
