"""Chooses an ensemble's members and weights, and writes and lists those of an export."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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

    def blend_with(at: int) -> np.ndarray:
        return folds.target.blend([blend, outputs[at]], [len(chosen), 1])

    chosen, blend = [0], outputs[0]
    best, lowest = Counter(chosen), cost(blend)
    for _ in range(_ROUNDS - 1 if outputs[1:] else 0):
        allowed = range(len(outputs)) if len(set(chosen)) < worker.ensemble else set(chosen)
        costs = {at: cost(blend_with(at)) for at in sorted(allowed)}
        added = min(costs, key=costs.__getitem__)
        blend = blend_with(added)
        chosen.append(added)
        if costs[added] < lowest and len(set(chosen)) > 1:
            best, lowest = Counter(chosen), costs[added]
    return {at: count / best.total() for at, count in best.most_common()}


def member_folders(folder: Path, weights: Mapping[str, float]) -> list[Path]:
    """Makes a folder for each model of a blend. A model that is alone takes `folder` itself."""
    homes = [folder / name for name in weights] if len(weights) > 1 else [folder]
    for home in homes:
        home.mkdir(parents=True, exist_ok=True)
    if len(weights) > 1:
        (folder / MEMBERS).write_text(json.dumps(weights, indent=2) + "\n")
    return homes


def members(folder: Path, weight: float = 1) -> Iterator[tuple[Path, float]]:
    """The folder and the weight of each single model in an export."""
    if not (folder / MEMBERS).is_file():
        yield folder, weight
        return
    for name, share in json.loads((folder / MEMBERS).read_bytes()).items():
        yield from members(folder / name, weight * share)
