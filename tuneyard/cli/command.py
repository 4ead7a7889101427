"""A command is a function. Its docstring is its help, and its keyword arguments are its flags."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import create_model

from tuneyard.core.flags import Flag, Flags, checked, fields, unknown_flag
from tuneyard.errors import InputError

COMMANDS: dict[str, "Command"] = {}


class Command:
    """Registers a function as the command of its name. It should import only what it needs.

    It gets the flags in `more` as `**flags`, unchecked; and if it is `open_ended`, any others.
    """

    def __init__(
        self, usage: str, more: Mapping[str, Flag] | None = None, open_ended: bool = False
    ) -> None:
        self.usage, self.flags, self._open_ended = usage, dict(more or {}), open_ended

    def __call__(self, function: Callable[..., None]) -> None:
        self.function, self._takes = function, inspect.getfullargspec(function)
        declared = self._takes.kwonlydefaults or {}
        own: Any = {name: (self._takes.annotations[name], declared[name]) for name in declared}
        self._own = create_model(function.__name__, __base__=Flags, **own)
        self.flags = fields(self._own) | self.flags
        COMMANDS[function.__name__] = self

    def run(self, /, *words: str, **flags: Any) -> None:
        if not self._takes.varargs:
            expect_at_most(len(self._takes.args), words)
        for name in () if self._open_ended else flags.keys() - self.flags.keys():
            raise unknown_flag(name, self.flags)
        own = {name: flags.pop(name) for name in fields(self._own) if name in flags}
        self.function(*words, **dict(checked(self._own, own)), **flags)


def expect_at_most(count: int, words: tuple[str, ...]) -> None:
    if len(words) > count:
        raise InputError(
            f'"{words[count]}" was not expected. Flags start with --, and a value with spaces '
            "needs quotes."
        )
