"""Scores a model's logits, and the baseline that reads nothing."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.family import Scores
from tuneyard.data import metrics
from tuneyard.data.metrics import log_softmax, merge_sets
from tuneyard.data.text.task import Kind, Part, Parts, Targets, Task

RANKED = {"classes": "val_accuracy", "number": "val_pearson", "tags": "val_f1"}
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)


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
    logs = log_softmax(logits)
    loss = {"loss": float(-logs[np.arange(len(truth)), truth].mean())}
    if task.kind == "classes":
        return loss | metrics.class_scores(truth, np.exp(logs))
    predicted = logits.argmax(axis=1)
    accuracy = float((predicted == truth).mean())
    return loss | {"accuracy": accuracy, "f1": _entity_f1(task.labels, targets, predicted)}


def target_scale(task: Task, train: Targets) -> float:
    return float(train.values.std()) if task.kind == "number" else 1.0


def metric_names(task: Task, val_sets: list[str]) -> list[str]:
    """Every name that an epoch reports."""
    by_set = dict.fromkeys(val_sets, dict.fromkeys(score_names(task.kind, len(task.labels)), 0.0))
    return ["loss", *(["mean_accuracy"] if task.labels else []), *metrics.merge_sets(by_set)]


def score_names(kind: Kind, classes: int) -> list[str]:
    """The scores of one set of rows."""
    if kind == "number":
        return ["loss", *metrics.number_metrics(["one target"]), "pearson", "spearman"]
    if kind == "tags":
        return ["loss", "accuracy", "f1"]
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


def baselines(folder: Path) -> dict[str, dict[str, Scores]]:
    """The scores of always answering with the training rows' mean, or their label shares."""
    task, parts = Task.read(folder), Parts.read(folder)
    known = parts.train.targets.values
    if task.kind == "number":
        answer = np.array([known.mean()])
    else:
        # Half a row for a label that training lacks keeps the loss finite.
        answer = np.log(np.bincount(known, minlength=len(task.labels)).clip(0.5))

    def scores(part: Part) -> Scores:
        logits = np.tile(answer, (len(part.targets.values), 1))
        return score(task, part.targets, logits, target_scale(task, parts.train.targets))

    trivial = {"val": merge_sets({name: scores(part) for name, part in parts.val.items()})}
    return {"trivial": trivial | ({"test": scores(parts.test)} if parts.test else {})}
