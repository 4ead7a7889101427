"""Keeps a second process out of a search folder on a disk."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneyard.store import durable


class Held(Exception):
    """Another process has the folder."""


class DiskLock:
    """The system lets go of it when the holder dies."""

    def __init__(self, folder: Path) -> None:
        self.place = folder / ".tuneyard.lock"

    @contextmanager
    def hold(self, say: Callable[[str], None]) -> Iterator[None]:
        self.place.parent.mkdir(parents=True, exist_ok=True)
        with self.place.open("a") as file:
            # `is_held` in another process holds the lock for an instant.
            for _ in range(20):
                if try_lock(file.fileno(), fcntl.LOCK_EX):
                    break
                time.sleep(0.025)
            else:
                raise Held
            for leftover in self.place.parent.glob(f"{durable.STAGING}*"):
                durable.remove(leftover)
            yield

    def is_held(self) -> bool:
        try:
            with self.place.open() as file:
                return not try_lock(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
