"""Batches of similar length, padded no further than their longest row."""

from dataclasses import dataclass

import numpy as np
import torch

from tuneyard.data.text.sequences import Sequences
from tuneyard.data.text.task import Task

# Rows are sorted within pools of this many batches: little padding, yet new company each epoch.
POOL_BATCHES = 50


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    positions: np.ndarray
    """Where the batch's answers stand among all answers: row numbers, or word numbers for tags."""
    word_starts: torch.Tensor | None

    def outputs(self, network: torch.nn.Module) -> torch.Tensor:
        """One row of logits for each of `positions`."""
        logits = network(**self.inputs).logits.float()
        return logits if self.word_starts is None else logits[self.word_starts]


def training_order(
    lengths: np.ndarray, batch_size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Every row once, in shuffled batches."""
    shuffled = random.permutation(len(lengths))
    batches = []
    for pool in _pieces(shuffled, batch_size * POOL_BATCHES):
        batches += _pieces(pool[np.argsort(lengths[pool], kind="stable")], batch_size)
    return [batches[number] for number in random.permutation(len(batches))]


def scoring_order(lengths: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return _pieces(np.argsort(-lengths, kind="stable"), batch_size)


def _pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def make_batch(sequences: Sequences, rows: np.ndarray, task: Task, device: torch.device) -> Batch:
    lengths = sequences.lengths[rows, None]
    width = int(lengths.max())
    columns = np.arange(width) - (width - lengths if task.pad_left else 0)
    real = (columns >= 0) & (columns < lengths)
    tokens = np.where(real, sequences.offsets[rows, None] + columns, 0)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(device)

    inputs = {
        "input_ids": tensor(np.where(real, sequences.ids[tokens], task.pad_id)),
        "attention_mask": tensor(real),
    }
    if len(sequences.types):
        inputs["token_type_ids"] = tensor(sequences.types[tokens] * real)
    if task.kind != "tags":
        return Batch(inputs, rows, None)
    starts = sequences.word_starts[tokens] & real
    return Batch(inputs, sequences.word_numbers[tokens[starts]], tensor(starts).bool())
