"""A whole epoch as one compiled function over resident data."""

from typing import Any

import numpy as np

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.hooks import Scores
from tuneyard.models.keras.framework import tf
from tuneyard.models.keras.mirrored import MirroredStep
from tuneyard.models.keras.network import Forward, Inputs, input_specs
from tuneyard.models.keras.steps import OwnStep, Step


def suits_xla(n_weights: int, n_batches: int) -> bool:
    """Whether XLA repays the second that it takes to compile, within about 100 epochs.

    Per batch it saves a fixed 0.2 ms, and as much again for every 50,000 weights. Past a million
    weights the time goes to matrix products, which it does not speed up.
    """
    return n_weights <= 1_000_000 and n_batches * (1 + n_weights / 50_000) >= 50


def shuffled(n_rows: int, seed: int, epoch: int) -> np.ndarray:
    """The order in which an epoch takes the rows."""
    return np.random.default_rng([seed, epoch]).permutation(n_rows).astype(np.int32)


class CompiledEpoch:
    """A step, traced once for every batch size, with the loop around it and a forward pass."""

    def __init__(self, step: Step, encoder: TableEncoder, xla: bool) -> None:
        self.step = step
        self._classes = encoder.task == "classification"
        self._run = _trace(step, encoder, xla)
        self.forward = Forward(step.network, encoder)
        self.variables = _state(step, self._run)

    def train(self, inputs: Inputs, targets: tf.Tensor, order: np.ndarray, size: int) -> Scores:
        """Takes the rows in this order, in batches of this size."""
        if isinstance(self.step, MirroredStep):
            self.step.begin_epoch(self.variables)
        n_rows = len(order)
        size = min(size, n_rows)
        batches = np.pad(order, (0, -n_rows % size), mode="edge").reshape(-1, size)
        loss, hits = self._run(inputs, targets, tf.constant(batches), tf.constant(n_rows))
        scores = {"loss": float(loss) / n_rows}
        if self._classes:
            scores["mean_accuracy"] = int(hits) / n_rows
        return scores


def _trace(step: Step, encoder: TableEncoder, xla: bool) -> Any:
    classes = encoder.task == "classification"
    inputs_spec = input_specs(encoder)
    targets_spec = (
        tf.TensorSpec([None], tf.int32) if classes else tf.TensorSpec([None, encoder.n_outputs])
    )
    learn: Any = step
    if isinstance(step, OwnStep | MirroredStep):
        # A user's step may make variables on its first call, which a loop's body may not.
        learn = tf.function(step.__call__, autograph=False).get_concrete_function(
            inputs_spec, targets_spec, tf.TensorSpec([None])
        )

    def epoch(inputs: Inputs, targets: tf.Tensor, batches: tf.Tensor, n_rows: tf.Tensor) -> Any:
        n_batches, size = tf.unstack(tf.shape(batches))

        def batch(index: tf.Tensor, total_loss: tf.Tensor, hits: tf.Tensor) -> Any:
            n_real = tf.minimum(size, n_rows - index * size)
            # XLA wants one shape, so there the last batch keeps its padding, which counts for 0.
            rows = tf.gather(batches, index) if xla else batches[index, :n_real]
            real = tf.range(tf.size(rows)) < n_real
            count = tf.cast(n_real, tf.float32)
            wanted = tf.gather(targets, rows)
            loss, outputs = learn(
                {name: tf.gather(x, rows) for name, x in inputs.items()},
                wanted,
                tf.cast(real, tf.float32) / count,
            )
            if classes:
                right = tf.equal(tf.argmax(outputs, axis=1, output_type=tf.int32), wanted)
                hits += tf.reduce_sum(tf.cast(right & real, tf.int32))
            return index + 1, total_loss + tf.cast(loss, tf.float32) * count, hits

        loop = tf.while_loop(
            lambda index, *_: index < n_batches, batch, (0, 0.0, 0), parallel_iterations=1
        )
        return loop[1:]

    return tf.function(epoch, jit_compile=xla, autograph=False).get_concrete_function(
        inputs_spec,
        targets_spec,
        tf.TensorSpec([None, None], tf.int32),
        tf.TensorSpec([], tf.int32),
    )


def _state(step: Step, traced: Any) -> list[tf.Variable]:
    """The step's variables, then any others that it reads, such as a user's second optimizer."""
    known = [v if isinstance(v, tf.Variable) else v.value for v in step.variables]
    # On several devices, the trace holds each device's copy of a variable.
    strategy = step.strategy if isinstance(step, MirroredStep) else tf.distribute.get_strategy()
    read = {id(v.handle): strategy.extended.value_container(v) for v in traced.variables}
    # Captures come in the order of first use, which is the same in every process.
    others = {id(v): v for x in traced.captured_inputs if (v := read.get(id(x))) is not None}
    for variable in known:
        others.pop(id(variable), None)
    return [*known, *others.values()]
