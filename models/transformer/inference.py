"""Runs a model over tokenised rows, for scoring and for prediction."""

from functools import partial

import numpy as np
import torch

from tuneyard.models.transformer.batches import Batch, Rows, scoring_order
from tuneyard.models.transformer.graphs import Graphs
from tuneyard.models.transformer.hardware import MemoryLimit

_ALL = slice(None)


@torch.no_grad()
def logits_of(
    network: torch.nn.Module,
    rows: Rows,
    batch_size: int,
    share: slice = _ALL,
    graphs: Graphs | None = None,
) -> np.ndarray:
    """One row of logits for each row, or for tags each word, in their order.

    Only the batches in `share` are run. The others' logits are 0.
    """

    def fill(batch: Batch) -> None:
        rows.logits[batch.positions] = batch.outputs(network)

    def fill_pieces(pieces: list[np.ndarray]) -> None:
        for numbers in pieces:
            fill(rows.batch(numbers))

    network.eval()
    rows.logits.zero_()
    order = scoring_order(rows.lengths, batch_size)[share]
    replay = graphs.replayer(fill, rows, order) if graphs else None
    run = replay or partial(MemoryLimit().run, fill_pieces, lengths=rows.lengths)
    for numbers in order:
        run(numbers)
    return rows.logits[:-1].to("cpu", copy=True).numpy()
