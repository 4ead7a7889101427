"""Scores a model's logits, and turns them into probabilities and decisions."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.family import Fit, Scores
from tuneyard.data import metrics
from tuneyard.data.decisions import Tuning
from tuneyard.data.intervals import HeldOut, Scoring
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
        """The task with the calibration and the threshold that suit these logits."""
        task, training, known = self.task, self.training, self.parts.train.targets.values
        if task.kind not in ("classes", "multilabel"):
            return task
        prior = log_prior(task, known) if training.calibrates else None
        if prior is not None and not (training.balanced or task.is_multilabel):
            prior *= 0  # A temperature alone, which a head with no bias can hold too.
        how = Tuning(prior, training.balanced, training.finds_threshold, self.metric)
        truth, pooled = self._pooled(logits)
        return task.tuned(how, pooled, truth)

    def val(self, logits: BySet) -> Scores:
        task = self.tuned(logits)
        sets = {name: self.score(task, part, logits[name]) for name, part in self.parts.val.items()}
        found = {"threshold": task.threshold or 0.5} if self.training.finds_threshold else {}
        return metrics.merge_sets(sets) | found

    def score(
        self, task: Task, part: Part, logits: np.ndarray, kept: np.ndarray | None = None
    ) -> Scores:
        """`kept` is a mask over the rows. If it keeps none, all count."""
        targets = part.targets
        if kept is not None and kept.any():
            targets, answers = targets.take(kept)
            logits = logits[answers]
        return score(task, targets, logits, target_scale(task, self.parts.train.targets))

    def all_scores(self, val: BySet, test: np.ndarray | None) -> dict[str, Scores]:
        """Under `val` and, if there are test rows, `test`."""
        found = {"val": self.val(val)}
        if self.parts.test and test is not None:
            found["test"] = self.score(self.tuned(val), self.parts.test, test)
        return found

    def held_out(self) -> dict[str, HeldOut]:
        def joined(parts: list[Part]) -> HeldOut:
            classes = np.concatenate([part.targets.values for part in parts])
            units = np.concatenate([part.units for part in parts])
            return HeldOut(units, classes if self.task.kind == "classes" else None)

        test = {"test": joined([self.parts.test])} if self.parts.test else {}
        return {"val": joined([*self.parts.val.values()])} | test

    def scoring(self, val: BySet, test: np.ndarray | None = None) -> Scoring:
        """For a model with these logits."""
        task, sets = self.tuned(val), self.parts.val
        ends = np.cumsum([len(part.units) for part in sets.values()])

        def scores(split: str, kept: np.ndarray) -> Scores:
            if split == "test" and self.parts.test and test is not None:
                return self.score(task, self.parts.test, test, kept)
            masks = zip(sets, np.split(kept, ends[:-1]), strict=True)
            return metrics.merge_sets({n: self.score(task, sets[n], val[n], m) for n, m in masks})

        return scores

    def fit(self, logits: BySet) -> Fit | None:
        task, (truth, pooled) = self.tuned(logits), self._pooled(logits)
        if task.kind == "multilabel":
            return None
        if task.kind == "number":
            return metrics.residuals(truth, task.numbers(pooled), [task.label])
        unit = "words" if task.kind == "tags" else "rows"
        return metrics.confusion(truth, pooled, task.labels, unit, task.decide(pooled))


def score(task: Task, targets: Targets, logits: np.ndarray, scale: float) -> Scores:
    """`scale` is the spread of the training targets, by which a number's loss is standardised."""
    if not np.isfinite(logits).all():
        return dict.fromkeys(score_names(task.kind, len(task.labels)), math.nan)
    truth, logits = targets.values, logits.astype(np.float64)
    if task.kind == "number":
        predicted = task.numbers(logits)
        return {
            "loss": float(np.mean(((predicted - truth) / scale) ** 2)),
            **metrics.number_scores(truth, predicted, [task.label]),
            "pearson": _correlation(truth, predicted),
            "spearman": _correlation(_ranks(truth), _ranks(predicted)),
        }
    predicted, logits = task.decide(logits), task.calibrated(logits)
    if task.kind == "multilabel":
        loss = {"loss": float(np.logaddexp(0, np.where(truth, -logits, logits)).mean())}
        return loss | metrics.label_scores(truth == 1, predicted)
    logs = log_softmax(logits)
    loss = {"loss": float(-logs[np.arange(len(truth)), truth].mean())}
    if task.kind == "classes":
        return loss | metrics.class_scores(truth, np.exp(logs), predicted, task.positive)
    accuracy = float((predicted == truth).mean())
    return loss | {"accuracy": accuracy, "f1": _entity_f1(task.labels, targets, predicted)}


def log_prior(task: Task, known: np.ndarray) -> np.ndarray:
    """The logs of the classes' shares, or of the labels' odds."""
    # Half a row for a label that training lacks keeps the loss finite.
    if task.is_multilabel:
        return np.log(known.sum(axis=0).clip(0.5) / (1 - known).sum(axis=0).clip(0.5))
    return np.log(np.bincount(known, minlength=len(task.labels)).clip(0.5) / len(known))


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
    """seqeval's, from its own rules. Its loop over the words is too slow for an interval."""
    kinds, begins, ends = _entity_rules(tuple(labels))
    breaks, outside = np.cumsum([0, *targets.sentence_lengths]), len(labels)

    def entities(numbers: np.ndarray) -> set[tuple[int, int, int]]:
        tags = np.insert(numbers, breaks, outside)
        pairs = tags[:-1], tags[1:]
        first, last = np.flatnonzero(begins[pairs]) + 1, np.flatnonzero(ends[pairs])
        starts = np.append(0, first)[first.searchsorted(last, "right")]
        return set(zip(kinds[tags[last]].tolist(), starts.tolist(), last.tolist(), strict=True))

    truth, guess = entities(targets.values), entities(predicted)
    return 2 * len(truth & guess) / (len(truth) + len(guess) or 1)


@cache
def _entity_rules(labels: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    """Each tag's kind of entity, and between which tags one begins or ends. An O is added last."""
    from seqeval.metrics.sequence_labeling import end_of_chunk, start_of_chunk

    tags = [(tag[0], tag[2:] or "_") for tag in [*_as_entities(list(labels)), "O"]]
    rules = (
        np.array([[rule(a, b, one, other) for b, other in tags] for a, one in tags])
        for rule in (start_of_chunk, end_of_chunk)
    )
    return np.unique([kind for _, kind in tags], return_inverse=True)[1], *rules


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
