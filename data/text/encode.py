"""Turns texts and words into token sequences, the same way for training and for prediction."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tuneyard.data.text.sequences import Sequences

# A tokenizer's output is many times the size of the arrays that are kept from it.
CHUNK_ROWS = 4096


def encode_texts(tokenizer: Any, columns: Sequence[list[str]], max_length: int) -> Sequences:
    """One sequence per row of one column or of a pair, truncated to `max_length`."""
    ids, types = [np.empty(0, np.int32)], [np.empty(0, np.int8)]
    lengths: list[int] = []
    too_long = 0
    for start in range(0, len(columns[0]), CHUNK_ROWS):
        chunk = [column[start : start + CHUNK_ROWS] for column in columns]
        whole = tokenizer(*chunk, truncation=False, return_attention_mask=False, verbose=False)
        rows, segments = whole["input_ids"], whole.get("token_type_ids")
        if over := [number for number, row in enumerate(rows) if len(row) > max_length]:
            texts = [[column[number] for number in over] for column in chunk]
            cut = tokenizer(*texts, truncation=True, max_length=max_length)
            for position, number in enumerate(over):
                rows[number] = cut["input_ids"][position]
                if segments:
                    segments[number] = cut["token_type_ids"][position]
            too_long += len(over)
        # Without special tokens (GPT-2) an empty text has no tokens, which no model accepts.
        rows = [row or [tokenizer.pad_token_id] for row in rows]
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        if segments:
            types.append(np.fromiter(chain.from_iterable(row or [0] for row in segments), np.int8))
        lengths += map(len, rows)
    return Sequences(
        np.concatenate(ids),
        np.array(lengths, np.int64),
        np.concatenate(types),
        np.empty(0, bool),
        too_long,
    )


def encode_words(tokenizer: Any, sentences: list[list[str]], max_length: int) -> Sequences:
    """Marks exactly one token for every word. Long sentences are cut between words."""
    before, after = _special_tokens(tokenizer)
    room = max_length - len(before) - len(after)
    ids: list[int] = []
    starts, lengths = [], []
    too_long = 0
    for words in _word_pieces(tokenizer, sentences):
        windows = list(_windows([pieces[:room] for pieces in words], room))
        too_long += len(windows) > 1
        for window in windows:
            first = len(ids)
            ids += before
            for pieces in window:
                starts.append(len(ids))
                ids += pieces
            ids += after
            lengths.append(len(ids) - first)
    word_starts = np.zeros(len(ids), bool)
    word_starts[starts] = True
    return Sequences(
        np.array(ids, np.int32),
        np.array(lengths, np.int64),
        np.empty(0, np.int8),
        word_starts,
        too_long,
    )


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a sentence."""
    encoded = tokenizer(["a"], is_split_into_words=True)
    inside = [at for at, word in enumerate(encoded.word_ids()) if word is not None]
    return encoded["input_ids"][: inside[0]], encoded["input_ids"][inside[-1] + 1 :]


def _word_pieces(tokenizer: Any, sentences: list[list[str]]) -> Iterator[list[list[int]]]:
    # Tokenizers drop some words whole, such as a zero-width space, yet those need a tag too.
    unknown = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    for start in range(0, len(sentences), CHUNK_ROWS):
        chunk = [words for words in sentences[start : start + CHUNK_ROWS] if words]
        if not chunk:
            continue
        encoded = tokenizer(
            chunk, is_split_into_words=True, add_special_tokens=False, verbose=False
        )
        for number, sentence in enumerate(chunk):
            words: list[list[int]] = [[] for _ in sentence]
            tokens = encoded["input_ids"][number]
            for token, word in zip(tokens, encoded.word_ids(number), strict=True):
                words[word].append(token)
            yield [pieces or [unknown] for pieces in words]


def _windows(words: list[list[int]], room: int) -> Iterator[list[list[int]]]:
    """Windows of about equal size, so that the last words are not left without context."""
    total = sum(map(len, words))
    aim = total / -(-total // room)
    window: list[list[int]] = []
    used = 0
    for pieces in words:
        if used + len(pieces) > room or used >= aim:
            yield window
            window, used = [], 0
        window.append(pieces)
        used += len(pieces)
    yield window
