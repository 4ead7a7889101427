"""The command line: how commands declare their arguments, how those are read, and `--help`."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import fire
from pydantic import create_model
from rich.padding import Padding
from rich.table import Table

from tuneyard.core.declaring import Flag, Flags, checked, fields, unknown_flag
from tuneyard.core.flags import SECTIONS
from tuneyard.core.process import command
from tuneyard.errors import InputError
from tuneyard.report.terminal import Terminal, plain
from tuneyard.spec.request import FLAG_PREFIX
from tuneyard.spec.space import space_names

_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "1", "0")
COMMANDS: dict[str, "Command"] = {}


class Command:
    """Registers a function as the command of its name. It should import only what it needs.

    Its docstring is its help, and its keyword arguments are its flags.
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
        COMMANDS[self.usage.split()[0]] = self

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


def _switches(flags: Mapping[str, Flag]) -> set[str]:
    return {name for name, one in flags.items() if isinstance(one.default, bool)}


def _is_flag(argument: str) -> bool:
    return argument.startswith("--") or (argument[:1] == "-" and argument[1:2].isalpha())


def _split(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    words: list[str] = []
    flags: dict[str, Any] = {}
    rest = list(argv)
    of_searches = _switches(fields(*chain(*SECTIONS.values())))
    switches = of_searches.union(*(_switches(named.flags) for named in COMMANDS.values()))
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
        if (negated := name.removeprefix("no").lstrip("_")) in switches - {name} and not equals:
            name, value = negated, False
        elif not equals and rest and not _is_flag(rest[0]):
            # A hyperparameter may have a switch's name. After the space, no other word is due.
            is_value = rest[0].startswith("[") or (words and name in of_searches)
            if name not in switches or rest[0].lower() in _BOOLEANS or is_value:
                value = rest.pop(0)
        if name == "constraint" and name in flags:
            flags[name] = f"{flags[name]},{value}"
        elif name == "set":
            flags.setdefault(name, []).append(value)
        elif flags.setdefault(name, value) != value:
            raise InputError(f"--{name} is given twice. Give it once; a list is '[1,2]'.")
    return words, flags


_HYPERPARAMETERS = [
    ("--lr 1e-4", "Fix one. `spaces` lists each space's hyperparameters."),
    ("--lr '[1e-4,1e-3]'", "List choices. For layers: '[[64,64],[128]]'."),
    ("--lr 'loguniform(1e-5,1e-2)'", "Give a range: also uniform, randint and the like."),
    ("--set name=value", "The same, for any name."),
    (f"--{FLAG_PREFIX}<name>", "The flag --<name>, where a hyperparameter has taken that name."),
]


def print_help(name: str | None) -> None:
    terminal = Terminal()
    if not terminal.interactive:
        terminal.console.width = 120
    if name:
        named = COMMANDS[name]
        terminal.say(f"{command()} {named.usage}\n\n{inspect.getdoc(named.function)}")
        if named.flags:
            _section(terminal, "Flags", _rows(named.flags))
        return
    terminal.say("Tuneyard: hyperparameter search on Ray Tune.\n", "bold")
    terminal.say(f"  {command('a', '--gpu', 2)}")
    terminal.say(f"  {command('b', '--data', 'churn.csv', '--target', 'left')}")
    usages = [
        ("SPACE [flags]", f"Run a search: {', '.join(space_names())} or a .py file. Also --model."),
        ("--resume DIR", "Continue or extend a search."),
        *sorted(
            (one.usage, str(one.function.__doc__).splitlines()[0]) for one in COMMANDS.values()
        ),
    ]
    _section(terminal, "Commands", usages)
    _section(terminal, "Hyperparameters", _HYPERPARAMETERS)
    listed: set[tuple[str, str]] = set()
    for title, groups in SECTIONS.items():
        # A flag is listed again where it has another default.
        new = {n: one for n, one in fields(*groups).items() if (n, one.shown_default) not in listed}
        _section(terminal, title, _rows(new))
        listed |= {(name, one.shown_default) for name, one in new.items()}


def _rows(flags: Mapping[str, Flag]) -> Iterable[tuple[str, str]]:
    for name, declared in flags.items():
        default = f" Default: {shown}." if (shown := declared.shown_default) else ""
        yield f"--{name}", declared.help + default


def _section(terminal: Terminal, title: str, rows: Iterable[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    for name, text in rows:
        grid.add_row(plain(name, "cyan"), plain(text))
    terminal.say(f"\n{title}", "bold")
    terminal.draw(Padding.indent(grid, 2))
