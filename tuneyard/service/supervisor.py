"""The process that runs a detached search, keeps its output, and starts it again if it dies."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

from tuneyard.core.process import calling, command
from tuneyard.core.s3 import place
from tuneyard.errors import TuneyardError
from tuneyard.service.launches import spawn
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.lock import Held
from tuneyard.store.logs import append_text

RESTARTS = 5
HANDOVER = "TUNEYARD_HANDOVER"
"""Tells a driver that it is the detached one, and as JSON what its launcher had planned."""
S3_VARIABLES = "TUNEYARD_S3_VARIABLES"
"""As JSON, where the launcher finds S3. This machine's own settings come first."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PAUSE = 2
"""Seconds between two copies of the output; and before a restart, times its number."""


def main() -> None:
    """Its arguments are the driver's, and begin with `--resume FOLDER`."""
    os.environ.update(json.loads(os.environ.pop(S3_VARIABLES, "{}")) | os.environ)
    folder = SearchFolder(place(sys.argv[2]))
    try:
        if not folder.exists():
            sys.exit(
                f"Error: The cluster's head does not see {folder.path}. Give --output a folder "
                "that every node and this machine mount at the same path, or s3://BUCKET/NAME."
            )
        storage.make_folder(folder.supervision.place.parent)
        with folder.supervision.hold(print):
            code = _Supervisor(folder).run(sys.argv[1:])
    except Held:
        sys.exit(f"Error: {folder.busy()}")
    except (OSError, TuneyardError) as error:
        sys.exit(f"Error: {error}")
    sys.exit(code)


class _Supervisor:
    def __init__(self, folder: SearchFolder) -> None:
        self._folder, self._runs_before = folder, len(folder.read_state().runs)
        self._driver: subprocess.Popen[bytes] | None = None
        self._unsaved: list[str] = []
        self._told_to_stop = False
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        self._told_to_stop = True
        if self._driver:
            self._driver.send_signal(number)

    def run(self, arguments: list[str]) -> int:
        """Returns the exit status. A search that was stopped on request has not failed."""
        with ExitStack() as afterwards:
            afterwards.callback(self._save_output)
            for restart in range(1, RESTARTS + 2):
                code = self._drive(arguments)
                if self._told_to_stop or code - 128 in _SIGNALS:
                    return 0
                if not (code and self._has_died()):
                    return code
                os.environ[HANDOVER] = "{}"  # The journal has the rest by now.
                if restart <= RESTARTS:
                    self._say(
                        f"The driver died, with status {code}. Restart {restart} of {RESTARTS}."
                    )
                    self._save_output()
                    time.sleep(_PAUSE * restart)
                if self._told_to_stop:
                    return 0
            self._say(f"The driver keeps dying. To go on:\n  {command(*arguments)}")
            return 1

    def _drive(self, arguments: list[str]) -> int:
        program = calling("tuneyard.cli.main", "main")
        driver = self._driver = spawn([*program, *arguments], os.environ, subprocess.PIPE)
        reader = threading.Thread(target=self._read_output, args=[driver], daemon=True)
        reader.start()
        while True:
            with suppress(subprocess.TimeoutExpired):
                code = driver.wait(_PAUSE)
                reader.join(1)  # A killed driver's children may keep the pipe open.
                return code
            self._save_output()

    def _has_died(self) -> bool:
        """Whether a run began, and neither ended nor was stopped."""
        with suppress(OSError):  # S3 may be back by the next try.
            state = self._folder.read_state()
            return len(state.runs) > self._runs_before and not (state.ended or state.stopped)
        return True

    def _read_output(self, driver: subprocess.Popen[bytes]) -> None:
        for line in driver.stdout or ():
            self._say(line.decode(errors="replace").removesuffix("\n"))

    def _say(self, line: str) -> None:
        self._unsaved.append(line)
        with suppress(OSError):  # This machine's disk may be full.
            print(line, flush=True)

    def _save_output(self) -> None:
        if lines := self._unsaved[:]:
            del self._unsaved[: len(lines)]
            append_text(self._folder.output, "\n".join(lines))
