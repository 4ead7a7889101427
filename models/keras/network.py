"""One trial's network: the embeddings, then the built-in or the user's model."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tuneyard.core.family import Config
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.errors import InputError
from tuneyard.models.keras.layers import embeddings, mlp, table_inputs
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.patches import no_default_optimizer

Inputs = dict[str, Any]
"""Arrays or tensors by input name: `numbers`, `categories` or both."""

_ROWS_PER_PASS = 4096


@dataclass(frozen=True)
class Network:
    front: keras.Model | None
    body: keras.Model

    def __call__(self, inputs: Inputs, training: bool = False) -> Any:
        return self.body(self.matrix(inputs), training=training)

    def matrix(self, inputs: Inputs) -> Any:
        """What the body takes."""
        return inputs["numbers"] if self.front is None else self.front(inputs)

    @property
    def front_weights(self) -> list[keras.Variable]:
        return [] if self.front is None else self.front.weights

    @property
    def weights(self) -> list[keras.Variable]:
        return self.front_weights + self.body.weights

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return self.front_weights + self.body.trainable_weights

    @property
    def n_weights(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    def as_one_model(self, encoder: TableEncoder) -> keras.Model:
        inputs = table_inputs(encoder)
        return keras.Model(inputs, self.body(self.matrix(inputs)))


def column_scaling(config: Config) -> str:
    """How the encoder scales numbers. Those that are embedded go in as quantiles."""
    return "standard" if config["scaling"] == "standard" else "quantile"


def named_inputs(numbers: np.ndarray, categories: np.ndarray) -> Inputs:
    both = {"numbers": numbers, "categories": categories}
    return {name: array for name, array in both.items() if array.shape[1]}


def passes(inputs: Inputs) -> Iterator[Inputs]:
    """The rows in parts, so that a forward pass over any number takes bounded memory."""
    n_rows = len(next(iter(inputs.values())))
    for start in range(0, max(n_rows, 1), _ROWS_PER_PASS):
        yield {name: x[start : start + _ROWS_PER_PASS] for name, x in inputs.items()}


@contextlib.contextmanager
def private_randomness() -> Iterator[None]:
    """Puts Python's and NumPy's global generators back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def built_in_network(
    encoder: TableEncoder,
    config: Config,
    seed: int,
    dropout: Callable[[float], keras.Layer] = keras.layers.Dropout,
) -> Network:
    # Stock layers draw their seeds from `random`. Seeding TensorFlow as well would empty its
    # kernel cache, and every compiled function would be optimised again.
    with private_randomness():
        random.seed(seed)
        front, n_inputs = _front(encoder, config)
        body = mlp(n_inputs, config["layers"], encoder.n_outputs, config["dropout"], dropout)
    return Network(front, body)


def own_network(
    model: type[KerasModel], encoder: TableEncoder, config: Config, seed: int
) -> Network:
    """The network of a user's `KerasModel`, with its weights made and its shapes checked."""
    keras.utils.set_random_seed(seed % 2**32)
    front, n_inputs = _front(encoder, config)
    builder = model(n_inputs=n_inputs, n_outputs=encoder.n_outputs, task=encoder.task)
    with no_default_optimizer():
        body = builder.build(dict(config))
    _check_body(body, builder)
    return Network(front, body)


def _front(encoder: TableEncoder, config: Config) -> tuple[keras.Model | None, int]:
    front = embeddings(encoder, embed_numbers=config["scaling"] == "embedding")
    return front, encoder.n_numbers if front is None else front.output.shape[1]


def _check_body(body: Any, builder: KerasModel) -> None:
    build = f"{type(builder).__name__}.build"
    if not isinstance(body, keras.Model):
        raise InputError(f"{build} must return a keras.Model; it returned {type(body).__name__}.")
    declared = [tuple(x.shape[1:]) for x in getattr(body, "inputs", None) or []]
    if declared and declared != [(builder.n_inputs,)]:
        raise InputError(
            f"The model from {build} takes rows of shape {', '.join(map(str, declared))}, and the "
            f"data has {builder.n_inputs} columns. Start it with keras.Input((self.n_inputs,))."
        )
    outputs = body(keras.ops.zeros((2, builder.n_inputs)), training=False)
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
