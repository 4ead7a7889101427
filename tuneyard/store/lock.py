"""Keeps a second process out of a search folder on a disk."""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tuneyard.store import durable


class Held(Exception):
    """Another process has the folder."""


@dataclass(frozen=True)
class Holder:
    """The process that has the folder. It may be on another machine that shares the disk."""

    pid: int
    dashboard: str | None
    lock: Path


class DiskLock:
    """The system lets go of it when the holder dies."""

    def __init__(self, folder: Path) -> None:
        self.place = folder / ".tuneyard.lock"
        self._descriptor: int | None = None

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
            self._descriptor = file.fileno()
            try:
                self.announce(None)
                yield
            finally:
                self._write("")
                self._descriptor = None

    def announce(self, dashboard: str | None) -> None:
        self._write(json.dumps({"pid": os.getpid(), "dashboard": dashboard}))

    def _write(self, text: str) -> None:
        """Through the locked descriptor: on NFS, closing a second one would drop the lock."""
        if self._descriptor is not None:
            with suppress(OSError):  # A full disk is reported by a write that matters.
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, text.encode())

    def holder(self) -> Holder | None:
        try:
            said = json.loads(self.place.read_bytes())
            holder = Holder(int(said["pid"]), said["dashboard"], self.place)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return holder if self.is_held() else None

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
