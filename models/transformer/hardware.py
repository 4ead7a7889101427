"""What the machine offers: a device, a precision, and only so much memory."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from tuneyard.errors import TuneyardError

Result = TypeVar("Result")


def pick_device(gpus: float) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise TuneyardError(
            f"This trial was given a GPU, but torch {torch.__version__} cannot use it. "
            "Install a CUDA build of torch, or train on the CPU with --gpu 0."
        )
    return torch.device("cuda")


def fast_precisions(device: torch.device) -> list[str]:
    """The half precisions that the device computes natively, the better one first."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16"] if native else ["fp16"]
    # torch's public check is also true where bf16 is emulated, and slower than fp32.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ["bf16"] if native else []


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    fast = fast_precisions(device)
    if precision == "auto":
        precision = fast[0] if fast else "fp32"
    elif precision not in [*fast, "fp32"]:
        message = f"This {device.type} device has no {precision}, so training uses fp32."
        warnings.warn(message, stacklevel=1)
        precision = "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


class MemoryLimit:
    """How many tokens one pass may hold. It starts unlimited and halves when memory runs out."""

    def __init__(self, tokens: int | None = None) -> None:
        self.tokens = tokens

    def run(
        self, work: Callable[[list[np.ndarray]], Result], rows: np.ndarray, lengths: np.ndarray
    ) -> Result:
        """Calls `work` with the rows in as few pieces as fit. It must be safe to call again."""
        width = int(lengths[rows].max())
        while True:
            size = len(rows) if self.tokens is None else max(self.tokens // width, 1)
            pieces = np.array_split(rows, -(-len(rows) // size))
            try:
                return work(pieces)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the failed pass's tensors.
            if len(pieces[0]) == 1:
                raise TuneyardError(
                    f"Out of memory on a single row of {width} tokens. "
                    "Lower --max_length or --concurrency, or choose a smaller model."
                )
            self.tokens = (len(pieces[0]) + 1) // 2 * width
            torch.cuda.empty_cache()


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or "can't allocate memory" in str(error)
