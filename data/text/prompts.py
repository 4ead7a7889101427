"""Turns prompts and responses into tokens, in a chat template if the model has one."""

import json
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from jinja2 import TemplateError

from tuneyard.data.text.chats import Chat
from tuneyard.data.text.task import Sequences, Writing
from tuneyard.errors import InputError

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' and add_ends }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
"""For chats on a model that has no template. The export keeps it."""
_ANY_REPLY = "Any reply"
_LONGER = 1.5
"""An answer may be this many times as long as the longest response."""
_SPARED_SHARE = 0.25
"""The share of the limit that a prompt keeps beside a long response, and the other way round."""


class Prompter:
    """One model's way of reading prompts. It counts what it has had to cut."""

    def __init__(
        self, tokenizer: Any, are_chats: bool, decoder_start: int | None, max_length: int
    ) -> None:
        self._tokenizer, self._are_chats = tokenizer, are_chats
        self._start, self._limit = decoder_start, max_length
        self._seq2seq = decoder_start is not None
        self._cut_responses = self._misspelt = self._longest = 0
        self._end_tokens = {tokenizer.eos_token_id}
        if tokenizer.eos_token is None:
            raise InputError(
                "The tokenizer has no end token, so a model could not learn to stop. Choose "
                "another with --model_name_or_path.",
                flag="model_name_or_path",
            )
        if are_chats and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE.replace("add_ends", str(not self._seq2seq))

    def prompt(self, prompt: str, most_tokens: int) -> tuple[list[int], bool]:
        """A new prompt's tokens, and whether it was cut to leave room for an answer."""
        ids = self._tokens(self._text(self._chat(prompt))) or [self._tokenizer.eos_token_id]
        kept = self._fitted(ids, min(most_tokens, math.ceil(self._limit * _SPARED_SHARE)))
        return kept, len(kept) < len(ids)

    def encode(self, prompts: list[str], responses: list[str]) -> Sequences:
        """Sequences in which the replies' tokens are `answered`.

        A chat is one sequence as long as each turn's tokens go on from those of the turn before.
        They do not if the template rewrites earlier turns, or if the prompt is cut.
        """
        ids: list[list[int]] = []
        answered: list[list[bool]] = []
        rows: list[int] = []
        too_long = 0
        for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            chat, is_cut = [*self._chat(prompt), {"role": "assistant", "content": response}], False
            for whole, reply in self._turns(chat):
                kept = self._fitted(whole, len(reply))
                room = self._limit - (0 if self._seq2seq else len(kept))
                is_cut |= len(kept) < len(whole)
                self._cut_responses += len(reply) > room
                self._end_tokens.add(reply[-1])
                reply = reply[:room]  # Without its end token, so that no early end is learnt.
                self._longest = max(self._longest, len(reply))
                if self._seq2seq or rows[-1:] != [row] or kept[: len(ids[-1])] != ids[-1]:
                    ids.append([])
                    answered.append([])
                    rows.append(row)
                answered[-1] += [False] * (len(kept) - len(ids[-1])) + [True] * len(reply)
                ids[-1] = kept + reply
            too_long += is_cut
        lengths, marks = np.array([*map(len, ids)], np.int64), np.fromiter(chain(*answered), bool)
        tokens, origins = np.fromiter(chain(*ids), np.int32), np.array(rows, np.int64)
        return Sequences(tokens, lengths, too_long, answered=marks, rows=origins)

    def writing(self) -> Writing:
        """What it has found in all that it has encoded."""
        return Writing(
            decoder_start=self._start,
            has_template=bool(self._tokenizer.chat_template),
            end_tokens=sorted(self._end_tokens),
            most_tokens=min(math.ceil(_LONGER * self._longest), self._limit - 1),
            cut_responses=self._cut_responses,
            misspelt_responses=self._misspelt,
        )

    def _chat(self, prompt: str) -> Chat:
        return json.loads(prompt) if self._are_chats else [{"role": "user", "content": prompt}]

    def _turns(self, chat: Chat) -> Iterator[tuple[list[int], list[int]]]:
        """For each reply, the tokens before it, and its own up to its end token."""
        for at, message in enumerate(chat):
            if message["role"] != "assistant" or not at:
                continue
            before, end = self._text(chat[:at]), self._tokenizer.eos_token_id
            prompt = self._tokens(before) or [end]
            if self._seq2seq:
                reply = self._target(message["content"])
                yield prompt, reply if end in reply else [*reply, end]
                continue
            text, mark = self._reply(before, chat[: at + 1])
            # A tokenizer may read a text's start otherwise than its middle.
            together = self._tokens(before + text + mark)
            goes_on = together[: len(prompt)] == prompt
            reply = together[len(prompt) :] if goes_on else self._tokens(text + mark, special=False)
            yield prompt, reply if mark else [*reply, end]

    def _target(self, text: str) -> list[int]:
        """The tokens for a decoder. Some, such as T5's, have none for many characters."""
        ids = self._tokenizer(text_target=text, verbose=False)["input_ids"]
        spelt = self._tokenizer.decode(ids, skip_special_tokens=True)
        self._misspelt += "".join(spelt.split()) != "".join(text.split())
        return ids

    def _reply(self, before: str, chat: Chat) -> tuple[str, str]:
        """The last message as the template writes it after `before`, and any mark that ends it."""
        content = chat[-1]["content"]
        if not self._tokenizer.chat_template:
            return content, ""
        whole, (tail, mark) = self._text(chat, asks=False), self._ending
        text = whole[len(before) :].removesuffix(tail)
        # A template may drop a reply's reasoning, or open it otherwise than when it asks for one.
        return text if whole.startswith(before) and content.strip() in text else content, mark

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """All that the template writes after a last reply, and that up to its first added token."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANY_REPLY}]
        tail = self._text(chat, asks=False).partition(_ANY_REPLY)[2]
        marks = (mark for mark in self._tokenizer.get_added_vocab() if mark.strip())
        return tail, tail[: min((tail.find(m) + len(m) for m in marks if m in tail), default=0)]

    def _text(self, chat: Chat, asks: bool = True) -> str:
        """If it `asks`, the text ends where a reply begins."""
        if not self._tokenizer.chat_template:
            return chat[0]["content"]
        try:
            return self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=asks
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in chat[:8])
            raise InputError(
                f"The model's chat template refuses a chat with the roles {roles}: {error}. "
                "Change such chats, or choose another model."
            ) from None

    def _tokens(self, text: str, special: bool = True) -> list[int]:
        """A chat template writes its special tokens itself."""
        special &= not self._tokenizer.chat_template
        return self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _fitted(self, prompt: list[int], answer: int) -> list[int]:
        """Its start and its end, where instructions and a template's marks are."""
        least = max(1, int(self._limit * _SPARED_SHARE))
        room = self._limit if self._seq2seq else max(self._limit - answer, least)
        if len(prompt) <= room:
            return prompt
        return prompt[: room // 2] + prompt[room // 2 - room :]
