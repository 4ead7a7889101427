"""Scores and the report's views of a fit, in plain numpy: an epoch may take only 10 ms."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tuneyard.core.evaluation import Fit
from tuneyard.core.family import Scores


def log_softmax(logits: np.ndarray) -> np.ndarray:
    # numpy reduces over a short last axis slowly, so the classes go first.
    by_class = np.ascontiguousarray(logits.T)
    shifted = by_class - by_class.max(axis=0)
    return (shifted - np.log(np.exp(shifted).sum(axis=0))).T


def class_scores(
    truth: np.ndarray,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    positive: int,
    weights: np.ndarray | None,
) -> Scores:
    """F1 is the mean over the classes present or predicted. `positive` counts if there are two."""
    n_classes = probabilities.shape[1]
    each = np.ones(len(truth)) if weights is None else weights
    hits = np.bincount(truth, each * (predicted == truth), n_classes)
    counts = np.bincount(truth, each, n_classes)
    uses = counts + np.bincount(predicted, each, n_classes)
    scores = {
        "accuracy": float(hits.sum() / counts.sum()),
        "f1": float((2 * hits[uses > 0] / uses[uses > 0]).mean()),
    }
    if n_classes == 2:
        scores |= _ranking_scores(truth == positive, probabilities[:, positive], weights)
    return scores | {"balanced_accuracy": float((hits[counts > 0] / counts[counts > 0]).mean())}


def _by_score(
    positive: np.ndarray, score: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The different scores in order, and the weight of the positive and negative rows at each."""
    values, codes = np.unique(score, return_inverse=True)
    each = 1 if weights is None else weights
    return values, np.bincount(codes, each * positive), np.bincount(codes, each * ~positive)


def _ranking_scores(positive: np.ndarray, score: np.ndarray, weights: np.ndarray | None) -> Scores:
    """AUC is the chance that a positive row outscores a negative one; a tie counts half."""
    _, yes, no = _by_score(positive, score, weights)
    if not (yes.any() and no.any()):
        return dict.fromkeys(["auc", "average_precision"], float("nan"))
    found, flagged = (rows[::-1].cumsum()[::-1] for rows in (yes, yes + no))
    return {
        "auc": float((yes * (no.cumsum() - no / 2)).sum() / (yes.sum() * no.sum())),
        "average_precision": float((yes * found / flagged).sum() / yes.sum()),
    }


def best_threshold(
    positive: np.ndarray, score: np.ndarray, metric: str, weights: np.ndarray | None = None
) -> float:
    """The cut with the best `metric`. For one that no cut changes, the best mean F1."""
    values, yes, no = _by_score(positive, score, weights)
    if len(values) < 2 or not (yes.any() and no.any()):
        return 0.5
    # Counts of the rows at or below each value, which a cut just above it calls negative.
    missed, cleared = yes.cumsum(), no.cumsum()
    found, alarms = missed[-1] - missed, cleared[-1] - cleared
    merit = {
        "accuracy": found + cleared,
        "micro_f1": found / (2 * found + missed + alarms),
        "balanced_accuracy": found / missed[-1] + cleared / cleared[-1],
    }.get(metric, sum(hits / (2 * hits + missed + alarms) for hits in (found, cleared)))
    at = int(np.argmax(merit[:-1]))
    return float(values[at : at + 2].mean())


def number_scores(
    truth: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    weights: np.ndarray | None = None,
) -> Scores:
    """RMSE, MAE and R². Several targets each get `<metric>/<name>`, and their mean the plain."""
    truth, predicted = _by_target(truth, len(names)), _by_target(predicted, len(names))
    if not (np.isfinite(predicted).all() and np.isfinite(truth).all()):
        return dict.fromkeys(number_metrics(names), float("nan"))
    error, mean = predicted - truth, partial(np.average, axis=1, weights=weights)
    squared, variance = mean(error**2), mean((truth - mean(truth, keepdims=True)) ** 2)
    varies = truth.max(axis=1) > truth.min(axis=1)
    # As in scikit-learn, a constant target scores 1 if it is met exactly and else 0.
    r2 = np.where(varies, 1 - squared / np.where(varies, variance, 1), squared == 0)
    each = {"rmse": np.sqrt(squared), "mae": mean(np.abs(error)), "r2": r2}
    scores = {metric: float(values.mean()) for metric, values in each.items()}
    if len(names) > 1:
        for metric, values in each.items():
            scores |= {f"{metric}/{n}": float(v) for n, v in zip(names, values, strict=True)}
    return scores


def _by_target(values: np.ndarray, n_targets: int) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(values).reshape(-1, n_targets).T, dtype=np.float64)


def merge_sets(sets: Mapping[str, Scores]) -> Scores:
    """Adds the `val_` prefix. Several sets each get `val_<metric>/<set>`, and their plain mean."""
    metrics = next(iter(sets.values()))
    merged = {f"val_{m}": sum(s[m] for s in sets.values()) / len(sets) for m in metrics}
    if len(sets) > 1:
        merged |= {f"val_{m}/{name}": s[m] for name, s in sets.items() for m in metrics}
    return merged


def number_metrics(names: Sequence[str]) -> list[str]:
    """The names that `number_scores` gives."""
    plain = ["rmse", "mae", "r2"]
    return plain + [f"{metric}/{name}" for metric in plain for name in names if len(names) > 1]


MOST_CLASSES, MOST_MISTAKES, MOST_TARGETS, MOST_POINTS = 20, 10, 6, 500
_LONGEST_NAME = 200


def confusion(
    truth: np.ndarray, predicted: np.ndarray, labels: Sequence[object], unit: str = "rows"
) -> Fit:
    """Counts by true and by predicted class.

    Of many classes, those in the commonest mistakes are kept, side by side. The others share one
    more row and column.
    """
    wrong = predicted != truth
    mistakes = Counter(zip(truth[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    kept = list(range(len(labels)))
    if len(labels) > MOST_CLASSES + 1:
        confused = [label for pair, _ in mistakes.most_common() for label in pair]
        kept = list(dict.fromkeys(confused + kept))[:MOST_CLASSES]
    position = np.full(len(labels), len(kept))
    position[kept] = np.arange(len(kept))
    counts = np.zeros((position.max() + 1,) * 2, dtype=int)
    np.add.at(counts, (position[truth], position[predicted]), 1)
    return {
        "kind": "confusion",
        "unit": unit,
        "classes": len(labels),
        "wrong": int(wrong.sum()),
        "labels": [_name(labels[label]) for label in kept],
        "counts": counts.tolist(),
        "mistakes": [
            [_name(labels[true]), _name(labels[taken_for]), count]
            for (true, taken_for), count in mistakes.most_common(MOST_MISTAKES)
        ],
    }


def residuals(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Fit:
    """A sample of the rows, with a residual (true less predicted) for each target."""
    truth, predicted = truth.reshape(-1, len(names)), predicted.reshape(-1, len(names))
    rows = np.random.default_rng(0).permutation(len(truth))[:MOST_POINTS]
    return {
        "kind": "residuals",
        "rows": len(truth),
        "all_targets": len(names),
        "targets": [
            {
                "name": _name(name),
                "predicted": _rounded(predicted[rows, at], 7),
                "residual": _rounded(truth[rows, at] - predicted[rows, at], 4),
            }
            for at, name in enumerate(names[:MOST_TARGETS])
        ],
    }


def calibration(positive: np.ndarray, score: np.ndarray) -> list[list[float]]:
    """For each tenth of the probabilities' range: their mean, the share of positives, the rows."""
    bins = np.minimum(score * 10, 9).astype(int)
    return [
        [*_rounded(np.array([score[rows].mean(), positive[rows].mean()]), 4), int(rows.sum())]
        for rows in (bins == each for each in np.unique(bins))
    ]


def _name(label: object) -> str:
    return str(label)[:_LONGEST_NAME]


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
