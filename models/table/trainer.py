"""Trains a trial on each fold of a table, and turns the best trials into the exported model."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core import family
from tuneyard.core.doubts import Doubts
from tuneyard.core.evaluation import Costs, Ensemble, Evaluation, Member
from tuneyard.core.family import Config, SavedTrial, Scores, Trainer, WorkerContext
from tuneyard.data.intervals import judge
from tuneyard.data.reference import export_reference
from tuneyard.data.table.baselines import start_baselines
from tuneyard.data.table.encoder import Unusable
from tuneyard.data.table.folds import ALL_ROWS, NEW_ENTITIES, RAW_SAMPLE, Folds, Model, fold_folder
from tuneyard.data.table.rows import TableData
from tuneyard.data.targets import Target
from tuneyard.models.table.ensemble import ensemble_weights
from tuneyard.models.table.learner import DEFAULT_LEARNER, Learner, learner_kinds
from tuneyard.models.table.members import DERIVED_FOLDER, DERIVED_LIST, member_folders
from tuneyard.models.table.predictor import TablePredictor

_VAL_OUTPUTS = "val.npy"


class TableTrainer(Trainer):
    """A trial has a learner for each fold, and all of them take each epoch together."""

    learners: list[Learner]

    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker)
        self._folds = Folds(worker)
        self._by_kind: dict[type[Learner], list[Learner]] = {}
        """Trials of one kind share their learners, and so what those have compiled or binned."""
        self._val: np.ndarray | None = None
        """The current weights' validation outputs, once they are known."""

    def learner_for(self, config: Config) -> type[Learner]:
        """The class of this trial's learners. By default, the trial's `family` says."""
        return learner_kinds()[config.get("family", DEFAULT_LEARNER)].learner_class

    def start(self, config: Config, seed: int, epochs: int) -> None:
        if (new := self.learner_for(config)) not in self._by_kind:
            self._by_kind = {kind: one for kind, one in self._by_kind.items() if kind.compiles}
            self._by_kind[new] = [new(self.worker, split) for split in self._folds.splits]
        self.learners, self._val = self._by_kind[new], None
        for fold, learner in enumerate(self.learners):
            learner.start(config, seed + fold, epochs)

    def train_epoch(self, epoch: int, progress: family.Progress | None = None) -> Scores:
        trained, self._val = [learner.train_epoch(epoch) for learner in self.learners], None
        ended = [one.pop("done", False) for one in trained]
        means = {name: sum(one[name] for one in trained) / len(trained) for name in trained[0]}
        return (
            means
            | ({"done": True} if all(ended) else {})
            | self._folds.val_scores(self._val_outputs())
        )

    def snapshot(self) -> tuple[list[Any], np.ndarray | None]:
        return [learner.snapshot() for learner in self.learners], self._val

    def write_weights(self, snapshot: tuple[list[Any], np.ndarray | None], folder: Path) -> None:
        for (learner, own), weights in zip(self._with_folders(folder), snapshot[0], strict=True):
            own.mkdir(parents=True, exist_ok=True)
            learner.write_weights(weights, own)
        if self.worker.ensemble > 1 and snapshot[1] is not None:
            np.save(folder / _VAL_OUTPUTS, snapshot[1])

    def load_weights(self, folder: Path) -> None:
        self._val = None
        for learner, own in self._with_folders(folder):
            learner.load_weights(own)

    def save(self, folder: Path) -> None:
        for learner, own in self._with_folders(folder):
            own.mkdir(parents=True, exist_ok=True)
            learner.save(own)

    def load(self, folder: Path) -> None:
        self._val = None
        for learner, own in self._with_folders(folder):
            learner.load(own)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        final = self.learners[self._folds.final]
        sizes, calls = zip(*(learner.size_and_call() for learner in final), strict=True)
        return sum(sizes), lambda: [call() for call in calls]

    def val_jackknife(self) -> list[float]:
        return self._folds.val_jackknife(self._val_outputs())

    def export(self, folder: Path) -> None:
        self._export(folder, folder, self._folds.for_new_rows(self._val_outputs()))

    def finish(
        self, trials: Sequence[SavedTrial], folder: Path, deadline: float | None
    ) -> Evaluation:
        folds, worker, winner = self._folds, self.worker, trials[0]
        self.load_weights(winner.weights)
        pending_baselines = start_baselines(folds)
        importance = folds.importance(self._models[-1], folds.tuned(self._val_outputs()))
        if worker.ensemble > 1:
            vals = [np.load(trial.weights / _VAL_OUTPUTS, "r") for trial in trials]
        else:
            vals = [self._val_outputs()]
        weights = ensemble_weights(folds, vals, worker)
        members = {trials[at].number: weight for at, weight in weights.items()}
        val = folds.target.blend([vals[at] for at in weights], list(weights.values()))

        # The test rows are predicted only now that the members are chosen.
        tests = {} if 0 in weights else {0: folds.test_outputs(self._models)}
        refits, target = [], folds.for_new_rows(val)
        homes = member_folders(folder, {f"trial{n}": weight for n, weight in members.items()})
        for rank, (at, home) in enumerate(zip(weights, homes, strict=True)):
            trial, refitted = trials[at], False
            out_of_time = rank > 0 and deadline is not None and time.time() >= deadline
            if worker.refit and not out_of_time:
                refitted = self._refit(trial, folds.splits[-1].joined())
            is_loaded = refitted or (rank == 0 and trial is winner)
            if not is_loaded:
                self.start(trial.config, trial.seed, trial.epoch)
                self.load_weights(trial.weights)
            tests[at] = folds.test_outputs(self._models)
            if refitted:
                refits.append(trial.number)
                if every_row := folds.extra.get(ALL_ROWS):
                    self._refit(trial, every_row)
            self._export(folder, home, target)

        ours, ensemble = {"winner": (vals[0], tests[0])}, None
        if len(members) > 1:
            tested = [rows for at in weights if (rows := tests[at]) is not None]
            test = folds.target.blend(tested, list(weights.values())) if tested else None
            ensemble = Ensemble(
                members=[Member(trial=n, weight=weight) for n, weight in members.items()],
                metrics=folds.val_scores(val),
                test=folds.test_scores(test, val),
            )
            ours = {"ensemble": (val, test)} | ours
        result = folds.evaluate(ours, baselines := pending_baselines.result())
        exported = next(iter(ours.values()))
        export_reference(worker.data, folder, folds, exported, baselines["trivial"])
        result.ensemble, result.refitted = ensemble, refits
        if result.fit:
            result.fit["importance"] = importance
        self._score_new_entities(winner, vals[0], result)
        if (sample := worker.data / RAW_SAMPLE).exists():
            result.costs = _costs(folder, pd.read_pickle(sample))
        return result

    def _score_new_entities(self, trial: SavedTrial, val: np.ndarray, result: Evaluation) -> None:
        """Scores the trial on shops, say, that are new to it, by training it again without them."""
        folds, data = self._folds, self._folds.extra.get(NEW_ENTITIES)
        if data and data.test and self._refit(trial, data):
            test = data.encoder.matrix(self._models[0](data.test))
            result.new_entities = folds.scores(folds.for_new_rows(val), data.test, test)
            scoring = {NEW_ENTITIES: folds.scoring(val, test, data.test)}
            result.intervals |= judge(scoring, folds.held_out(data.test)).intervals

    def _refit(self, trial: SavedTrial, data: TableData) -> bool:
        """Trains the trial afresh on `data`, up to its best epoch, in place of the folds' learners.

        Returns False if it diverged, and those then stay.
        """
        learner = self.learner_for(trial.config)(self.worker, data)
        learner.start(trial.config, trial.seed, trial.epoch)
        losses = [learner.train_epoch(epoch)["loss"] for epoch in range(1, trial.epoch + 1)]
        if finite := bool(np.isfinite(losses[-1])):
            self.learners = [learner]
        return finite

    def _export(self, top: Path, folder: Path, target: Target) -> None:
        """Writes the trial's models into `folder`, and what all trials share into `top`."""
        final = self.learners[self._folds.final]
        homes = member_folders(folder, {f"fold{at}": 1 / len(final) for at in range(len(final))})
        for learner, home in zip(final, homes, strict=True):
            learner.export(home)
            for derived in learner.derived:
                derived.export(top / DERIVED_FOLDER)
            if names := [derived.file.name for derived in learner.derived]:
                (home / DERIVED_LIST).write_text(json.dumps(names))
            tuned = {"target": target} if target.task == "classification" else {}
            learner.data.encoder.model_copy(update=tuned).save(home)

    @property
    def _models(self) -> list[Model]:
        return [learner.outputs for learner in self.learners]

    def _val_outputs(self) -> np.ndarray:
        if self._val is None:
            self._val = self._folds.val_outputs(self._models)
        return self._val

    def _with_folders(self, folder: Path) -> Iterator[tuple[Learner, Path]]:
        return ((learner, fold_folder(folder, at)) for at, learner in enumerate(self.learners))


def _costs(export: Path, raw: pd.DataFrame) -> Costs:
    """Opens the export as a user would, and times it on the sample of raw rows."""
    size = sum(file.stat().st_size for file in export.rglob("*") if file.is_file())
    predictor, began = TablePredictor(export), time.perf_counter()
    predictor.answers(raw, Doubts(), False, Unusable())
    return Costs(size=size, rows=len(raw), seconds=time.perf_counter() - began)
