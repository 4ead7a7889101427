"""Batches of prompts and responses, whose outputs are the losses of the responses' tokens."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from tuneyard.data.text.task import Sequences, Task
from tuneyard.models.transformer import hardware
from tuneyard.models.transformer.batches import Batch, Rows

CPU_PASS_TOKENS = 1024
"""More is no faster on a CPU, where running out of memory kills the process and raises nothing."""
_CPU_LOSS_TOKENS = 8
"""The logits of so many tokens stay in the cache while their loss is computed."""


@dataclass(frozen=True, kw_only=True)
class ResponseBatch(Batch):
    targets: Tensor
    """The token that is to follow each of those that are `kept`."""

    def outputs(self, network: nn.Module) -> Tensor:
        """The loss of each target. The head, which is much of the work, sees no other token."""
        head = getattr(network, "module", network).get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: (given[0][self.kept][None],)):
            logits = network(**self.inputs, use_cache=False).logits[0]
        size = len(logits) if hardware.is_gpu(logits.device) else _CPU_LOSS_TOKENS
        pieces = zip(logits.split(size), self.targets.split(size), strict=True)
        loss = partial(functional.cross_entropy, reduction="none")
        return torch.cat([loss(some.float(), targets) for some, targets in pieces])[:, None]


class ResponseRows(Rows):
    def __init__(self, sequences: Sequences, task: Task, device: torch.device) -> None:
        super().__init__(sequences, task, device)
        assert task.writing
        self._start = task.writing.decoder_start
        self.most_tokens = None if hardware.is_gpu(device) else CPU_PASS_TOKENS

    def padded(self, numbers: Tensor, width: int) -> Batch:
        columns = torch.arange(width, device=self.device)
        real = columns < self._lengths[numbers][:, None]
        tokens = (self._offsets[numbers][:, None] + columns) * real
        ids = self._ids[tokens].long().masked_fill(~real, self._task.pad_id)
        answered = real & (self._positions[tokens] >= 0)
        positions, targets = self._positions[tokens[answered]], ids[answered]
        if self._start is None:
            # No token looks ahead, so the padding on the right needs no mask.
            inputs = {"input_ids": ids[:, :-1]}
            return ResponseBatch(inputs, positions, answered[:, 1:], targets=targets)
        is_prompt, counts = real & ~answered, answered.sum(dim=1, keepdim=True)
        widest, kept = int(is_prompt.sum(dim=1).max()), columns[: int(counts.max())] < counts
        written = torch.full_like(kept, self._task.pad_id, dtype=ids.dtype)
        written[kept] = targets
        inputs = {
            "input_ids": ids[:, :widest],
            "attention_mask": is_prompt[:, :widest].long(),
            "decoder_input_ids": functional.pad(written[:, :-1], (1, 0), value=self._start),
        }
        return ResponseBatch(inputs, positions, kept, targets=targets)
