"""Keeps a second process out of a search folder: a lock on a disk, and a lease on S3."""

import fcntl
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

from tuneyard.core.s3 import S3Error, S3Path
from tuneyard.store.storage import STAGING, _remove_from_disk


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
            for leftover in self.place.parent.glob(f"{STAGING}*"):
                _remove_from_disk(leftover)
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


# Keeps a second process out of a search folder on S3, which has no locks.
#
# A process writes a claim under a name of its own, and then lists the claims. Of two that do so at
# once, at least one sees the other. The holder writes its claim again and again, and a claim that
# has stood still for `SECONDS`, by the server's clock, is void.


SECONDS = 30.0


class Lease:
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
        with _witness(claim.name).open("w") as witness:
            fcntl.flock(witness, fcntl.LOCK_EX)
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
        """Raises unless the lease has time left for a write. Call it before each."""
        if self._claim and self._lapsing():
            self._renew()
        if self._lost:
            raise S3Error(
                f"Another process took over {self.place.parent} while this one was out of touch"
            )

    def _claims(self) -> dict[str, float]:
        """When each was last written. Those of processes known to be dead count as ancient."""
        files = (info for info in self.place.listing() if info.is_file)
        return {f.base_name: 0 if _died_here(f.base_name) else f.mtime_ns / 1e9 for f in files}

    def _take(self, claim: S3Path, say: Callable[[str], None]) -> None:
        first_seen: dict[str, float] = {}
        while True:
            self._write(claim)
            claims = self._claims()
            now = claims.pop(claim.name, None)
            rivals = {name: at for name, at in claims.items() if now is None or now - at <= SECONDS}
            if now is not None and not rivals:
                break
            if any(at > first_seen.get(name, at) for name, at in rivals.items()):
                raise Held
            if not first_seen:
                say(
                    f"Another process has claimed {self.place.parent}. If it is dead, its lease "
                    f"ends within {SECONDS:g} seconds."
                )
            first_seen |= rivals
            claim.remove()  # Or two that came at once would each take the other for the holder.
            time.sleep(random.uniform(1, 2) * SECONDS / 30)
        for name in claims:
            (self.place / name).remove()
            with suppress(OSError):
                _witness(name).unlink()

    def _write(self, claim: S3Path) -> None:
        began = _clocks()
        claim.write_bytes(b"held\n")
        self._renewed_at = began

    def _lapsing(self) -> bool:
        age = max(now - then for now, then in zip(_clocks(), self._renewed_at, strict=True))
        return age > SECONDS / 2

    def _renew(self) -> None:
        """A successor deletes the void claim before it writes anything, which gives it away."""
        with self._renewing:
            if self._claim is None or self._lost:
                return
            began, void = _clocks(), self._lapsing() and not self._claim.is_file()
            if not void:
                self._claim.write_bytes(b"held\n")
            if void or (self._lapsing() and self._has_rival(self._claim)):
                self._lost = True
            self._renewed_at = began

    def _has_rival(self, claim: S3Path) -> bool:
        return any(at and name != claim.name for name, at in self._claims().items())

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(SECONDS / 10):
            with suppress(OSError):  # If it keeps failing, so will `check`.
                self._renew()


def _clocks() -> tuple[float, float]:
    """The first may be set back, and the second stands still while a laptop sleeps."""
    return time.time(), time.monotonic()


def _witness(name: str) -> Path:
    """A local file that the claim's process keeps locked, so that its death here shows at once."""
    return Path(tempfile.gettempdir()) / f"tuneyard-lease-{name}"


def _died_here(name: str) -> bool:
    try:
        with _witness(name).open() as file:
            return try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
