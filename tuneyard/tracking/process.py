"""Runs the mirror in a process of its own, where no server can slow or fail the search."""

import os
import subprocess
import sys
from pathlib import Path

from tuneyard.store.folder import SearchFolder
from tuneyard.tracking.address import sqlite_file, without_password

PRIVATE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[2]); from tuneyard.tracking.follow import main; main()"
)


class MirrorProcess:
    def __init__(self, folder: SearchFolder, uri: str) -> None:
        self._uri = uri
        self._process = subprocess.Popen(
            # -P keeps the user's own modules from shadowing MLflow's imports.
            [sys.executable, "-P", "-c", _PROGRAM, str(folder.path), Path(__file__).parents[2]],
            env=_IMPATIENT | os.environ | PRIVATE | {"MLFLOW_TRACKING_URI": uri},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the search. The mirror then records it.
        )

    @property
    def grace(self) -> float:
        """Seconds to wait at a search's end. A file always answers; a server may never."""
        return 120 if sqlite_file(self._uri) else 5

    def hurry(self) -> None:
        """Says that the journal is complete, so that it catches up while the search winds down."""
        if self._process.stdin:
            self._process.stdin.close()
            self._process.stdin = None

    def finish(self, seconds: float | None, leave_running: bool = False) -> str | None:
        """Lets it catch up. Returns what kept it from doing so, if anything did."""
        store = without_password(self._uri)
        try:
            said, _ = self._process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            if leave_running:
                return f"MLflow at {store} is slow, and is being caught up in the background."
            self.kill()
            return f"MLflow at {store} is behind."
        if self._process.returncode == 0:
            return None
        reason = said.strip().rpartition("\n")[2].replace(self._uri, store)
        return f"MLflow at {store} could not be written. {reason}".strip()

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()
