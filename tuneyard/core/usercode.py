"""Imports a user's space file, and finds the sibling files that it needs."""

import ast
import builtins
import filecmp
import importlib
import importlib.util
import operator
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from tuneyard.core.domains import IMPORT, OBJECT, unflatten
from tuneyard.errors import InputError

PICKLED = "<notebook>"
"""Stands for the import path of a class that has none, and travels by value."""
PICKLED_MODEL, PICKLED_TRAINABLE = "model.pickle", "trainable.pickle"
PICKLED_OBJECTS, PICKLED_SPACE = "objects.pickle", "space.pickle"
PICKLED_METRICS = "metrics.pickle"
MASKED_MODEL = "masked-model.pickle"
"""`PICKLED_MODEL` as an export gets it: without credentials."""


def name_of(code: object) -> str:
    """What a message calls a class, a function or a script."""
    return getattr(code, "__name__", "script" if hasattr(code, "placeholders") else "function")


def is_installed(path: Path) -> bool:
    """Whether it belongs to a library."""
    return any(map(path.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()]))


class _CopiedModules(MetaPathFinder):
    """Imports a folder's modules from a copy, so that a later edit does not reach the search.

    Each one's `__file__` stays the original, beside which it may read other files.
    """

    folder = Path()
    copy: Path | None = None
    preset: Mapping[str, Any] = {}
    """Globals that each module has before its code runs."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for relative in (f"{stem}/__init__.py", f"{stem}.py"):
            if self.copy and (self.copy / relative).is_file():
                loader = _CopyLoader(name, str(self.folder / relative))
                loader.source = (self.copy / relative).read_bytes()
                loader.preset = self.preset
                return importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        return None


class _CopyLoader(SourceFileLoader):
    source: bytes
    preset: Mapping[str, Any]

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.preset)
        super().exec_module(module)

    def get_code(self, name: str) -> CodeType:
        return self.source_to_code(self.source, self.path)


_copied = _CopiedModules()


class _PrivateModules(_CopiedModules):
    """A folder's modules, which take their names in `sys.modules` only while they import."""

    _lock = threading.RLock()

    def __init__(self, folder: Path) -> None:
        self.folder = self.copy = folder
        # For an import inside a function, which may run long after the model was loaded.
        self.preset = {"__builtins__": vars(builtins) | {"__import__": self._import}}
        self._names = {file.relative_to(folder).parts[0] for file in folder.rglob("*.py")}
        self._names = {name.removesuffix(".py") for name in self._names}
        self._modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec, home = super().find_spec(name, path), self.folder / name.replace(".", "/")
        if not spec and name in self._names and home.is_dir():  # A package with no __init__.py.
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(home)]
        return spec

    @contextmanager
    def visible(self) -> Iterator[None]:
        with self._lock:
            if self in sys.meta_path:
                yield
                return
            namesakes = self._swap(self._modules)
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = self._swap(namesakes)

    def _swap(self, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        """Gives the folder's names to these modules, and returns those that had them."""
        taken = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        replaced = {name: sys.modules.pop(name) for name in taken}
        sys.modules.update(modules)
        return replaced

    def _import(self, name: str, *given: Any, **named: Any) -> ModuleType:
        is_relative = given[3:4] not in ((), (0,)) or named.get("level")
        is_own = is_relative or name.partition(".")[0] in self._names
        with self.visible() if is_own else nullcontext():
            return builtins.__import__(name, *given, **named)


@contextmanager
def privately_imported(file: Path) -> Iterator[None]:
    """Imports an export's space file. Inside the block, its modules can be found by name.

    If the process has the very same code already, as after a search, that is used.
    """
    home = _file_of(sys.modules[file.stem]).parent if file.stem in sys.modules else None
    pairs = ((one, home / one.relative_to(file.parent)) for one in source_files(file) if home)
    is_same = home and all(b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs)
    with nullcontext() if is_same else _PrivateModules(file.parent).visible():
        importlib.import_module(file.stem)
        yield


def import_from_copy(folder: Path, copy: Path | None) -> None:
    """Holds for this process until it is called again. With no copy, imports are as usual."""
    _copied.folder, _copied.copy = folder, copy
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _copied]
    if copy:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _copied)


_active: tuple[Path, dict[Path, bytes]] | None = None


def import_space_file(file: Path) -> ModuleType:
    """Imports the file as Python would run it: its folder comes first on the path.

    If the user has imported a version of the file from elsewhere, their module is used.
    """
    global _active
    folder = file.parent
    if _copied.folder != folder:  # Another space's modules may have the same names.
        import_from_copy(folder, None)
    read = _copied.copy or folder
    files = source_files(read / file.name)
    sources = {folder / source.relative_to(read): source.read_bytes() for source in files}
    if _active != (folder, sources):
        if _active:
            _forget(*_active)
        _active = (folder, sources)
        importlib.invalidate_caches()
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    # A package with no __init__.py would lose to a namesake anywhere on the path, such as the
    # models/ and data/ of a Tuneyard clone.
    nested = (source for source in sources if source.parent != folder)
    for name in {source.relative_to(folder).parts[0] for source in nested}:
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


def source_files(file: Path, folder: Path | None = None) -> list[Path]:
    """The file and every file that it imports from a folder, at any depth, also inside functions.

    The folder is the file's own, unless the file is a module of a package.
    """
    folder, found, unread = folder or file.parent, {file}, [file]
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
