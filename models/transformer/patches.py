"""Every place where Tuneyard changes what torch or transformers does. Each saves time or memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.activations import NewGELUActivation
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
        hook = merge.register_forward_pre_hook(lambda _, given: tuple(x[:, :1] for x in given))
        try:
            actual = network(**probe).logits
        except (RuntimeError, IndexError, TypeError, ValueError):
            actual = torch.empty(0)
    # A head that starts at zero would give the same logits whatever it read.
    tolerance = 1e-4 * expected.abs().max()
    if not (actual.shape == expected.shape and (actual - expected).abs().max() < tolerance):
        hook.remove()


def skip_padding_checks() -> None:
    """Makes transformers always build its attention mask, in this process.

    It would first ask the device whether the batch has any padding, and wait for the answer.
    """
    for name, make_mask in {"sdpa": sdpa_mask, "eager": eager_mask}.items():
        AttentionMaskInterface.register(name, partial(_unchecked_mask, make_mask))


def _unchecked_mask(make_mask: Any, *arguments: Any, **options: Any) -> Tensor:
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return make_mask(*arguments, **options)


def fuse_gelu(network: nn.Module) -> None:
    """GPT-2 and T5 spell GELU out in eight passes, where torch has one for the same formula."""
    for name, module in [*network.named_modules()]:
        if isinstance(module, NewGELUActivation):
            network.set_submodule(name, nn.GELU("tanh"))


def recompute_activations(network: nn.Module) -> bool:
    """Lets each layer keep only its input for the backward pass. False if that changes nothing.

    transformers' own switch works only together with dropout.
    """
    layers = [one for one in network.modules() if isinstance(one, GradientCheckpointingLayer)]
    plain = [layer for layer in layers if not isinstance(layer.forward, partial)]
    for layer in plain:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return bool(plain)


@contextmanager
def fast_cpu(random: np.random.Generator) -> Iterator[None]:
    """Cheap dropout, and no denormal numbers, which Adam's moments for rare words decay into."""
    stock = functional.dropout
    pools: dict[tuple[float, torch.dtype], Tensor] = {}

    def pooled(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        """Cuts each mask from a random place in one long one: drawing costs more than using it."""
        if not (training and 0 < p < 1) or inplace:
            return stock(input, p, training, inplace)
        key, size = (p, input.dtype), input.numel()
        if key not in pools or len(pools[key]) < 2 * size:
            kept = random.random(max(3 * size, SMALLEST_MASK_POOL), np.float32) >= p
            pools[key] = torch.from_numpy(kept).to(input.dtype).div_(1 - p)
        start = int(random.integers(len(pools[key]) - size))
        return input * pools[key][start : start + size].view(input.shape)

    # Attention calls the function directly, so replacing nn.Dropout modules would not be enough.
    with patched(functional, "dropout", pooled):
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
