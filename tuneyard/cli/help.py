"""`--help`, written from the same classes that check the flags."""

import inspect
from collections.abc import Iterable

from pydantic import BaseModel
from rich.padding import Padding
from rich.table import Table

from tuneyard.cli.registry import COMMANDS
from tuneyard.console.commands import command
from tuneyard.console.terminal import Terminal, plain
from tuneyard.flags import (
    CommandFlags,
    RunFlags,
    SearchFlags,
    SourceFlags,
    TableFlags,
    TextFlags,
    fields,
)
from tuneyard.plan.catalog import space_names

_HYPERPARAMETERS = [
    ("--lr 1e-4", "Fix one. `spaces` lists each space's hyperparameters."),
    ("--lr '[1e-4,1e-3]'", "List choices. For layers: '[[64,64],[128]]'."),
    ("--lr 'loguniform(1e-5,1e-2)'", "Give a range: also uniform, randint and the like."),
    ("--set name=value", "The same, also when the name is a flag too."),
]
_SET_BY_THE_SPACE = ("schedule", "sampler", "stop", "patience", "grace_period", "mode")


def print_help(name: str | None) -> None:
    terminal = Terminal()
    if not terminal.interactive:
        terminal.console.width = 120
    if name:
        named = COMMANDS[name]
        terminal.say(f"{command()} {named.usage}\n\n{inspect.getdoc(named.run)}")
        if named.flags:
            _section(terminal, "Flags", _rows(named.flags))
        return
    terminal.say("Tuneyard: hyperparameter search on Ray Tune.\n", "bold")
    terminal.say(f"  {command('a', '--gpu', 2)}")
    terminal.say(f"  {command('b', '--data', 'churn.csv', '--target', 'left')}")
    usages = [
        ("SPACE [flags]", f"Run a search: {', '.join(space_names())} or a .py file. Also --model."),
        ("--resume DIR", "Continue or extend a search."),
        *((named.usage, str(named.run.__doc__).splitlines()[0]) for named in COMMANDS.values()),
    ]
    _section(terminal, "Commands", usages)
    _section(terminal, "Hyperparameters", _HYPERPARAMETERS)
    _section(terminal, "Search (the space sets the defaults)", _rows(SearchFlags))
    _section(terminal, "Running", _rows(CommandFlags) + _rows(RunFlags))
    _section(terminal, "Data", _rows(SourceFlags))
    _section(terminal, "Tables", _rows(TableFlags, without=SourceFlags))
    _section(terminal, "Text", _rows(TextFlags, without=SourceFlags))


def _rows(flags: type[BaseModel], without: type[BaseModel] | None = None) -> list[tuple[str, str]]:
    rows = []
    for name, field in fields(flags).items():
        if without is None or name not in without.model_fields:
            shown = field.default not in (None, "") and field.default is not False
            default = (
                f" Default: {field.default}." if shown and name not in _SET_BY_THE_SPACE else ""
            )
            rows.append((f"--{name}", f"{field.description}{default}"))
    return rows


def _section(terminal: Terminal, title: str, rows: Iterable[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    for name, text in rows:
        grid.add_row(plain(name, "cyan"), plain(text))
    terminal.say(f"\n{title}", "bold")
    terminal.draw(Padding.indent(grid, 2))
