"""LoRA through peft, which is imported only for a trial that uses it."""

import copy
import re
import warnings

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Adapters start at zero and are few, so they need larger steps than the weights under them.
ADAPTER_UNIT = 3.0


def is_adapted(network: nn.Module) -> bool:
    return hasattr(network, "get_base_model")


def unwrapped(network: nn.Module) -> nn.Module:
    """The transformers model, with any adapters inside it."""
    return network.get_base_model() if is_adapted(network) else network


def plain_name(name: str) -> str:
    """What a weight of a peft model is called in the model that it wraps."""
    return re.sub(r"^base_model\.model\.|\.(base_layer|modules_to_save\.default)\b", "", name)


def adapt(network: nn.Module, rank: int, alpha: float | None = None) -> nn.Module:
    """Freezes the body, and gives each of its linear layers an adapter.

    A new head trains whole. One that writes is pretrained too, and stays as it is.
    """
    from peft import LoraConfig, get_peft_model

    body, writer = network.base_model, network.get_output_embeddings()
    linear = {layer for layer in body.modules() if isinstance(layer, nn.Linear | Conv1D)} - {writer}
    head = [n for n, part in network.named_children() if part is not body and [*part.parameters()]]
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha or rank,
        target_modules=[name for name, layer in network.named_modules() if layer in linear],
        modules_to_save=None if writer else head,
    )
    with warnings.catch_warnings(action="ignore"):  # That it has noticed GPT-2's transposed layers.
        return get_peft_model(network, config)


def adapter_units(network: nn.Module) -> dict[Tensor, float]:
    return {weight: ADAPTER_UNIT for name, weight in network.named_parameters() if "lora_" in name}


def merged(network: nn.Module) -> nn.Module:
    """A plain model with the same answers. It is copied to the CPU, as the card may be full."""
    if not is_adapted(network):
        return network
    # `deepcopy` takes what it finds in its memo in the place of a copy.
    memo = {id(buffer): buffer.to("cpu", copy=True) for buffer in network.buffers()}
    for weight in network.parameters():
        memo[id(weight)] = nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
    return copy.deepcopy(network, memo).merge_and_unload()
