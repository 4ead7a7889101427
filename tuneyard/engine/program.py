"""The user's program as a search holds it in `code/`, so that one leaderboard has one program."""

import ast
import inspect
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType

from tuneyard.core.script import Script
from tuneyard.core.usercode import PICKLED_SPACE, is_installed, source_files
from tuneyard.errors import CodeChanged

BY_VALUE = "trainable.txt"
"""The text of the functions that were defined in a notebook or script, and travel as a pickle."""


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
    texts = set()
    for code in by_value:
        with suppress(OSError):  # Python's own prompt keeps no text.
            if not is_installed(Path(code.co_filename)):
                texts.add(inspect.cleandoc("\n" + inspect.getsource(code)))
    if texts:
        (copy / BY_VALUE).write_text("\n\n".join(sorted(texts)) + "\n", encoding="utf-8")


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
                f"of it as it was, in code/{name}. Put that back, or start a new search."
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
    if is_space_file:
        statements = _without_space(statements)
    return [*map(ast.dump, statements)]


def _without_space(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Leaves out the assignments that no function or class depends on, such as `SPACE`."""

    def names(nodes: Iterable[ast.AST]) -> set[str]:
        return {one.id for node in nodes for one in ast.walk(node) if isinstance(one, ast.Name)}

    imports = ast.Import | ast.ImportFrom
    kept = [one for one in statements if not isinstance(one, ast.Assign | imports)]
    used = names(kept)
    for one in reversed(statements):
        imported = {(a.asname or a.name).partition(".")[0] for a in getattr(one, "names", ())}
        if used & (names(one.targets) if isinstance(one, ast.Assign) else imported):
            kept.append(one)
            used |= names([one])
    return kept
