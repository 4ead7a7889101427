"""What one batch does to a network."""

from abc import ABC, abstractmethod
from typing import Any

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.hooks import Config
from tuneyard.models.keras.dropout import VariableDropout
from tuneyard.models.keras.framework import keras, tf
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import Inputs, Network, built_in_network, own_network


class Step(ABC):
    """A network with its optimizers, and how they learn from a batch."""

    network: Network
    optimizers: list[keras.Optimizer]

    @abstractmethod
    def __call__(self, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
        """Updates the weights. Returns the batch's loss and outputs, from before the update.

        `shares` is each row's part in the mean loss: equal, or 0 for a row that pads the batch.
        """

    @property
    def variables(self) -> list[keras.Variable]:
        """All that decides the next step: weights, random state and the optimizers' state."""
        state = self.network.front_weights + self.network.body.variables
        return state + [variable for each in self.optimizers for variable in each.variables]


class BuiltInStep(Step):
    """Trains the built-in MLP. Its rates are variables, so one trace serves many trials."""

    def __init__(self, encoder: TableEncoder, config: Config, seed: int) -> None:
        self.network = built_in_network(encoder, config, seed, VariableDropout)
        self.optimizers = [_optimizer(config)]
        self._task = encoder.task
        self._decay = keras.Variable(config["weight_decay"], dtype="float32", trainable=False)
        if config["weight_decay"]:
            self.optimizers[0].weight_decay = self._decay.value
        self.optimizers[0].build(self.network.trainable_weights)

    @property
    def variables(self) -> list[keras.Variable]:
        layers = self.network.body.layers
        rates = [layer.rate for layer in layers if isinstance(layer, VariableDropout)]
        return [*super().variables, *rates, self._decay.value]

    def __call__(self, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            outputs = self.network(inputs, training=True)
            loss = _plain_loss(self._task, targets, outputs, shares)
        _descend(tape, loss, self.network.trainable_weights, self.optimizers[0])
        return loss, outputs


class OwnStep(Step):
    """Trains a user's model, with whichever of loss, optimizer and `train_step` it brings."""

    def __init__(
        self, model: type[KerasModel], encoder: TableEncoder, config: Config, seed: int
    ) -> None:
        self.network = own_network(model, encoder, config, seed)
        self._task = encoder.task
        body = self.network.body
        optimizer = getattr(body, "optimizer", None) or _optimizer(config)
        if getattr(body, "loss", None) is None:
            # A subclass may have given `compile` other arguments.
            keras.Model.compile(body, optimizer, _keras_loss(encoder.task))
        elif body.optimizer is None:
            body.optimizer = optimizer
        self.optimizers = [body.optimizer]
        self._has_train_step = type(body).train_step is not keras.Model.train_step
        if not self._has_train_step:
            body.optimizer.build(self.network.trainable_weights)
        elif self.network.front_weights:
            self.optimizers.append(_optimizer(config))
            self.optimizers[1].build(self.network.front_weights)

    def __call__(self, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
        if self._has_train_step:
            return self._through_train_step(inputs, targets, shares)
        body = self.network.body
        with tf.GradientTape() as tape:
            matrix = self.network.matrix(inputs)
            outputs = body(matrix, training=True)
            loss = body.compute_loss(x=matrix, y=targets, y_pred=outputs, sample_weight=None)
            scaled = body.optimizer.scale_loss(loss)
        _descend(tape, scaled, self.network.trainable_weights, body.optimizer)
        return loss, outputs

    def _through_train_step(
        self, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor
    ) -> tuple[Any, Any]:
        # `train_step` shows neither its outputs nor its tape. A pass of our own gives the scores
        # and the embeddings' gradients; in inference mode, it leaves the model's state alone.
        with tf.GradientTape() as tape:
            matrix = self.network.matrix(inputs)
            outputs = tf.cast(self.network.body(matrix, training=False), tf.float32)
            loss = _plain_loss(self._task, targets, outputs, shares)
        if self.network.front_weights:
            _descend(tape, loss, self.network.front_weights, self.optimizers[1])
        self.network.body.train_step((matrix, targets))
        return loss, outputs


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


def _plain_loss(task: str, targets: tf.Tensor, outputs: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    if task == "classification":
        by_row = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)
    else:
        by_row = tf.reduce_mean(tf.square(outputs - targets), axis=1)
    return tf.reduce_sum(by_row * shares)


def _descend(
    tape: tf.GradientTape, loss: tf.Tensor, weights: list[Any], optimizer: keras.Optimizer
) -> None:
    # An embedding's gradient is sparse, which not every optimizer takes.
    gradients = [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]
    optimizer.apply_gradients(zip(gradients, weights, strict=True))
