"""The space of `script "COMMAND"`: each placeholder is a hyperparameter, given by its flag."""

import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.usercode import Script
from tuneyard.errors import InputError
from tuneyard.spec.hyperparameters import from_flag
from tuneyard.spec.request import assignments
from tuneyard.spec.space import SearchSpace

_SHELL = ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1")


def script_space(flags: Mapping[str, Any]) -> tuple[SearchSpace, dict[str, Any]]:
    """The space, and the flags that are left for the search."""
    rest = dict(flags)
    script = _parse(rest.pop("command", None))
    assigned, params = dict(assignments(rest.pop("set", None))), {}
    for name in script.placeholders:
        given = assigned if name in assigned else rest
        if name == "checkpoint" or (name == "seed" and name not in given):
            continue  # Each trial has its own.
        if (value := given.pop(name, True)) is True:
            raise InputError(
                f"The command has {{{name}}}, so give its values, as in --{name} '[1,2]'. For "
                f"braces that are no placeholder, write {{{{{name}}}}}."
            )
        params[name] = from_flag(name, value, takes_lists=False)
    return SearchSpace(script, params), rest | {"set": assigned}


def _parse(command: Any) -> Script:
    try:
        words = shlex.split(command) if isinstance(command, str) else []
    except ValueError as error:
        raise InputError(f"The command cannot be read: {error}.") from None
    if not words:
        raise InputError(
            'script needs a command in quotes: script "python train.py --lr {lr}" --lr '
            "'[0.1,0.01]' --metric loss"
        )
    if shell := [word for word in words if word in _SHELL]:
        raise InputError(
            f'The command is not run by a shell, so "{shell[0]}" would reach the program as an '
            "argument. Put the shell's part into a script file, and name that."
        )
    if "{" not in words[0] and not shutil.which(words[0]):
        raise InputError(f'There is no program "{words[0]}" on the PATH. Give its path.')
    return Script(words, Path.cwd())
