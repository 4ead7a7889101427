"""The user's program as a search holds it in `code/`, so that one leaderboard has one program."""

import ast
import dis
import inspect
import linecache
import math
import re
import shutil
import symtable
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from types import CodeType
from typing import Any

from tuneyard.core.credentials import masked
from tuneyard.core.script import Script
from tuneyard.core.usercode import PICKLED_METRICS, PICKLED_SPACE, is_installed, source_files
from tuneyard.errors import CodeChanged
from tuneyard.store.trial_files import listing

BY_VALUE = "trainable.txt"
"""The text of the functions that were defined in a notebook or script, and travel as a pickle."""
GLOBALS = "trainable_globals.txt"
"""The assignments that set what those functions read."""
_EXPRESSIONS = "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"
"""The code objects whose text is part of a function's."""


def script_sources(script: Script) -> dict[Path, Path]:
    """A script's program files, by their paths in `code/`."""
    return {
        file.resolve().relative_to(script.folder)
        if script.is_inside(file)
        else Path("elsewhere", file.name): file
        for file in script.program_files()
    }


def imported_sources(folder: Path) -> dict[Path, Path]:
    """The modules in a folder that this process has imported, and those that they may import."""
    if is_installed(folder):
        return {}
    main = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    roots = [main] if main.parent == folder and main.is_file() else []
    for name, module in list(sys.modules.items()):
        stem = folder.joinpath(*name.split("."))
        files = (f"{stem}.py", str(stem / "__init__.py"))
        own = vars(module).get("__file__") if inspect.ismodule(module) else None
        if own in files and name.partition(".")[0] != "tuneyard":
            roots.append(Path(own))
    found = {file for root in roots for file in source_files(root, folder)} - {main}
    return {file.relative_to(folder): file for file in found}


def copy_sources(sources: Mapping[Path, Path], by_value: Iterable[CodeType], copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    for relative, source in sources.items():
        (copy / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy / relative)
    own = [code for code in by_value if not is_installed(Path(code.co_filename))]
    for name, read in (BY_VALUE, _source), (GLOBALS, _globals_set):
        if texts := {masked(text) for code in own for text in read(code)}:
            (copy / name).write_text("\n\n".join(sorted(texts)) + "\n", encoding="utf-8")


def _source(code: CodeType) -> Iterator[str]:
    # Python's own prompt keeps no lines.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if lines and code.co_name not in _EXPRESSIONS:
        with suppress(TokenError):
            yield inspect.cleandoc("".join(["\n", *inspect.getblock(lines)]))


def _globals_set(code: CodeType) -> Iterator[str]:
    """The assignments in a function's script or cell that set the globals that it reads."""
    file = code.co_filename
    stack = ((frame.f_code, line) for frame, line in traceback.walk_stack(None))
    running = (line for one, line in stack if (one.co_filename, one.co_name) == (file, "<module>"))
    now = next(running, math.inf)  # What comes after the search is no part of it.
    read = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    with suppress(SyntaxError):
        tree = _parsed("".join(linecache.getlines(file)))
        done = [one for one in _assignments(tree) if (one.end_lineno or 0) < now]
        yield from map(ast.unparse, _needed(read, done, _assigned))


_parsed = lru_cache(maxsize=8)(ast.parse)


def _assignments(node: ast.AST) -> Iterator[ast.stmt]:
    """The assignments outside any function or class."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _assignments(child)


def _assigned(assignment: Any) -> set[str]:
    """The names on its left side."""
    targets = getattr(assignment, "targets", None) or [assignment.target]
    return {one.id for target in targets for one in ast.walk(target) if isinstance(one, ast.Name)}


def changed_files(now: Path, kept: Path, space_file: str | None) -> list[str]:
    """The files in both folders that have changed so that they may give other scores."""
    return sorted(
        name
        for name in listing(now).keys() - {PICKLED_SPACE, PICKLED_METRICS}
        if (kept / name).is_file()
        and _meaning(now / name, name == space_file) != _meaning(kept / name, name == space_file)
    )


def check_script(script: Script, copy: Path, names: Mapping[str, str]) -> None:
    """Raises if a file has changed. `names` has each copy's path from the script's folder."""
    for name, path in names.items():
        file = script.folder / path
        if not file.is_file() or _meaning(file) != _meaning(copy / name):
            raise CodeChanged(
                f"{path} {CodeChanged.SIGN}, so no more trials were started. The search has a copy "
                f"of it as it was, in code/{name}. Put that back, or start a new search. "
                "If the program itself writes that file, delete the copy."
            )


def _meaning(file: Path, is_space_file: bool = False) -> object:
    """The content without comments and layout; and without a space's grid and flags."""
    content = file.read_bytes()
    if file.name in (BY_VALUE, GLOBALS):  # Earlier formats did not mask them.
        content = masked(content.decode()).encode()
    if file.name == BY_VALUE:
        return re.sub(rb"(?m)(^|\s)#.*", b"", content).split()
    if file.suffix != ".py":
        return content
    try:
        statements = ast.parse(content).body
    except (SyntaxError, ValueError):
        return content
    return [*map(ast.dump, _without_space(statements) if is_space_file else statements)]


def _without_space(statements: list[ast.stmt]) -> list[ast.AST]:
    """The functions and classes, what `SPACE` trains, and whatever those depend on."""
    kept: list[ast.AST] = [*_trained(statements)]
    kept += [one for one in statements if not (_defined(one) or "__main__" in ast.dump(one))]
    return [*kept, *_needed(set().union(*map(_globals_read, kept)), statements, _defined)]


def _needed(
    names: set[str], statements: list[ast.stmt], sets: Callable[[ast.stmt], set[str]]
) -> Iterator[ast.stmt]:
    """The statements that set these names, or the names from which those are computed."""
    for one in reversed(statements):
        if names & sets(one):
            yield one
            names = names | _globals_read(one)


def _trained(statements: list[ast.stmt]) -> Iterator[ast.expr]:
    for call in (node for one in statements for node in ast.walk(one)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("SearchSpace"):
            yield from call.args[:1]
            trained = ("trainable", "model", "metrics")
            yield from (keyword.value for keyword in call.keywords if keyword.arg in trained)


def _defined(statement: ast.stmt) -> set[str]:
    """The names that an import or a plain assignment binds."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {(one.asname or one.name).partition(".")[0] for one in aliases} - {"*"}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def _globals_read(node: ast.AST) -> set[str]:
    tables, names = [symtable.symtable(ast.unparse(node), "", "exec")], set()
    while tables:
        table = tables.pop()
        names |= {one.get_name() for one in table.get_symbols() if one.is_global()}
        tables += table.get_children()
    return names
