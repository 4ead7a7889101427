"""What holds for GPUs in either framework. It imports neither."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tuneyard.core.domains import Choice, Domain, Normal, Range
from tuneyard.errors import TuneyardError
from tuneyard.models.driver import read_driver

CONTEXT_BYTES = 512 * 2**20
"""Allowed for the CUDA context of each process, which no framework's allocator counts."""

WORK_TO_SHARE = 2e11
"""Operations per batch below which a second GPU costs more than it saves.

An estimate: 10 ms at 20 TFLOPS, about what launching kernels and exchanging gradients take.
"""


def device_count(gpus: float) -> int:
    """The devices that a trial trains on, per node. Without a GPU it is the CPU."""
    return max(1, math.ceil(gpus))


def memory_share(gpus: float, card_bytes: int) -> int:
    """The bytes that a trial with this fraction of a card may allocate."""
    share = int(card_bytes * gpus)
    return max(share - CONTEXT_BYTES, share // 2)


def card_bytes() -> int:
    """The first card's size, from its driver: a limit must be set before the framework starts."""
    if not (cards := read_driver().cards):
        raise TuneyardError(
            "The GPU's driver does not tell its memory, so a trial cannot be limited to a share "
            "of it. Use a whole number for --gpu."
        )
    return cards[0].memory_bytes


def missing_gpus(framework: str, found: int, gpus: float, advice: Callable[[], str]) -> str | None:
    """A sentence if the framework sees fewer cards than a trial is given."""
    if found >= (wanted := device_count(gpus)):
        return None
    given = f"{wanted} GPU{'s' * (wanted > 1)} that a trial is given"
    return f"{framework} can use {found} of the {given}. {advice()}"


def limited_too_late(framework: str, gpus: float) -> TuneyardError:
    return TuneyardError(
        f"{framework} took the GPU before it could be limited to {gpus:g} of its memory. "
        "Make tensors and layers inside `build`, not when the space file is imported."
    )


def rows_do_not_fit(n_bytes: int, reason: str) -> TuneyardError:
    return TuneyardError(
        f"The training rows ({n_bytes / 2**20:,.0f} MB) do not fit in the trial's memory. "
        f"Raise a fractional --gpu, lower --dataset_size, or pass --gpu 0.\n{reason}"
    )


def largest_batch(params: Mapping[str, Domain], defaults: Mapping[str, Any], n_rows: int) -> float:
    """The most rows that a trial's batch is likely to have."""
    domain, size = params.get("batch_size"), defaults["batch_size"]
    if isinstance(domain, Choice):
        size = max(domain.values)
    elif isinstance(domain, Range):
        size = domain.high
    elif isinstance(domain, Normal):
        size = domain.mean + 2 * domain.sd
    return min(size, n_rows)


def too_small(weights: int, per_batch: float, unit: str) -> str | None:
    """A sentence if a batch of this many `unit` is too little work for several devices."""
    # A weight costs two operations forwards and four backwards.
    if 6 * weights * per_batch >= WORK_TO_SHARE:
        return None
    return (
        f"The model is too small to gain from several GPUs (about {weights:,} weights, and "
        f"{per_batch:,.0f} {unit} a batch). One device per trial will probably finish sooner."
    )
