"""Reads the rows of `generate`: prompts with their responses, or chats."""

import json
import re
from ast import literal_eval
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.flags import GenerateFlags
from tuneyard.data.names import fold, rejoined
from tuneyard.data.reading import Table
from tuneyard.data.text.columns import (
    ID_NAMES,
    RESPONSE_NAMES,
    Columns,
    chat_columns,
    named,
    texts_of,
    unclear,
)
from tuneyard.data.text.sources import Rows, Sources, read_parts
from tuneyard.data.text.task import Task
from tuneyard.errors import InputError

Chat = list[dict[str, str]]
"""Messages in order, each with a `role` and its `content`."""

_USUAL_NAMES = {
    "response": (*RESPONSE_NAMES, "target"),
    "prompt": ("prompt", "instruction", "question", "input", "query"),
}
_PROMPT_PARTS = ("context", "system", "system_prompt")
"""Beside a prompt, a guess must not leave out columns of these names."""
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s++(?=\{)""")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant")}
_ROLES |= {"human": "user", "gpt": "assistant"}
_REPLY = "last reply"
"""The column that a chat's last reply is moved to."""


def read_responses(flags: GenerateFlags, restored: Task | None) -> tuple[Sources, bool]:
    """The rows that have a prompt and a response, and whether they are chats.

    A chat's prompt is the JSON of all that comes before its last reply.
    """

    def training(table: Table) -> Rows:
        return _rows(table, _columns(table, flags, restored))

    def held_out(table: Table, train: Rows, is_val: bool) -> Rows:
        return held_out_rows(table, train.columns.inputs, train.columns.label)

    def has_answers(table: Table, train: Rows) -> bool:
        column = train.columns.inputs[0] if train.columns.label == _REPLY else train.columns.label
        return column in table.frame and table.frame[column].map(str).nunique() > 1

    sources = read_parts(flags, False, training, held_out, has_answers)
    return sources, sources.train.columns.label == _REPLY


def held_out_rows(table: Table, prompts: list[str], response: str) -> Rows:
    """The rows of another table, given the training rows' columns."""
    inputs = [*map(table.column, prompts)]
    return _rows(table, Columns(inputs, response if response == _REPLY else table.column(response)))


def _columns(table: Table, flags: GenerateFlags, restored: Task | None) -> Columns:
    """Those that the flags name, that a restored model had, or that are obvious."""
    if flags.messages and (flags.prompt or flags.response):
        raise InputError("Give --messages, or --prompt and --response, not both.", "messages")
    chats = [table.column(flags.messages, "messages")] if flags.messages else chat_columns(table)
    if len(chats) == 1 and not (flags.prompt or flags.response):
        return Columns(chats, _REPLY, guessed=not flags.messages)
    found = {}
    if restored and {*restored.inputs, restored.label} <= set(table.frame):
        found = {"prompt": restored.inputs, "response": [restored.label]}
    if flags.prompt:
        names = rejoined(flags.prompt, table.frame)
        found["prompt"] = [table.column(name, "prompt") for name in names]
    if flags.response:
        found["response"] = [table.column(flags.response, "response")]
    for role, usual in _USUAL_NAMES.items():
        taken = {name for names in found.values() for name in names}
        free = [name for name in table.frame if name not in taken and fold(name) not in ID_NAMES]
        guess = free if found and len(free) == 1 else named(free, usual)
        parts = named(free, (*usual, *_PROMPT_PARTS))
        if role == "prompt" and role not in found and len(parts) > 1:
            raise InputError(
                f"Several columns of {table.name} may belong to the prompt. Name those that do, "
                f"in order, as in --prompt {','.join(parts)}.",
                flag="prompt",
            )
        if role not in found and len(guess) != 1:
            raise unclear(table, f"{role}s", role)
        found.setdefault(role, guess)
    prompts, [response] = found["prompt"], found["response"]
    if response in prompts:
        raise InputError("--prompt and --response must name different columns.", "response")
    if listed := {*prompts, response}.intersection(chats):
        raise InputError(
            f'"{min(listed)}" in {table.name} holds messages, not a text. Put each whole chat in '
            "one column, and name that with --messages.",
            flag="messages",
        )
    return Columns(prompts, response, guessed=not (flags.prompt and flags.response))


def _rows(table: Table, columns: Columns) -> Rows:
    if columns.label == _REPLY:
        chats = chats_of(table.frame[columns.inputs[0]], table.where)
        prompts, replies = [], []
        for chat in chats:
            last = max((at for at, one in enumerate(chat) if one["role"] == "assistant"), default=0)
            prompts.append(json.dumps(chat[:last], ensure_ascii=False))
            replies.append(chat[last]["content"] if last else "")
        frame = table.frame.assign(**{columns.inputs[0]: prompts, _REPLY: replies})
        table = replace(table, frame=frame)
    for name in [*columns.inputs, columns.label]:
        for row, cell in enumerate(table.frame[name]):
            if isinstance(cell, dict | list | np.ndarray):
                raise InputError(
                    f'{table.where(row)}: "{name}" holds a list or an object. Save it as the text '
                    "that the model is to read or write, and give each response a row of its own."
                )
    rows = Rows(table, columns, tags=False)
    rows = rows.without(_blank(rows.labels()), "response")
    return rows.without(_blank(joined_prompts(rows.inputs())), "prompt")


def _blank(texts: list[str]) -> np.ndarray:
    return np.array([not text.strip() for text in texts])


def joined_prompts(columns: list[list[str]]) -> list[str]:
    """A prompt of several columns has an empty line between those that are filled in."""
    return ["\n\n".join(filter(None, parts)) for parts in zip(*columns, strict=True)]


def prompts_to_answer(columns: list[pd.Series], are_chats: bool) -> list[str]:
    """New rows' prompts. A chat that ends in a reply is answered without it."""

    def where(row: int) -> str:
        return f"Row {row + 1}"

    if not are_chats:
        return joined_prompts([texts_of(cells, where) for cells in columns])
    chats = chats_of(columns[0], where)
    asked = (chat[:-1] if chat[1:] and chat[-1]["role"] == "assistant" else chat for chat in chats)
    return [json.dumps(chat or [{"role": "user", "content": ""}]) for chat in asked]


def chats_of(cells: pd.Series, where: Callable[[int], str]) -> list[Chat]:
    """A cell is a list of messages, or the JSON of one. Any other text is what a user says."""
    chats = []
    for row, cell in enumerate(cells):
        try:
            chats.append([*map(_message, _messages(cell))])
        except (ValueError, SyntaxError) as error:
            raise InputError(
                f'{where(row)}: "{cells.name}" is not a chat of texts ({error}). Write it as '
                '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'
            ) from None
    return chats


def _messages(cell: Any) -> list[Any]:
    if isinstance(cell, list | tuple | np.ndarray):
        return list(cell)
    if isinstance(cell, dict):
        return [cell]
    if pd.isna(cell):
        return []
    if not re.match(r"\s*\[\s*[{\]]", text := str(cell)):
        return [{"role": "user", "content": text}]
    if not re.match(r"\W*?\{\s*'", text):
        return json.loads(text)
    # pandas writes a list to CSV as Python does, and `datasets` as NumPy does, without commas.
    return literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ",", text.strip()))


def _message(given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise ValueError("a message is not an object")
    fields = {_SHAREGPT_KEYS.get(key, key): one for key, one in given.items() if one is not None}
    role, content = fields.pop("role", None), fields.pop("content", None)
    if fields:  # Such as tool calls, or a weight.
        raise ValueError(f'a message has "{[*fields][0]}", which would not be learnt')
    if str(role).lower() not in _ROLES:
        raise ValueError(f'a message has the role "{role}"')
    if not isinstance(content, str):
        raise ValueError("a message's content is not one text")
    return {"role": _ROLES[str(role).lower()], "content": content}
