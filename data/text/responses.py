"""The target of `generate`: a text to write. It is scored by its tokens' loss, and as a text."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from tuneyard.core.family import Scores
from tuneyard.core.flags import SourceFlags
from tuneyard.data.cells import TEXT
from tuneyard.data.drift import Columns, of_texts
from tuneyard.data.targets import Answers, Weights
from tuneyard.data.text.targets import TextTarget

_HASHED_WORDS = 30


class Responses(TextTarget):
    """Each token of a response is an answer, and the first column of the outputs is its loss.

    Outputs that `with_texts` has widened are scored by `exact_match` and `chrf` too.
    """

    task: Literal["generation"] = "generation"

    ranked = "val_loss"
    writes = True
    bears_dropout = False

    @property
    def metrics(self) -> list[str]:
        return ["loss"]

    def configured(self, flags: SourceFlags, truth: np.ndarray) -> Self:
        return self

    def encode(self, cells: pd.Series) -> np.ndarray:
        """A digest of each text. Which tokens it has depends on the model."""
        return pd.util.hash_pandas_object(cells.astype(TEXT), index=False).to_numpy()

    def by_row(self, cells: pd.Series) -> np.ndarray:
        """A response stands for its words, hashed to a few numbers."""
        from sklearn.feature_extraction.text import HashingVectorizer

        return HashingVectorizer(n_features=_HASHED_WORDS).transform(cells.astype(TEXT)).toarray()

    def describe(self, truth: np.ndarray, guessed: bool) -> str:
        return f"The loss is on the responses' {len(truth):,} tokens, end tokens included."

    def loss(self, truth: np.ndarray, outputs: np.ndarray, weights: Weights = None) -> float:
        return float(outputs[:, 0].mean(dtype=np.float64))

    def scores(self, answers: Answers, outputs: np.ndarray, weights: Weights = None) -> Scores:
        """Texts are scored even without a loss, which a baseline may not have."""
        loss = self.loss(answers.targets, outputs)
        return {"loss": loss} | self._scores(answers, outputs, weights)

    def _scores(self, answers: Answers, outputs: np.ndarray, weights: Weights) -> Scores:
        if outputs.shape[1] == 1:
            return {}
        prompts, exact, *counts = outputs[:, 1:].sum(axis=0, dtype=np.float64)
        chrf = _chrf()._compute_score_from_stats(counts).score
        return {"exact_match": float(exact / max(prompts, 1)), "chrf": float(chrf)}

    def fit(self, truth: np.ndarray, outputs: np.ndarray) -> None:
        return None

    def profiled(self, values: Any) -> Columns:
        return of_texts(self.names[0], [*map(str, values)])

    def _predictions(self, outputs: np.ndarray) -> dict[str, Any]:
        """Here the outputs are the texts that a model has written."""
        return {"prediction": outputs}


class Replies(Responses):
    """Responses whose prompts are chats. Every reply in a chat is learnt."""

    are_chats = True


def with_texts(
    losses: np.ndarray, answers: Answers, references: Mapping[int, list[str]], texts: list[str]
) -> np.ndarray:
    """Adds counts whose sums over any rows give `exact_match` and `chrf`.

    `references` has all the responses to each prompt that `texts` answer, by its first row.
    """
    chrf, rows = _chrf(), answers.array("rows")
    counts = [
        # sacrebleu's own bootstrap sums these. Scoring each block's texts anew would take minutes.
        [1, text.strip() in map(str.strip, right), *_statistics(chrf, text, right)]
        for text, right in zip(texts, references.values(), strict=True)
    ]
    added = np.zeros((len(losses), len(counts[0])), np.float32)
    added[rows.searchsorted([*references])] = counts
    return np.hstack([losses, added])


def _statistics(chrf: Any, text: str, references: list[str]) -> list[int]:
    return chrf._extract_corpus_statistics([text], [[one] for one in references])[0]


def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
