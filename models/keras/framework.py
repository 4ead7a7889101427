"""TensorFlow and Keras, imported quietly and set up for a worker. Import them from here."""

import contextlib
import logging

import numpy as np

from tuneyard.errors import InputError
from tuneyard.models.keras.quiet import quiet_tensorflow

quiet_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

__all__ = ["as_tensor", "keras", "set_up_devices", "tf"]

# Its warnings are about retracing, which a search does on purpose.
tf.get_logger().setLevel(logging.ERROR)

if keras.backend.backend() != "tensorflow":
    raise InputError(
        f'Keras runs on "{keras.backend.backend()}" here, and Tuneyard needs TensorFlow. '
        "Set KERAS_BACKEND=tensorflow."
    )

_TENSOR_ALIGNMENT = 64


def set_up_devices(threads: int | None = None) -> None:
    """Limits threads and lets GPU memory grow, unless TensorFlow has already started."""
    with contextlib.suppress(RuntimeError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        if threads is not None:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(1)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """The array on the training device. On a CPU, a memory-mapped file is shared, not copied."""
    on_cpu = not tf.config.list_logical_devices("GPU")
    if on_cpu and (shared := _writable_map(array)) is not None:
        return tf.experimental.dlpack.from_dlpack(shared.__dlpack__())
    return tf.identity(np.asarray(array))


def _writable_map(array: np.ndarray) -> np.ndarray | None:
    # DLPack refuses read-only memory. A copy-on-write map shares its pages until one is written.
    whole = array.base if isinstance(array.base, np.memmap) else array
    if not isinstance(whole, np.memmap) or whole.filename is None or array.size == 0:
        return None
    is_part = isinstance(whole.base, np.ndarray) or array.nbytes != whole.nbytes
    if is_part or not array.flags.c_contiguous or whole.offset % _TENSOR_ALIGNMENT:
        return None
    return np.memmap(whole.filename, array.dtype, "c", whole.offset, array.shape)
