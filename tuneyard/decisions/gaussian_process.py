"""Regression by a Gaussian process, which knows how sure it is."""

import numpy as np
from scipy import linalg, optimize, special
from scipy.spatial.distance import cdist

_FITTING_STEPS = 15
_CERTAIN = 1e-5
"""The least noise that leaves the covariance matrix safe to invert."""


class GaussianProcess:
    """Costs are a constant, a parabola in each feature, a smooth remainder, and noise.

    Features lie between 0 and 1, and costs have a deviation near 1. The parabolas learn from a few
    points whether a setting is best inside its range or at an end. The remainder has a Matérn 5/2
    kernel with a length scale for each feature. Those, and the variance of each part, are the most
    probable under log-normal priors.
    """

    def __init__(self, features: np.ndarray, costs: np.ndarray) -> None:
        count, width = features.shape
        gaps = ((features[:, None] - features) ** 2).reshape(-1, width)
        trend = _parabolas(features) @ _parabolas(features).T
        # The length scales, and then the variances of the remainder, the parabolas and the noise.
        usual = np.array([np.sqrt(width) / 4] * width + [1, 1, 0.005])
        doubt = np.array([1] * width + [1, 1.5, 2])

        def loss(deviations: np.ndarray) -> tuple[float, np.ndarray]:
            """The negative log posterior, and its gradient."""
            self._lengths, self._variances = np.split(usual * np.exp(deviations * doubt), [width])
            smooth, slope = _matern((gaps @ self._lengths**-2).reshape(count, count))
            parts = self._variances[:, None, None] * [smooth, trend, np.eye(count)]
            root = _inverse_root(1 + parts.sum(axis=0))
            whitened = root @ costs
            pull = (root.T @ root - np.outer(weights := whitened @ root, weights)).ravel() / 2
            by_length = self._variances[0] * (pull * slope.ravel()) @ gaps / self._lengths**2
            gradient = np.append(by_length, parts.reshape(3, -1) @ pull) * doubt + deviations
            misfit = (whitened @ whitened + deviations @ deviations) / 2
            return misfit - np.log(root.diagonal()).sum(), gradient

        limits, start = {"maxfun": _FITTING_STEPS, "ftol": 1e-3}, np.zeros(len(usual))
        bounds = optimize.Bounds(-5, 5)
        loss(optimize.minimize(loss, start, jac=True, bounds=bounds, options=limits).x)
        self._observe(features, costs, np.full(count, self._variances[2]))

    def _observe(self, features: np.ndarray, costs: np.ndarray, noise: np.ndarray) -> None:
        self.features, self._costs, self._noise = features, costs, noise
        self._root = _inverse_root(self._covariance(features) + np.diag(noise))

    def _covariance(self, features: np.ndarray) -> np.ndarray:
        """Of these with the points observed."""
        gaps = cdist(features / self._lengths, self.features / self._lengths, "sqeuclidean")
        trend = _parabolas(features) @ _parabolas(self.features).T
        return 1 + self._variances[0] * _matern(gaps)[0] + self._variances[1] * trend

    def expect(self, pending: np.ndarray) -> None:
        """Takes these to score just as predicted, which leaves nothing to learn beside them."""
        features = np.vstack([self.features, pending])
        costs = np.append(self._costs, self.predict(pending)[0])
        self._observe(features, costs, np.append(self._noise, np.zeros(len(pending))))

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each one's cost."""
        shared = self._covariance(features) @ self._root.T
        unseen = 1 + self._variances[0] + self._variances[1] * (_parabolas(features) ** 2).sum(1)
        variance = unseen - (shared**2).sum(axis=1)
        return shared @ (self._root @ self._costs), np.sqrt(variance.clip(1e-12))

    def improvement(self, features: np.ndarray, best: np.ndarray) -> np.ndarray:
        """The expected amount by which each one's cost falls below `best`."""
        mean, deviation = self.predict(features)
        z = (best - mean) / deviation
        return deviation * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))


def _parabolas(features: np.ndarray) -> np.ndarray:
    """The Legendre polynomials of degrees 1 and 2."""
    centred = 2 * features - 1
    return np.hstack([centred, 1.5 * centred**2 - 0.5]) / np.sqrt(features.shape[1])


def _matern(squared_distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kernel, and -2 times its derivative by the squared distance."""
    decay = np.exp(-(reach := np.sqrt(5 * squared_distances)))
    return (1 + reach + reach**2 / 3) * decay, 5 / 3 * (1 + reach) * decay


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """The inverse of its Cholesky factor."""
    factor = np.linalg.cholesky(covariance + _CERTAIN * np.eye(len(covariance)))
    return linalg.lapack.dtrtri(factor, lower=True)[0]
