"""What each trial printed, as `logs/t3.log` in the search folder."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from tuneyard.core.s3 import Place
from tuneyard.core.scratch import passing_folder
from tuneyard.store import storage

LIMIT = 2**20
"""Bytes per trial. A longer log keeps its start and its end."""
_GAP = b"\n[Lines were left out here, to keep the log within 1 MB.]\n"
_TENDING_SECONDS = 2


def read_log(file: Place) -> str:
    with suppress(FileNotFoundError):
        return file.read_bytes()[-LIMIT:].decode(errors="replace")
    return ""


def append_text(file: Place, text: str) -> None:
    """To a log that no worker is writing. No fault here stops a search."""
    with suppress(OSError):
        storage.make_folder(file.parent)
        storage.write_file(file, f"{read_log(file)}{text}\n")


@contextmanager
def copying_output(output: Path, errors: Path) -> Iterator[None]:
    """Appends what Python prints to these files too."""
    with (
        output.open("ab", buffering=0) as first,
        errors.open("ab", buffering=0) as second,
        redirect_stdout(_Tee(sys.stdout, first)),
        redirect_stderr(_Tee(sys.stderr, second)),
    ):
        yield


@contextmanager
def logging_to(target: Place, echo: bool) -> Iterator[None]:
    """Appends this process's output to the trial's log. With `echo`, it also still shows."""
    with ExitStack() as stack:
        # On a disk the log is written in place, so that it holds a crash's last words.
        if isinstance(target, Path):
            local = target
            local.parent.mkdir(exist_ok=True)
        else:
            local = Path(stack.enter_context(passing_folder())) / "log"
            local.write_text(read_log(target), encoding="utf-8")
        file = stack.enter_context(local.open("ab", buffering=0))
        done = threading.Event()
        tender = threading.Thread(target=_tend, args=(local, target, done), daemon=True)
        tender.start()
        stack.callback(tender.join)
        stack.callback(done.set)
        stack.enter_context(copying_output(local, local) if echo else _redirected(file))
        yield


def _tend(local: Path, target: Place, done: threading.Event) -> None:
    """Keeps the log within its limit, and up to date on S3. No fault here stops a trial."""
    sent, ended = 0, False
    while not ended:
        ended = done.wait(_TENDING_SECONDS)
        with suppress(OSError):
            if local.stat().st_size > LIMIT:
                with local.open("r+b") as file:
                    file.seek(-LIMIT // 2, io.SEEK_END)
                    end = file.read(LIMIT // 2)
                    file.seek(LIMIT // 8)
                    file.write(_GAP + end)
                    file.truncate()
            now = local.stat()
            if ended and not now.st_size:
                local.unlink()
            elif now.st_size and target != local and now.st_mtime_ns != sent:
                target.write_bytes(local.read_bytes())
                sent = now.st_mtime_ns


@contextmanager
def _redirected(file: IO[bytes]) -> Iterator[None]:
    """By descriptor, so that native code and child processes are logged too."""
    before = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in before:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        for descriptor, saved in before.items():
            os.dup2(saved, descriptor)
            os.close(saved)


class _Tee:
    def __init__(self, stream: IO[str], file: IO[bytes]) -> None:
        self._stream, self._file = stream, file

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._file.write(text.encode(errors="replace"))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
