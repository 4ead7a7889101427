"""Builds, checks and trains the network of a user's `KerasModel`."""

from typing import Any

import keras

from tuneyard.core.family import Config
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.errors import InputError
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.network import Inputs, Network, build_front, table_inputs
from tuneyard.models.keras.patches import no_default_optimizer
from tuneyard.models.keras.step import Step, new_optimizer


class OwnStep(Step):
    """Trains a user's model, with whichever of loss, optimizer and `train_step` it brings."""

    def __init__(
        self, model: type[KerasModel], encoder: TableEncoder, config: Config, seed: int
    ) -> None:
        self.network = own_network(model, encoder, config, seed)
        self.encoder = encoder
        body = self.network.body
        optimizer = getattr(body, "optimizer", None) or new_optimizer(config)
        if getattr(body, "loss", None) is None:
            loss = keras.losses.MeanSquaredError()
            if encoder.task == "classification":
                loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            # A subclass may have given `compile` other arguments.
            keras.Model.compile(body, optimizer, loss)
        elif body.optimizer is None:
            body.optimizer = optimizer
        self.optimizers = [body.optimizer]
        self.has_train_step = type(body).train_step is not keras.Model.train_step
        if not self.has_train_step:
            body.optimizer.build(self.network.trainable_weights)
        elif self.network.front_weights:
            self.optimizers.append(new_optimizer(config))
            self.optimizers[1].build(self.network.front_weights)

    def loss(self, inputs: Inputs, targets: Any, shares: Any) -> tuple[Any, Any]:
        body, matrix = self.network.body, self.network.matrix(inputs)
        outputs = body(matrix, training=True)
        weights = inputs["weights"][:, 0] if self.weighted else None
        loss = body.compute_loss(x=matrix, y=targets, y_pred=outputs, sample_weight=weights)
        return loss, outputs


def own_network(
    model: type[KerasModel], encoder: TableEncoder, config: Config, seed: int
) -> Network:
    """The network of a user's `KerasModel`, with its weights made and its shapes checked."""
    keras.utils.set_random_seed(seed % 2**32)
    array = encoder.array if model.build is not KerasModel.build else None
    if array and config["scaling"] != "standard":
        raise InputError("Arrays reach your model as they are. Leave out scaling.")
    front, n_inputs = build_front(encoder, config)
    builder = model(n_inputs=n_inputs, n_outputs=encoder.n_outputs, task=encoder.task)
    if array:
        inputs, builder.input_shape = table_inputs(encoder), array.shape
        front = keras.Model(inputs, keras.layers.Reshape(array.shape)(inputs["numbers"]))
    with no_default_optimizer():
        body = builder.build(dict(config))
    _check_body(body, builder, array.shape if array else (n_inputs,))
    return Network(front, body)


def _check_body(body: Any, builder: KerasModel, shape: tuple[int, ...]) -> None:
    build = f"{type(builder).__name__}.build"
    if not isinstance(body, keras.Model):
        raise InputError(f"{build} must return a keras.Model; it returned {type(body).__name__}.")
    declared = [tuple(x.shape[1:]) for x in getattr(body, "inputs", None) or []]
    if declared and (declared[1:] or not _admits(declared[0], shape)):
        raise InputError(
            f"The model from {build} takes rows of shape {', '.join(map(str, declared))}, and the "
            f"data's have {shape}. Start it with keras.Input(self.input_shape), which for a table "
            "is (self.n_inputs,)."
        )
    outputs = body(keras.ops.zeros((2, *shape)), training=False)
    if not hasattr(outputs, "shape"):
        raise InputError(
            f"The model from {build} must return one matrix; it returned a "
            f"{type(outputs).__name__}. Concatenate the outputs."
        )
    if tuple(outputs.shape) != (2, builder.n_outputs):
        each = "one logit per class" if builder.task == "classification" else "one per target"
        raise InputError(
            f"The model from {build} returns rows of shape {tuple(outputs.shape[1:])}, and the "
            f"data needs {builder.n_outputs} outputs, {each}. "
            "End it with keras.layers.Dense(self.n_outputs)."
        )
    last = getattr(body.layers[-1], "activation", body.layers[-1]) if body.layers else None
    is_softmax = last is keras.activations.softmax or isinstance(last, keras.layers.Softmax)
    if builder.task == "classification" and is_softmax and hasattr(body, "inputs"):
        raise InputError(
            f"The model from {build} ends in a softmax, and must return logits. Remove it, and "
            "give from_logits=True to a loss of your own."
        )
    if not body.trainable_weights:
        raise InputError(f"The model from {build} has no trainable weights.")


def _admits(declared: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    sizes = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(size in (None, given) for size, given in sizes)
