"""Runs a model over tokenised rows, for scoring and for prediction."""

import numpy as np
import torch

from tuneyard.data.text.sequences import Sequences
from tuneyard.data.text.task import Task
from tuneyard.models.transformer.batches import make_batch, scoring_order
from tuneyard.models.transformer.hardware import MemoryLimit

_ALL = slice(None)


@torch.no_grad()
def logits_of(
    network: torch.nn.Module,
    sequences: Sequences,
    task: Task,
    batch_size: int,
    share: slice = _ALL,
) -> np.ndarray:
    """One row of logits for each row, or for tags each word, in their order.

    Only the batches in `share` are run. The others' logits are 0.
    """
    answers = int(sequences.word_starts.sum()) if task.kind == "tags" else len(sequences)
    logits = np.zeros((answers, len(task.labels) or 1), np.float32)
    device = network.device

    def fill(pieces: list[np.ndarray]) -> None:
        for rows in pieces:
            batch = make_batch(sequences, rows, task, device)
            logits[batch.positions] = batch.outputs(network).cpu().numpy()

    network.eval()
    memory = MemoryLimit()
    for rows in scoring_order(sequences.lengths, batch_size)[share]:
        memory.run(fill, rows, sequences.lengths)
    return logits
