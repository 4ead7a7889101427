"""Chooses an ensemble's members and weights, and writes and lists those of an export."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tuneyard.core.family import WorkerContext
from tuneyard.data.metrics import log_softmax
from tuneyard.data.table.folds import Folds

MEMBERS = "members.json"
"""In an export that is a blend: the weight of each folder beside it, which may be a blend too."""

DERIVED_FOLDER, DERIVED_LIST = "derived", "derived.json"
"""At the top of an export, the fitted derivations; beside a model, the names of those it takes."""

_ROUNDS = 20
_LEAST_WEIGHT = 0.01
_MOST_CELLS = 10_000_000
"""Of all the candidates' outputs. Beyond it, the weights are fitted to a sample of the rows."""
_EVENNESS = 10
"""A normal prior on the weights, with this precision. It keeps a few rows from choosing them."""


def ensemble_weights(
    folds: Folds, outputs: Sequence[np.ndarray], worker: WorkerContext
) -> dict[int, float]:
    """Weights by position in `outputs`, the heaviest first. The first outputs are the winner's.

    The loss chooses the members. Unless a blend beats the winner, that stays alone.
    """
    weights = dict.fromkeys(range(len(outputs)), 1.0)
    for _ in range(2 if outputs[1:] else 0):  # Those that are kept are weighed again.
        fitted = Counter(
            dict(zip(weights, _least_loss(folds, [outputs[at] for at in weights]), strict=True))
        )
        weights = {
            at: w for at, w in fitted.most_common(worker.ensemble) if w >= _LEAST_WEIGHT
        } or {0: 1}
    if worker.metric != "val_loss":
        shortlist = list(dict.fromkeys([0, *weights]))
        greedy = _greedy_weights(folds, [outputs[at] for at in shortlist], worker)
        return {shortlist[at]: weight for at, weight in greedy.items()}
    blend = folds.target.blend([outputs[at] for at in weights], list(weights.values()))
    if len(weights) < 2 or not folds.val_score(blend, worker.metric) < folds.val_score(
        outputs[0], worker.metric
    ):
        return {0: 1.0}
    return {at: weight / sum(weights.values()) for at, weight in weights.items()}


def _least_loss(folds: Folds, outputs: Sequence[np.ndarray]) -> list[float]:
    """The weights of the blend that is likeliest on the validation rows, to three decimals."""
    from scipy.optimize import minimize

    count = len(outputs)
    rows = slice(None, None, 1 + count * outputs[0].size // _MOST_CELLS)
    truth, each, outputs = folds.truth[rows], folds.val_weights()[rows], [x[rows] for x in outputs]
    if truth.ndim > 1:
        errors = ((np.array(outputs) - truth) * each[:, None] ** 0.5).reshape(count, -1)
        products = errors @ errors.T
        products /= 2 * max(products[0, 0], 1e-12)
    else:
        shares = np.exp([log_softmax(one).ravel() for one in outputs]) + 1e-12

    def loss(weights: np.ndarray, scale: float) -> tuple[float, np.ndarray, float]:
        """Of a row, with its slopes in the weights and in the scale that calibrates classes."""
        if truth.ndim > 1:
            return weights @ products @ weights, 2 * products @ weights, 0
        mixed, own = weights @ shares, (np.arange(len(truth)), truth)
        logs = log_softmax(scale * np.log(mixed).reshape(len(truth), -1))
        slopes = np.exp(logs)
        slopes[own] -= 1
        slopes = (slopes * each[:, None]).ravel() / len(truth)
        return -np.mean(logs[own] * each), shares @ (scale * slopes / mixed), slopes @ np.log(mixed)

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, prior = point[:-1], _EVENNESS / len(truth)
        value, slopes, of_scale = loss(weights, point[-1])
        total, slopes = value + prior / 2 * weights @ weights, slopes + prior * weights
        # Close candidates have slopes so small that SLSQP would not take a first step.
        return 100 * total, 100 * np.append(slopes, of_scale)

    found = minimize(
        cost,
        [*[1 / count] * count, 1],
        jac=True,
        method="SLSQP",
        bounds=[*[(0, 1)] * count, (0.05, 20)],
        constraints={"type": "eq", "fun": lambda point: point[:-1].sum() - 1},
        options={"ftol": 1e-6},
    )
    return found.x[:-1].round(3).tolist()


def _greedy_weights(
    folds: Folds, outputs: Sequence[np.ndarray], worker: WorkerContext
) -> dict[int, float]:
    """Weights for any metric, by the method of Caruana et al. (2004).

    It starts from the first, the winner, and in each round adds the one that helps most on the
    validation rows, be it a member already.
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
