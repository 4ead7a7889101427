"""What holds for GPUs in either framework. It imports neither."""

import math
from collections.abc import Mapping
from typing import Any

from tuneyard.params import Choice, Domain, Range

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


def largest(params: Mapping[str, Domain], name: str, default: Any) -> float:
    """The highest value that a numeric hyperparameter is likely to take."""
    domain = params.get(name, Choice(values=[default]))
    if isinstance(domain, Choice):
        return max(domain.values)
    return domain.high if isinstance(domain, Range) else domain.mean + 2 * domain.sd


def too_small(weights: int, per_batch: float, unit: str) -> str | None:
    """A sentence if a batch of this many `unit` is too little work for several devices."""
    # A weight costs two operations forwards and four backwards.
    if 6 * weights * per_batch >= WORK_TO_SHARE:
        return None
    return (
        f"The model is too small to gain from several GPUs (about {weights:,} weights, and "
        f"{per_batch:,.0f} {unit} a batch). One device per trial will probably finish sooner."
    )
