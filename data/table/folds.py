"""A prepared table's folds, and the scores of models on them. One split counts as one fold."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tuneyard.core.family import Fit, Metric, Scores, WorkerContext
from tuneyard.data.decisions import Tuning
from tuneyard.data.intervals import HeldOut, Scoring, Selection, kept_rows
from tuneyard.data.metrics import calibration, confusion, merge_sets, residuals
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.table.targets import ClassTarget, Target, Weights
from tuneyard.errors import InputError

Model = Callable[[Rows], np.ndarray]
"""Gives a fold's rows their outputs: logits, or standardised numbers."""

ALL_ROWS, NEW_ENTITIES = "all_rows", "new_entities"

_SHUFFLED_ROWS, _FEWEST_ROWS, _MOST_ROWS = 20_000, 200, 2000
"""For `importance`: the rows that are predicted in all, and the range for each column."""
_MOST_COLUMNS = 200


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold{fold}" if fold else folder


class Folds:
    """Validation outputs are one matrix: each fold's rows in turn, or each validation set's."""

    def __init__(self, worker: WorkerContext) -> None:
        first = TableData.read(worker.data)
        about, others = first.about, range(1, first.about["folds"])
        self.splits = [first, *(TableData.read(fold_folder(worker.data, at)) for at in others)]
        self.extra = {name: TableData.read(worker.data / name) for name in about["extra"]}
        """Splits that only the export trains on: `ALL_ROWS` and `NEW_ENTITIES`."""
        self.by_time: bool = about["by_time"]
        self.final = slice(-1 if self.by_time else 0, None)
        """The folds whose models predict new rows. Of folds by time, only the last is current."""
        self._encoder, self.target = first.encoder, first.encoder.target
        prior = None if about["prior"] is None else np.array(about["prior"])
        self._tuning = Tuning(
            prior, bool(about["class_weight"]), about["finds_threshold"], worker.metric
        )
        self._own, self._weighs = dict(worker.metrics), about["weighs_scores"]
        parts = [rows for one in self.splits for rows in one.val.values()]
        self._val = Rows(lambda name: np.concatenate([rows.array(name) for rows in parts]))
        self.truth = self._val.targets
        ends = np.cumsum([len(rows) for rows in first.val.values()])
        self._sets = dict(zip(first.val, map(slice, [0, *ends], [*ends[:-1], None]), strict=True))

    def val_outputs(self, models: Sequence[Model]) -> np.ndarray:
        pairs = zip(models, self.splits, strict=True)
        outputs = [model(rows) for model, split in pairs for rows in split.val.values()]
        return self._encoder.matrix(np.concatenate(outputs))

    def test_outputs(self, models: Sequence[Model]) -> np.ndarray | None:
        """The blend of the final folds' models. A single model is the last fold's."""
        pairs = zip(models[self.final], self.splits[-len(models) :][self.final], strict=True)
        outputs = [self._encoder.matrix(model(one.test)) for model, one in pairs if one.test]
        return self.target.blend(outputs, None) if outputs else None

    def tuned(self, outputs: np.ndarray) -> Target:
        """The target with the calibration and the threshold that suit these validation outputs."""
        if not isinstance(self.target, ClassTarget):
            return self.target
        return self.target.tuned(self._tuning, outputs, self.truth, self._weights(self._val))

    def val_scores(self, outputs: np.ndarray) -> Scores:
        scores = self._val_scores(target := self.tuned(outputs), outputs)
        found = isinstance(target, ClassTarget) and self._tuning.finds_threshold
        return scores | ({"threshold": getattr(target, "threshold", None) or 0.5} if found else {})

    def _val_scores(
        self, target: Target, outputs: np.ndarray, kept: np.ndarray | None = None
    ) -> Scores:
        sets = {name: kept_rows(part, kept) for name, part in self._sets.items()}
        return merge_sets({n: self.scores(target, self._val, outputs, s) for n, s in sets.items()})

    def val_score(self, outputs: np.ndarray, metric: str) -> float:
        """The loss is asked for most, and takes a fraction of the time of all the scores."""
        if metric == "val_loss" and len(self._sets) == 1:
            return self.tuned(outputs).loss(self.truth, outputs, self._weights(self._val))
        return self.val_scores(outputs)[metric]

    def test_scores(self, outputs: np.ndarray | None, val_outputs: np.ndarray) -> Scores | None:
        if outputs is None or (rows := self.splits[0].test) is None:
            return None
        return self.scores(self.tuned(val_outputs), rows, outputs)

    def all_scores(self, val: np.ndarray, test: np.ndarray | None) -> dict[str, Scores]:
        """Under `val` and, if there are test rows, `test`."""
        tested = self.test_scores(test, val)
        return {"val": self.val_scores(val)} | ({"test": tested} if tested else {})

    def held_out(self, test: Rows | None = None) -> dict[str, HeldOut]:
        """`test` takes the place of the search's test rows."""
        parts = {"val": self._val, "test": test or self.splits[0].test}
        has_classes = isinstance(self.target, ClassTarget)
        return {
            name: HeldOut(rows.array("units"), rows.targets if has_classes else None)
            for name, rows in parts.items()
            if rows
        }

    def scoring(
        self, val: np.ndarray, test: np.ndarray | None = None, rows: Rows | None = None
    ) -> Scoring:
        """For a model with these outputs. `rows` take the place of the search's test rows."""
        target, rows = self.tuned(val), rows or self.splits[0].test

        def scores(split: str, kept: np.ndarray) -> Scores:
            if split == "test" and rows and test is not None:
                return self.scores(target, rows, test, kept)
            return self._val_scores(target, val, kept)

        return scores

    def _weights(self, rows: Rows, part: Selection = slice(None)) -> Weights:
        return rows.array("weights")[part] if self._weighs else None

    def scores(
        self, target: Target, rows: Rows, outputs: np.ndarray, part: Selection = slice(None)
    ) -> Scores:
        outputs, weights = outputs[part], self._weights(rows, part)
        scores = target.scores(rows.targets[part], outputs, weights)
        for name, metric in self._own.items():
            truth, predicted = rows.array("values")[part], target.natural(outputs)
            finite = np.isfinite(outputs).all()
            scores[name] = _own_score(name, metric, truth, predicted, weights) if finite else np.nan
        return scores

    def fit(self, outputs: np.ndarray) -> Fit | None:
        target, truth = self.tuned(outputs), self.truth
        if not isinstance(target, ClassTarget):
            return residuals(target.unscaled(truth), target.natural(outputs), target.names)
        fit = confusion(truth, outputs, target.labels, predicted=target.decide(outputs))
        if fit and len(target.labels) == 2:
            given = target.natural(outputs)[:, target.positive]
            curve = calibration(truth == target.positive, given)
            fit |= {"calibration": curve, "positive": target.positive}
        return fit

    def importance(self, model: Model, target: Target) -> list[tuple[str, float]]:
        """By how much the last fold's validation loss rises when each column is shuffled."""
        split, generator = self.splits[-1], np.random.default_rng(0)
        encoder, sets, count = split.encoder, split.val.values(), len(split.encoder.inputs)
        if not 1 < count <= _MOST_COLUMNS:
            return []
        size = np.clip(_SHUFFLED_ROWS // count, _FEWEST_ROWS, _MOST_ROWS)
        chosen = generator.permutation(sum(map(len, sets)))[:size]
        sample = Rows(lambda name: np.concatenate([rows.array(name) for rows in sets])[chosen])

        def loss(feature: int) -> float:
            def shuffled(name: str) -> np.ndarray:
                x = sample.array(name)
                return np.where(encoder.owners(name) == feature, np.roll(x, 1, axis=0), x)

            outputs = encoder.matrix(model(Rows(shuffled)))
            return target.loss(sample.targets, outputs, self._weights(sample))

        plain = loss(-1)
        rises = [(name, loss(at) - plain) for at, name in enumerate(encoder.features)]
        return sorted(rises, key=lambda named: -named[1])


def _own_score(
    name: str, metric: Metric, truth: np.ndarray, predicted: np.ndarray, weights: Weights
) -> float:
    """A user's metric gets the weights as scikit-learn's do."""
    if truth.ndim > 1:
        truth, predicted = (x[:, 0] if x.shape[1] == 1 else x for x in (truth, predicted))
    weighed = weights is not None and "sample_weight" in inspect.signature(metric).parameters
    try:
        return float(
            metric(truth.copy(), predicted, **{"sample_weight": weights} if weighed else {})
        )
    except Exception as error:
        what = "class indices and probabilities" if truth.dtype.kind == "i" else "numbers"
        raise InputError(
            f'The metric "{name}" raised {error!r}. It gets {what}, of shapes {truth.shape} '
            f"and {predicted.shape}, and must return one number."
        ) from error
