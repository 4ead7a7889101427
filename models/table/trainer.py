"""Trains a trial on each fold of a table, and turns the best trials into the exported model."""

import json
import pkgutil
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.core.family import (
    Config,
    Ensemble,
    Evaluation,
    Fit,
    Progress,
    SavedTrial,
    Scores,
    Trainer,
    WorkerContext,
)
from tuneyard.core.process import UNUSED_BY_KERAS, importing
from tuneyard.data.intervals import jackknife, judge
from tuneyard.data.table.baselines import start_baselines
from tuneyard.data.table.folds import ALL_ROWS, NEW_ENTITIES, Folds, Model, fold_folder
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.table.targets import Target
from tuneyard.models.table.ensemble import MEMBERS, greedy_weights

_VAL_OUTPUTS = "val.npy"
_LEARNERS = {
    "lightgbm": "tuneyard.models.trees.learner:TreeLearner",
    "forest": "tuneyard.models.trees.forest:ForestLearner",
    "mlp": "tuneyard.models.keras.trainer:KerasLearner",
}


class Learner(Trainer):
    """One kind of model on one split. Its `train_epoch` gives the training scores alone."""

    def __init__(self, worker: WorkerContext, data: TableData) -> None:
        super().__init__(worker)
        self.data = data

    @abstractmethod
    def outputs(self, rows: Rows) -> np.ndarray:
        """Logits or standardised numbers, for the split's rows or others encoded like them."""

    def training_scores(self, targets: np.ndarray, outputs: np.ndarray) -> Scores:
        found = {"loss": self.data.encoder.target.loss(targets, outputs)}
        if self.data.encoder.task == "classification":
            found["mean_accuracy"] = float((outputs.argmax(axis=1) == targets).mean())
        return found


class TableTrainer(Trainer):
    """A trial has a learner for each fold, and all of them take each epoch together."""

    learners: list[Learner]

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker)
        self._folds = Folds(worker)
        self._by_kind: dict[str, list[Learner]] = {}
        self._val: np.ndarray | None = None
        """The current weights' validation outputs, once they are known."""

    @abstractmethod
    def new_learner(self, kind: str, data: TableData) -> Learner: ...

    def kind(self, config: Config) -> str:
        """Trials of one kind share their learners, and so what those have compiled or binned."""
        return ""

    def start(self, config: Config, seed: int, epochs: int) -> None:
        if (kind := self.kind(config)) not in self._by_kind:
            self._by_kind[kind] = [self.new_learner(kind, one) for one in self._folds.splits]
        self.learners, self._val = self._by_kind[kind], None
        for fold, learner in enumerate(self.learners):
            learner.start(config, seed + fold, epochs)

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        trained, self._val = [learner.train_epoch(epoch) for learner in self.learners], None
        means = {name: sum(one[name] for one in trained) / len(trained) for name in trained[0]}
        return means | self._folds.val_scores(self._val_outputs())

    def snapshot(self) -> tuple[list[Any], np.ndarray | None]:
        return [learner.snapshot() for learner in self.learners], self._val

    def write_weights(self, snapshot: tuple[list[Any], np.ndarray | None], folder: Path) -> None:
        for (learner, own), weights in zip(self._in(folder), snapshot[0], strict=True):
            own.mkdir(parents=True, exist_ok=True)
            learner.write_weights(weights, own)
        if self.worker.ensemble > 1 and snapshot[1] is not None:
            np.save(folder / _VAL_OUTPUTS, snapshot[1])

    def load_weights(self, folder: Path) -> None:
        self._val = None
        for learner, own in self._in(folder):
            learner.load_weights(own)

    def save(self, folder: Path) -> None:
        for learner, own in self._in(folder):
            own.mkdir(parents=True, exist_ok=True)
            learner.save(own)

    def load(self, folder: Path) -> None:
        self._val = None
        for learner, own in self._in(folder):
            learner.load(own)

    def test(self) -> Scores | None:
        return self._folds.test_scores(self._folds.test_outputs(self._models), self._val_outputs())

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        sizes, calls = zip(
            *(one.size_and_call() for one in self.learners[self._folds.final]), strict=True
        )
        return sum(sizes), lambda: [call() for call in calls]

    def val_fit(self) -> Fit | None:
        return self._folds.fit(self._val_outputs())

    def val_jackknife(self) -> list[float]:
        scores, rows = self._folds.scoring(self._val_outputs()), self._folds.held_out()["val"]
        return jackknife(scores, rows, self.worker.metric)

    def export(self, folder: Path) -> None:
        self._export(folder, self._folds.tuned(self._val_outputs()))

    def finish(
        self, trials: Sequence[SavedTrial], folder: Path, deadline: float | None
    ) -> Evaluation:
        folds, worker, winner = self._folds, self.worker, trials[0]
        self.load_weights(winner.weights)
        simple = start_baselines(folds)
        importance = folds.importance(self._models[-1], folds.tuned(self._val_outputs()))
        if worker.ensemble > 1:
            outputs = [np.load(trial.weights / _VAL_OUTPUTS) for trial in trials]
        else:
            outputs = [self._val_outputs()]
        weights = greedy_weights(folds, outputs, worker)
        val = folds.target.blend([outputs[at] for at in weights], list(weights.values()))

        # The test rows are predicted only now that the members are chosen.
        tests, found, target = {}, Evaluation(), folds.tuned(val)
        homes = _members(folder, {f"trial{trials[at].number}": w for at, w in weights.items()})
        for rank, (at, home) in enumerate(zip(weights, homes, strict=True)):
            late = rank > 0 and deadline is not None and time.time() >= deadline
            refitted = (
                worker.refit and not late and self._refit(trials[at], folds.splits[-1].joined())
            )
            if not refitted and (rank or at):  # Else it is the winner, which is loaded.
                self._open(trials[at])
            tests[at] = folds.test_outputs(self._models)
            if refitted:
                found.refitted.append(trials[at].number)
                if every_row := folds.extra.get(ALL_ROWS):
                    self._refit(trials[at], every_row)
            self._export(home, target)

        models = {"winner": (outputs[0], tests[0])} | simple.result()
        if len(weights) > 1:
            tested = [rows for at in weights if (rows := tests[at]) is not None]
            test = folds.target.blend(tested, list(weights.values())) if tested else None
            members = {trials[at].number: weight for at, weight in weights.items()}
            found.ensemble = Ensemble(members, folds.val_scores(val), folds.test_scores(test, val))
            models = {"ensemble": (val, test)} | models
        found.test = folds.test_scores(tests[0], outputs[0])
        found.baselines = {name: folds.all_scores(*pair) for name, pair in simple.result().items()}
        scorings = {name: folds.scoring(*pair) for name, pair in models.items()}
        found.judgement = judge(scorings, folds.held_out(), folds.by_time)
        found.judgement.leads.pop("winner", None)
        found.fit = (fit := folds.fit(val)) and fit | {"importance": importance}
        self._score_new_entities(winner, outputs[0], found)
        return found

    def _score_new_entities(self, trial: SavedTrial, val: np.ndarray, found: Evaluation) -> None:
        """The export knows every shop, say. So the trial is trained again, without some of them."""
        folds, data = self._folds, self._folds.extra.get(NEW_ENTITIES)
        if data and data.test and self._refit(trial, data):
            test = data.encoder.matrix(self._models[0](data.test))
            found.new_entities = folds.scores(folds.tuned(val), data.test, test)
            scoring = {NEW_ENTITIES: folds.scoring(val, test, data.test)}
            found.judgement.intervals |= judge(scoring, folds.held_out(data.test)).intervals

    def _refit(self, trial: SavedTrial, data: TableData) -> bool:
        """One learner takes the place of the current ones, and trains for the trial's best epochs.

        Returns False if it diverged, and those then stay.
        """
        learner = self.new_learner(self.kind(trial.config), data)
        learner.start(trial.config, trial.seed, trial.epoch)
        losses = [learner.train_epoch(epoch)["loss"] for epoch in range(1, trial.epoch + 1)]
        if finite := bool(np.isfinite(losses[-1])):
            self.learners = [learner]
        return finite

    def _open(self, trial: SavedTrial) -> None:
        self.start(trial.config, trial.seed, trial.epoch)
        self.load_weights(trial.weights)

    def _export(self, folder: Path, target: Target) -> None:
        final = self.learners[self._folds.final]
        homes = _members(folder, {f"fold{fold}": 1 / len(final) for fold in range(len(final))})
        for learner, home in zip(final, homes, strict=True):
            learner.export(home)
            tuned = {"target": target} if target.task == "classification" else {}
            learner.data.encoder.model_copy(update=tuned).save(home)

    @property
    def _models(self) -> list[Model]:
        return [learner.outputs for learner in self.learners]

    def _val_outputs(self) -> np.ndarray:
        if self._val is None:
            self._val = self._folds.val_outputs(self._models)
        return self._val

    def _in(self, folder: Path) -> Iterator[tuple[Learner, Path]]:
        return ((learner, fold_folder(folder, at)) for at, learner in enumerate(self.learners))


class AutoTrainer(TableTrainer):
    """A library is imported by the first trial that needs it."""

    def kind(self, config: Config) -> str:
        return config.get("family", "lightgbm")

    def new_learner(self, kind: str, data: TableData) -> Learner:
        with importing(without=UNUSED_BY_KERAS):
            return pkgutil.resolve_name(_LEARNERS[kind])(self.worker, data)


def _members(folder: Path, weights: Mapping[str, float]) -> list[Path]:
    """Makes a folder for each model of a blend. A model that is alone takes `folder` itself."""
    homes = [folder / name for name in weights] if len(weights) > 1 else [folder]
    for home in homes:
        home.mkdir(parents=True, exist_ok=True)
    if len(weights) > 1:
        (folder / MEMBERS).write_text(json.dumps(weights, indent=2) + "\n")
    return homes
