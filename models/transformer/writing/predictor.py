"""Answers prompts with an exported model that writes."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import GenerationConfig

from tuneyard.core.doubts import Doubts
from tuneyard.data.text.chats import joined_prompts, prompts_to_answer
from tuneyard.data.text.pretrained import quiet_transformers
from tuneyard.data.text.prompts import Prompter
from tuneyard.data.text.task import Sequences, Task
from tuneyard.models.transformer.predictor import BATCH_SIZE, ONE_AT_A_TIME, TransformerPredictor

_BATCH_TOKENS = 16_384
"""Of prompts and answers together. Their keys and values must fit in memory."""


class Written(NamedTuple):
    texts: list[str]
    cut: list[int]
    """The positions of the prompts that were too long."""
    unfinished: list[int]
    """The positions of the answers that came to no end token."""


class WritingPredictor(TransformerPredictor):
    dtype = "auto"

    def _predict(
        self, columns: list[pd.Series], doubts: Doubts, probabilities: bool
    ) -> pd.DataFrame:
        target, index = self.task.target, columns[0].index
        target.decode(np.empty(0, object), None, probabilities)  # It refuses before the long wait.
        prompts = prompts_to_answer(columns, target.are_chats)
        written = self.write(prompts)
        limit, empty = self.task.max_length, [not prompt.strip() for prompt in prompts]
        doubts.add(f"a prompt whose middle was cut to fit {limit} tokens", index[written.cut])
        doubts.add("an answer that was too long to finish", index[written.unfinished])
        doubts.add("no text, whose prediction is a guess", index[empty])
        return target.decode(np.array(written.texts, object), index)

    def sequences(self, columns: list[list[str]]) -> Sequences:
        """The tokens of prompts with their responses, which are the last column."""
        with ONE_AT_A_TIME, quiet_transformers():
            return _prompter(self._tokenizer, self.task).encode(
                joined_prompts(columns[:-1]), columns[-1]
            )

    def write(self, prompts: list[str]) -> Written:
        with ONE_AT_A_TIME:
            return write(self.network, self._tokenizer, self.task, prompts)


def generation_config(task: Task) -> GenerationConfig:
    """The likeliest token each time. The export keeps it, so that `pipeline` writes the same."""
    assert task.writing
    return GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=task.writing.most_tokens,
        eos_token_id=task.writing.end_tokens,
        pad_token_id=task.pad_id,
        decoder_start_token_id=task.writing.decoder_start,
    )


def _prompter(tokenizer: Any, task: Task) -> Prompter:
    assert task.writing
    return Prompter(tokenizer, task.target.are_chats, task.writing.decoder_start, task.max_length)


@torch.no_grad()
def write(network: Any, tokenizer: Any, task: Task, prompts: list[str]) -> Written:
    """Answers each distinct prompt once, in batches of similar length."""
    writing = task.writing
    assert writing
    network.eval().generation_config = generation_config(task)
    prompter = _prompter(tokenizer, task)
    encoded = {prompt: prompter.prompt(prompt, writing.most_tokens) for prompt in set(prompts)}
    is_causal = writing.decoder_start is None

    def room(prompt: str) -> int:
        return min(writing.most_tokens, task.max_length - is_causal * len(encoded[prompt][0]))

    answers: dict[str, list[int]] = {}
    longest_first = sorted(encoded, key=lambda prompt: (-len(encoded[prompt][0]), prompt))
    for most, group in groupby(longest_first, room):
        waiting = list(group)
        while waiting:
            width = len(encoded[waiting[0]][0])
            size = min(BATCH_SIZE, max(1, _BATCH_TOKENS // (width + most)))
            batch, waiting = waiting[:size], waiting[size:]
            rows = [{"input_ids": encoded[prompt][0]} for prompt in batch]
            with quiet_transformers():
                side = "left" if is_causal else "right"
                inputs = tokenizer.pad(rows, padding_side=side, return_tensors="pt")
                ids = network.generate(**inputs.to(network.device), max_new_tokens=most)
            answers |= zip(batch, ids[:, width if is_causal else 1 :].tolist(), strict=True)
    ends = set(writing.end_tokens)
    return Written(
        [_decoded(tokenizer, answers[prompt], ends) for prompt in prompts],
        cut=[at for at, prompt in enumerate(prompts) if encoded[prompt][1]],
        unfinished=[at for at, prompt in enumerate(prompts) if ends.isdisjoint(answers[prompt])],
    )


def _decoded(tokenizer: Any, ids: list[int], ends: set[int]) -> str:
    end = next((at for at, token in enumerate(ids) if token in ends), None)
    return tokenizer.decode(ids[:end], skip_special_tokens=True)
