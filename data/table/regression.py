"""Ridge and logistic regression with several outputs, on a dense or a sparse matrix."""

from typing import Any

import numpy as np
from scipy import optimize

from tuneyard.data.metrics import log_softmax

_STEPS = 22


def fit_linear(
    inputs: Any,
    targets: np.ndarray,
    weights: np.ndarray | None,
    penalty: float,
    start: np.ndarray,
) -> np.ndarray:
    """The coefficients after a few steps of L-BFGS from `start`.

    `targets` is a matrix of numbers, or class indices. Two classes have one output, the log odds.
    """
    each = np.ones((len(targets), 1), np.float32) if weights is None else weights[:, None]
    has_classes, width = targets.ndim == 1, start.shape[1]
    # Dividing by the Hessian's diagonal lets rare levels converge as fast as common ones.
    squares = (inputs * inputs).T @ each * (1 / max(4, width) if has_classes else 1)
    scale = (squares + penalty) ** -0.5

    def cost(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = (scaled.reshape(start.shape) * scale).astype(np.float32)
        outputs = inputs @ coefficients
        if has_classes:
            logs = log_softmax(as_logits(outputs))
            own = np.arange(len(targets)), targets
            losses, slopes = -logs[own][:, None], np.exp(logs)
            slopes[own] -= 1
        else:
            slopes = outputs - targets
            losses = np.square(slopes) / 2
        size = np.square(coefficients).sum(dtype=float)
        gradient = inputs.T @ (slopes[:, -width:] * each) + penalty * coefficients
        return (losses * each).sum(dtype=float) + penalty / 2 * size, (
            gradient * scale
        ).ravel().astype(float)

    options = {"maxiter": _STEPS, "maxfun": 2 * _STEPS, "maxcor": 6, "ftol": 1e-5}
    found = optimize.minimize(
        cost, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return (found.x.reshape(start.shape) * scale).astype(np.float32)


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """The logits of all classes, where two classes have only the second's."""
    return np.pad(outputs, [(0, 0), (int(outputs.shape[1] == 1), 0)])
