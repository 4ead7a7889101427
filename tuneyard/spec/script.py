"""The space of `script "COMMAND"`: each placeholder is a hyperparameter, given by its flag."""

import ast
import difflib
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneyard.core.domains import identity
from tuneyard.core.flags import COMMON_FLAGS
from tuneyard.core.script import OPTION, OWN_PLACEHOLDERS, Script
from tuneyard.errors import InputError
from tuneyard.spec.hyperparameters import from_flag
from tuneyard.spec.request import FLAG_PREFIX, RESERVED, assignments
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import SearchSpace

_SHELL = ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1")


def script_space(flags: Mapping[str, Any]) -> tuple[SearchSpace, dict[str, Any]]:
    """The space, and the flags that are left for the search."""
    rest = dict(flags)
    script = parse_command(rest.pop("command", None))
    assigned, params = dict(assignments(rest.pop("set", None))), {}
    names = [name for name in script.placeholders if name != "checkpoint"]
    if "config" in names and "config" not in rest:  # Its file needs no placeholder for each.
        names += [name for name in (*_own_flags(rest), *assigned) if name not in names]
    for name in names:
        given = assigned if name in assigned else rest
        if name in OWN_PLACEHOLDERS and name not in given:
            continue
        if (value := given.pop(name, True)) is True:
            raise InputError(
                f"The command takes {name}, so give its values, as in --{name} '[1,2]'. For "
                f"braces that are no placeholder, write {{{{{name}}}}}."
            )
        params[name] = from_flag(name, kept_apart(value), takes_lists=False)
        if name in rest and name not in RESERVED:
            assigned[name] = value  # So that `sort_flags` sees that it is given both ways.
    return SearchSpace(script, params), rest | {"set": assigned}


def _own_flags(flags: Mapping[str, Any]) -> list[str]:
    """Those that no search has. One that is nearly a search's is taken for a slip."""
    known = [*COMMON_FLAGS, "epochs"]
    own = [name for name in flags if name.removeprefix(FLAG_PREFIX) not in known]
    for name in own:
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            raise InputError(
                f"Did you mean --{close}? If {name} is for {{config}}, write --set {name}=VALUES."
            )
    return own


def with_spellings(spec: SearchSpec, flags: Mapping[str, Any]) -> SearchSpec:
    """The spec with how each listed value was first typed, which is how the script gets it."""
    given = {**flags, **assignments(flags.get("set"))}
    spellings = {}
    for name in spec.params:
        if typed := dict(_literals(given.get(name))) | spec.spellings.get(name, {}):
            spellings[name] = typed
    return spec.changed(spellings=spellings)


def _literals(typed: Any) -> Iterator[tuple[str, str]]:
    """Each listed value in a flag's text, and each part of one: as JSON, and as it was typed."""
    try:
        source = typed.strip() if isinstance(typed, str) else ""
        top = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        return
    if isinstance(top, ast.Call) and not ast.unparse(top.func).endswith(("choice", "grid_search")):
        return  # A range's ends are not its values.
    unread = [top]
    while unread:
        node = unread.pop()
        unread += getattr(node, "elts", None) or getattr(node, "args", [])
        with suppress(ValueError, TypeError):
            if not isinstance(value := ast.literal_eval(node), str):
                yield identity(value), str(ast.get_source_segment(source, node))


def kept_apart(typed: Any) -> Any:
    """1.1 and 1.10 in one list are two versions and not one number, so all become text."""
    found = {*_literals(typed)}
    if len(dict(found)) == len(found) or typed.count("[") > 1 or "(" in typed:
        return typed
    return [part.strip(" '\"") for part in typed.strip(" []").split(",")]


def parse_command(command: Any) -> Script:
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
    for word in words:
        if (option := OPTION.search(word.replace("{{--", ""))) and option[0] != word:
            raise InputError(f'{option[0]} must be a word of its own, and not a part of "{word}".')
    if "{" not in words[0] and not shutil.which(words[0]):
        raise InputError(f'There is no program "{words[0]}" on the PATH. Give its path.')
    return Script(words, Path.cwd())
