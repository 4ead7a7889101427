"""Lists searches, by the summary that each keeps of its journal."""

from contextlib import suppress
from itertools import compress

from pydantic import BaseModel

from tuneyard.core.s3 import Place, S3Path, side_by_side
from tuneyard.decisions.samplers import trial_limit
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError, TuneyardError
from tuneyard.store.folder import SPEC, SearchFolder, remembered
from tuneyard.store.results import ACTIVE, data_name, exported_score, population, search_status

DEPTH = 3
"""How many folders deep a place is searched."""


class Entry(BaseModel):
    """A search's line in a list."""

    folder: str = ""
    owner: str = ""
    state: str
    trials: int = 0
    """How many have ended."""
    planned: int | None = None
    score: float | None = None
    metric: str = ""
    mode: str = ""
    space: str = ""
    data: str = ""
    changed_at: float = 0
    error: str | None = None
    """Why it is `unreadable`."""

    @property
    def progress(self) -> str:
        return f"{self.trials:,}" + (f" / {self.planned:,}" if self.planned else "")


def entry_of(folder: SearchFolder, state: SearchState, running: bool) -> Entry:
    return Entry(
        **state.spec.model_dump(include={"owner", "metric", "mode", "space"}),
        folder=str(folder),
        state=search_status(state, running),
        trials=sum(trial.ending is not None for trial in population(state)),
        planned=trial_limit(state),
        score=exported_score(state),
        data=data_name(state.spec),
        changed_at=state.last_at,
    )


def read_entry(folder: SearchFolder) -> Entry:
    """Reads the journal only if the search has no summary, or was killed since it wrote one."""
    try:
        with suppress(FileNotFoundError, ValueError):
            entry = Entry.model_validate_json(folder.summary.read_bytes())
            if entry.state not in ACTIVE or folder.is_running():
                return entry.model_copy(update={"folder": str(folder)})
        running = folder.is_running()
        return entry_of(folder, folder.read_state(), running)
    except (OSError, TuneyardError) as error:
        return Entry(folder=str(folder), state="unreadable", error=str(error))


def entries(place: Place | None = None) -> list[Entry]:
    """The searches in a place, or else those started from the working folder. The latest first."""
    if place:
        folders = folders_in(place)
    else:
        known = remembered()
        folders = [*compress(known, side_by_side(_is_in_reach, known))]
    found = side_by_side(read_entry, folders)
    return sorted(found, key=lambda entry: (-entry.changed_at, entry.folder))


def _is_in_reach(folder: SearchFolder) -> bool:
    with suppress(OSError):
        return folder.exists()
    return False


def folders_in(place: Place) -> list[SearchFolder]:
    if not place.is_dir():
        raise InputError(f"{place} is no folder, or holds nothing. Name a place with searches.")
    found, level = [], [place]
    for _ in range(DEPTH + 1):
        listed = [*zip(level, side_by_side(_inside, level), strict=True)]
        found += [SearchFolder(path) for path, names in listed if SPEC in names]
        level = [
            path / name
            for path, names in listed
            for name, is_folder in names.items()
            if is_folder and SPEC not in names and not name.startswith(".")
        ]
    return found


def _inside(folder: Place) -> dict[str, bool]:
    """Each name in it, and whether that is a folder's."""
    if isinstance(folder, S3Path):
        return {info.base_name: not info.is_file for info in folder.listing()}
    with suppress(OSError):  # It may be another user's, or have just been removed.
        return {path.name: path.is_dir() for path in folder.iterdir()}
    return {}
