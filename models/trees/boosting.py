"""Boosts trees with LightGBM on one split of a table, a few rounds at a time."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tuneyard.core.domains import Choice, Range
from tuneyard.core.family import Config, Progress, Scores, WorkerContext
from tuneyard.models.settings import COUNT, NOT_NEGATIVE, SEVERAL, SHARE, Settings, switch
from tuneyard.models.table.learner import Learner, LearnerKind, native_inputs

if TYPE_CHECKING:
    import lightgbm

    from tuneyard.data.table.encoder import TableEncoder
    from tuneyard.data.table.folds import Model
    from tuneyard.data.table.rows import Rows, TableData

_SETTINGS = Settings(
    eta=(0.1, SHARE),
    num_leaves=(31, SEVERAL),
    min_data_in_leaf=(20, COUNT),
    feature_fraction=(1.0, SHARE),
    bagging_fraction=(1.0, SHARE),
    lambda_l2=(0.0, NOT_NEGATIVE),
    max_bin=(255, SEVERAL),
    extra_trees=(False, switch),
)
_RANGES = {
    "eta": Range(low=0.03, high=0.15, log=True),
    "num_leaves": Range(low=4, high=256, log=True, integer=True),
    "min_data_in_leaf": Range(low=1, high=100, log=True, integer=True),
    "feature_fraction": Range(low=0.3, high=1, step=0.1),
    "bagging_fraction": Choice(values=[0.7, 1.0]),
    "lambda_l2": Range(low=0.01, high=30, log=True),
    "max_bin": Choice(values=[255, 1023]),
    "extra_trees": Choice(values=[False, True]),
}
_PORTFOLIO = {  # The columns are in the order of the ranges.
    10: (0.1, 31, 20, 1.0, 1.0, 0.01, 255, False),
    20: (0.1, 8, 5, 0.5, 1.0, 1, 1023, False),
    30: (0.05, 64, 5, 0.6, 1.0, 5, 1023, False),
    40: (0.1, 96, 3, 0.8, 1.0, 1, 255, True),
    50: (0.04, 24, 10, 0.4, 0.7, 3, 1023, False),
    60: (0.05, 256, 1, 0.5, 0.7, 5, 255, False),
    70: (0.15, 16, 10, 1.0, 0.7, 10, 1023, True),
    90: (0.1, 256, 1, 1.0, 1.0, 0.01, 255, True),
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


@dataclass(frozen=True)
class Boosted:
    """For each target, or for the classes together: the model of each step, as LightGBM's text."""

    steps: Sequence[Sequence[str]]

    @classmethod
    def read(cls, folder: Path, encoder: TableEncoder) -> Boosted:
        return cls([[file.read_text()] for file in _files(folder, encoder)])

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


def _outputs(boosters: Sequence[lightgbm.Booster], rows: Rows, threads: int) -> np.ndarray:
    inputs = native_inputs(rows)
    raw = (booster.predict(inputs, raw_score=True, num_threads=threads) for booster in boosters)
    return np.column_stack([np.asarray(each) for each in raw])


def _logits(raw: np.ndarray, encoder: TableEncoder) -> np.ndarray:
    """For two classes, LightGBM gives only the second's."""
    return raw if raw.shape[1] == encoder.n_outputs else np.column_stack([np.zeros(len(raw)), raw])


class TreeLearner(Learner):
    """Each step is a new booster with a seed of its own, which starts from the scores so far.

    LightGBM does not save its random state, so a booster that went on could not resume exactly.
    """

    def __init__(self, worker: WorkerContext, data: TableData) -> None:
        super().__init__(worker, data)
        self._binned: dict[int, list[lightgbm.Dataset]] = {}
        self._classes = data.encoder.n_outputs if data.encoder.task == "classification" else 0

    @staticmethod
    def open(folder: Path, encoder: TableEncoder, model: type | None) -> Model:
        boosters = Boosted.read(folder, encoder).boosters
        return lambda rows: _logits(_outputs(boosters, rows, threads=0), encoder)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._params = _SETTINGS.values(config) | _COMMON | {"num_threads": self.worker.threads}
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
            self._raw[rows] = self._raw.get(rows, 0) + _outputs(boosters, rows, self.worker.threads)
        pairs = zip(self._boosted.steps, boosters, strict=True)
        self._boosted = Boosted([[*steps, booster.model_to_string()] for steps, booster in pairs])
        return self.training_scores(train.targets, self.outputs(train))

    def _training_outputs(self, booster: lightgbm.Booster) -> np.ndarray:
        """LightGBM has them, and shows them only to a metric, for classes as probabilities."""
        scores = booster.eval_train(lambda predicted, _: ("", predicted.copy(), False))[-1][2]
        if not self._classes:
            return scores
        logs = np.log(scores.clip(_LEAST_PROBABILITY))
        return logs if self._classes > 2 else logs - np.log((1 - scores).clip(_LEAST_PROBABILITY))

    def _datasets(self) -> list[lightgbm.Dataset]:
        """The training rows in bins, for each target. They are kept for the next trial."""
        import lightgbm

        from tuneyard.data.table.features import NATIVE, Category

        if (bins := self._params["max_bin"]) not in self._binned:
            encoder, train = self.data.encoder, self.data.train
            features = enumerate(encoder.inputs[at] for at in encoder.owners(NATIVE))
            given = {
                "weight": self.data.weights(),
                "categorical_feature": [at for at, one in features if isinstance(one, Category)],
                "params": _COMMON | {"max_bin": bins},
            }
            self._binned[bins] = [
                lightgbm.Dataset(native_inputs(train), targets.copy(), **given).construct()
                for targets in train.targets.reshape(len(train), -1).T
            ]
        return self._binned[bins]

    def outputs(self, rows: Rows) -> np.ndarray:
        if (raw := self._raw.get(rows)) is None:
            raw = _outputs(self._boosted.boosters, rows, self.worker.threads)
        return _logits(raw, self.data.encoder)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        texts = (text for steps in self._boosted.steps for text in steps)
        leaves = sum(int(n) for text in texts for n in re.findall(r"\nnum_leaves=(\d+)", text))
        return leaves, partial(self.outputs, self.data.train.first())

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
    learner=TreeLearner,
    file="trees.txt",
    libraries=("lightgbm",),
)
