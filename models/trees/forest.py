"""Grows a forest of extremely randomised trees (Geurts et al. 2006) on one split of a table.

LightGBM's `extra_trees` is no substitute: it draws a threshold from a column's whole range, not
from the node's, so deep nodes seldom split.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuneyard.core.domains import Range
from tuneyard.core.family import Config, Progress, Scores
from tuneyard.models.settings import SEVERAL, SHARE, Settings
from tuneyard.models.table.learner import (
    DERIVED,
    DERIVED_RANGE,
    Learner,
    LearnerKind,
    native_inputs,
)

if TYPE_CHECKING:
    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.folds import Model
    from tuneyard.data.table.rows import Rows

_EPOCHS, _TREES_PER_EPOCH = 5, 20
_MOST_ROWS = 20_000
"""Of a larger table, each epoch takes a sample."""


def _nodes(tree: Any, columns_seen: np.ndarray | slice, n_outputs: int) -> np.ndarray:
    """scikit-learn's tree as a record for each node. A pickle would open in its version alone."""
    value = np.zeros((tree.node_count, n_outputs), np.float32)
    value[:, columns_seen] = tree.value.reshape(tree.node_count, -1)
    columns = {
        "feature": tree.feature.astype(np.int32),  # Negative in a leaf.
        "threshold": tree.threshold,
        "gaps_left": tree.missing_go_to_left.astype(bool),
        "left": tree.children_left.astype(np.int32),  # Its right sibling follows it.
        "value": value,
    }
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    return np.asarray(np.rec.fromarrays(list(columns.values()), fields))


def _summed(trees: Sequence[np.ndarray], inputs: np.ndarray, before: Any = 0.0) -> np.ndarray:
    """`before`, plus the value of the leaf that each row reaches in each tree."""
    for tree in trees:
        at, moving = np.zeros(len(inputs), np.intp), np.arange(len(inputs))
        while len(moving := moving[tree["feature"][at[moving]] >= 0]):
            node = at[moving]
            cell = inputs[moving, tree["feature"][node]]
            left = (cell <= tree["threshold"][node]) | (np.isnan(cell) & tree["gaps_left"][node])
            at[moving] = tree["left"][node] + ~left
        before = before + tree["value"][at].astype(float)
    return before


def _outputs(summed: np.ndarray, trees: Sequence[np.ndarray], encoder: TableEncoder) -> np.ndarray:
    if encoder.task != "classification":
        return summed / len(trees)
    # A root, which holds the classes' shares, votes too, so that no probability is 0.
    return np.log((summed + trees[0]["value"][0].clip(1e-9)) / (len(trees) + 1))


def _read(folder: Path) -> list[np.ndarray]:
    with np.load(folder / FOREST.file) as file:
        return list(file.values())


class ForestLearner(Learner):
    @classmethod
    def open(cls, folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        trees = _read(folder)
        return lambda rows: _outputs(_summed(trees, native_inputs(rows)), trees, encoder)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._params = FOREST.settings.values(config)
        self.derive(self._params.pop("derived"))
        self._seed = seed
        self._trees: list[np.ndarray] = []
        self._sums: dict[Rows, np.ndarray] = {}
        """Of each validation set, so that an epoch predicts with its new trees alone."""

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

        train, encoder, weights = self.data.train, self.data.encoder, self.data.weights()
        random = np.random.default_rng([self._seed, epoch])
        usable = np.arange(len(train)) if weights is None else np.flatnonzero(weights)
        chosen = np.sort(random.permutation(usable)[:_MOST_ROWS])
        inputs, targets = self.tree_inputs(train)[chosen], train.targets[chosen]
        classes = encoder.task == "classification"
        grown = (ExtraTreesClassifier if classes else ExtraTreesRegressor)(
            _TREES_PER_EPOCH,
            random_state=int(random.integers(2**31)),
            n_jobs=self.worker.threads,
            **self._params,
        ).fit(
            np.nan_to_num(inputs, nan=np.nan),  # It takes gaps, but no infinity.
            targets[:, 0] if targets.shape[1:] == (1,) else targets,
            None if weights is None else weights[chosen],
        )
        # A sample may lack some classes.
        columns_seen = grown.classes_ if classes else slice(None)
        new = [_nodes(tree.tree_, columns_seen, encoder.n_outputs) for tree in grown]
        self._trees = [*self._trees, *new]
        for rows in self.data.val.values():
            unsummed = new if rows in self._sums else self._trees
            self._sums[rows] = _summed(unsummed, self.tree_inputs(rows), self._sums.get(rows, 0.0))

        outputs = _outputs(_summed(new, inputs), new, encoder)
        return self.training_scores(targets, outputs) | {"done": epoch >= _EPOCHS}

    def outputs(self, rows: Rows) -> np.ndarray:
        if (summed := self._sums.get(rows)) is None:
            summed = _summed(self._trees, self.tree_inputs(rows))
        return _outputs(summed, self._trees, self.data.encoder)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        leaves = sum(int((tree["feature"] < 0).sum()) for tree in self._trees)
        return leaves, self.predict_one

    def snapshot(self) -> list[np.ndarray]:
        return self._trees

    def write_weights(self, snapshot: list[np.ndarray], folder: Path) -> None:
        # Of many classes, a node holds few.
        save = np.savez_compressed if self.data.encoder.n_outputs > 4 else np.savez
        save(folder / FOREST.file, *snapshot)

    def load_weights(self, folder: Path) -> None:
        self._trees, self._sums = _read(folder), {}


FOREST = LearnerKind(
    name="forest",
    settings=Settings(max_features=(0.7, SHARE), max_leaf_nodes=(1024, SEVERAL)) | DERIVED,
    ranges={
        "max_features": Range(low=0.3, high=1, step=0.1),
        "max_leaf_nodes": Range(low=64, high=1024, log=True, integer=True),
        "derived": DERIVED_RANGE,
    },
    portfolio={
        80: {"max_features": 0.7, "max_leaf_nodes": 1024, "derived": "none"},
        160: {"max_features": 0.3, "max_leaf_nodes": 1024, "derived": "linear+means+arithmetic"},
    },
    seconds=lambda rows, columns, outputs: (
        min(rows, 5 * _MOST_ROWS) * (columns + 10 + 2 * outputs) * 3e-6
    ),
    learner=ForestLearner,
    file="forest.npz",
)
