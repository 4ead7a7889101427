"""What fine-tuning has to beat: a constant guess, and linear models or a table of words."""

import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.preprocessing import normalize

from tuneyard.data.scoring import Outputs
from tuneyard.data.text.pretrained import first_line, load_tokenizer
from tuneyard.data.text.targets import Classes
from tuneyard.data.text.task import PRETRAINED_FOLDER, TOKENIZER_FOLDER, Part, TextData
from tuneyard.data.text.tokenise import encode_texts
from tuneyard.errors import TuneyardError
from tuneyard.models.transformer import network
from tuneyard.models.transformer.batches import Batch, MemoryLimit, Rows

Autocast = Callable[[], AbstractContextManager]
Model = Callable[[Part], np.ndarray]
"""Gives the logits of a part's rows, or for tags of its words."""
Embed = Callable[[list[str]], Any]
"""Gives each text a row of features, dense or sparse."""

MOST_ROWS = 10_000
"""The linear models learn from a sample of this many rows."""
_MOST_CHARACTERS = 2000
_MOST_WEIGHTS = 20_000_000
_NEVER = 1e-9


def baselines(
    data: TextData, prepared: Path, device: torch.device, autocast: Autocast, deadline: float | None
) -> dict[str, Outputs]:
    """The logits of each baseline that the target names. One that fails is left out."""

    def frozen(data: TextData) -> Model:
        if deadline and time.time() > deadline:
            raise TuneyardError("the time budget has run out")
        return linear(data, _embedder(data, prepared, device, autocast))

    kinds = {
        "trivial": trivial,
        "TF-IDF": tf_idf,
        "frozen model": frozen,
        "most frequent tag": most_frequent_tag,
    }
    found = {}
    for name in data.target.baselines:
        try:
            model = kinds[name](data)
            val = np.concatenate([model(part) for part in data.val.values()])
            found[name] = val, model(data.test) if data.test else None
        except Exception as error:  # No comparison is worth losing the export for.
            logging.getLogger(__name__).warning(f"No {name} baseline: {first_line(error)}.")
    return found


def trivial(data: TextData) -> Model:
    """The training rows' mean, or their label shares."""
    answer = data.target.constant(data.truth)
    if data.training.balanced and data.training.calibrates:
        answer *= 0  # Calibration puts the shares back, as for a model that learnt from weights.
    return lambda part: np.tile(answer, (len(part.answers), 1))


def most_frequent_tag(data: TextData) -> Model:
    """Each word's tags in training. Those of all words break a tie, and serve for a new word."""
    tags, labels = data.truth, data.target.n_outputs
    shares = np.bincount(tags, minlength=labels) / len(tags)
    seen: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(labels))
    for word, tag in zip(chain(*data.train.inputs()[0]), tags.tolist(), strict=True):
        seen[word][tag] += 1
    return lambda part: np.log([seen[w] for w in chain(*part.inputs()[0])] + shares.clip(_NEVER))


def tf_idf(data: TextData) -> Model:
    """On words, pairs of words, and runs of characters, which serve scripts without spaces."""
    most = min(100_000, _MOST_WEIGHTS // (2 * len(data.task.labels) or 1))
    options = {"sublinear_tf": True, "max_features": most}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", **options)
    runs = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), **options)

    def cut(texts: list[str]) -> list[str]:
        return [text[:_MOST_CHARACTERS] for text in texts]

    both = make_union(words, runs).fit(cut([*chain(*_sample(data)[0])]))
    return linear(data, lambda texts: both.transform(cut(texts)))


def _sample(data: TextData) -> tuple[list[list[str]], np.ndarray]:
    rows = np.random.default_rng(0).permutation(len(data.truth))[:MOST_ROWS]
    return [[column[row] for row in rows] for column in data.train.inputs()], data.truth[rows]


def _features(embed: Embed, columns: list[list[str]]) -> Any:
    """A pair has both texts' features, how they differ and agree, and their cosine."""
    first, *others = (normalize(embed(texts)) for texts in columns)
    if not others:
        return first
    second, is_sparse = others[0], sparse.issparse(first)
    product = first.multiply(second) if is_sparse else first * second
    blocks = [first, second, abs(first - second), product, product.sum(axis=1).reshape(-1, 1)]
    return sparse.hstack(blocks, format="csr") if is_sparse else np.hstack(blocks)


def linear(data: TextData, embed: Embed) -> Model:
    """Logistic regression on the texts' features, or for a number ridge regression."""
    columns, truth = _sample(data)
    if not np.ptp(truth, axis=0).any():
        return trivial(data)
    features, target = _features(embed, columns), data.target
    weight = "balanced" if data.training.balanced else None
    if not isinstance(target, Classes):
        model = Ridge(alpha=10)
    elif target.one_class_per_row and not sparse.issparse(features):
        model = LogisticRegression(C=10, class_weight=weight)
    else:
        dual = {"solver": "liblinear", "dual": True, "tol": 0.1, "random_state": 0}
        model = OneVsRestClassifier(LogisticRegression(C=30, class_weight=weight, **dual))
    # On rare labels and on stopping early, which a user can do nothing about.
    with warnings.catch_warnings(action="ignore"):
        model.fit(features, truth)

    def outputs(part: Part) -> np.ndarray:
        rows = _features(embed, part.inputs())
        if not isinstance(target, Classes):
            return model.predict(rows)[:, None]
        shares = np.zeros((len(part.answers), target.n_outputs))
        shares[:, model.classes_] = model.predict_proba(rows)
        return target.logits_of(shares.clip(_NEVER, 1 - _NEVER))

    return outputs


def _embedder(data: TextData, prepared: Path, device: torch.device, autocast: Autocast) -> Embed:
    """Gives each text the mean of its tokens in the last layer."""
    task, size = data.task, data.training.eval_batch_size
    tokenizer = load_tokenizer(prepared / TOKENIZER_FOLDER, "", False, task.trust_remote_code)
    body = network.build(None, {}, prepared / PRETRAINED_FOLDER, task, device).base_model
    body = (body.get_encoder() if body.config.is_encoder_decoder else body).to(device).eval()

    def means(pieces: list[Batch]) -> torch.Tensor:
        found = []
        for piece in pieces:
            with autocast():
                hidden = body(**piece.inputs).last_hidden_state.float()
            real = piece.inputs["attention_mask"][..., None]
            found.append((hidden * real).sum(dim=1) / real.sum(dim=1))
        return torch.cat(found).cpu()

    @torch.no_grad()
    def embed(texts: list[str]) -> np.ndarray:
        rows = Rows(encode_texts(tokenizer, [texts], task.max_length), task, device)
        order, memory = np.argsort(-rows.lengths, kind="stable"), MemoryLimit()
        batches = np.split(order, range(size, len(order), size))
        found = [memory.run(means, batch, rows) for batch in batches]
        return torch.cat(found).numpy()[np.argsort(order)]

    return embed
