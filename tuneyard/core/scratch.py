"""Temporary folders. One that a kill left behind is removed by the next command.

They need shared file locks, which `filelock` lacks. So this module alone uses `fcntl`.
"""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "tuneyard-scratch-"


def cache_folder() -> Path:
    """For what outlasts a command, and can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tuneyard"


def scratch_path(name: str) -> Path:
    return Path(tempfile.gettempdir()) / f"{_PREFIX}{name}"


@contextmanager
def scratch_folder(name: str | None = None) -> Iterator[Path]:
    """Processes of one machine that give the same name share it. The last to leave removes it."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
        _remove_unless_held(lock.parent)
    folder = scratch_path(name or uuid.uuid4().hex[:12])
    while (descriptor := _hold(folder)) is None:
        continue
    try:
        yield folder
    finally:
        os.close(descriptor)
        _remove_unless_held(folder)


@functools.cache
def lasting_scratch(name: str | None = None) -> Path:
    """A `scratch_folder` that is held until this process ends."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder(name))


def passing_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=lasting_scratch(), ignore_cleanup_errors=True)


def is_locked(file: Path) -> bool:
    """Whether a `FileLock` is held on it. Two processes that ask at once do not see each other."""
    with file.open() as opened, suppress(BlockingIOError):
        fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True


def _hold(folder: Path) -> int | None:
    """The descriptor of a shared lock. None if another process removed the folder meanwhile."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileNotFoundError):
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
    return None


def _remove_unless_held(folder: Path) -> None:
    with suppress(OSError), (folder / "lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Moved first, so that a newcomer of the same name starts from an empty folder.
        doomed = folder.rename(scratch_path(uuid.uuid4().hex[:12]))
        shutil.rmtree(doomed, ignore_errors=True)
