"""One batch on several devices, through `tf.distribute.MirroredStrategy`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from tuneyard.errors import InputError
from tuneyard.models.keras.framework import keras, tf
from tuneyard.models.keras.network import Inputs
from tuneyard.models.keras.steps import Step

_SEED_STRIDE = 1_000_003


def mirror_on(devices: Sequence[str]) -> tf.distribute.Strategy:
    # Unlike NCCL, the default between GPUs, this reduction works alike on every kind of device.
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


class MirroredStep(Step):
    """Splits each batch between the devices, and learns what the step would from the whole.

    The step was made in the strategy's scope. Batches have no padding.
    """

    def __init__(self, step: Step, strategy: tf.distribute.Strategy) -> None:
        from keras.src.random.seed_generator import global_seed_generator

        self.network, self.optimizers = step.network, step.optimizers
        self.strategy, self._step = strategy, step
        with strategy.scope():
            self._seeds = global_seed_generator()

    @property
    def variables(self) -> list[keras.Variable]:
        return self._step.variables

    def __call__(self, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
        strategy, n_rows = self.strategy, tf.size(shares)
        n_devices = strategy.num_replicas_in_sync
        counts = (n_rows + tf.range(n_devices - 1, -1, -1)) // n_devices
        starts = tf.cumsum(counts, exclusive=True)
        weights = tf.cast(counts, tf.float32) / tf.cast(n_rows, tf.float32)

        def part(context: Any) -> Any:
            # The mean of no rows is NaN, so a device without any repeats the last, at weight 0.
            device = context.replica_id_in_sync_group
            count = tf.maximum(counts[device], 1)
            rows = tf.minimum(starts[device], n_rows - 1) + tf.range(count)
            return (
                {name: tf.gather(x, rows) for name, x in inputs.items()},
                tf.gather(targets, rows),
                tf.fill([count], 1 / tf.cast(count, tf.float32)),
            )

        parts = strategy.experimental_distribute_values_from_function(part)
        with (
            _explained(),
            _weighted_gradients(weights),
            _whole_batch_statistics(weights),
            _shared_seeds(self._seeds),
            tf.variable_creator_scope(_outside_the_trace),
        ):
            results = strategy.run(self._step.__call__, parts)
        losses, outputs = zip(*strategy.experimental_local_results(results), strict=True)
        loss = tf.reduce_sum(tf.cast(tf.stack(losses), tf.float32) * weights)
        return loss, tf.concat(outputs, axis=0)[:n_rows]

    def begin_epoch(self, variables: list[tf.Variable]) -> None:
        """Makes every device follow from the first, whose state is all that a checkpoint holds."""
        for variable in variables:
            first, *others = self.strategy.experimental_local_results(variable)
            for device, copy in enumerate(others, 1):
                # With the same seed, each device would drop the same units from its rows.
                is_seed = "seed_generator_state" in first.name
                copy.assign(first + [device * _SEED_STRIDE, 0] if is_seed else first)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        raise InputError(
            "This model cannot be split between devices: it applies gradients or batch "
            "normalisation inside tf.cond or a tf.function, as gradient_accumulation_steps does. "
            "Do without that, or use --gpu 1."
        ) from None


@contextlib.contextmanager
def _weighted_gradients(weights: tf.Tensor) -> Iterator[None]:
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
        mock.patch.object(keras.optimizers.Optimizer, "apply", apply),
        mock.patch("keras.src.losses.loss.scale_loss_for_distribution", lambda loss: loss),
    ):
        yield


def _whole_batch_statistics(weights: tf.Tensor) -> contextlib.AbstractContextManager:
    """Batch normalisation over all devices. Keras's `synchronized` takes their shares as equal."""
    stock = keras.layers.BatchNormalization._moments

    def weighted_mean(value: tf.Tensor) -> tf.Tensor:
        replica = tf.distribute.get_replica_context()
        own = _times(value, tf.gather(weights, replica.replica_id_in_sync_group))
        return replica.all_reduce(tf.distribute.ReduceOp.SUM, own)

    @tf.custom_gradient
    def over_devices(value: tf.Tensor) -> Any:
        # The true gradient has this device's weight as a factor too. The optimizer applies that.
        return weighted_mean(value), weighted_mean

    def moments(layer: keras.Layer, inputs: tf.Tensor, mask: Any) -> Any:
        if mask is not None:
            return stock(layer, inputs, mask)
        axes = list(layer._reduction_axes)
        mean = over_devices(tf.reduce_mean(inputs, axes, keepdims=True))
        squares = tf.math.squared_difference(inputs, tf.stop_gradient(mean))
        return tf.squeeze(mean, axes), over_devices(tf.reduce_mean(squares, axes))

    return mock.patch.object(keras.layers.BatchNormalization, "_moments", moments)


def _outside_the_trace(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """A step may make variables, as metrics do, and a trace cannot copy one to a second device."""
    with tf.init_scope():
        return create(**options)


def _times(gradient: Any, factor: tf.Tensor) -> tf.Tensor:
    return tf.convert_to_tensor(gradient) * tf.cast(factor, gradient.dtype)


def _shared_seeds(seeds: keras.random.SeedGenerator) -> contextlib.AbstractContextManager:
    """Keras keeps a global generator for each thread, and each device is traced in a new one."""
    return mock.patch("keras.src.random.seed_generator.global_seed_generator", lambda: seeds)
