"""Keeps a bounded number of compiled epochs for later trials."""

import ctypes
import gc
import sys
from collections.abc import Hashable

from tuneyard.models.keras.epoch import CompiledEpoch
from tuneyard.models.keras.framework import tf

MAX_PROGRAMS = 12
MAX_WEIGHTS = 4_000_000


class EpochCache:
    """Holds traces until it is full, then drops all of them: XLA cannot free just one."""

    def __init__(self) -> None:
        self._epochs: dict[Hashable, CompiledEpoch] = {}
        self._programs: set[tuple[Hashable, Hashable]] = set()

    def get(self, key: Hashable, variant: Hashable = None) -> CompiledEpoch | None:
        """The trace for this key, if it is kept. XLA compiles a trace once for each `variant`."""
        if (key, variant) not in self._programs and self._is_full():
            self._epochs.clear()
            self._programs.clear()
            free_dropped_functions()
        self._programs.add((key, variant))
        return self._epochs.get(key)

    def put(self, key: Hashable, epoch: CompiledEpoch) -> None:
        self._epochs[key] = epoch

    def _is_full(self) -> bool:
        n_weights = sum(epoch.step.network.n_weights for epoch in self._epochs.values())
        return len(self._programs) >= MAX_PROGRAMS or n_weights > MAX_WEIGHTS


def free_dropped_functions() -> None:
    """Returns the memory of functions that nothing refers to. Those in use compile again.

    TensorFlow still keeps about 4 MB for each trace that XLA has run, until the process ends.
    """
    gc.collect()  # A trace is full of cycles.
    tf.random.set_seed(None)  # The one public call that empties the cache of kernels by shape.
    _drop_xla_executables()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _drop_xla_executables() -> bool:
    """TensorFlow keeps every executable for ever, megabytes each, and has no call to free them.

    They belong to one resource per device, which is made again on demand. A resource is addressed
    by its name and the hash of its C++ type. Should either change, this does nothing and says so.
    """
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    cpp_type = "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"
    handle = TensorProto(dtype=tf.resource.as_datatype_enum)
    handle.resource_handle_val.add(
        device="/job:localhost/replica:0/task:0/device:CPU:0",
        container="localhost",
        name="xla_device_compiler",
        hash_code=int(tf.strings.to_hash_bucket(cpp_type, 2**63 - 1)),
    )
    try:
        with tf.device("CPU:0"):
            resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
            tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=False)
    except tf.errors.NotFoundError:
        return False
    return True
