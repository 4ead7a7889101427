"""The built-in architectures. They use stock layers, so that plain Keras opens an export."""

import math
from collections.abc import Callable

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.models.keras.framework import keras

_FREQUENCIES = 8
_FREQUENCY_SPREAD = 0.3
_NUMBER_WIDTH = 8
_MAX_CATEGORY_WIDTH = 16


def mlp(
    n_inputs: int,
    widths: list[int],
    n_outputs: int,
    rate: float,
    dropout: Callable[[float], keras.Layer] = keras.layers.Dropout,
) -> keras.Model:
    inputs = hidden = keras.Input((n_inputs,))
    for width in widths:
        hidden = keras.layers.Dense(width, activation="relu")(hidden)
        if rate:
            hidden = dropout(rate)(hidden)
    return keras.Model(inputs, keras.layers.Dense(n_outputs)(hidden), name="mlp")


def table_inputs(encoder: TableEncoder) -> dict[str, keras.KerasTensor]:
    """One input for each kind of column that the table has."""
    kinds = [
        ("numbers", encoder.n_numbers, "float32"),
        ("categories", len(encoder.cardinalities), "int32"),
    ]
    return {name: keras.Input((n,), dtype=dtype, name=name) for name, n, dtype in kinds if n}


def embeddings(encoder: TableEncoder, embed_numbers: bool) -> keras.Model | None:
    """Turns a table's inputs into one float matrix. None if its numbers are that already."""
    n_embedded = encoder.n_continuous if embed_numbers else 0
    if not n_embedded and not encoder.cardinalities:
        return None
    inputs = table_inputs(encoder)
    parts = []
    if n_embedded:
        parts.append(_periodic(inputs["numbers"][:, :n_embedded], n_embedded))
    if n_embedded < encoder.n_numbers:
        parts.append(inputs["numbers"][:, n_embedded:])
    for column, levels in enumerate(encoder.cardinalities):
        width = min(_MAX_CATEGORY_WIDTH, math.isqrt(levels) + 1)
        parts.append(keras.layers.Embedding(levels, width)(inputs["categories"][:, column]))
    matrix = keras.layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
    return keras.Model(inputs, matrix, name="embeddings")


def _periodic(numbers: keras.KerasTensor, n: int) -> keras.KerasTensor:
    """Learned frequencies, then a linear layer per column and ReLU (Gorishniy et al. 2022)."""
    phases = keras.layers.EinsumDense(
        "bn,nf->bnf",
        (n, _FREQUENCIES),
        kernel_initializer=keras.initializers.RandomNormal(stddev=2 * math.pi * _FREQUENCY_SPREAD),
    )(numbers)
    waves = keras.layers.Concatenate()([keras.ops.cos(phases), keras.ops.sin(phases)])
    bound = (2 * _FREQUENCIES) ** -0.5
    embedded = keras.layers.EinsumDense(
        "bnf,nfd->bnd",
        (n, _NUMBER_WIDTH),
        activation="relu",
        bias_axes="nd",
        kernel_initializer=keras.initializers.RandomUniform(-bound, bound),
    )(waves)
    return keras.layers.Reshape((n * _NUMBER_WIDTH,))(embedded)
