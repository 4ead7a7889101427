"""Keeps a second process out of a search folder: a lock on a disk, and a lease on S3."""

import json
import os
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tuneyard.core.s3 import Place, S3Error, S3Path
from tuneyard.core.scratch import is_locked
from tuneyard.store import storage

SECONDS = 30.0
"""How long a lease lasts without being renewed."""


class Held(Exception):
    """Another process has the folder. Either kind of lock raises it from `hold`."""


@dataclass(frozen=True)
class Holder:
    """The process that has the folder. It may be on another machine that shares the disk."""

    pid: int
    dashboard: str | None


class DiskLock:
    """An `flock`, as in every release. The system frees it when its holder dies."""

    def __init__(self, folder: Path) -> None:
        self.place = folder / ".tuneyard.lock"
        self._descriptors: list[int] = []

    @contextmanager
    def hold(self, say: Callable[[str], None]) -> Iterator[None]:
        lock = FileLock(self.place, preserve_lock_file=True, on_acquired=self._descriptors.append)
        try:
            lock.acquire(timeout=0.5)  # `is_held` in another process takes it for an instant.
        except Timeout:
            raise Held from None
        try:
            self.announce(None)
            storage.remove_unfinished(self.place.parent)
            yield
        finally:
            self._write("")
            self._descriptors.clear()
            lock.release()

    def is_held(self) -> bool:
        with suppress(OSError):
            return is_locked(self.place)
        return False

    def check(self) -> None:
        """Unlike a lease, it cannot be lost."""

    def announce(self, dashboard: str | None) -> None:
        self._write(json.dumps({"pid": os.getpid(), "dashboard": dashboard}))

    def holder(self) -> Holder | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            said = json.loads(self.place.read_bytes())
            if self.is_held():
                return Holder(int(said["pid"]), said["dashboard"])
        return None

    def _write(self, text: str) -> None:
        """Uses the locked descriptor: on NFS, closing a second one would drop the lock."""
        for descriptor in self._descriptors:
            with suppress(OSError):  # A full disk is reported by the next write that matters.
                os.ftruncate(descriptor, 0)
                os.pwrite(descriptor, text.encode(), 0)


class Lease:
    """S3 has no locks, so a process writes a claim under a name of its own and lists the claims.

    Of two that do so at once, at least one sees the other. The holder keeps renewing its claim.
    One that has not been renewed for `SECONDS`, by the server's clock, has expired.
    """

    def __init__(self, folder: S3Path) -> None:
        self.place = folder / ".tuneyard.lease"
        self._claim: S3Path | None = None
        self._renewed_at = (0.0, 0.0)
        self._renewing = threading.Lock()
        self._lost = False

    @contextmanager
    def hold(self, say: Callable[[str], None]) -> Iterator[None]:
        claim, done = self.place / uuid.uuid4().hex, threading.Event()
        heart = threading.Thread(target=self._beat, args=[done], daemon=True)
        with FileLock(_witness(claim.name)):
            try:
                self._take(claim, say)
                self._claim, self._lost = claim, False
                heart.start()
                yield
            finally:
                done.set()
                with self._renewing, suppress(OSError):
                    self._claim = None
                    claim.remove()
                    _witness(claim.name).unlink()

    def is_held(self) -> bool:
        """By this machine's clock, so it is for display only."""
        return any(time.time() - at <= SECONDS for at in self._claims().values())

    def check(self) -> None:
        """Called before each write. Raises if the folder has been lost to another process."""
        if self._claim and self._lapsing():
            self._renew()
        if self._lost:
            raise S3Error(
                f"Another process took over {self.place.parent} while this one was out of touch"
            )

    def _claims(self) -> dict[str, float]:
        """When each claim was last renewed: 0 if its process is known to be dead."""
        files = (info for info in self.place.listing() if info.is_file)
        return {f.base_name: 0 if _died_here(f.base_name) else f.mtime_ns / 1e9 for f in files}

    def _take(self, claim: S3Path, say: Callable[[str], None]) -> None:
        first_seen: dict[str, float] = {}
        while True:
            self._renewed_at = _clocks()
            claim.write_bytes(b"held\n")
            claims = self._claims()
            now = claims.pop(claim.name, None)
            rivals = {name: at for name, at in claims.items() if now is None or now - at <= SECONDS}
            if now is not None and not rivals:
                break
            if any(at > first_seen.get(name, at) for name, at in rivals.items()):
                raise Held
            if not first_seen:
                wait = f"If it is dead, its lease ends within {SECONDS:g} seconds."
                say(f"Another process has claimed {self.place.parent}. {wait}")
            first_seen |= rivals
            claim.remove()  # Or two that came at once would each take the other for the holder.
            time.sleep(random.uniform(1, 2) * SECONDS / 30)
        for name in claims:
            (self.place / name).remove()
            with suppress(OSError):
                _witness(name).unlink()

    def _lapsing(self) -> bool:
        age = max(now - then for now, then in zip(_clocks(), self._renewed_at, strict=True))
        return age > SECONDS / 2

    def _renew(self) -> None:
        """A successor deletes the expired claim first, so a missing claim means a takeover."""
        with self._renewing:
            if self._claim is None or self._lost:
                return
            began, gone = _clocks(), self._lapsing() and not self._claim.is_file()
            if not gone:
                self._claim.write_bytes(b"held\n")
            self._lost = gone or (self._lapsing() and self._has_rival(self._claim))
            self._renewed_at = began

    def _has_rival(self, claim: S3Path) -> bool:
        return any(at and name != claim.name for name, at in self._claims().items())

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(SECONDS / 10):
            with suppress(OSError):  # If it keeps failing, so will `check`.
                self._renew()


def lock_of(folder: Place) -> DiskLock | Lease:
    return Lease(folder) if isinstance(folder, S3Path) else DiskLock(folder)


def _clocks() -> tuple[float, float]:
    """Both, as the wall clock may be set back and the monotonic one stops in a laptop's sleep."""
    return time.time(), time.monotonic()


def _witness(name: str) -> Path:
    """A local file that the claim's process keeps locked, so that its death here shows at once."""
    return Path(tempfile.gettempdir()) / f"tuneyard-lease-{name}"


def _died_here(name: str) -> bool:
    with suppress(OSError):
        return not is_locked(_witness(name))
    return False
