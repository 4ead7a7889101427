"""Chooses an ensemble's members and weights, and lists those of an export."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tuneyard.core.family import WorkerContext
from tuneyard.data.table.folds import Folds

MEMBERS = "members.json"
"""In an export that is a blend: the weight of each folder beside it, which may be a blend too."""

_ROUNDS = 20


def greedy_weights(
    folds: Folds, outputs: Sequence[np.ndarray], worker: WorkerContext
) -> dict[int, float]:
    """Weights by position in `outputs`, the heaviest first. Caruana et al. (2004) give the method.

    It starts from the first, the winner, and in each round adds the one that helps most on the
    validation rows, be it a member already. Unless a blend beats the winner, that stays alone.
    """
    sign = 1 if worker.mode == "min" else -1

    def cost(blend: np.ndarray) -> float:
        return np.nan_to_num(sign * folds.val_score(blend, worker.metric), nan=np.inf)

    chosen, blend = [0], outputs[0]
    best, lowest = Counter(chosen), cost(blend)
    for _ in range(_ROUNDS - 1 if outputs[1:] else 0):
        allowed = range(len(outputs)) if len(set(chosen)) < worker.ensemble else set(chosen)
        blends = (
            (folds.target.blend([blend, outputs[at]], [len(chosen), 1]), at) for at in allowed
        )
        now, at, blend = min(((cost(one), at, one) for one, at in blends), key=lambda t: t[:2])
        chosen.append(at)
        if now < lowest and len(set(chosen)) > 1:
            best, lowest = Counter(chosen), now
    return {at: count / best.total() for at, count in best.most_common()}


def members(folder: Path, weight: float = 1) -> Iterator[tuple[Path, float]]:
    """The folder and the weight of each single model in an export."""
    if not (folder / MEMBERS).is_file():
        yield folder, weight
        return
    for name, share in json.loads((folder / MEMBERS).read_bytes()).items():
        yield from members(folder / name, weight * share)
