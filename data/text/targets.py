"""The kinds of answer that a text model learns: a class, a number, several labels, or tags."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from tuneyard.core.evaluation import Fit
from tuneyard.core.family import Scores
from tuneyard.data import metrics
from tuneyard.data.decisions import Decision
from tuneyard.data.drift import Columns
from tuneyard.data.names import are_integers, listed
from tuneyard.data.targets import Answers, ClassTarget, NumberTargets, Target, Weights

_SHOWN_LABELS = 8
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)


class TextTarget(Target):
    """What a text search needs to know of a target besides: how it is read and fine-tuned.

    `cells` is a label column that `read_examples` has cleaned.
    """

    spread: float = 1
    """How widely the training answers lie, in the unit of the outputs."""

    ranked: ClassVar[str]
    """The metric that is ranked by default."""
    per_word: ClassVar[bool] = False
    """Whether each word has an answer, and not each row."""
    writes: ClassVar[bool] = False
    """Whether the answer is a text that the model writes."""
    are_chats: ClassVar[bool] = False
    baselines: ClassVar[list[str]] = ["trivial", "TF-IDF", "frozen model"]
    rate_factor: ClassVar[float] = 1
    """Its learning rate, as a multiple of the one that suits the pretrained model for classes."""
    bears_dropout: ClassVar[bool] = True
    default_threshold: ClassVar[Literal["best"] | None] = None

    @abstractmethod
    def encode(self, cells: pd.Series) -> np.ndarray:
        """The truth."""

    def answers(self, cells: pd.Series, units: np.ndarray) -> dict[str, Any]:
        """The arrays of `Answers`, for rows with these units."""
        return {"targets": self.encode(cells), "units": units}

    def by_row(self, cells: pd.Series) -> np.ndarray:
        """A class index for each row, or a row of numbers, as `--split auto` looks at them."""
        return self.encode(cells)

    def scaled_to(self, truth: np.ndarray) -> Self:
        """With the `spread` of these training rows."""
        return self

    def stored(self) -> dict[str, Any]:
        """The fields of a `Task` that keep what `configured` and `tuned` have set."""
        return self.model_dump(include=set(Decision.model_fields), exclude_defaults=True)

    @abstractmethod
    def describe(self, truth: np.ndarray, guessed: bool) -> str:
        """A line of the summary. If the kind was `guessed`, it may name another."""

    def warnings(self, train: np.ndarray, val: Mapping[str, np.ndarray]) -> list[str]:
        """On the truth of the training rows and of each validation set."""
        return []


class Number(NumberTargets, TextTarget):
    """The head answers in the number's own unit, so only the loss is standardised."""

    means: list[float] = [0]
    deviations: list[float] = [1]

    ranked = "val_pearson"
    rate_factor = 0.5  # It overshoots at rates that classes bear.
    bears_dropout = False  # Outputs learnt under dropout shift when it is taken away.

    @property
    def metrics(self) -> list[str]:
        return [*super().metrics, "pearson", "spearman"]

    def encode(self, cells: pd.Series) -> np.ndarray:
        return cells.to_numpy()

    def by_row(self, cells: pd.Series) -> np.ndarray:
        return self.encode(cells)[:, None]

    def scaled_to(self, truth: np.ndarray) -> Self:
        return self.model_copy(update={"spread": float(truth.std())})

    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
        return float(np.mean(((self.natural(outputs)[:, 0] - truth) / self.spread) ** 2))

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        """A constant correlates at 0: NaN would make a dull model look like a diverged one."""
        scores = super()._scores(answers, outputs, weights)
        pair = answers.targets, self.natural(outputs)[:, 0]
        if not np.ptp(pair, axis=1).all():
            return scores | {"pearson": 0.0, "spearman": 0.0}
        scores["pearson"] = float(np.corrcoef(*pair)[0, 1])
        scores["spearman"] = float(np.corrcoef(*(pd.Series(one).rank() for one in pair))[0, 1])
        return scores

    def stored(self) -> dict[str, Any]:
        return {"never_negative": self.never_negative == [True]}

    def describe(self, truth: np.ndarray, guessed: bool) -> str:
        other = " (--task classification would make them classes)"
        hint = other if guessed and not (truth % 1).any() else ""
        return f"Numbers from {truth.min():g} to {truth.max():g}{hint}."


class Classes(ClassTarget, TextTarget):
    """One class for each text. Several labels and tags build on it."""

    labels: list[str]

    ranked = "val_accuracy"

    def encode(self, cells: Iterable[Any]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return np.array([numbers[label] for label in cells], np.int64)

    def counts(self, truth: np.ndarray) -> np.ndarray:
        """How often each label occurs."""
        return np.bincount(truth, minlength=self.n_outputs)

    def log_prior(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        return np.log(self.counts(truth).clip(0.5) / len(truth))

    def constant(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        return self.log_prior(truth)

    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> Fit | None:
        unit = "words" if self.per_word else "rows"
        return metrics.confusion(truth, self.decide(outputs), self.labels, unit)

    def profiled(self, values: Any) -> Columns:
        return {(self.names[0], "name" if self.one_class_per_row else "labels"): list(values)}

    def _typed_labels(self) -> np.ndarray:
        """The labels as predictions: integers or booleans if that is what they all spell."""
        if are_integers(self.labels):
            return np.array([int(label) for label in self.labels])
        if set(self.labels) == {"True", "False"}:
            return np.array([label == "True" for label in self.labels])
        return np.array(self.labels, dtype=object)

    def describe(self, truth: np.ndarray, guessed: bool) -> str:
        numeric = guessed and all(map(str.isdigit, self.labels))
        hint = " (--task regression would make them numbers)" if numeric else ""
        if self.is_binary:
            hint = f"; {self.labels[self.positive]} is positive"
        return f"{self.n_outputs} {self.noun}: {listed(self.labels, _SHOWN_LABELS)}{hint}."

    def warnings(self, train: np.ndarray, val: Mapping[str, np.ndarray]) -> list[str]:
        def names(mask: np.ndarray) -> str:
            return listed([self.labels[at] for at in np.flatnonzero(mask)], _SHOWN_LABELS)

        trained, warnings = self.counts(train) > 0, []
        if not trained.all():
            warnings.append(f"No training row has these labels: {names(~trained)}.")
        for name, truth in val.items():
            if (lacking := trained & (self.counts(truth) == 0)).any():
                which = f"of {name} " if len(val) > 1 else ""
                warnings.append(
                    f"No validation row {which}has these labels, so trials are ranked without "
                    f"them: {names(lacking)}."
                )
        if self.one_class_per_row and np.median(self.counts(train)) < 2:
            warnings.append(f'Most labels in "{self.names[0]}" occur only once. Check --label.')
        return warnings


class SeveralLabels(Classes):
    """The truth is a row of 0s and 1s. Each label is a choice of its own between no and yes."""

    task: Literal["multilabel"] = "multilabel"  # type: ignore[assignment]

    noun = "labels"
    ranked = "val_micro_f1"
    one_class_per_row = False
    default_threshold = "best"  # Even if it is restored: a threshold suits only its own weights.

    @property
    def metrics(self) -> list[str]:
        return ["loss", "micro_f1", "macro_f1", "accuracy"]

    def encode(self, cells: pd.Series) -> np.ndarray:
        matrix = np.zeros((len(cells), self.n_outputs), np.int8)
        matrix[_row_numbers(cells), super().encode(chain(*cells))] = 1
        return matrix

    def counts(self, truth: np.ndarray) -> np.ndarray:
        return truth.sum(axis=0)

    def log_prior(self, truth: np.ndarray, weights: Weights = None) -> np.ndarray:
        """The log of each label's odds."""
        return np.log(self.counts(truth).clip(0.5) / self.counts(1 - truth).clip(0.5))

    def _with_best_threshold(
        self, metric: str, outputs: np.ndarray, truth: np.ndarray, weights: Weights
    ) -> Self:
        given = self._shares(self.boosted(outputs))
        cut = metrics.best_threshold(truth.ravel() == 1, given.ravel(), "micro_f1")
        return self.model_copy(update={"threshold": cut})

    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
        logits = self.calibrated(outputs)
        return float(np.logaddexp(0, np.where(truth, -logits, logits)).mean())

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        """The macro mean is over the labels that are present or predicted."""
        truth, predicted = answers.targets == 1, self.decide(outputs)
        hits, uses = (truth & predicted).sum(axis=0), truth.sum(axis=0) + predicted.sum(axis=0)
        used = uses > 0
        return {
            "micro_f1": float(2 * hits.sum() / max(uses.sum(), 1)),
            "macro_f1": float((2 * hits[used] / uses[used]).sum() / max(used.sum(), 1)),
            "accuracy": float((truth == predicted).all(axis=1).mean()),
        }

    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> None:
        return None

    def _shares(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def logits_of(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(probabilities / (1 - probabilities))

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        return self._shares(self.boosted(outputs)) > self.threshold

    def _predictions(self, outputs: np.ndarray) -> dict[str, Any]:
        labels = self._typed_labels()
        lists = (labels[row].tolist() for row in self.decide(outputs))
        return {"prediction": np.fromiter(lists, object)}

    def describe(self, truth: np.ndarray, guessed: bool) -> str:
        each = f"{truth.sum(axis=1).mean():.1f} to a row on average"
        return f"{self.n_outputs} labels, {each}: {listed(self.labels, _SHOWN_LABELS)}."


class Tags(Classes):
    """A class for each word. `starts`, in its answers, marks the first word of each sentence."""

    noun = "tags"
    ranked = "val_f1"
    per_word = True
    one_class_per_row = False
    has_probabilities = False
    baselines = ["trivial", "most frequent tag"]
    rate_factor = 0.5  # They overshoot at rates that classes bear.

    @property
    def metrics(self) -> list[str]:
        return ["loss", "accuracy", "f1"]

    def encode(self, cells: pd.Series) -> np.ndarray:
        return super().encode(chain(*cells))

    def answers(self, cells: pd.Series, units: np.ndarray) -> dict[str, Any]:
        sentences = _row_numbers(cells)
        starts = np.diff(sentences, prepend=-1) > 0
        return super().answers(cells, units[sentences]) | {"starts": starts}

    def by_row(self, cells: pd.Series) -> np.ndarray:
        """A sentence stands for the shares of its tags."""
        shares = pd.crosstab(_row_numbers(cells), self.encode(cells), normalize="index")
        return shares.to_numpy()

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        truth, predicted = answers.targets, self.decide(outputs)
        f1 = _entity_f1(self.labels, truth, predicted, answers.array("starts"))
        return {"accuracy": float((predicted == truth).mean()), "f1": f1}

    def warnings(self, train: np.ndarray, val: Mapping[str, np.ndarray]) -> list[str]:
        warnings = super().warnings(train, val)
        if all(map(str.isdigit, self.labels)):
            warnings.append(
                "The tags are numbers, so val_f1 scores single words. "
                "For entities, name them in order: --labels O,B-PER,I-PER."
            )
        return warnings


def _row_numbers(cells: pd.Series) -> np.ndarray:
    """For each item of these lists, the position of its list."""
    return np.repeat(np.arange(len(cells)), [*map(len, cells)])


def _entity_f1(
    labels: list[str], truth: np.ndarray, predicted: np.ndarray, first_words: np.ndarray
) -> float:
    """F1 by whole entities, on seqeval's rules. Its own loop is too slow for an interval."""
    kinds, begins, ends = _entity_rules(tuple(labels))
    breaks, outside = np.append(np.flatnonzero(first_words), len(truth)), len(labels)

    def entities(numbers: np.ndarray) -> set[tuple[int, int, int]]:
        tags = np.insert(numbers, breaks, outside)
        pairs = tags[:-1], tags[1:]
        first, last = np.flatnonzero(begins[pairs]) + 1, np.flatnonzero(ends[pairs])
        starts = np.append(0, first)[first.searchsorted(last, "right")]
        return set(zip(kinds[tags[last]].tolist(), starts.tolist(), last.tolist(), strict=True))

    true, guessed = entities(truth), entities(predicted)
    return 2 * len(true & guessed) / (len(true) + len(guessed) or 1)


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
