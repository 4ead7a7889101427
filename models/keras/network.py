"""One trial's network: embeddings, then the built-in MLP or the user's model.

An export of the built-in model has stock layers only, so that plain Keras opens it.
"""

import math
import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from tuneyard.core.family import Config
from tuneyard.core.process import private_randomness
from tuneyard.data.table.encoder import TableEncoder

Inputs = dict[str, Any]
"""Arrays or tensors by input name: `numbers`, `categories` or both; in training, also `weights`."""

_FREQUENCIES = 8
_FREQUENCY_SPREAD = 0.3
_NUMBER_WIDTH = 8
_MAX_CATEGORY_WIDTH = 16
_RATE_BITS = 24
"""As many as a float32 rate can tell apart."""


@dataclass(frozen=True)
class Network:
    front: keras.Model | None
    body: keras.Model

    def __call__(self, inputs: Inputs, training: bool = False) -> Any:
        return self.body(self.matrix(inputs), training=training)

    def matrix(self, inputs: Inputs) -> Any:
        """What the body takes."""
        features = {name: x for name, x in inputs.items() if name != "weights"}
        return inputs["numbers"] if self.front is None else self.front(features)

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


def built_in_network(
    encoder: TableEncoder, config: Config, seed: int, dropout: type = keras.layers.Dropout
) -> Network:
    # Stock layers draw their seeds from `random`. Seeding TensorFlow as well would empty its
    # kernel cache, and every compiled function would be optimised again.
    with private_randomness():
        random.seed(seed)
        front, n_inputs = build_front(encoder, config)
        body = mlp(n_inputs, encoder.n_outputs, config, dropout)
    return Network(front, body)


def mlp(
    n_inputs: int, n_outputs: int, config: Config, dropout: type = keras.layers.Dropout
) -> keras.Model:
    inputs = hidden = keras.Input((n_inputs,))
    for width in config["layers"]:
        hidden = _apply(keras.layers.Dense(width, activation="relu"), hidden)
        if config["dropout"]:
            hidden = dropout(config["dropout"])(hidden)
    return keras.Model(inputs, _apply(keras.layers.Dense(n_outputs), hidden), name="mlp")


def table_inputs(encoder: TableEncoder) -> dict[str, keras.KerasTensor]:
    """One input for each kind of column that the table has."""
    kinds = [
        ("numbers", encoder.n_numbers, "float32"),
        ("categories", len(encoder.cardinalities), "int32"),
    ]
    return {name: keras.Input((n,), dtype=dtype, name=name) for name, n, dtype in kinds if n}


def build_front(encoder: TableEncoder, config: Config) -> tuple[keras.Model | None, int]:
    """The embeddings that turn a table's inputs into one float matrix, and that matrix's width.

    There are none if the table's numbers are that matrix already.
    """
    n_embedded = encoder.n_continuous if config["scaling"] == "embedding" else 0
    if not n_embedded and not encoder.cardinalities:
        return None, encoder.n_numbers
    inputs = table_inputs(encoder)
    parts = []
    if n_embedded:
        parts.append(_periodic(inputs["numbers"][:, :n_embedded], n_embedded))
    if n_embedded < encoder.n_numbers:
        parts.append(inputs["numbers"][:, n_embedded:])
    for column, levels in enumerate(encoder.cardinalities):
        width = min(_MAX_CATEGORY_WIDTH, math.isqrt(levels) + 1)
        table = keras.layers.Embedding(levels, width)
        parts.append(_apply(table, inputs["categories"][:, column], "embeddings_initializer"))
    matrix = keras.layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
    return keras.Model(inputs, matrix, name="embeddings"), matrix.shape[1]


def _periodic(numbers: keras.KerasTensor, n: int) -> keras.KerasTensor:
    """Learned frequencies, then a linear layer per column and ReLU (Gorishniy et al. 2022)."""
    frequencies = keras.layers.EinsumDense(
        "bn,nf->bnf",
        (n, _FREQUENCIES),
        kernel_initializer=keras.initializers.RandomNormal(stddev=2 * math.pi * _FREQUENCY_SPREAD),
    )
    phases = _apply(frequencies, numbers)
    waves = keras.layers.Concatenate()([keras.ops.cos(phases), keras.ops.sin(phases)])
    bound = (2 * _FREQUENCIES) ** -0.5
    linear = keras.layers.EinsumDense(
        "bnf,nfd->bnd",
        (n, _NUMBER_WIDTH),
        activation="relu",
        bias_axes="nd",
        kernel_initializer=keras.initializers.RandomUniform(-bound, bound),
    )
    return keras.layers.Reshape((n * _NUMBER_WIDTH,))(_apply(linear, waves))


def _apply(layer: keras.Layer, inputs: Any, initializer: str = "kernel_initializer") -> Any:
    """Builds the layer. On JAX, NumPy draws its weights: JAX would compile for each shape."""
    stock = getattr(layer, initializer)
    if keras.backend.backend() == "jax":
        setattr(layer, initializer, partial(_draw, stock))
    outputs = layer(inputs)
    setattr(layer, initializer, stock)
    return outputs


def _draw(stock: keras.Initializer, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    rng = np.random.default_rng(stock.seed)
    if isinstance(stock, keras.initializers.RandomNormal):
        return rng.normal(stock.mean, stock.stddev, shape).astype(dtype)
    is_glorot = isinstance(stock, keras.initializers.GlorotUniform)
    bound = math.sqrt(6 / sum(shape)) if is_glorot else stock.maxval
    return rng.uniform(-bound, bound, shape).astype(dtype)


def attach_rate(owner: Any, name: str, rate: float) -> keras.Variable:
    """Sets an attribute to a variable that Keras does not count among the owner's own."""
    variable = keras.Variable(rate, dtype="float32", trainable=False)
    object.__setattr__(owner, name, variable)
    return variable


class VariableDropout(keras.Layer):
    """Dropout whose rate can change after tracing. The stock layer bakes its rate in.

    Its masks are a hash of each unit's position and the step's seed. A backend's own generator
    would take half of a small model's epoch, and a third of the time that XLA compiles for.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        attach_rate(self, "rate", rate)
        self.seeds = keras.random.SeedGenerator()

    def call(self, inputs: Any, training: bool = False) -> Any:
        if not training:
            return inputs
        seed, step = ops.unstack(ops.cast(self.seeds.next(), "uint32"))
        rows, units = (ops.cast(ops.arange(n, dtype="int32"), "uint32") for n in ops.shape(inputs))
        starts = _scramble(rows + _scramble(seed + _scramble(step)))
        noise = _scramble(starts[:, None] + units)
        draws = ops.cast(ops.right_shift(noise, 32 - _RATE_BITS), "float32")
        kept = draws >= self.rate * 2**_RATE_BITS
        return inputs * (ops.cast(kept, inputs.dtype) / (1 - self.rate))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


def _scramble(numbers: Any) -> Any:
    """A one-to-one hash of 32 bits, with the constants of Chris Wellons's lowbias32."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        numbers = ops.bitwise_xor(numbers, ops.right_shift(numbers, shift))
        numbers = numbers if factor == 1 else numbers * np.uint32(factor)
    return numbers
