"""Hands a command line to Fire in a form that Fire cannot misread."""

import json
from collections.abc import Callable
from typing import Any

import fire

from tuneyard.cli.registry import COMMANDS
from tuneyard.errors import InputError
from tuneyard.flags import CommandFlags, RunFlags, TextFlags, fields

_SWITCHES = {
    name
    for flags in (RunFlags, CommandFlags, TextFlags, *(named.flags for named in COMMANDS.values()))
    for name, field in (fields(flags) if flags else {}).items()
    if field.annotation is bool
}
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "1", "0")


def call(command: Callable[..., None], argv: list[str]) -> None:
    """Commands take `*words, **flags` and check them, or Fire would run before it complains.

    Values go through Fire as JSON. Left to itself it turns a column named `2020` into a number
    and `1,2` into a tuple, gives a switch the word after it, and keeps only the last `--set`.
    """
    words, flags = _split(argv)

    @fire.decorators.SetParseFn(json.loads)
    def parsed(*words: str, **flags: Any) -> None:
        command(*words, **flags)

    quoted = [f"--{name}={json.dumps(value)}" for name, value in flags.items()]
    fire.Fire(parsed, [*map(json.dumps, words), *quoted])


def _is_flag(argument: str) -> bool:
    return argument.startswith("--") or (argument[:1] == "-" and argument[1:2].isalpha())


def _split(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    words: list[str] = []
    flags: dict[str, Any] = {}
    rest = list(argv)
    while rest:
        argument = rest.pop(0)
        if not _is_flag(argument):
            words.append(argument)
            continue
        typed, equals, text = argument.lstrip("-").partition("=")
        name = typed.replace("-", "_")
        if not name:
            raise InputError(f'"{argument}" is not a flag. --help lists them.')
        value: Any = text if equals else True
        if (negated := name.removeprefix("no").lstrip("_")) in _SWITCHES - {name} and not equals:
            name, value = negated, False
        elif not equals and rest and not _is_flag(rest[0]):
            takes_it = name not in _SWITCHES or rest[0].lower() in _BOOLEANS
            value = rest.pop(0) if takes_it else True
        if name == "set":
            flags.setdefault(name, []).append(value)
        elif flags.setdefault(name, value) != value:
            raise InputError(f"--{name} is given twice. Give it once; a list is '[1,2]'.")
    return words, flags
