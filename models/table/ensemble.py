"""Chooses an ensemble's members and their weights, on the validation rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tuneyard.core.family import WorkerContext
from tuneyard.data.metrics import log_softmax
from tuneyard.data.table.folds import Folds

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
    weights = _least_loss(folds, dict(enumerate(outputs)))
    weights = _least_loss(folds, {at: outputs[at] for at in list(weights)[: worker.ensemble]})
    if worker.metric != "val_loss":
        shortlist = list(dict.fromkeys([0, *weights]))
        greedy = _greedy_weights(folds, [outputs[at] for at in shortlist], worker)
        return {shortlist[at]: weight for at, weight in greedy.items()}
    blend = folds.target.blend([outputs[at] for at in weights], list(weights.values()))
    blended, alone = (folds.val_score(one, worker.metric) for one in (blend, outputs[0]))
    return weights if len(weights) > 1 and blended < alone else {0: 1.0}


def _least_loss(folds: Folds, candidates: Mapping[int, np.ndarray]) -> dict[int, float]:
    """The weights of the likeliest blend, the heaviest first, without those that are slight."""
    from scipy.optimize import minimize

    outputs, count = list(candidates.values()), len(candidates)
    if count == 1:
        return dict.fromkeys(candidates, 1.0)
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
    fitted = Counter(dict(zip(candidates, found.x[:-1].round(3).tolist(), strict=True)))
    heaviest, *others = fitted.most_common()
    kept = dict([heaviest, *(one for one in others if one[1] >= _LEAST_WEIGHT)])
    return {at: weight / sum(kept.values()) for at, weight in kept.items()}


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
