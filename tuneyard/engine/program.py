"""The user's program as a search holds it in `code/`, so that one leaderboard has one program."""

import ast
import dis
import inspect
import linecache
import re
import shutil
import symtable
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from types import CodeType

from tuneyard.core.script import Script
from tuneyard.core.usercode import PICKLED_SPACE, is_installed, source_files
from tuneyard.errors import CodeChanged

BY_VALUE = "trainable.txt"
"""The text of the functions that were defined in a notebook or script, and travel as a pickle."""
_EXPRESSIONS = "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"
"""Their text is part of a function's."""


def script_sources(script: Script) -> dict[Path, Path]:
    """By their paths in `code/`."""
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
    if texts := {text for code in by_value for text in _texts(code)}:
        (copy / BY_VALUE).write_text("\n\n".join(sorted(texts)) + "\n", encoding="utf-8")


def _texts(code: CodeType) -> Iterator[str]:
    """A function's source, and the assignments in its script that set what it reads."""
    lines = linecache.getlines(code.co_filename)  # Python's own prompt keeps none.
    if not (own := lines[code.co_firstlineno - 1 :]) or is_installed(Path(code.co_filename)):
        return
    with suppress(TokenError, SyntaxError):
        if code.co_name not in _EXPRESSIONS:
            yield inspect.cleandoc("".join(["\n", *inspect.getblock(own)]))
        read = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
        yield from map(ast.unparse, _setting(read, _assignments("".join(lines))))


@lru_cache(maxsize=8)
def _assignments(source: str) -> list[ast.stmt]:
    """Those at the top level, and under an `if` there such as the one for `__main__`."""
    blocks = (one.body if isinstance(one, ast.If) else [one] for one in ast.parse(source).body)
    return [one for block in blocks for one in block if isinstance(one, ast.Assign | ast.AnnAssign)]


def changed_files(now: Path, kept: Path, space_file: str | None) -> list[str]:
    """Those in both folders that may now give other scores."""
    names = (path.relative_to(now).as_posix() for path in now.rglob("*") if path.is_file())
    return sorted(
        name
        for name in names
        if name != PICKLED_SPACE
        and (kept / name).is_file()
        and _meaning(now / name, name == space_file) != _meaning(kept / name, name == space_file)
    )


def check_script(script: Script, copy: Path, names: Mapping[str, str]) -> None:
    """`names` gives, for each file in `copy`, its path from the script's folder."""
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
    return [*kept, *_setting(set().union(*map(_globals_read, kept)), statements)]


def _setting(names: set[str], statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that set these names, or the names from which those are computed."""
    for one in reversed(statements):
        if names & _defined(one):
            yield one
            names = names | _globals_read(one)


def _trained(statements: list[ast.stmt]) -> Iterator[ast.expr]:
    for call in (node for one in statements for node in ast.walk(one)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("SearchSpace"):
            yield from call.args[:1]
            yield from (
                k.value for k in call.keywords if k.arg in ("trainable", "model", "metrics")
            )


def _defined(statement: ast.stmt) -> set[str]:
    """The names that an import or a plain assignment binds."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {(one.asname or one.name).partition(".")[0] for one in aliases} - {"*"}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Assign(targets=[ast.Tuple(elts=parts)]) if all(
            isinstance(one, ast.Name) for one in parts
        ):
            return set(map(ast.unparse, parts))
    return set()


def _globals_read(node: ast.AST) -> set[str]:
    tables, names = [symtable.symtable(ast.unparse(node), "", "exec")], set()
    while tables:
        table = tables.pop()
        names |= {one.get_name() for one in table.get_symbols() if one.is_global()}
        tables += table.get_children()
    return names
