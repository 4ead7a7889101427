"""A prepared table's folds, and the scores of models on them. One split counts as one fold."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tuneyard.core.family import Fit, Metric, Scores, WorkerContext
from tuneyard.data.metrics import best_threshold, calibration, confusion, merge_sets, residuals
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.table.targets import ClassTarget
from tuneyard.errors import InputError

Model = Callable[[Rows], np.ndarray]
"""Gives a fold's rows their outputs: logits, or standardised numbers."""

_SHUFFLED_ROWS, _FEWEST_ROWS, _MOST_ROWS = 20_000, 200, 2000
"""For `importance`: the rows that are predicted in all, and the range for each column."""
_MOST_COLUMNS = 200


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold{fold}" if fold else folder


class Folds:
    """Validation outputs are one matrix: each fold's rows in turn, or each validation set's."""

    def __init__(self, worker: WorkerContext) -> None:
        first = TableData.read(worker.data)
        others = range(1, first.about["folds"])
        self.splits = [first, *(TableData.read(fold_folder(worker.data, at)) for at in others)]
        self.final = slice(-1 if first.about["by_time"] else 0, None)
        """The folds whose models predict new rows. Of folds by time, only the last is current."""
        self._encoder, self.target = first.encoder, first.encoder.target
        self._finds_threshold = first.about["finds_threshold"]
        self._metric = worker.metric.partition("/")[0].removeprefix("val_")
        self._own = dict(worker.metrics)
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

    def threshold(self, outputs: np.ndarray) -> float | None:
        """The one that goes with these validation outputs."""
        if self._finds_threshold and np.isfinite(outputs).all():
            return best_threshold(self.truth == 1, self.target.natural(outputs)[:, 1], self._metric)
        return getattr(self.target, "threshold", None)

    def val_scores(self, outputs: np.ndarray) -> Scores:
        threshold = self.threshold(outputs)
        sets = self._sets.items()
        scores = merge_sets({n: self._scores(self._val, outputs, threshold, s) for n, s in sets})
        return scores | ({"threshold": threshold or 0.5} if self._finds_threshold else {})

    def val_score(self, outputs: np.ndarray, metric: str) -> float:
        """The loss is asked for most, and takes a fraction of the time of all the scores."""
        if metric == "val_loss" and len(self._sets) == 1:
            return self.target.loss(self.truth, outputs)
        return self.val_scores(outputs)[metric]

    def test_scores(self, outputs: np.ndarray | None, val_outputs: np.ndarray) -> Scores | None:
        if outputs is None or (rows := self.splits[0].test) is None:
            return None
        return self._scores(rows, outputs, self.threshold(val_outputs), slice(None))

    def _scores(self, rows: Rows, outputs: np.ndarray, cut: float | None, part: slice) -> Scores:
        scores = self._encoder.with_threshold(cut).target.scores(rows.targets[part], outputs[part])
        for name, metric in self._own.items():
            scores[name] = self._call(name, metric, rows.array("values")[part], outputs[part])
        return scores

    def _call(self, name: str, metric: Metric, truth: np.ndarray, outputs: np.ndarray) -> float:
        if not np.isfinite(outputs).all():
            return float("nan")
        predicted = self.target.natural(outputs)
        if not isinstance(self.target, ClassTarget):
            truth, predicted = (x[:, 0] if x.shape[1] == 1 else x for x in (truth, predicted))
        try:
            return float(metric(truth.copy(), predicted))
        except Exception as error:
            what = "class indices and probabilities" if truth.dtype.kind == "i" else "numbers"
            raise InputError(
                f'The metric "{name}" raised {error!r}. It gets {what}, of shapes {truth.shape} '
                f"and {predicted.shape}, and must return one number."
            ) from error

    def fit(self, outputs: np.ndarray) -> Fit | None:
        target = self._encoder.with_threshold(self.threshold(outputs)).target
        if not isinstance(target, ClassTarget):
            return residuals(target.natural(self.truth), target.natural(outputs), target.names)
        fit = confusion(self.truth, outputs, target.labels, predicted=target.decide(outputs))
        if fit and len(target.labels) == 2:
            fit["calibration"] = calibration(self.truth == 1, target.natural(outputs)[:, 1])
        return fit

    def importance(self, model: Model) -> list[tuple[str, float]]:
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

            return self.target.loss(sample.targets, encoder.matrix(model(Rows(shuffled))))

        plain = loss(-1)
        rises = [(name, loss(at) - plain) for at, name in enumerate(encoder.features)]
        return sorted(rises, key=lambda named: -named[1])
