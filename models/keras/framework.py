"""TensorFlow and Keras, imported quietly. Import them from here."""

import logging

import numpy as np

from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.keras.quiet import quiet_tensorflow

quiet_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

__all__ = ["as_tensor", "keras", "tf"]

# Its warnings are about retracing, which a search does on purpose.
tf.get_logger().setLevel(logging.ERROR)

if keras.backend.backend() != "tensorflow":
    raise InputError(
        f'Keras runs on "{keras.backend.backend()}" here, and Tuneyard needs TensorFlow. '
        "Set KERAS_BACKEND=tensorflow."
    )

_TENSOR_ALIGNMENT = 64


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """The array on the training device. On a CPU, a memory-mapped file is shared, not copied."""
    on_cpu = not tf.config.list_logical_devices("GPU")
    if on_cpu and (shared := _writable_map(array)) is not None:
        return tf.experimental.dlpack.from_dlpack(shared.__dlpack__())
    try:
        return tf.identity(np.asarray(array))
    except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
        # A failed copy to a GPU is reported as an internal error.
        raise TuneyardError(
            f"The training rows ({array.nbytes / 2**20:,.0f} MB) do not fit in the trial's memory. "
            f"Raise a fractional --gpu, lower --dataset_size, or pass --gpu 0.\n{error.message}"
        ) from None


def _writable_map(array: np.ndarray) -> np.ndarray | None:
    # DLPack refuses read-only memory. A copy-on-write map shares its pages until one is written.
    whole = array.base if isinstance(array.base, np.memmap) else array
    if not isinstance(whole, np.memmap) or whole.filename is None or array.size == 0:
        return None
    is_part = isinstance(whole.base, np.ndarray) or array.nbytes != whole.nbytes
    if is_part or not array.flags.c_contiguous or whole.offset % _TENSOR_ALIGNMENT:
        return None
    return np.memmap(whole.filename, array.dtype, "c", whole.offset, array.shape)
