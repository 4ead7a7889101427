"""Scores a model's outputs on the held-out rows, for tables and text, trials and baselines."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from tuneyard.core.evaluation import Evaluation, Fit
from tuneyard.core.family import Metric, Scores
from tuneyard.data.decisions import Decision, Tuning
from tuneyard.data.intervals import HeldOut, Scoring, judge
from tuneyard.data.metrics import merge_sets
from tuneyard.data.targets import Answers, Target, Weights
from tuneyard.errors import InputError

Outputs = tuple[np.ndarray, np.ndarray | None]
"""A model's outputs on the validation rows, and on the test rows if there are any."""
AnyTarget = TypeVar("AnyTarget", bound=Target)


def epoch_metrics(target: Target, val_sets: Iterable[str], finds_threshold: bool) -> list[str]:
    """The names that an epoch reports, of the training and the validation rows."""
    validated = merge_sets(dict.fromkeys(val_sets, dict.fromkeys(target.metrics, 0.0)))
    trained = ["loss", "mean_accuracy"] if target.task == "classification" else ["loss"]
    return [*trained, *validated, *(["threshold"] if finds_threshold else [])]


class Scorer(Generic[AnyTarget]):
    """A search's validation and test rows. Validation outputs are one matrix: each set's in turn.

    A model is calibrated, and its threshold chosen, on its validation outputs alone.
    """

    def __init__(
        self,
        target: AnyTarget,
        tuning: Tuning,
        val: Mapping[str, Answers],
        test: Answers | None,
        by_time: bool,
        weighs: bool = False,
        own_metrics: Iterable[tuple[str, Metric]] = (),
    ) -> None:
        """If it `weighs`, the answers have `weights`. The user's own metrics get their `values`."""
        self.target, self.by_time = target, by_time
        self._tuning, self._weighs, self._own = tuning, weighs, dict(own_metrics)
        self._val, self._test = Answers.joined(val.values()), test
        self.truth = self._val.targets
        ends = np.cumsum([len(rows) for rows in val.values()])
        self._sets = dict(zip(val, map(slice, [0, *ends], ends), strict=True))

    def tuned(self, outputs: np.ndarray) -> AnyTarget:
        """The target with the calibration and the threshold that suit these validation outputs."""
        return self.target.tuned(self._tuning, outputs, self.truth, self._weights(self._val))

    def for_new_rows(self, outputs: np.ndarray) -> AnyTarget:
        """As `tuned`, for the export and for test rows.

        Rows whose class was new to the model that scored them would teach a large boost for that
        class. A later model knows the class, and with that boost would predict it for every row.
        """
        if (known := self._known_classes()).all():
            return self.tuned(outputs)
        rows = self._val.take(known)
        tuned = partial(self.target.tuned, self._tuning, outputs[known], rows.targets)
        return tuned(self._weights(rows)) if len(np.unique(rows.targets)) > 1 else self.target

    def _known_classes(self) -> np.ndarray:
        """Whether each validation row's class was among the training rows before it."""
        return np.ones(len(self.truth), bool)

    def error_growth(self, val: np.ndarray, test: np.ndarray | None) -> np.ndarray:
        """For each number: by what factor its mean error has grown from validation to test rows."""
        if test is None or self._test is None:
            return np.ones(val.shape[1])
        pairs = (val, self.truth), (test, self._test.targets)
        before, after = (np.abs(x - truth.reshape(x.shape)).mean(axis=0) for x, truth in pairs)
        return np.fmax(after / before.clip(1e-12), 1)

    def val_scores(self, outputs: np.ndarray) -> Scores:
        scores = self._val_scores(target := self.tuned(outputs), outputs)
        if self._tuning.finds_threshold and isinstance(target, Decision):
            scores["threshold"] = target.threshold or 0.5
        return scores

    def val_score(self, outputs: np.ndarray, metric: str) -> float:
        """One of `val_scores`. The loss is asked for most, and takes a fraction of their time."""
        if metric == "val_loss" and len(self._sets) == 1:
            return self.tuned(outputs).loss(self.truth, outputs, self._weights(self._val))
        return self.val_scores(outputs)[metric]

    def val_weights(self) -> np.ndarray:
        """Those of the validation rows, with a mean of 1."""
        weights = self._weights(self._val)
        return np.ones(len(self.truth)) if weights is None else weights / weights.mean()

    def test_scores(self, outputs: np.ndarray | None, val_outputs: np.ndarray) -> Scores | None:
        if outputs is None or self._test is None:
            return None
        return self.scores(self.for_new_rows(val_outputs), self._test, outputs)

    def all_scores(self, val: np.ndarray, test: np.ndarray | None) -> dict[str, Scores]:
        """Under `val` and, if there are test rows, `test`."""
        tested = self.test_scores(test, val)
        return {"val": self.val_scores(val)} | ({"test": tested} if tested else {})

    def fit(self, outputs: np.ndarray) -> Fit | None:
        return self.tuned(outputs).fit(self.truth, outputs) if np.isfinite(outputs).all() else None

    def val_jackknife(self, outputs: np.ndarray) -> list[float]:
        """The ranked metric, with each block of rows left out in turn. Empty if that fails."""
        target, masks = self.tuned(outputs), self.held_out()["val"].jackknife()
        with suppress(InputError, KeyError):
            return [self._val_scores(target, outputs, kept)[self._tuning.metric] for kept in masks]
        return []

    def evaluate(self, ours: Mapping[str, Outputs], baselines: Mapping[str, Outputs]) -> Evaluation:
        """Judges the export, which is the first of `ours`. One of them is named `winner`."""
        scorings = {name: self.scoring(*pair) for name, pair in {**ours, **baselines}.items()}
        found = judge(scorings, self.held_out(), self.by_time)
        found.leads.pop("winner", None)
        (exported, _), (val, test) = next(iter(ours.values())), ours["winner"]
        found.test, found.fit = self.test_scores(test, val), self.fit(exported)
        found.baselines = {name: dict(self.all_scores(*pair)) for name, pair in baselines.items()}
        return found

    def held_out(self, test: Answers | None = None) -> dict[str, HeldOut]:
        """The rows as `judge` takes them. `test` takes the place of the search's test rows."""
        parts = {"val": self._val, "test": test or self._test}
        has_classes = self.target.one_class_per_row
        return {
            name: HeldOut(rows.array("units"), rows.targets if has_classes else None)
            for name, rows in parts.items()
            if rows
        }

    def scoring(
        self, val: np.ndarray, test: np.ndarray | None = None, rows: Answers | None = None
    ) -> Scoring:
        """A model as `judge` takes it. `rows` take the place of the search's test rows."""
        target, later, rows = self.tuned(val), self.for_new_rows(val), rows or self._test

        def scores(split: str, kept: np.ndarray) -> Scores:
            if split == "test" and rows and test is not None:
                return self.scores(later, rows.take(kept), test[kept])
            return self._val_scores(target, val, kept)

        return scores

    def scores(self, target: Target, rows: Answers, outputs: np.ndarray) -> Scores:
        return scores_of(target, rows, outputs, self._weights(rows), self._own)

    def _val_scores(
        self, target: Target, outputs: np.ndarray, kept: np.ndarray | None = None
    ) -> Scores:
        """`kept` is a mask over the rows of all the sets. It never leaves a set empty."""
        scores = {}
        for name, part in self._sets.items():
            at: slice | np.ndarray = part
            if kept is not None and kept[part].any():
                at = part.start + np.flatnonzero(kept[part])
            scores[name] = self.scores(target, self._val.take(at), outputs[at])
        return merge_sets(scores)

    def _weights(self, rows: Answers) -> Weights:
        return rows.array("weights") if self._weighs else None


def scores_of(
    target: Target, rows: Answers, outputs: np.ndarray, weights: Weights, own: Mapping[str, Metric]
) -> Scores:
    """The target's metrics and the user's own, on any rows."""
    scores = target.scores(rows, outputs, weights)
    for name, metric in own.items():
        truth, predicted = rows.array("values"), target.natural(outputs)
        finite = np.isfinite(outputs).all()
        scores[name] = _own_score(name, metric, truth, predicted, weights) if finite else np.nan
    return scores


def _own_score(
    name: str, metric: Metric, truth: np.ndarray, predicted: np.ndarray, weights: Weights
) -> float:
    """A user's metric gets the weights as scikit-learn's do."""
    if truth.ndim > 1:
        truth, predicted = (x[:, 0] if x.shape[1] == 1 else x for x in (truth, predicted))
    weighed = weights is not None and "sample_weight" in inspect.signature(metric).parameters
    options = {"sample_weight": weights} if weighed else {}
    try:
        return float(metric(truth.copy(), predicted, **options))
    except Exception as error:
        what = "class indices and probabilities" if truth.dtype.kind == "i" else "numbers"
        raise InputError(
            f'The metric "{name}" raised {error!r}. It gets {what}, of shapes {truth.shape} '
            f"and {predicted.shape}, and must return one number."
        ) from error
