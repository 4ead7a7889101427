"""Boosts trees with LightGBM on one split of a table, a few rounds at a time."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuneyard.core.domains import Choice, Range
from tuneyard.core.family import Config, Progress, Scores, WorkerContext
from tuneyard.models.settings import COUNT, NOT_NEGATIVE, SEVERAL, SHARE, Settings, switch
from tuneyard.models.table.learner import (
    DERIVED,
    DERIVED_RANGE,
    Learner,
    LearnerKind,
    as_outputs,
    native_inputs,
)

if TYPE_CHECKING:
    import lightgbm

    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.folds import Model
    from tuneyard.data.table.rows import Rows, TableData

_SETTINGS = (
    Settings(
        eta=(0.1, SHARE),
        num_leaves=(31, SEVERAL),
        min_data_in_leaf=(20, COUNT),
        feature_fraction=(1.0, SHARE),
        bagging_fraction=(1.0, SHARE),
        lambda_l2=(0.0, NOT_NEGATIVE),
        max_bin=(255, SEVERAL),
        extra_trees=(False, switch),
        max_cat_to_onehot=(4, COUNT),
        max_levels=(50_000, COUNT),
    )
    | DERIVED
)
_RANGES = {
    "eta": Range(low=0.03, high=0.15, log=True),
    "num_leaves": Range(low=3, high=256, log=True, integer=True),
    "min_data_in_leaf": Range(low=1, high=100, log=True, integer=True),
    "feature_fraction": Range(low=0.2, high=1, step=0.1),
    "bagging_fraction": Choice(values=[0.7, 1.0]),
    "lambda_l2": Range(low=0.1, high=30, log=True),
    "max_bin": Choice(values=[255, 1023]),
    "extra_trees": Choice(values=[False, True]),
    "max_cat_to_onehot": Choice(values=[4, 20]),
    "max_levels": Choice(values=[20, 50_000]),
    "derived": DERIVED_RANGE,
}
_PORTFOLIO = {  # The columns are in the order of the ranges.
    10: (0.1, 8, 5, 0.5, 1.0, 1, 255, False, 4, 20, "linear+means+arithmetic"),
    40: (0.1, 8, 5, 0.5, 1.0, 1, 255, False, 4, 50_000, "none"),
    50: (0.1, 200, 1, 0.9, 1.0, 3, 255, True, 20, 50_000, "none"),
    70: (0.1, 16, 10, 0.5, 1.0, 10, 255, True, 4, 20, "linear+means+pairs"),
    90: (0.1, 3, 10, 0.3, 0.7, 1, 255, False, 4, 20, "means"),
    100: (0.05, 48, 5, 0.4, 1.0, 5, 255, False, 20, 50_000, "none"),
    110: (0.1, 32, 3, 0.5, 1.0, 1, 255, True, 4, 20, "linear+means+arithmetic"),
    120: (0.1, 8, 5, 0.5, 1.0, 1, 255, False, 4, 50_000, "linear+means"),
    130: (0.04, 6, 2, 0.2, 0.7, 0.1, 255, False, 20, 50_000, "none"),
    140: (0.04, 24, 2, 0.4, 0.7, 1, 255, True, 4, 20, "means+arithmetic"),
    150: (0.05, 48, 5, 0.4, 1.0, 5, 255, False, 4, 20, "means"),
    170: (0.05, 48, 5, 0.2, 1.0, 5, 255, False, 4, 20, "linear+means+pairs+arithmetic"),
}

_STATE = "scores.npz"
_COMMON: Config = {
    "deterministic": True,
    "force_col_wise": True,  # Else LightGBM would time both ways at each step, and pick one.
    "bagging_freq": 1,
    "metric": "None",
    "verbosity": -1,
    # With these two, the same bins serve any seed and any `min_data_in_leaf`.
    "data_random_seed": 0,
    "feature_pre_filter": False,
}
_LEAST_PROBABILITY = 1e-15
_TREES_AT_ONCE, _LEAST_WORK = 32, 20_000
"""For each call that predicts. The second, in rows times rounds, outweighs the call's own cost."""
_STATISTICS = re.compile(r"\n(?:tree_sizes|split_gain|leaf_(?:weight|count)|internal_\w+)=.*")
"""Over half of a model's text, and no prediction needs it."""
_MOST_LEAVES_PER_ROW, _FEW_LEAVES = 20, 10_000
"""A trial ends at this size. It may still creep forward, but would take hundreds of megabytes."""


@dataclass(frozen=True)
class Boosted:
    """For each target, or for the classes together: the model of each step, as LightGBM's text."""

    steps: Sequence[Sequence[str]]
    leaves: int = 0

    @classmethod
    def read(cls, folder: Path, encoder: TableEncoder) -> Boosted:
        files = _files(folder, encoder)
        return cls([[] for _ in files]).then([file.read_text() for file in files])

    def then(self, step: Sequence[str]) -> Boosted:
        """With one more step, given as a text for each target."""
        leaves = sum(int(n) for text in step for n in re.findall(r"\nnum_leaves=(\d+)", text))
        steps = [[*earlier, text] for earlier, text in zip(self.steps, step, strict=True)]
        return Boosted(steps, self.leaves + leaves)

    @cached_property
    def boosters(self) -> list[lightgbm.Booster]:
        import lightgbm

        return [lightgbm.Booster(model_str=_joined(steps)) for steps in self.steps]


def _files(folder: Path, encoder: TableEncoder) -> list[Path]:
    """trees.txt for the first target or the classes, then trees-1.txt and so on."""
    first = folder / LIGHTGBM.file
    return [first, *(first.with_stem(f"trees-{at}") for at in range(1, len(encoder.target.names)))]


def _joined(steps: Sequence[str]) -> str:
    """One model with the trees of all. LightGBM's own merge would predict every training row."""
    if len(steps) == 1:
        return steps[0]
    bodies = (step[: step.index("end of trees\n")] for step in steps)
    (head, *trees), *later = (re.split(r"\nTree=\d+\n", body) for body in bodies)
    trees += [tree for _, *more in later for tree in more]
    # Without the trees' sizes, LightGBM reads them one after another.
    head = re.sub(r"tree_sizes=.*\n", "", head)
    numbered = (f"\nTree={number}\n{tree}" for number, tree in enumerate(trees))
    return "".join([head, *numbered, "end of trees\n\npandas_categorical:null\n"])


def _outputs(boosters: Sequence[lightgbm.Booster], inputs: np.ndarray, threads: int) -> np.ndarray:
    """The rows go through a few trees at a time, which then stay in the processor's cache."""

    def summed(booster: lightgbm.Booster) -> Any:
        rounds = 1 + max(
            _TREES_AT_ONCE // booster.num_model_per_iteration(), _LEAST_WORK // (len(inputs) + 1)
        )
        starts = range(0, max(1, booster.current_iteration()), rounds)
        return sum(
            booster.predict(inputs, at, rounds, raw_score=True, num_threads=threads)
            for at in starts
        )

    return np.column_stack([summed(booster) for booster in boosters])


class TreeLearner(Learner):
    """Each step is a new booster with a seed of its own, which starts from the scores so far.

    LightGBM does not save its random state, so a booster that went on could not resume exactly.
    """

    def __init__(self, worker: WorkerContext, data: TableData) -> None:
        super().__init__(worker, data)
        self._binned: dict[tuple[int, int, str], list[lightgbm.Dataset]] = {}
        self._classes = data.encoder.n_outputs if data.encoder.task == "classification" else 0

    @classmethod
    def open(cls, folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        boosters = Boosted.read(folder, encoder).boosters
        return lambda rows: as_outputs(_outputs(boosters, native_inputs(rows), threads=0), encoder)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._params = _SETTINGS.values(config) | _COMMON
        self._params["num_threads"] = self.worker.threads
        self._columns = self._params.pop("max_levels"), self._params.pop("derived")
        self.derive(self._columns[1])
        self._params |= {"objective": "binary" if self._classes else "regression"}
        if self._classes > 2:
            self._params |= {"objective": "multiclass", "num_class": self._classes}
        self._seed, self._boosted = seed, Boosted([[] for _ in self.data.encoder.target.names])
        self._raw: dict[Rows, np.ndarray] = {}
        """The raw scores so far of the training rows and of each validation set."""

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        import lightgbm

        train, seed = self.data.train, random.Random(f"{self._seed}/{epoch}").getrandbits(30)
        # A step goes about as far at any learning rate, so that ASHA does not favour the high ones.
        rounds = max(1, round(1 / self._params["eta"]))
        boosters, scores = [], []
        for at, dataset in enumerate(self._datasets()):
            before = self._raw.get(train)
            own = before if before is None or self._classes > 2 else before[:, at].copy()
            dataset.set_field("init_score", own)
            booster = lightgbm.Booster(self._params | {"seed": seed}, dataset)
            for _ in range(rounds):
                booster.update()
            boosters.append(booster)
            scores.append(self._training_outputs(booster))
        self._raw[train] = np.column_stack(scores)
        for rows in self.data.val.values():
            added = _outputs(boosters, self.tree_inputs(rows), self.worker.threads)
            self._raw[rows] = self._raw.get(rows, 0) + added
        texts = [_STATISTICS.sub("", booster.model_to_string()) for booster in boosters]
        self._boosted = self._boosted.then(texts)
        most = max(_FEW_LEAVES, _MOST_LEAVES_PER_ROW * self._raw[train].size)
        done = {"done": True} if self._boosted.leaves >= most else {}
        return self.training_scores(train.targets, self.outputs(train)) | done

    def _training_outputs(self, booster: lightgbm.Booster) -> np.ndarray:
        """LightGBM has them, and shows them only to a metric, for classes as probabilities."""
        scores = booster.eval_train(lambda predicted, _: ("", predicted.copy(), False))[-1][2]
        if not self._classes:
            return scores
        logs = np.log(scores.clip(_LEAST_PROBABILITY))
        return logs if self._classes > 2 else logs - np.log((1 - scores).clip(_LEAST_PROBABILITY))

    def _datasets(self) -> list[lightgbm.Dataset]:
        """The training rows in bins, for each target. The next trial may reuse them."""
        import lightgbm

        from tuneyard.data.table.features import Category

        bins, most_levels, _ = key = self._params["max_bin"], *self._columns
        if key not in self._binned:
            self._binned.clear()
            encoder, train = self.data.encoder, self.data.train
            features = enumerate(encoder.native_features)
            levels = {at: len(one.levels) for at, one in features if isinstance(one, Category)}
            given = {
                "weight": self.data.weights(),
                "categorical_feature": [at for at in levels if levels[at] <= most_levels],
                "params": _COMMON | {"max_bin": bins},
            }
            self._binned[key] = [
                lightgbm.Dataset(self.tree_inputs(train), targets.copy(), **given).construct()
                for targets in train.targets.reshape(len(train), -1).T
            ]
        return self._binned[key]

    def outputs(self, rows: Rows) -> np.ndarray:
        if (raw := self._raw.get(rows)) is None:
            raw = _outputs(self._boosted.boosters, self.tree_inputs(rows), self.worker.threads)
        return as_outputs(raw, self.data.encoder)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        return self._boosted.leaves, self.predict_one

    def snapshot(self) -> Boosted:
        return self._boosted

    def write_weights(self, snapshot: Boosted, folder: Path) -> None:
        for file, steps in zip(_files(folder, self.data.encoder), snapshot.steps, strict=True):
            file.write_text(_joined(steps))

    def load_weights(self, folder: Path) -> None:
        self._boosted, self._raw = Boosted.read(folder, self.data.encoder), {}

    def save(self, folder: Path) -> None:
        super().save(folder)
        np.savez(folder / _STATE, *self._raw.values())

    def load(self, folder: Path) -> None:
        super().load(folder)
        with np.load(folder / _STATE) as saved:
            scored = [self.data.train, *self.data.val.values()]
            self._raw = dict(zip(scored, saved.values(), strict=True))


LIGHTGBM = LearnerKind(
    name="lightgbm",
    settings=_SETTINGS,
    ranges=_RANGES,
    portfolio={rank: dict(zip(_RANGES, row, strict=True)) for rank, row in _PORTFOLIO.items()},
    seconds=lambda rows, columns, outputs: rows * (columns + 10) * outputs * 1.5e-6,
    learner=TreeLearner,
    file="trees.txt",
    libraries=("lightgbm",),
)
