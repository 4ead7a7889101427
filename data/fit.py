"""How predictions meet the truth, in a summary whose size does not grow with the data."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tuneyard.hooks import Fit

MOST_CLASSES, MOST_MISTAKES, MOST_TARGETS, MOST_POINTS = 20, 10, 6, 500
_LONGEST_NAME = 200


def confusion(
    truth: np.ndarray, logits: np.ndarray, labels: Sequence[object], unit: str = "rows"
) -> Fit | None:
    """Counts by true and by predicted class.

    Of many classes, those in the commonest mistakes are kept, side by side. The others share one
    more row and column.
    """
    if not np.isfinite(logits).all():
        return None
    predicted = logits.reshape(len(truth), -1).argmax(axis=1)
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


def residuals(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Fit | None:
    """A sample of the rows, with a residual (true less predicted) for each target."""
    if not np.isfinite(predicted).all():
        return None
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


def _name(label: object) -> str:
    return str(label)[:_LONGEST_NAME]


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
