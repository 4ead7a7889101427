"""Dropout for the built-in MLP's training step."""

from tuneyard.models.keras.framework import keras, tf

_BITS = 24
"""As many as a float32 rate can tell apart."""


class VariableDropout(keras.Layer):
    """Dropout whose rate can change after tracing. The stock layer bakes its rate in.

    Its masks are a hash of each unit's position and the step's seed. TensorFlow's own generator
    would take half of a small model's epoch, and a third of the time that XLA compiles for.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = tf.Variable(rate, dtype=tf.float32, trainable=False)
        self.seeds = keras.random.SeedGenerator()

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return inputs
        seed, step = tf.unstack(tf.cast(self.seeds.next(), tf.uint32))
        rows = tf.cast(tf.range(tf.shape(inputs)[0]), tf.uint32)
        starts = _scramble(rows + _scramble(seed + _scramble(step)))
        noise = _scramble(starts[:, None] + tf.cast(tf.range(inputs.shape[1]), tf.uint32))
        draws = tf.cast(tf.bitwise.right_shift(noise, 32 - _BITS), tf.float32)
        kept = draws >= self.rate * 2**_BITS
        return inputs * (tf.cast(kept, inputs.dtype) / (1 - self.rate))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


def _scramble(numbers: tf.Tensor) -> tf.Tensor:
    """A one-to-one hash of 32 bits, with the constants of Chris Wellons's lowbias32."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        numbers = tf.bitwise.bitwise_xor(numbers, tf.bitwise.right_shift(numbers, shift))
        numbers = numbers if factor == 1 else numbers * tf.constant(factor, tf.uint32)
    return numbers
