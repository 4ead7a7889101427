"""What one batch does to a network, in terms that hold for either backend."""

from abc import ABC, abstractmethod
from typing import Any

import keras
from keras import ops

from tuneyard.core.family import Config
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.models.keras.layers import VariableDropout, attach_rate
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import Inputs, Network, built_in_network, own_network


class Step(ABC):
    """A network with its loss and its optimizers. A runner supplies the gradients."""

    encoder: TableEncoder
    network: Network
    optimizers: list[keras.Optimizer]
    takes_padding = False
    """Whether rows with a share of 0 leave no trace. Batch normalisation would count them."""
    has_train_step = False

    @abstractmethod
    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        """The batch's loss and outputs, in training mode.

        `shares` is each row's part in the mean loss: equal, or 0 for a row that pads the batch.
        """

    @property
    def variables(self) -> list[keras.Variable]:
        """All that decides the next step: weights, random state and the optimizers' state."""
        state = self.network.front_weights + self.network.body.variables
        return state + [variable for each in self.optimizers for variable in each.variables]

    def plain_loss(self, targets: Any, outputs: Any, shares: Any) -> Any:
        if self.encoder.task == "classification":
            by_row = ops.sparse_categorical_crossentropy(targets, outputs, from_logits=True)
        else:
            by_row = ops.mean(ops.square(outputs - targets), axis=1)
        return ops.sum(by_row * shares)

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
        self.optimizers = [optimizer := _optimizer(config)]
        self._decay = attach_rate(optimizer, "weight_decay", config["weight_decay"])
        if not config["weight_decay"]:
            optimizer.weight_decay = None
        optimizer.build(self.network.trainable_weights)

    @property
    def variables(self) -> list[keras.Variable]:
        layers = self.network.body.layers
        rates = [layer.rate for layer in layers if isinstance(layer, VariableDropout)]
        return [*super().variables, *rates, self._decay]

    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        outputs = self.network(inputs, training=True)
        return self.plain_loss(targets, outputs, shares), outputs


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
        return body.compute_loss(x=matrix, y=targets, y_pred=outputs, sample_weight=None), outputs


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
