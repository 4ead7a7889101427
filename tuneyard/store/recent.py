"""Finds the searches that were started from the working folder."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from tuneyard.errors import InputError
from tuneyard.s3 import Place, place
from tuneyard.store.folder import SearchFolder

RESULTS = Path("results")


def _index() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tuneyard" / "searches" / hashlib.sha256(bytes(Path.cwd())).hexdigest()[:24]


def remember(folder: SearchFolder) -> None:
    """Notes a search outside `results/`. Without the note, the user has to name its folder."""
    if folder.path.parent != RESULTS.resolve():
        with suppress(OSError):
            _index().parent.mkdir(parents=True, exist_ok=True)
            with _index().open("a") as file:
                file.write(json.dumps(str(folder.path)) + "\n")


def searches() -> list[SearchFolder]:
    """The most recently changed first."""
    paths: set[Place] = {path.resolve() for path in RESULTS.glob("*")}
    with suppress(OSError, ValueError):
        paths |= {place(json.loads(line)) for line in _index().read_text().splitlines()}
    times = {}
    for folder in map(SearchFolder, paths):
        with suppress(OSError):  # S3 may be out of reach from here, or today.
            if folder.exists():
                times[folder] = folder.changed_at()
    return sorted(times, key=times.__getitem__, reverse=True)


def latest(space: str | None = None) -> SearchFolder:
    for folder in searches():
        with suppress(InputError):
            if space is None or folder.read_spec().space == space:
                return folder
    of = f' of "{space}"' if space else ""
    raise InputError(f"No search{of} was started from this folder. Name a search folder.")
