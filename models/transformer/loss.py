"""The loss that each kind of task trains on."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tuneyard.data.text.scores import Scorer, target_scale
from tuneyard.models.transformer.batches import FILLER

NO_CLASS = -100  # The target that cross_entropy ignores.


class Loss:
    """Holds the training targets on the device."""

    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        task, targets = scorer.task, scorer.parts.train.targets
        values, self._kind, self._scale = targets.values, task.kind, target_scale(task, targets)
        self._weights, self._smoothing = None, scorer.training.label_smoothing
        if scorer.training.balanced and task.kind == "multilabel":
            self._weights = (1 - values).sum(axis=0).clip(1) / values.sum(axis=0).clip(1)
        elif scorer.training.balanced:
            counts = np.bincount(values, minlength=len(task.labels))
            self._weights = len(values) / np.count_nonzero(counts) / counts.clip(1)
        if self._weights is not None:
            self._weights = torch.tensor(self._weights, dtype=torch.float32, device=device)
        # The extra last target is that of FILLER.
        held = torch.tensor(np.concatenate([values, np.full_like(values[:1], NO_CLASS)]))
        self._targets = (held.float() if task.kind == "number" else held).to(device)

    def __call__(self, logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | int]:
        """The sum over the answers, and how many of them have the right class."""
        targets, unwanted = self._targets[positions], positions == FILLER
        if self._kind == "number":
            errors = (logits[:, 0] - targets).masked_fill(unwanted, 0)
            return (errors / self._scale).square().sum(), 0
        if self._kind == "multilabel":
            each = functional.binary_cross_entropy_with_logits(
                logits, targets.float(), pos_weight=self._weights, reduction="none"
            )
            return each.mean(dim=1).masked_fill(unwanted, 0).sum(), 0
        loss = functional.cross_entropy(
            logits, targets, self._weights, reduction="sum", label_smoothing=self._smoothing
        )
        return loss, (logits.argmax(1) == targets).sum()
