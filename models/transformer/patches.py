"""Every place where Tuneyard changes what torch or transformers does. Each saves work in a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask

from tuneyard.core.process import patched
from tuneyard.models.transformer.lora import unwrapped

SMALLEST_MASK_POOL = 2**20


def skip_unread_tokens(network: nn.Module, probe: dict[str, Tensor]) -> None:
    """Lets the last layer finish only the first token, if the head reads no other.

    That is three quarters of the layer in BERT and its kin. The layout is recognised by its
    names, and the change is kept only if the probe batch still gives the same logits.
    """
    try:
        merge = unwrapped(network).base_model.encoder.layer[-1].attention.output
    except (AttributeError, IndexError, TypeError):
        return
    with torch.no_grad():
        expected = network.eval()(**probe).logits
        hook = merge.register_forward_pre_hook(_first_token)
        try:
            actual = network(**probe).logits
        except (RuntimeError, IndexError, TypeError, ValueError):
            actual = torch.empty(0)
    # A head that starts at zero would give the same logits whatever it read.
    same = actual.shape == expected.shape and bool(
        (actual - expected).abs().max() < 1e-4 * expected.abs().max()
    )
    if not same:
        hook.remove()


def _first_token(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(argument[:, :1] for argument in arguments)


def skip_padding_checks() -> None:
    """Makes transformers always build its attention mask, in this process.

    It would first ask the device whether the batch has any padding, and wait for the answer.
    """
    for name, make_mask in {"sdpa": sdpa_mask, "eager": eager_mask}.items():
        AttentionMaskInterface.register(name, partial(_unchecked_mask, make_mask))


def _unchecked_mask(make_mask: Any, *arguments: Any, **options: Any) -> Tensor:
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return make_mask(*arguments, **options)


@contextmanager
def fast_cpu(random: np.random.Generator) -> Iterator[None]:
    """Cheap dropout, and no denormal numbers, which Adam's moments for rare words decay into."""
    # Attention calls the function directly, so replacing nn.Dropout modules would not be enough.
    with patched(functional, "dropout", _PooledDropout(functional.dropout, random)):
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


class _PooledDropout:
    """Cuts each mask from a random place in one long mask: drawing it costs more than using it."""

    def __init__(self, original: Any, random: np.random.Generator) -> None:
        self._original = original
        self._random = random
        self._pools: dict[tuple[float, torch.dtype], Tensor] = {}

    def __call__(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not (training and 0 < p < 1) or inplace:
            return self._original(input, p, training, inplace)
        key, size = (p, input.dtype), input.numel()
        if key not in self._pools or len(self._pools[key]) < 2 * size:
            kept = self._random.random(max(3 * size, SMALLEST_MASK_POOL), np.float32) >= p
            self._pools[key] = torch.from_numpy(kept).to(input.dtype).div_(1 - p)
        pool = self._pools[key]
        start = int(self._random.integers(len(pool) - size))
        return input * pool[start : start + size].view(input.shape)
