"""Runs Tuneyard's commands for the app, and passes them the secrets that were typed."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from tuneyard.core.process import calling, command, environment
from tuneyard.core.scratch import cache_folder
from tuneyard.errors import TELL_FLAG, InputError
from tuneyard.store.folder import SearchFolder

_TAIL = 60_000
"""Bytes of a log that are read."""
_AT_FAULT = "The setting to mend: "
_FOR_THE_APP = {"PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "0", TELL_FLAG: _AT_FAULT}
_secrets: dict[str, dict[str, str]] = {}
"""By folder, the secrets that each search was started with. They are never written anywhere."""
_starting = threading.Lock()
_environment_lock = threading.RLock()


def _variables(secrets: Mapping[str, str]) -> dict[str, str]:
    """Typed AWS keys must not be combined with the app's own session token."""
    return ({"AWS_SESSION_TOKEN": ""} if "AWS_ACCESS_KEY_ID" in secrets else {}) | dict(secrets)


def secrets_of(folder: str) -> dict[str, str]:
    return _secrets.get(folder, {})


def child_environment(secrets: Mapping[str, str]) -> dict[str, str]:
    with _environment_lock:
        return os.environ | _variables(secrets)


@contextmanager
def using_secrets(folder: str) -> Iterator[None]:
    """The S3 client takes keys from the environment only, so they are set there inside this."""
    if not any(name.startswith("AWS_") for name in secrets_of(folder)):
        yield
        return
    with _environment_lock, environment(**_variables(secrets_of(folder))):
        yield


def _program() -> list[str]:
    if sys.argv[0].endswith("tune_main.py"):
        return [sys.executable, sys.argv[0]]
    return calling("tuneyard.cli.main", "main")


def _run(
    arguments: list[str], secrets: Mapping[str, str], output: int, detached: bool
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*_program(), *arguments],
        env=child_environment(secrets) | _FOR_THE_APP,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=detached,
    )


def error_in(output: str) -> str | None:
    """The message of the program's last error."""
    _, found, message = f"\n{output}".rpartition("\nError: ")
    return message.strip() if found else None


def flag_at_fault(output: str) -> str:
    """The flag that the program's last error carried. Empty if it had none."""
    _, found, rest = output.rpartition(_AT_FAULT)
    return rest.partition("\n")[0] if found else ""


class ShortCommand:
    """A short command, such as a dry run. It ends with the app, or once nothing waits for it."""

    def __init__(self, arguments: list[str], secrets: Mapping[str, str]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = _run(arguments, secrets, self._file.fileno(), detached=False)
        weakref.finalize(self, self._process.terminate)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def passed(self) -> bool:
        return self._process.poll() == 0

    def output(self) -> str:
        return os.pread(self._file.fileno(), _TAIL, 0).decode(errors="replace")


class Launch(BaseModel):
    """The latest process that an app started for a search. A later app finds it again."""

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

    def is_alive(self) -> bool:
        return _process_with(self.pid, self.log) is not None

    def output(self, earlier_runs: bool = False) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0 if earlier_runs else self.offset, file.seek(0, os.SEEK_END) - _TAIL))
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


def launches() -> list[Launch]:
    """Those from this working folder."""
    found = map(_read, cache_folder().glob("launches/*"))
    return [launch for launch in found if launch and launch.started_in == Path.cwd()]


def start(folder: SearchFolder, arguments: list[str], secrets: Mapping[str, str]) -> Launch:
    """In a session of its own, so that it outlives the tab, the app and the app's terminal."""
    home = _launch_folder(str(folder.path))
    with _starting:  # A double click, or two tabs.
        if (earlier := _read(home)) and earlier.is_alive():
            raise folder.busy()
        _secrets[str(folder.path)] = dict(secrets)
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (home / "log").open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {command(*arguments)}\n"))
            offset = log.tell()
            process = _run(arguments, secrets, log.fileno(), detached=True)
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


def _process_with(pid: int, file: Path) -> psutil.Process | None:
    """The process with this id if it has `file` open. An id may be reused, or another machine's."""
    with suppress(psutil.Error, OSError, ValueError):
        process = psutil.Process(pid)
        if pid != os.getpid() and str(file.resolve()) in (f.path for f in process.open_files()):
            return process
    return None


def stop(folder: SearchFolder) -> None:
    """Interrupts the process of this machine that runs the search, whoever started it.

    It does as Ctrl-C does, which a notebook that runs the search survives too.
    """
    holder, launch = folder.holder(), launch_of(folder)
    process = _process_with(holder.pid, holder.lock) if holder else None
    # Ours may not hold the lock yet. On S3 it never holds one of this machine's.
    if launch and not process:
        process = _process_with(launch.pid, launch.log)
    if process:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)
    elif folder.is_running():
        raise InputError(
            f"{folder} is run by another machine or user, so it cannot be stopped from here. "
            "Press Ctrl-C where it was started."
        )
