"""Keras trials on logical CPU devices. These must be set up before the backend starts."""

import contextlib
import functools
import os
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

from tuneyard.core.family import WorkerContext
from tuneyard.models.keras.backend import prefer, runner_class
from tuneyard.models.keras.model import KerasModel


@functools.cache
def framework():
    """Keras, and the module of its backend."""
    prefer()
    import keras

    if on_jax():
        import jax

        jax.config.update("jax_num_cpu_devices", 3)
        return keras, jax
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    return keras, tf


def on_jax():
    return os.environ.get("KERAS_BACKEND") == "jax"


class Normalised(KerasModel):
    """Has what Keras alone would split wrongly: batch statistics, clipping and a regulariser."""

    def build(self, config):
        keras, _ = framework()
        model = keras.Sequential(
            [
                keras.layers.Dense(8, use_bias=False, kernel_regularizer="l2"),
                keras.layers.BatchNormalization(momentum=0.5),
                keras.layers.Dense(self.n_outputs),
            ]
        )
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.3))
        return model


class Accumulating(KerasModel):
    def build(self, config):
        keras, _ = framework()
        model = super().build(config)
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2))
        return model


class WithTrainStep(KerasModel):
    """Computes its own loss, and brings a second optimizer and, if asked, noise."""

    def build(self, config):
        keras, tf = framework()

        class Own(keras.Sequential):
            def train_step(self, data):
                x, y = data
                x += keras.random.normal(tf.shape(x), stddev=config.get("noise", 0.0))
                with tf.GradientTape() as tape:
                    outputs = self(x, training=True)
                    by_row = tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)
                    loss = tf.reduce_mean(by_row)
                gradients = tape.gradient(loss, self.trainable_weights)
                self.optimizer.apply(gradients[:1], self.trainable_weights[:1])
                for_bias.apply(gradients[1:], self.trainable_weights[1:])
                return self.compute_metrics(x, y, outputs)

        for_bias = keras.optimizers.SGD(0.1, momentum=0.9)
        model = Own([keras.layers.Dense(self.n_outputs)])
        model.compile(loss="mse", metrics=["sparse_categorical_accuracy"])
        return model


_rows = defaultdict(list)


def _counting():
    """Notes the rows of each batch under the device that they are on."""
    if on_jax():
        return contextlib.nullcontext()
    _, tf = framework()
    from tuneyard.models.keras import on_tensorflow

    stock = on_tensorflow._learn

    def learn(step, inputs, targets, shares):
        device = tf.identity(targets).device.rpartition("device:")[2]
        tf.numpy_function(lambda rows: _rows[device].append(len(rows)), [targets], [])
        return stock(step, inputs, targets, shares)

    return mock.patch.object(on_tensorflow, "_learn", learn)


@functools.cache
def _trainer(data, devices, model):
    _, backend = framework()
    from tuneyard.models.keras.trainer import KerasTrainer

    cpus = backend.devices("cpu") if on_jax() else ["CPU:0", "CPU:1", "CPU:2"]
    runner = functools.partial(runner_class(), devices=cpus[:devices])

    class OnCpus(KerasTrainer):
        def start(self, config, seed, epochs):
            with mock.patch("tuneyard.models.keras.trainer.runner_class", lambda wanted: runner):
                super().start(config, seed, epochs)

    return OnCpus(WorkerContext(data, model))


def jax_program(data, devices, config):
    """The text of an epoch's program, as XLA has split it for one of the devices."""
    framework()
    from tuneyard.models.keras.trainer import shuffled_batches

    trainer = _trainer(data, devices, None)
    trainer.start(config, 0, 1)
    epoch, batches = trainer.learners[0]._epoch, shuffled_batches(600, config["batch_size"], 0, 1)
    rows = trainer.learners[0]._inputs["standard"], trainer.learners[0]._targets
    return epoch._run.lower(epoch._state(), *rows, batches).compile().as_text()


@dataclass
class Outcome:
    history: list
    weights: list
    rows: dict
    """The sizes of the last epoch's batches, by device."""


def trial(data, devices, config, epochs, model=None, load=None, save=None, export=None):
    trainer = _trainer(data, devices, model)
    with _counting():
        trainer.start(config, 0, max(epochs))
    if load:
        trainer.load(load)
    history = []
    for epoch in epochs:
        _rows.clear()
        history.append(trainer.train_epoch(epoch))
    if save:
        trainer.save(save)
    if export:
        trainer.export(export)
    return Outcome(history, trainer.learners[0].snapshot(), dict(_rows))


def predict(folder, frame):
    from tuneyard.models.table.predictor import TablePredictor

    return TablePredictor(folder).predict(frame)["prediction"]


def dropout_masks(data):
    """What each of two devices drops from the same rows, in an epoch of one batch."""
    keras, tf = framework()
    masks = []

    class Watched(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            if training:
                mask = self.dropout(tf.ones_like(x), training=True)
                tf.numpy_function(lambda mask: masks.append(mask.copy()), [mask], [])
            return x

    def build(self, config):
        return keras.Sequential([Watched(), keras.layers.Dense(self.n_outputs)])

    trial(data, 2, {"batch_size": 600}, [1], type("Masked", (KerasModel,), {"build": build}))
    return masks
