"""The loss that a transformer trains on, which its target's `task` chooses."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tuneyard.data.text.task import TextData
from tuneyard.models.transformer.batches import FILLER

NO_CLASS = -100  # The target that cross_entropy ignores.


class Loss:
    """Holds the training targets on the device."""

    def __init__(self, data: TextData, device: torch.device) -> None:
        values, self._task, self._spread = data.truth, data.target.task, data.target.spread
        self._weights, self._smoothing = None, data.training.label_smoothing
        if data.training.balanced and self._task == "multilabel":
            self._weights = (1 - values).sum(axis=0).clip(1) / values.sum(axis=0).clip(1)
        elif data.training.balanced:
            counts = np.bincount(values, minlength=data.target.n_outputs)
            self._weights = len(values) / np.count_nonzero(counts) / counts.clip(1)
        if self._weights is not None:
            self._weights = torch.tensor(self._weights, dtype=torch.float32, device=device)
        # The extra last target is that of FILLER.
        held = torch.tensor(np.concatenate([values, np.full_like(values[:1], NO_CLASS)]))
        self._targets = (held.float() if held.is_floating_point() else held).to(device)

    def __call__(self, logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | int]:
        """The sum over the answers, and how many of them have the right class."""
        targets, unwanted = self._targets[positions], positions == FILLER
        if self._task == "regression":
            errors = (logits[:, 0] - targets).masked_fill(unwanted, 0)
            return (errors / self._spread).square().sum(), 0
        if self._task == "multilabel":
            each = functional.binary_cross_entropy_with_logits(
                logits, targets.float(), pos_weight=self._weights, reduction="none"
            )
            return each.mean(dim=1).masked_fill(unwanted, 0).sum(), 0
        loss = functional.cross_entropy(
            logits, targets, self._weights, reduction="sum", label_smoothing=self._smoothing
        )
        return loss, (logits.argmax(1) == targets).sum()
