"""Scores what an export writes, beside the untuned model and the nearest training prompt."""

import json
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

from tuneyard.core.evaluation import Fit
from tuneyard.data.scoring import Outputs
from tuneyard.data.text.chats import joined_prompts
from tuneyard.data.text.responses import with_texts
from tuneyard.data.text.task import Part, TextData

Write = Callable[[list[str]], list[str]]
"""Answers each prompt."""

MOST_PROMPTS, HURRIED_PROMPTS = 1000, 50
"""How many of a set's distinct prompts are answered, also once the time budget has run out."""
_SAMPLES, _SHOWN_CHARACTERS = 6, 1000


def _texts(part: Part) -> tuple[list[str], list[str]]:
    *prompts, responses = part.inputs()
    return joined_prompts(prompts), responses


def _references(part: Part, most: int) -> tuple[list[str], dict[int, list[str]]]:
    """A sample of the distinct prompts, and all the responses to each, by its first row."""
    prompts, responses = _texts(part)
    rows = defaultdict(list)
    for row, prompt in enumerate(prompts):
        rows[prompt].append(row)
    groups = list(rows.values())
    chosen = [groups[at] for at in np.random.default_rng(0).permutation(len(groups))[:most]]
    references = {same[0]: [responses[row] for row in same] for same in chosen}
    return [prompts[row] for row in references], references


def with_answers(part: Part, losses: np.ndarray, write: Write, most: int) -> np.ndarray:
    """Adds to a part's losses the scores of what is written to `most` of its prompts."""
    prompts, references = _references(part, most)
    return with_texts(losses, part.answers, references, write(prompts))


def written_outputs(data: TextData, losses: Outputs | None, write: Write, most: int) -> Outputs:
    """Adds the texts' scores to the test rows' losses, or without those to the validation rows'."""
    sizes = [len(part.answers) for part in data.val.values()]
    tested = len(data.test.answers) if data.test else 0
    val, test = losses or (np.full((size, 1), np.nan) for size in (sum(sizes), tested))
    if data.test and test is not None:
        return val, with_answers(data.test, test, write, most)
    each = zip(data.val.values(), np.split(val, np.cumsum(sizes[:-1], dtype=int)), strict=True)
    return np.concatenate([with_answers(part, some, write, most) for part, some in each]), None


def nearest_prompt(data: TextData) -> Write:
    """Answers with the response of the training prompt that is most alike, by TF-IDF."""
    prompts, responses = _texts(data.train)
    words = TfidfVectorizer(
        token_pattern=r"[\u3040-\u9fff]|\w+|\S", ngram_range=(1, 2), sublinear_tf=True
    )
    index = NearestNeighbors(n_neighbors=1, metric="cosine").fit(words.fit_transform(prompts))

    def write(asked: list[str]) -> list[str]:
        return [responses[row] for row in index.kneighbors(words.transform(asked))[1][:, 0]]

    return write


def sample_prompts(data: TextData) -> tuple[list[str], list[str]]:
    """A few validation prompts for the report, each with a response."""
    prompts, references = _references(next(iter(data.val.values())), _SAMPLES)
    return prompts, [responses[0] for responses in references.values()]


def samples(data: TextData, before: list[str], after: list[str]) -> Fit:
    """`sample_prompts` with the answers of the untuned and of the exported model."""
    prompts, responses = sample_prompts(data)
    if data.target.are_chats:
        chats = map(json.loads, prompts)
        prompts = ["\n".join(f"{one['role']}: {one['content']}" for one in chat) for chat in chats]
    columns = {"prompt": prompts, "response": responses, "before": before, "after": after}
    rows = zip(*(map(_shortened, texts) for texts in columns.values()), strict=True)
    return {"kind": "samples", "rows": [dict(zip(columns, row, strict=True)) for row in rows]}


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
