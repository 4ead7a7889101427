"""The devices that TensorFlow trains on, and a trial's share of their memory."""

import contextlib
import ctypes

from tuneyard.errors import TuneyardError, UnfitNode
from tuneyard.models.devices import device_count, memory_share
from tuneyard.models.keras.framework import tf

_INSTALL = (
    "Install its CUDA libraries with `pip install '.[cuda]'` in Tuneyard's folder, or with "
    "`make install GPU=keras`. They conflict with those of a CUDA build of torch, so keep one GPU "
    "framework per environment. To train on the CPU, pass --gpu 0."
)


def gpu_problem(gpus: float) -> str | None:
    """Why TensorFlow cannot use this many GPUs here, with the fix. It leaves them untouched."""
    found, wanted = len(tf.config.list_physical_devices("GPU")), device_count(gpus)
    if found >= wanted:
        return None
    given = f"{wanted} GPU{'s' * (wanted > 1)} that a trial is given"
    return f"TensorFlow {tf.__version__} can use {found} of the {given}. {_INSTALL}"


def kernel_problem() -> str | None:
    """A card that is too new for the build is listed all the same. This starts TensorFlow."""
    let_memory_grow()
    try:
        with tf.device("GPU:0"):
            tf.function(tf.exp, jit_compile=True)(tf.ones(2) + 1).numpy()
    except tf.errors.OpError as error:
        reason = error.message.strip().partition("\n")[0]
        return f"TensorFlow {tf.__version__} cannot run on this GPU ({reason}). {_INSTALL}"
    return None


def claim_devices(gpus: float, threads: int) -> list[str]:
    """Sets TensorFlow up for a worker, and names the GPUs that it trains on."""
    if gpus and (problem := gpu_problem(gpus)):
        raise UnfitNode(problem)
    if 0 < gpus < 1:
        _cap_memory(gpus)
    else:
        let_memory_grow()
    with contextlib.suppress(RuntimeError):  # TensorFlow has already started.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(device_count(gpus))
    return [f"GPU:{index}" for index in range(device_count(gpus))] if gpus else []


def let_memory_grow() -> None:
    """Left alone, TensorFlow takes all the memory of every card that it sees."""
    with contextlib.suppress(RuntimeError, ValueError):  # It has started, or has other limits.
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def _cap_memory(gpus: float) -> None:
    megabytes = memory_share(gpus, _card_bytes()) // 2**20
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=megabytes)
    try:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("GPU")[0], [limit]
        )
    except RuntimeError:
        raise TuneyardError(
            f"TensorFlow took the GPU before it could be limited to {gpus:g} of its memory. "
            "Make tensors and layers inside `build`, not when the space file is imported."
        ) from None


def _card_bytes() -> int:
    """TensorFlow takes a limit in megabytes, yet does not tell a card's size. The driver does."""
    cuda = ctypes.CDLL("libcuda.so.1")
    card, size = ctypes.c_int(), ctypes.c_size_t()
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.pointer(card), 0)
        or cuda.cuDeviceTotalMem_v2(ctypes.pointer(size), card)
    )
    if status:
        raise TuneyardError(
            f"The GPU's driver does not tell its memory (CUDA error {status}), so a trial cannot "
            "be limited to a share of it. Use a whole number for --gpu."
        )
    return size.value
