"""Imports a user's space file, and finds the sibling files that it needs."""

import ast
import importlib
import json
import operator
import re
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import cloudpickle

from tuneyard.core.domains import IMPORT, OBJECT, unflatten
from tuneyard.errors import InputError

PICKLED = "<notebook>"
"""Stands for the import path of a class that has none, and travels by value."""
PICKLED_MODEL, PICKLED_TRAINABLE = "model.pickle", "trainable.pickle"
PICKLED_OBJECTS, PICKLED_SPACE = "objects.pickle", "space.pickle"
PICKLED_METRICS = "metrics.pickle"


@dataclass(frozen=True)
class Script:
    """A program that stands in a space for its Trainable."""

    words: list[str]
    """Its command, split into arguments, with the `{name}` placeholders still in them."""
    folder: Path
    """Where it runs."""

    @property
    def placeholders(self) -> list[str]:
        found = (match[2] for word in self.words for match in _PLACEHOLDER.finditer(word))
        return list(dict.fromkeys(filter(None, found)))

    def arguments(self, values: Mapping[str, Any]) -> list[str]:
        def text(match: re.Match[str]) -> str:
            value = match[1] or values[match[2]]
            return value if isinstance(value, str) else json.dumps(value)

        return [_PLACEHOLDER.sub(text, word) for word in self.words]

    def files(self) -> list[Path]:
        """Those in its folder that the command names, and the Python files that they import."""
        files = []
        for word in self.words:
            path = self.folder / word.rpartition("=")[2]
            with suppress(OSError):  # A word may be too long for a file's name.
                if path.is_file() and path.resolve().is_relative_to(self.folder):
                    files += source_files(path) if path.suffix == ".py" else [path]
        return files


_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|\{([A-Za-z_]\w*)\}")
"""`{name}`, or `{{name}}`, which stands for the text `{name}`."""


class Observer(Protocol):
    """The callbacks and the stopper of a `Tuner`. The controller tells them of each trial."""

    def begin(self, folder: str) -> None: ...

    def on_start(self, trial: int, config: dict[str, Any]) -> None: ...

    def on_result(self, trial: int, result: dict[str, Any]) -> bool:
        """Returns whether the trial is to end."""

    def on_end(self, trial: int, failed: bool) -> None: ...

    def stops_all(self) -> bool: ...

    def finish(self) -> None: ...


def name_of(code: object) -> str:
    """What a message calls a class, a function or a script."""
    return "script" if isinstance(code, Script) else getattr(code, "__name__", "function")


_active: tuple[Path, dict[Path, bytes]] | None = None


def import_space_file(file: Path) -> ModuleType:
    """Imports the file as Python would run it: its folder comes first on the path.

    If the user has imported the same code from elsewhere, as a notebook does before it loads the
    winner with its copy of that code, their module is used.
    """
    global _active
    folder = file.parent
    sources = {source: source.read_bytes() for source in source_files(file)}
    if _active != (folder, sources):
        if _active:
            _forget(*_active)
        _active = (folder, sources)
        importlib.invalidate_caches()
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    # A package with no __init__.py would lose to a namesake anywhere on the path, such as the
    # models/ and data/ of a Tuneyard clone.
    for name in {
        source.relative_to(folder).parts[0] for source in sources if source.parent != folder
    }:
        if name not in sys.modules and not (folder / name / "__init__.py").exists():
            sys.modules[name] = package = ModuleType(name)
            package.__path__ = [str(folder / name)]
    taken = sys.modules.get(file.stem)
    if "." in file.stem or (taken and not _is_users(_file_of(taken), file)):
        raise InputError(f"Python cannot import {file.name} under that name. Rename the file.")
    # Bytecode would litter a search's code/, and goes stale when an edit keeps size and second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(file.stem)
    finally:
        sys.dont_write_bytecode = before


def _is_users(loaded: Path, file: Path) -> bool:
    """Whether a loaded module is this file or a version of it, and not a library's namesake."""
    libraries = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")}
    return loaded == file or (loaded.name == file.name and loaded.parent not in libraries)


def _forget(folder: Path, sources: Mapping[Path, bytes]) -> None:
    """Unloads the previous space, whose module names the next one may share."""
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    for source in sources:
        parts = source.relative_to(folder).with_suffix("").parts
        name = ".".join(part for part in parts if part != "__init__")
        if name in sys.modules and _file_of(sys.modules[name]) == source:
            del sys.modules[name]
        if getattr(sys.modules.get(parts[0]), "__path__", None) == [str(folder / parts[0])]:
            del sys.modules[parts[0]]


def _file_of(module: ModuleType) -> Path:
    return Path(getattr(module, "__file__", None) or "").resolve()


def source_files(file: Path) -> list[Path]:
    """The file and every file beside it that it imports, at any depth, also inside functions."""
    folder, found, unread = file.parent, {file}, [file]
    while unread:
        source = unread.pop()
        for parts in _imported_names(source, folder):
            for depth in range(1, len(parts) + 1):
                stem = folder.joinpath(*parts[:depth])
                for candidate in (stem.parent / f"{stem.name}.py", stem / "__init__.py"):
                    if candidate not in found and candidate.is_file():
                        found.add(candidate)
                        unread.append(candidate)
    return sorted(found)


def imported_modules(file: Path | None) -> set[str]:
    """The top-level modules that a space's files import, other than each other and Tuneyard."""
    if file is None:
        return set()
    sources = source_files(file)
    names = {parts[0] for source in sources for parts in _imported_names(source, file.parent)}
    return names - {Path(source.relative_to(file.parent).parts[0]).stem for source in sources}


def _imported_names(source: Path, folder: Path) -> list[list[str]]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):
        return []  # Importing the file reports it better.
    package = list(source.relative_to(folder).parts[:-1])
    names: list[list[str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = base + (node.module.split(".") if node.module else [])
            names += [[*base, alias.name] for alias in node.names]
    return [parts for parts in names if parts[0] != "tuneyard"]


def import_path(cls: Any) -> str:
    """How another process finds the class or function, or `PICKLED` if it cannot."""
    with suppress(ImportError, AttributeError):
        path = f"{cls.__module__}:{cls.__qualname__}"
        if cls.__module__ != "__main__" and _imported(path) is cls:
            return path
    return PICKLED


def _imported(path: str) -> Any:
    """`pkgutil.resolve_name` would refuse a file such as my-space.py, which Python can import."""
    module, _, name = path.partition(":")
    return operator.attrgetter(name)(importlib.import_module(module))


def load_class(path: str, pickled: Path) -> Any:
    if path == PICKLED:
        return cloudpickle.loads(pickled.read_bytes())
    return _imported(path)


def live_config(config: Mapping[str, Any], objects: Mapping[str, Any] = {}) -> dict[str, Any]:
    """A stored config as its Trainable expects it: nested again, with real classes and objects."""

    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve(item) for item in value]
        if not isinstance(value, dict):
            return value
        if IMPORT in value:
            return _imported(value[IMPORT])
        return objects[value[OBJECT]] if OBJECT in value else {k: resolve(value[k]) for k in value}

    return resolve(unflatten(config))
