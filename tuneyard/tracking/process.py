"""Runs the mirror in a process of its own, where no server can slow or fail the search."""

import os
import select
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from filelock import FileLock

from tuneyard.core.process import short_lived
from tuneyard.core.s3 import place
from tuneyard.spec.tracking import artifact_folder, sqlite_file, without_password
from tuneyard.store.folder import SearchFolder

PRIVATE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
_BRIEF_RETRIES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0.4",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
"""Under a second of pauses in all. MLflow's defaults would retry a dead server for minutes."""
_PAUSE = 1.0
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from tuneyard.tracking.process import main; main()"
)


class MirrorProcess:
    """Starts the mirror of a folder, which follows its journal until `hurry` or `finish`."""

    def __init__(self, folder: SearchFolder, uri: str) -> None:
        self._uri = uri
        self.grace = 120 if sqlite_file(uri) else 5
        """Seconds to wait at a search's end. A file always answers; a server may never."""
        self._process = subprocess.Popen(
            # -P keeps the user's own modules from shadowing MLflow's imports.
            [sys.executable, "-P", "-c", _PROGRAM, Path(__file__).parents[2], str(folder.path)],
            # The URI may hold a password, which any user could read among the arguments.
            env=_BRIEF_RETRIES | os.environ | PRIVATE | {"MLFLOW_TRACKING_URI": uri},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the search. The mirror then records it.
        )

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
            self._process.kill()
            self._process.communicate()
            return f"MLflow at {store} is behind."
        if self._process.returncode == 0:
            return None
        reason = said.strip().rpartition("\n")[2].replace(self._uri, store)
        return f"MLflow at {store} could not be written. {reason}".strip()


@short_lived()
def main() -> None:
    """The mirror's process: follows the journal until its standard input ends.

    The input closes however the search ends, a kill included, so no run is left as running.
    """
    from tuneyard.tracking.mirror import Mirror  # The search's process needs no MLflow.

    folder, uri = SearchFolder(place(sys.argv[2])), os.environ["MLFLOW_TRACKING_URI"]
    artifacts = artifact_folder(uri)  # Before leaving the user's working folder.
    lock = Path(tempfile.gettempdir()) / f"tuneyard-mirror-{folder.read_spec().id}.lock"
    # MLflow leaves an empty mlruns/ in the working folder.
    with FileLock(lock), tempfile.TemporaryDirectory() as elsewhere, chdir(elsewhere):
        mirror, pause = None, 0.0
        while True:
            last = bool(select.select([sys.stdin], [], [], pause)[0])
            try:
                mirror = mirror or Mirror(folder, uri, artifacts)
                mirror.update(running=not last)
                pause = _PAUSE
            except Exception as error:
                # A request may have half succeeded, so ask MLflow afresh what it has.
                mirror, pause = None, min(2 * pause + 1, 60)
                if last:
                    print(" ".join(str(error).split())[:300] or type(error).__name__)
                    sys.exit(1)
            if last:
                return
