"""What the machine offers: a device, a precision, and only so much memory."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tuneyard.data.text.pretrained import first_line
from tuneyard.errors import UnfitNode
from tuneyard.models.devices import memory_share, missing_gpus
from tuneyard.models.driver import gpu_advice, read_driver


def _advice() -> str:
    version, cuda = torch.__version__.partition("+")[0], torch.version.cuda
    installs = {
        # With ==, pip would take a build such as +cpu to be what is wanted.
        13: f"`make install GPU=1` in Tuneyard's folder, or `pip install 'torch==={version}'`",
        12: "`pip install uv && uv pip install --reinstall-package torch --torch-backend cu126 "
        "'torch>=2.13,<2.15'`",
    }
    if any(card.capability >= 10 for card in read_driver().cards):
        del installs[12]  # It has no kernels for Blackwell cards.
    return gpu_advice(installs, int(float(cuda)) if cuda else None)


def is_gpu(device: torch.device) -> bool:
    """Whether the device works through a queue, so that reading a value makes the host wait."""
    return device.type == "cuda"


def gpu_problem(gpus: float) -> str | None:
    """Why torch cannot use this many GPUs here, with the fix."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if problem := missing_gpus(f"torch {torch.__version__}", found, gpus, _advice):
        return problem
    try:  # A build without kernels for this card finds it all the same.
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        reason = first_line(error)
        return f"torch {torch.__version__} cannot run on this GPU ({reason}). {_advice()}"
    return None


def pick_device(gpus: float, index: int = 0) -> torch.device:
    """Makes one of the trial's GPUs the current one, limited to the trial's share of it."""
    if not gpus:
        return torch.device("cpu")
    if torch.cuda.device_count() > index and torch.cuda.is_available():
        torch.cuda.set_device(index)  # Before any work, which would leave a context on the first.
    if problem := gpu_problem(gpus):
        raise UnfitNode(problem)
    if gpus < 1:
        card = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(memory_share(gpus, card) / card, index)
    # With cuDNN's attention, meeting new batch widths stalls the first trial for half a minute.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def fast_precisions(device: torch.device) -> list[str]:
    """The half precisions that the device computes natively, the better one first."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16"] if native else ["fp16"]
    # torch's public check is also true where bf16 is emulated, and slower than fp32.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ["bf16"] if native else []


def pick_dtype(precision: str, device: torch.device, fast: list[str] | None = None) -> torch.dtype:
    """`fast` is the half precisions to choose from, if not all of the device's."""
    fast = fast_precisions(device) if fast is None else fast
    if precision == "auto":
        precision = fast[0] if fast else "fp32"
    elif precision not in [*fast, "fp32"]:
        message = f"This {device.type} device has no {precision}, so training uses fp32."
        logging.getLogger(__name__).warning(message)
        precision = "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


@contextmanager
def more_threads() -> Iterator[None]:
    """For the work after the last trial, while the other workers are idle."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(2 * threads, os.cpu_count() or 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator, cuBLAS and CUDA itself raise a plain RuntimeError.
    phrases = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(phrase in str(error) for phrase in phrases)
