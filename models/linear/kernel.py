"""Kernel ridge or logistic regression, by Nyström's method. It suits small, smooth tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tuneyard.core.domains import Range
from tuneyard.core.family import Config
from tuneyard.models.linear.ridge import LinearLearner
from tuneyard.models.settings import NOT_NEGATIVE, POSITIVE, Settings
from tuneyard.models.table.learner import LearnerKind

if TYPE_CHECKING:
    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.rows import Rows

_FEWEST_CENTRES, _MOST_CENTRES, _MOST_CELLS = 8, 600, 4_000_000
"""A large table has fewer centres, so that the matrix of its rows by its centres stays small."""
_NEIGHBOURS = 3
"""A centre is the mean of so many different rows, so that the export is no copy of any."""
_SAMPLE, _MOST_COLUMNS, _BLOCK = 3000, 256, 1000


class KernelLearner(LinearLearner):
    """A linear model of each row's likeness to some centres."""

    penalties = 1 / 3.0 ** np.arange(11)

    @staticmethod
    def kind() -> LearnerKind:
        return KERNEL

    @staticmethod
    def inputs_of(encoder: TableEncoder, arrays: dict[str, np.ndarray], rows: Rows) -> Any:
        points = rows.numbers("standard")[:, arrays["columns"]] * arrays["scales"]
        return _matern(points, arrays["centres"])

    @classmethod
    def products(cls, encoder: TableEncoder, arrays: dict[str, np.ndarray], rows: Rows) -> Any:
        """In blocks, so that any number of rows takes bounded memory."""
        of_block, count = super().products, len(rows.numbers("standard"))
        blocks = (rows.take(slice(at, at + _BLOCK)) for at in range(0, max(count, 1), _BLOCK))
        return np.vstack([of_block(encoder, arrays, block) for block in blocks])

    def start(self, config: Config, seed: int, epochs: int) -> None:
        super().start(config, seed, epochs)
        self._rotation: tuple[np.ndarray, ...] = ()

    def first_arrays(self) -> dict[str, np.ndarray]:
        """The centres, and a scale for each column that grows with its importance to a forest."""
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

        train, random = self.data.train, np.random.default_rng(self.seed)
        sample = train.take(random.permutation(len(train))[:_SAMPLE])
        numbers, targets = sample.numbers("standard"), sample.targets
        importance = np.zeros(0)
        if numbers.size:  # It has none if every column is a category with many levels.
            forest = ExtraTreesClassifier if targets.ndim == 1 else ExtraTreesRegressor
            grown = forest(20, min_samples_leaf=5, max_features=0.3, random_state=self.seed)
            importance = grown.fit(numbers, targets.squeeze()).feature_importances_ + 1e-9
        columns = np.argsort(-importance)[:_MOST_COLUMNS]
        scales = importance[columns] ** self.settings["relevance"]
        spread = np.linalg.norm(numbers[:, columns].std(axis=0) * scales) or 1
        scales /= spread * self.settings["bandwidth"]
        points = random.permutation(np.unique(numbers[:, columns], axis=0)) * scales
        held = len(train) + sum(map(len, self.data.val.values()))
        count = np.clip(_MOST_CELLS // held, _FEWEST_CENTRES, _MOST_CENTRES)
        nearest = np.argsort(-_matern(points[:count], points), axis=1)[:, :_NEIGHBOURS]
        centres = points[np.unique(np.sort(nearest), axis=0)].mean(axis=1)
        return {"columns": columns, "scales": scales, "centres": centres}

    def solve(self, inputs: Any, penalty: float, start: np.ndarray) -> np.ndarray:
        """Solves in a basis where the inputs are orthogonal and the penalty is a plain ridge."""
        from scipy.linalg import eigh

        if not self._rotation:
            centres = self.arrays["centres"]
            gram = _matern(centres, centres) + 1e-6 * np.eye(len(centres))
            basis = eigh(inputs.T @ inputs, gram)[1]
            self._rotation = basis, basis.T @ gram, (inputs @ basis).astype(np.float32)
        basis, inverse, rotated = self._rotation
        return basis @ super().solve(rotated, penalty, inverse @ start)


def _matern(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The Matérn kernel of order 3/2."""
    squares = np.square(points).sum(axis=1)[:, None] + np.square(centres).sum(axis=1)
    distances = np.sqrt((squares - 2 * points @ centres.T).clip(0))
    return (1 + distances) * np.exp(-distances)


KERNEL = LearnerKind(
    name="kernel",
    settings=Settings(bandwidth=(1.0, POSITIVE), relevance=(0.5, NOT_NEGATIVE)),
    ranges={
        "bandwidth": Range(low=0.3, high=10, log=True),
        "relevance": Range(low=0, high=0.75, step=0.25),
    },
    portfolio={30: {"bandwidth": 1, "relevance": 0.25}, 60: {"bandwidth": 4, "relevance": 0.5}},
    seconds=lambda rows, columns, outputs: 1 + rows * (outputs + 10) * 5e-6,
    learner=KernelLearner,
    file="kernel.npz",
)
