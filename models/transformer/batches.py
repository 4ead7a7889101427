"""Batches of similar length, cut from rows that stay on the device, with their logits and loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tuneyard.data.text.task import Sequences, Task, TextData
from tuneyard.errors import TuneyardError
from tuneyard.models.transformer import hardware

# Rows are sorted within pools of this many batches: little padding, yet new company each epoch.
POOL_BATCHES = 50

FILLER = -1
"""The number of a row that only fills up a batch, and the position of an output with no answer."""
NO_CLASS = -100  # The target that cross_entropy ignores.

Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    positions: Tensor
    """Where each output stands among all answers: its row number, or for tags its word number."""
    kept: Tensor | None = None
    """Which tokens have an output, if not all."""

    def outputs(self, network: nn.Module) -> Tensor:
        """One row of logits for each of `positions`."""
        logits = network(**self.inputs).logits.float().flatten(end_dim=-2)
        return logits if self.kept is None else logits[self.kept]

    def answers(self) -> Tensor:
        return (self.positions != FILLER).sum()


class Rows:
    """One set of tokenised rows on a device. A batch costs the host only its row numbers."""

    most_tokens: int | None = None
    """The most that one pass may hold, even if memory has not run out."""

    def __init__(self, sequences: Sequences, task: Task, device: torch.device) -> None:
        self.lengths, self.device, self._task = sequences.lengths, device, task
        on_device = partial(torch.as_tensor, device=device)
        self._ids, self._types = on_device(sequences.ids), on_device(sequences.types)
        self._lengths, self._offsets = on_device(sequences.lengths), on_device(sequences.offsets)
        self._positions = on_device(np.where(sequences.answered, sequences.answer_numbers, FILLER))
        self._per_word = task.target.per_word
        self.answers = sequences.answers
        self.logits = torch.zeros((self.answers.sum() + 1, task.target.n_outputs), device=device)
        """Where scoring leaves its results. The extra last row takes those of FILLER."""

    def batch(self, numbers: np.ndarray) -> Batch:
        """These rows, padded no further than the longest."""
        on_device = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        return self.padded(on_device, int(self.lengths[numbers].max()))

    def padded(self, numbers: Tensor, width: int) -> Batch:
        """These rows at this width. A FILLER row has the last row's tokens, and no answers."""
        wanted, lengths = numbers[:, None] != FILLER, self._lengths[numbers][:, None]
        columns = torch.arange(width, device=self.device)
        if self._task.pad_left:
            # Any width beyond the longest row goes on the right, where it moves no token.
            columns = columns - ((lengths * wanted).max() - lengths)
        real = (columns >= 0) & (columns < lengths)
        tokens = (self._offsets[numbers][:, None] + columns) * real
        inputs = {
            "input_ids": self._ids[tokens].long().masked_fill(~real, self._task.pad_id),
            "attention_mask": real.long(),
        }
        if len(self._types):
            inputs["token_type_ids"] = self._types[tokens].long() * real
        if not self._per_word:
            return Batch(inputs, numbers)
        positions = self._positions[tokens].masked_fill(~(real & wanted), FILLER).flatten()
        if hardware.is_gpu(self.device):  # Selecting by a mask would make the host wait.
            return Batch(inputs, positions)
        kept = positions != FILLER
        return Batch(inputs, positions[kept], kept)


class Loss:
    """The loss that the target's `task` chooses. It holds the training targets on the device."""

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
        if self._task == "generation":  # Its outputs are losses already.
            return logits.sum(), 0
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


class MemoryLimit:
    """How many tokens one pass may hold. It starts unlimited and halves when memory runs out."""

    def __init__(self, spare: Callable[[], bool] = bool) -> None:
        """`spare` is called if even one row does not fit. It says whether it has found a way."""
        self.tokens: int | None = None
        self._spare = spare

    def run(self, work: Callable[[list[Batch]], Result], numbers: np.ndarray, rows: Rows) -> Result:
        """Calls `work` with these rows in as few batches as fit. It must be safe to call again."""
        width = int(rows.lengths[numbers].max())
        while True:
            limit = self.tokens or rows.most_tokens
            size = len(numbers) if limit is None else max(limit // width, 1)
            pieces = np.array_split(numbers, -(-len(numbers) // size))
            try:
                return work([rows.batch(piece) for piece in pieces])
            except (RuntimeError, MemoryError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the failed pass's tensors.
            if len(pieces[0]) == 1 and not self._spare():
                raise TuneyardError(
                    f"Out of memory on a single row of {width} tokens. "
                    "Lower --max_length or --concurrency, raise a fractional --gpu, "
                    "or choose a smaller model."
                )
            self.tokens = (len(pieces[0]) + 1) // 2 * width
            torch.cuda.empty_cache()


@dataclass(frozen=True)
class Work:
    """What is done with each batch of one set of rows. On a batch of FILLER, it changes nothing."""

    run: Callable[[Batch], None]
    rows: Rows
    state: Mapping[str, list[Tensor]]
    """Every tensor in which `run` leaves a result, under a name for the user."""
    check_at: Mapping[Tensor, float] = field(default_factory=dict)
    """Values that make a run change all that it can, for the time of the check."""


Replayer = Callable[[Work, list[np.ndarray]], Callable[[np.ndarray], None] | None]
"""Gives a faster way to do some work on any of these batches, if it has one."""


def training_order(
    lengths: np.ndarray, batch_size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Every row once, in shuffled batches."""
    shuffled = random.permutation(len(lengths))
    batches = []
    for pool in _pieces(shuffled, batch_size * POOL_BATCHES):
        batches += _pieces(pool[np.argsort(lengths[pool], kind="stable")], batch_size)
    return [batches[number] for number in random.permutation(len(batches))]


def _pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@torch.no_grad()
def logits_of(
    network: nn.Module,
    rows: Rows,
    batch_size: int,
    share: slice = slice(None),
    replayer: Replayer | None = None,
) -> np.ndarray:
    """One row of logits for each row, or for tags each word, in their order.

    Only the batches in `share` are run. The others' logits are 0.
    """

    def fill(batch: Batch) -> None:
        rows.logits[batch.positions] = batch.outputs(network)

    def fill_pieces(pieces: list[Batch]) -> None:
        for piece in pieces:
            fill(piece)

    network.eval()
    rows.logits.zero_()
    order = _pieces(np.argsort(-rows.lengths, kind="stable"), batch_size)[share]
    answers = rows.logits[:-1]
    replay = replayer and replayer(Work(fill, rows, {"outputs": [answers]}), order)
    run = replay or partial(MemoryLimit().run, fill_pieces, rows=rows)
    for numbers in order:
        run(numbers)
    return answers.to("cpu", copy=True).numpy()
