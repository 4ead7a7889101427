"""Tuneyard's own process: how it was started, its imports, environment and signals."""

import gc
import getpass
import glob
import os
import random
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError

_is_own = "".join(sys.argv[:1]).endswith("ray/_private/workers/default_worker.py")
"""Whether Tuneyard started this process, as a command or a worker. Elsewhere it is a guest."""


@contextmanager
def short_lived() -> Iterator[None]:
    """Marks this process as Tuneyard's own, and has it collect garbage less often.

    Put it around a whole program. Its imports make a million objects, and searching those for
    garbage would take over a second.
    """
    global _is_own
    _is_own = True
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.freeze()  # Or Python searches them all again as it exits.


@contextmanager
def importing(without: Iterable[str] = ()) -> Iterator[None]:
    """Speeds up a framework's import: it collects no garbage, and hides the modules in `without`.

    They can be imported afterwards as usual, but the framework does without them for good. So in a
    user's own process, this does nothing.
    """
    if not _is_own:
        yield
        return
    hidden = [name for name in without if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


@contextmanager
def private_randomness() -> Iterator[None]:
    """Puts Python's and NumPy's global generators back as they were."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces a library's attribute for a while. It raises if there is none of that name."""
    stock = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, stock)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets variables for what is started or imported inside, and then puts the old ones back."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)


_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
    _SIGNALS.append(signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.explained = False
        """Whether the user has been told how to go on."""


class Signals:
    """Raises `Interrupted` where the program stands, or holds it until `check` is called."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._holding = False

    def install(self) -> None:
        """Ray puts in its own handlers when it starts and when it tunes. Call this after each."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        # A second signal must not cut short the clean-up after the first.
        if self.received is None:
            self.received = number
            if not self._holding:
                raise Interrupted(number)

    @contextmanager
    def held(self) -> Iterator[None]:
        """For Ray's native code, which would turn the exception into something else."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            self.install()

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)


@contextmanager
def catching_signals() -> Iterator[Signals]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    signals = Signals()
    signals.install()
    try:
        yield signals
    except Exception:
        signals.check()  # An import that is cut short may raise an error of its own.
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


def check_no_library_is_hidden() -> None:
    """Ray puts the working folder first on its workers' path, where no trial could then start."""
    for name in ("numpy", "pandas", "pyarrow", "pydantic", "ray"):
        if Path(f"{name}.py").is_file():
            raise InputError(_hides(Path(f"{name}.py").absolute()))


def hidden_library(traceback: str) -> str:
    """A line on the user's file that has the name of a library in this traceback, if any has."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    own = [Path(entry).absolute() for entry in sys.path if not entry.startswith(tuple(libraries))]
    # Unlike `Path.glob`, this passes over a folder that it may not list.
    files = (folder / name for folder in own for name in glob.glob("*.py", root_dir=folder))  # noqa: PTH207
    for file in files:
        # An error in the user's own datasets.py, say, is not about its name.
        imported = re.search(rf"(module|from|named) '{re.escape(file.stem)}[.']", traceback)
        if imported and PathFinder.find_spec(file.stem, libraries):
            return f"\n{_hides(file)}"
    return ""


def _hides(file: Path) -> str:
    return f"{file} is imported in place of the library {file.stem}. Rename that file."


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have only a number.
        return str(os.getuid())


def calling(module: str, function: str) -> list[str]:
    """The command that runs one of our functions. -P keeps a user's modules from hiding any."""
    home = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({home!r}); from {module} import {function}; {function}()"
    return [sys.executable, "-P", "-c", code]


def command(*arguments: object) -> str:
    """Spelled the way this program was started."""
    script = sys.argv[0] if sys.argv else ""
    by_script = script.endswith("tune_main.py")
    start = [program("python"), script] if by_script else [program("tuneyard")]
    return shlex.join([*start, *map(str, arguments)])


def program(name: str) -> str:
    """A program of this environment: its bare name if that finds it, else its path."""
    ours = Path(sys.executable).parent / name
    found = shutil.which(name)
    if not ours.exists() or (found and Path(found).parent == ours.parent):
        return name
    return os.path.relpath(ours) if ours.is_relative_to(Path.cwd()) else str(ours)
