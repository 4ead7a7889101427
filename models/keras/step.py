"""One batch's training of a network, in terms that hold for either backend."""

from abc import ABC, abstractmethod
from typing import Any

import keras
from keras import ops

from tuneyard.core.family import Config
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.models.keras import network
from tuneyard.models.keras.network import Inputs, Network, VariableDropout, built_in_network

AVERAGE_RECENCY = 9
"""After t steps, the average moves 9 / (t + 8) of the way to the weights. So it spans about the
last tenth of the steps, however many there are (Shamir and Zhang 2013)."""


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
        return network.table_inputs(self.encoder) | weights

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
        self.optimizers = [optimizer := new_optimizer(config)]
        self._decay = network.attach_rate(optimizer, "weight_decay", config["weight_decay"])
        if not config["weight_decay"]:
            optimizer.weight_decay = None
        optimizer.build(self.network.trainable_weights)

    @property
    def variables(self) -> list[keras.Variable]:
        layers = self.network.body.layers
        rates = [layer.rate for layer in layers if isinstance(layer, VariableDropout)]
        averaged = self.average.weights if self.average else []
        return [*super().variables, *rates, self._decay, *averaged]

    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        outputs = self.network(inputs, training=True)
        return self.plain_loss(inputs, targets, outputs, shares), outputs


def new_optimizer(config: Config) -> keras.Optimizer:
    kind = config["optimizer"]
    kind = getattr(keras.optimizers, kind) if isinstance(kind, str) else kind
    optimizer = kind(learning_rate=config["lr"])
    # Set afterwards: AdamW's constructor refuses None, and a subclass's may not take it at all.
    optimizer.weight_decay = config["weight_decay"] or None
    return optimizer
