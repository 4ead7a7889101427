"""Runs Tuneyard's commands for the app, and passes them the secrets that were typed."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tuneyard.core.process import calling, environment, user_name
from tuneyard.decisions.records import Steered
from tuneyard.errors import TELL_FLAG
from tuneyard.service import launches
from tuneyard.service.launches import Launch
from tuneyard.store.folder import SearchFolder

_AT_FAULT = "The setting to mend: "
_FOR_THE_APP = {TELL_FLAG: _AT_FAULT}
_secrets: dict[str, dict[str, str]] = {}
"""By folder, the secrets that each search was started with. They are never written anywhere."""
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


def flag_at_fault(output: str) -> str:
    """The flag that the program's last error carried. Empty if it had none."""
    _, found, rest = output.rpartition(_AT_FAULT)
    return rest.partition("\n")[0] if found else ""


class ShortCommand:
    """A short command, such as a dry run. It ends with the app, or once nothing waits for it."""

    def __init__(self, arguments: list[str], secrets: Mapping[str, str]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        variables = child_environment(secrets) | _FOR_THE_APP
        self._process = launches.spawn([*_program(), *arguments], variables, self._file)
        weakref.finalize(self, self._process.terminate)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def passed(self) -> bool:
        return self._process.poll() == 0

    def output(self) -> str:
        return os.pread(self._file.fileno(), launches.TAIL, 0).decode(errors="replace")


def start(folder: SearchFolder, arguments: list[str], secrets: Mapping[str, str]) -> Launch:
    launch = launches.start(
        folder, _program(), arguments, child_environment(secrets) | _FOR_THE_APP
    )
    _secrets[str(folder.path)] = dict(secrets)
    return launch


def stop(folder: SearchFolder) -> None:
    """Asks the search to stop, wherever it runs. One that has not begun yet gets a Ctrl-C."""
    with using_secrets(str(folder.path)):
        if folder.is_running():
            folder.requests.send(Steered(by=user_name(), stop="search"))
        elif launch := launches.launch_of(folder):
            launch.interrupt()
