"""`Target`, which holds all that depends on the kind of answer, and two kinds: numbers and classes.

`text/targets.py` builds the kinds of a text model on these.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from tuneyard.core.evaluation import Fit
from tuneyard.core.family import NO_PROBABILITIES, Scores
from tuneyard.core.flags import SourceFlags
from tuneyard.data import metrics
from tuneyard.data.decisions import Decision, Tuning, best_factors
from tuneyard.data.drift import Columns
from tuneyard.data.labels import positive_class
from tuneyard.errors import InputError

Weights = np.ndarray | None
"""One for each row, unless they all weigh the same."""

_NEVER = 1e-12


class Answers:
    """The right answers of some rows, as named arrays that are loaded on first use.

    Each array has an entry for each row of a model's outputs. `targets` is what the model learns.
    `units` has one key for answers that are not independent of each other.
    """

    def __init__(self, load: Callable[[str], np.ndarray]) -> None:
        self.array = cache(load)

    @classmethod
    def joined(cls, parts: Collection["Answers"]) -> Self:
        return cls(lambda name: np.concatenate([part.array(name) for part in parts]))

    def take(self, part: slice | np.ndarray) -> Self:
        return type(self)(lambda name: self.array(name)[part])

    @property
    def targets(self) -> np.ndarray:
        return self.array("targets")

    def __len__(self) -> int:
        return len(self.targets)


class Target(BaseModel):
    """What a model predicts, and so how its outputs are scored and turned into predictions.

    `outputs` is a matrix of `n_outputs` columns, with a row for each answer. `truth` is the
    `targets` of those answers. A target never changes: a method that fits one returns a copy.
    """

    task: str
    """As `--task` names it. A model chooses its loss by it."""
    names: list[str]
    """The columns that hold the answers."""

    one_class_per_row: ClassVar[bool] = False
    """Whether rows can be stratified and counted by their class."""
    has_probabilities: ClassVar[bool] = False
    """Whether it is calibrated, and gives its probabilities on request."""

    @property
    def output_names(self) -> Sequence[object]:
        return self.names

    @property
    def n_outputs(self) -> int:
        return len(self.output_names)

    @property
    @abstractmethod
    def metrics(self) -> list[str]:
        """The names that `scores` gives, in order."""

    @abstractmethod
    def configured(self, flags: SourceFlags, truth: np.ndarray) -> Self:
        """As a search with these flags and training rows starts out with it."""

    def tuned(
        self, how: Tuning, outputs: np.ndarray, truth: np.ndarray, weights: Weights = None
    ) -> Self:
        """With the calibration and the threshold that suit these held-out rows."""
        return self

    def scores(self, answers: Answers, outputs: np.ndarray, weights: Weights = None) -> Scores:
        """Every metric. All are NaN for a model that has diverged."""
        if not np.isfinite(outputs).all():
            return dict.fromkeys(self.metrics, float("nan"))
        loss = self.loss(answers.targets, outputs, weights)
        return {"loss": loss} | self._scores(answers, outputs, weights)

    @abstractmethod
    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float: ...

    @abstractmethod
    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        """The metrics beside the loss, of finite outputs."""

    @abstractmethod
    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> Fit | None:
        """The report's picture of how finite outputs meet the truth, if there is one."""

    @abstractmethod
    def profiled(self, values: Any) -> Columns:
        """Some rows' answers as they were read, in the form that profiles take."""

    # A written text has none of the next three.

    def constant(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        """The outputs that the trivial baseline gives every row, from the training rows."""
        raise NotImplementedError

    def blend(self, outputs: Sequence[np.ndarray], weights: Sequence[float] | None) -> np.ndarray:
        """The outputs of an ensemble, from those of its members."""
        raise NotImplementedError

    def natural(self, outputs: np.ndarray) -> np.ndarray:
        """Probabilities, or numbers in their own units."""
        raise NotImplementedError

    def decode(
        self, outputs: np.ndarray, index: pd.Index | None = None, probabilities: bool = False
    ) -> pd.DataFrame:
        """The prediction columns, in original units and labels."""
        if probabilities and not self.has_probabilities:
            raise InputError(NO_PROBABILITIES)
        columns = self._predictions(outputs)
        if probabilities:
            names = [f"probability_{name}" for name in self.output_names]
            columns |= dict(zip(names, self.natural(outputs).T, strict=True))
        return pd.DataFrame(columns, index=index)

    @abstractmethod
    def _predictions(self, outputs: np.ndarray) -> dict[str, Any]: ...


class NumberTargets(Target):
    """One number or several. They are standardised, so that each weighs the same in the loss."""

    task: Literal["regression"] = "regression"
    means: list[float]
    deviations: list[float]
    never_negative: list[bool] | None = None
    """For each target, whether its predictions stop at zero."""

    @property
    def metrics(self) -> list[str]:
        return ["loss", *metrics.number_metrics(self.names)]

    def configured(self, flags: SourceFlags, truth: np.ndarray) -> Self:
        return self if flags.plain_scores else self.floored(truth)

    def floored(self, values: np.ndarray) -> Self:
        """With a floor at zero for each target that these training values never take below it."""
        lowest = np.atleast_1d(values.min(axis=0))
        return self.model_copy(update={"never_negative": (lowest >= 0).tolist()})

    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
        errors = np.maximum(outputs, (self._floors - self.means) / self.deviations) - truth
        return float(np.average(np.square(errors).mean(axis=1), weights=weights))

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        truth = self.unscaled(answers.targets)
        return metrics.number_scores(truth, self.natural(outputs), self.names, weights)

    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> Fit | None:
        return metrics.residuals(self.unscaled(truth), self.natural(outputs), self.names)

    def profiled(self, values: Any) -> Columns:
        columns = np.asarray(values, float).reshape(-1, len(self.names)).T
        return {(name, "number"): one for name, one in zip(self.names, columns, strict=True)}

    def constant(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        return np.average(truth.astype(np.float64), axis=0, weights=weights)

    def blend(self, outputs: Sequence[np.ndarray], weights: Sequence[float] | None) -> np.ndarray:
        return np.average(outputs, axis=0, weights=weights) if outputs[1:] else outputs[0]

    def natural(self, outputs: np.ndarray) -> np.ndarray:
        return np.maximum(self.unscaled(outputs), self._floors)

    def _predictions(self, outputs: np.ndarray) -> dict[str, Any]:
        several = len(self.names) > 1
        columns = [f"prediction_{name}" if several else "prediction" for name in self.names]
        return dict(zip(columns, self.natural(outputs).T, strict=True))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.means) / self.deviations).astype(np.float32)

    def unscaled(self, standardised: np.ndarray) -> np.ndarray:
        return standardised * np.array(self.deviations) + np.array(self.means)

    @property
    def _floors(self) -> np.ndarray:
        return np.where(self.never_negative or False, 0, -np.inf)


class ClassTarget(Target, Decision):
    """One class for each row. The truth is its index in `labels`, and the outputs are logits."""

    task: Literal["classification"] = "classification"
    labels: list[str] | list[bool] | list[int]

    noun: ClassVar[str] = "classes"
    one_class_per_row = True
    has_probabilities = True

    @property
    def output_names(self) -> Sequence[object]:
        return self.labels

    @property
    def is_binary(self) -> bool:
        return self.one_class_per_row and len(self.labels) == 2

    @property
    def metrics(self) -> list[str]:
        ranking = ["auc", "average_precision"] if self.is_binary else []
        return ["loss", "accuracy", "f1", *ranking, "balanced_accuracy"]

    def configured(self, flags: SourceFlags, truth: np.ndarray) -> Self:
        """Uncalibrated. A restored model keeps its threshold, and the class that it is about."""
        threshold = None if flags.threshold == "best" else flags.threshold or self.threshold
        decision = Decision(threshold=threshold)
        if self.threshold and not (flags.threshold or flags.positive):
            decision.positive = self.positive
        elif self.is_binary and not flags.plain_scores:
            decision.positive = positive_class(self.labels, truth, flags)
        return self.model_copy(update=dict(decision))

    def log_prior(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        """The log of each class's share. Half a row for one that is absent keeps it finite."""
        counts = np.bincount(truth, weights, self.n_outputs).clip(0.5)
        return np.log(counts / counts.sum())

    def tuned(
        self, how: Tuning, outputs: np.ndarray, truth: np.ndarray, weights: Weights = None
    ) -> Self:
        if not np.isfinite(outputs).all():
            return self
        tuned = self.model_copy(update={"scale": 1, "offsets": None, "boosts": None})
        if how.prior is not None:
            learnt = 0 * how.prior if how.balanced else how.prior
            tuned.scale, pull = best_factors(outputs - learnt, how.prior, truth, weights)
            tuned.offsets = (pull * how.prior - tuned.scale * learnt).tolist()
            # A fixed threshold says all that there is to say of the decision.
            if how.balanced and (how.finds_threshold or not self.threshold):
                tuned.boosts = (-how.prior).tolist()
        if how.finds_threshold:
            metric = how.metric.partition("/")[0].removeprefix("val_")
            return tuned._with_best_threshold(metric, outputs, truth, weights)
        return tuned

    def _with_best_threshold(
        self, metric: str, outputs: np.ndarray, truth: np.ndarray, weights: Weights
    ) -> Self:
        given = self.natural(outputs)[:, self.positive]
        cut = metrics.best_threshold(truth == self.positive, given, metric, weights)
        return self.model_copy(update={"threshold": cut, "boosts": None})

    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
        logs = metrics.log_softmax(self.calibrated(outputs))[np.arange(len(truth)), truth]
        return float(-np.average(logs, weights=weights))

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        given, predicted = self.natural(outputs), self.decide(outputs)
        return metrics.class_scores(answers.targets, given, predicted, self.positive, weights)

    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> Fit | None:
        fit = metrics.confusion(truth, self.decide(outputs), self.labels)
        if self.is_binary:
            given = self.natural(outputs)[:, self.positive]
            curve = metrics.calibration(truth == self.positive, given)
            fit |= {"calibration": curve, "positive": self.positive}
        return fit

    def profiled(self, values: Any) -> Columns:
        return {(self.names[0], "name"): np.array([*map(str, self.labels)], object)[values]}

    def constant(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        return np.log(np.bincount(truth, weights, self.n_outputs).clip(_NEVER))

    def blend(self, outputs: Sequence[np.ndarray], weights: Sequence[float] | None) -> np.ndarray:
        """The logits of the mean probabilities. It is the blend that is calibrated."""
        mean = np.average([self._shares(each) for each in outputs], axis=0, weights=weights)
        return self.logits_of(mean.clip(1e-300)) if outputs[1:] else outputs[0]

    def natural(self, outputs: np.ndarray) -> np.ndarray:
        return self._shares(self.calibrated(outputs))

    def _shares(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(metrics.log_softmax(logits))

    def logits_of(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(probabilities)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """The predictions, in the form of the truth."""
        if self.threshold is None:
            return self.boosted(outputs).argmax(axis=1)
        above = self._shares(self.boosted(outputs))[:, self.positive] > self.threshold
        return np.where(above, self.positive, 1 - self.positive)

    def _predictions(self, outputs: np.ndarray) -> dict[str, Any]:
        classes = self.decide(outputs)
        confidence = self.natural(outputs)[np.arange(len(classes)), classes]
        return {"prediction": self._typed_labels()[classes], "confidence": confidence}

    def _typed_labels(self) -> Any:
        return pd.Series(self.labels).array


TableTarget = Annotated[NumberTargets | ClassTarget, Field(discriminator="task")]
"""The kinds of target that a table can have, as its encoder stores them."""


def check_class_flags(flags: SourceFlags, column: str, target: Target | None) -> None:
    """Refuses those that do not apply. `target` is None for numbers that have no scale yet."""
    classes = target if isinstance(target, ClassTarget) else None
    are_two = classes and classes.is_binary
    needs = {
        "threshold": ("two classes", are_two or (target and target.task == "multilabel")),
        "positive": ("two classes", are_two),
        "class_weight": ("classes", classes),
    }
    for flag, (needed, is_met) in needs.items():
        if getattr(flags, flag) and not is_met:
            holds = f"has {classes.n_outputs} {classes.noun}" if classes else "is a number"
            raise InputError(
                f'--{flag} needs {needed}, and "{column}" {holds}. Leave the flag out.', flag=flag
            )
