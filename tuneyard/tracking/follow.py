"""The mirror's process: follows the journal until its standard input closes, then exits.

The input closes however the search ends, a kill included, so no run is left running.
"""

import os
import select
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from filelock import FileLock

from tuneyard.s3 import place
from tuneyard.startup import short_lived
from tuneyard.store.folder import SearchFolder

_PAUSE = 3.0


@short_lived()
def main() -> None:
    from tuneyard.tracking.mirror import Mirror  # Only now, as it brings MLflow.

    folder, uri = SearchFolder(place(sys.argv[1])), os.environ["MLFLOW_TRACKING_URI"]
    lock = Path(tempfile.gettempdir()) / f"tuneyard-mirror-{folder.read_spec().id}.lock"
    # MLflow leaves an empty mlruns/ in the working folder.
    with FileLock(lock), tempfile.TemporaryDirectory() as elsewhere, chdir(elsewhere):
        mirror, pause = None, 0.0
        while True:
            last = bool(select.select([sys.stdin], [], [], pause)[0])
            try:
                mirror = mirror or Mirror(folder, uri)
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
