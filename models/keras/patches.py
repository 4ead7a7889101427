"""Every place where Tuneyard changes Keras's own behaviour. Each lasts for one `with` block."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.utils import rng_utils
from keras.src.utils.module_utils import tensorflow as tf  # It is imported at its first use.

from tuneyard.core.process import patched


def no_default_optimizer() -> contextlib.AbstractContextManager:
    """Left alone, `compile(loss=...)` picks RMSprop, which would ignore the trial's settings."""
    stock = keras.Model.compile

    def compile(self: keras.Model, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        stock(self, optimizer, *args, **kwargs)

    return patched(keras.Model, "compile", compile)


@contextlib.contextmanager
def private_seeds() -> Iterator[None]:
    """Undoes what `keras.utils.set_random_seed` does to Keras and TensorFlow."""
    names = (rng_utils.GLOBAL_RANDOM_SEED, seed_generator.GLOBAL_SEED_GENERATOR)
    of_keras = {name: global_state.get_global_attribute(name) for name in names}

    def tensorflow_state() -> dict[str, Any]:
        eager = sys.modules.get("tensorflow.python.eager.context")
        return vars(eager.context()) if eager else {}

    of_tensorflow = {name: tensorflow_state().get(name) for name in ("_seed", "_rng")}
    try:
        yield
    finally:
        for name, value in of_keras.items():
            global_state.set_global_attribute(name, value)
        tensorflow_state().update(of_tensorflow)


# The rest are for TensorFlow on several devices. `weights` is each device's share of the batch.


@contextlib.contextmanager
def weighted_gradients(weights: Any) -> Iterator[None]:
    """Lets each device's gradients count by its share of the rows, in any optimizer.

    Keras divides its own losses by the number of devices and adds up the gradients. That is wrong
    for an uneven batch, and for a loss that the user computes. It also clips before it adds.
    """
    stock = keras.optimizers.Optimizer.apply

    def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        replica = tf.distribute.get_replica_context()
        device = replica.replica_id_in_sync_group
        grads = list(grads)
        given = [at for at, gradient in enumerate(grads) if gradient is not None]
        parts = [_times(grads[at], tf.gather(weights, device)) for at in given]
        if optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue:
            # The first device clips the whole gradient, and the others add nothing to it.
            whole = replica.all_reduce(tf.distribute.ReduceOp.SUM, parts)
            parts = [_times(gradient, tf.equal(device, 0)) for gradient in whole]
        for at, gradient in zip(given, parts, strict=True):
            grads[at] = gradient
        return stock(optimizer, grads, trainable_variables)

    with (
        patched(keras.optimizers.Optimizer, "apply", apply),
        patched(loss_module, "scale_loss_for_distribution", lambda loss: loss),
    ):
        yield


def whole_batch_statistics(weights: Any) -> contextlib.AbstractContextManager:
    """Batch normalisation over all devices. Keras's `synchronized` takes their shares as equal."""
    stock = keras.layers.BatchNormalization._moments

    def weighted_mean(value: Any) -> Any:
        replica = tf.distribute.get_replica_context()
        own = _times(value, tf.gather(weights, replica.replica_id_in_sync_group))
        return replica.all_reduce(tf.distribute.ReduceOp.SUM, own)

    @tf.custom_gradient
    def over_devices(value: Any) -> Any:
        # The true gradient has this device's weight as a factor too. The optimizer applies that.
        return weighted_mean(value), weighted_mean

    def moments(layer: keras.Layer, inputs: Any, mask: Any) -> Any:
        if mask is not None:
            return stock(layer, inputs, mask)
        axes = list(layer._reduction_axes)
        mean = over_devices(tf.reduce_mean(inputs, axes, keepdims=True))
        squares = tf.math.squared_difference(inputs, tf.stop_gradient(mean))
        return tf.squeeze(mean, axes), over_devices(tf.reduce_mean(squares, axes))

    return patched(keras.layers.BatchNormalization, "_moments", moments)


def _times(gradient: Any, factor: Any) -> Any:
    return tf.convert_to_tensor(gradient) * tf.cast(factor, gradient.dtype)


def shared_seeds(seeds: keras.random.SeedGenerator) -> contextlib.AbstractContextManager:
    """Keras keeps a global generator for each thread, and each device is traced in a new one."""
    return patched(seed_generator, "global_seed_generator", lambda: seeds)
