"""Starts processes that outlive their terminal, and finds them again."""

import hashlib
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
from pydantic import BaseModel

from tuneyard.core.process import command
from tuneyard.core.scratch import cache_folder
from tuneyard.store.folder import SearchFolder

TAIL = 60_000
"""Bytes of a log that are read."""
_starting = threading.Lock()


def spawn(
    words: list[str], variables: Mapping[str, str], output: IO[bytes] | int, **options: Any
) -> subprocess.Popen[bytes]:
    """Runs a program with no terminal. Each of its lines reaches `output` at once."""
    return subprocess.Popen(
        words,
        env={**variables, "PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "0"},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        **options,
    )


def error_in(output: str) -> str | None:
    """The message of the program's last error."""
    _, found, message = f"\n{output}".rpartition("\nError: ")
    return message.strip() if found else None


class Launch(BaseModel):
    """The latest process that the app or `--detach` started for a search on this machine."""

    folder: str
    arguments: list[str]
    started_in: Path
    at: float
    pid: int
    offset: int
    """Where its output begins in the log."""

    @property
    def log(self) -> Path:
        return _launch_folder(self.folder) / "log"

    def _process(self) -> psutil.Process | None:
        """It is known by its open log, since an id may be reused, or be another machine's."""
        with suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(self.pid)
            has_log = str(self.log.resolve()) in (file.path for file in process.open_files())
            return process if has_log and self.pid != os.getpid() else None
        return None

    def is_alive(self) -> bool:
        return self._process() is not None

    def interrupt(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := self._process():
                process.send_signal(signal.SIGINT)

    def output(self, earlier_runs: bool = False) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0 if earlier_runs else self.offset, file.seek(0, os.SEEK_END) - TAIL))
            return file.read().decode(errors="replace")
        return ""

    def forget(self) -> None:
        shutil.rmtree(_launch_folder(self.folder), ignore_errors=True)


def _launch_folder(folder: str) -> Path:
    """Not in the search's folder, which must not exist before the search has been checked."""
    return cache_folder() / "launches" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]


def _read(home: Path) -> Launch | None:
    with suppress(OSError, ValueError):
        return Launch.model_validate_json((home / "launch.json").read_bytes())
    return None


def launch_of(folder: SearchFolder) -> Launch | None:
    return _read(_launch_folder(str(folder.path)))


def launched_here() -> list[Launch]:
    """The launches that were made from the current working folder."""
    found = map(_read, cache_folder().glob("launches/*"))
    return [launch for launch in found if launch and launch.started_in == Path.cwd()]


def start(
    folder: SearchFolder, program: list[str], arguments: list[str], variables: Mapping[str, str]
) -> Launch:
    """In a session of its own, so that it outlives this process and its terminal."""
    home = _launch_folder(str(folder.path))
    with _starting:  # A double click, or two tabs.
        if (earlier := _read(home)) and earlier.is_alive():
            raise folder.busy()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (home / "log").open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {command(*arguments)}\n"))
            offset = log.tell()
            process = spawn([*program, *arguments], variables, log, start_new_session=True)
        threading.Thread(target=process.wait, daemon=True).start()  # Leaves no zombie.
        launch = Launch(
            folder=str(folder.path),
            arguments=arguments,
            started_in=Path.cwd(),
            at=time.time(),
            pid=process.pid,
            offset=offset,
        )
        (home / "next.json").write_text(launch.model_dump_json(), encoding="utf-8")
        (home / "next.json").replace(home / "launch.json")
    return launch
