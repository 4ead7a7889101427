"""Scores a model's logits, and turns them into probabilities and decisions."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.family import Fit, Scores
from tuneyard.data import metrics
from tuneyard.data.metrics import log_softmax
from tuneyard.data.text.task import Kind, Part, Parts, Targets, Task, Training

RANKED = {
    "classes": "val_accuracy",
    "number": "val_pearson",
    "tags": "val_f1",
    "multilabel": "val_micro_f1",
}
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
BySet = Mapping[str, np.ndarray]
"""The logits of each validation set."""


def probabilities(task: Task, logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    return np.exp(-np.logaddexp(0, -logits) if task.kind == "multilabel" else log_softmax(logits))


def decide(task: Task, logits: np.ndarray) -> np.ndarray:
    """Each row's class, or for several labels a boolean for each."""
    if task.threshold is None:
        return logits.argmax(axis=1)
    above = probabilities(task, logits) > task.threshold
    return above if task.kind == "multilabel" else above[:, 1].astype(np.intp)


@dataclass(frozen=True)
class Scorer:
    """Scores trials and baselines alike on one prepared folder."""

    task: Task
    training: Training
    parts: Parts
    metric: str
    """The ranked one, which a threshold is chosen for."""

    @classmethod
    def read(cls, folder: Path, metric: str) -> "Scorer":
        return cls(Task.read(folder), Training.read(folder), Parts.read(folder), metric)

    def _pooled(self, logits: BySet) -> tuple[np.ndarray, np.ndarray]:
        truth = [part.targets.values for part in self.parts.val.values()]
        return np.concatenate(truth), np.concatenate([*logits.values()])

    def tuned(self, logits: BySet) -> Task:
        """The task with the threshold that goes with these logits."""
        truth, pooled = self._pooled(logits)
        if not (self.training.finds_threshold and np.isfinite(pooled).all()):
            return self.task
        given = probabilities(self.task, pooled)
        if self.task.kind == "multilabel":
            given, metric = given.ravel(), "micro_f1"
        else:
            given, metric = given[:, 1], self.metric.partition("/")[0].removeprefix("val_")
        cut = metrics.best_threshold(truth.ravel() == 1, given, metric)
        return replace(self.task, threshold=cut)

    def val(self, logits: BySet) -> Scores:
        task = self.tuned(logits)
        sets = {name: self.score(task, part, logits[name]) for name, part in self.parts.val.items()}
        found = {"threshold": task.threshold or 0.5} if self.training.finds_threshold else {}
        return metrics.merge_sets(sets) | found

    def score(self, task: Task, part: Part, logits: np.ndarray) -> Scores:
        return score(task, part.targets, logits, target_scale(task, self.parts.train.targets))

    def fit(self, logits: BySet) -> Fit | None:
        task, (truth, pooled) = self.tuned(logits), self._pooled(logits)
        if task.kind == "multilabel":
            return None
        if task.kind == "number":
            return metrics.residuals(truth, pooled, [task.label])
        unit = "words" if task.kind == "tags" else "rows"
        return metrics.confusion(truth, pooled, task.labels, unit, decide(task, pooled))


def score(task: Task, targets: Targets, logits: np.ndarray, scale: float) -> Scores:
    """`scale` is the spread of the training targets, by which a number's loss is standardised."""
    if not np.isfinite(logits).all():
        return dict.fromkeys(score_names(task.kind, len(task.labels)), math.nan)
    truth, logits = targets.values, logits.astype(np.float64)
    if task.kind == "number":
        predicted = logits[:, 0]
        return {
            "loss": float(np.mean(((predicted - truth) / scale) ** 2)),
            **metrics.number_scores(truth, predicted, [task.label]),
            "pearson": _correlation(truth, predicted),
            "spearman": _correlation(_ranks(truth), _ranks(predicted)),
        }
    predicted = decide(task, logits)
    if task.kind == "multilabel":
        loss = {"loss": float(np.logaddexp(0, np.where(truth, -logits, logits)).mean())}
        return loss | metrics.label_scores(truth == 1, predicted)
    logs = log_softmax(logits)
    loss = {"loss": float(-logs[np.arange(len(truth)), truth].mean())}
    if task.kind == "classes":
        return loss | metrics.class_scores(truth, np.exp(logs), predicted)
    accuracy = float((predicted == truth).mean())
    return loss | {"accuracy": accuracy, "f1": _entity_f1(task.labels, targets, predicted)}


def target_scale(task: Task, train: Targets) -> float:
    return float(train.values.std()) if task.kind == "number" else 1.0


def metric_names(task: Task, training: Training) -> list[str]:
    """Every name that an epoch reports."""
    one = dict.fromkeys(score_names(task.kind, len(task.labels)), 0.0)
    return [
        "loss",
        *["mean_accuracy"] * (task.kind in ("classes", "tags")),
        *metrics.merge_sets(dict.fromkeys(training.val_sets, one)),
        *["threshold"] * training.finds_threshold,
        *["parameters", "rows_per_second"] * (len(training.bases) > 1),
    ]


def score_names(kind: Kind, classes: int) -> list[str]:
    """The scores of one set of rows."""
    if kind == "number":
        return ["loss", *metrics.number_metrics(["one target"]), "pearson", "spearman"]
    if kind == "tags":
        return ["loss", "accuracy", "f1"]
    if kind == "multilabel":
        return ["loss", "micro_f1", "macro_f1", "accuracy"]
    return ["loss", *metrics.class_metrics(classes)]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 for a constant: NaN would make a dull model look like a diverged one."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    return pd.Series(values).rank().to_numpy()


def _entity_f1(labels: list[str], targets: Targets, predicted: np.ndarray) -> float:
    from seqeval.metrics import f1_score

    names = np.array(_as_entities(labels), dtype=object)
    ends = np.cumsum(targets.sentence_lengths)[:-1]
    truth, guess = (
        [sentence.tolist() for sentence in np.split(names[numbers], ends)]
        for numbers in (targets.values, predicted)
    )
    return float(f1_score(truth, guess, zero_division=0))


def _as_entities(labels: list[str]) -> list[str]:
    """Every tag in a scheme that seqeval reads.

    Beside O, a run of one bare tag such as PER is an entity. With no O, as in parts of speech,
    each word is one.
    """
    outside = {"O", "o", "0"} if any(map(_PREFIXED.fullmatch, labels)) else {"O"}
    has_outside = not outside.isdisjoint(labels)
    renamed = {"L": "E", "U": "S", "M": "I"}  # From BILOU and BMES.

    def entity(tag: str) -> str:
        if tag in outside:
            return "O"
        if prefixed := _PREFIXED.fullmatch(tag):
            return f"{renamed.get(prefixed[1].upper(), prefixed[1].upper())}-{prefixed[2]}"
        if has_outside:
            return tag if tag in ("B", "I") else f"I-{tag}"
        return f"S-{tag}"

    return [entity(tag) for tag in labels]
