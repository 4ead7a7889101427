"""The F1 score of tagged words, counted by whole entities."""

import re
from functools import cache

import numpy as np

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)


def entity_f1(
    labels: list[str], truth: np.ndarray, predicted: np.ndarray, first_words: np.ndarray
) -> float:
    """seqeval's score, from its own rules. Its loop over the words is too slow for an interval."""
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
