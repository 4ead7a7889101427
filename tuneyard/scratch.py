"""A temporary folder for one command: prepared data and Ray's own files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "tuneyard-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Removed on exit. One that a kill left behind is removed by the next command."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/held"):
        try:
            with FileLock(lock.with_name("lock"), timeout=0):
                shutil.rmtree(lock.parent, ignore_errors=True)
        except (Timeout, OSError):
            continue
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with FileLock(folder / "lock"):
            (folder / "held").touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
