"""Measures and deletes a search folder."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tuneyard.core.s3 import Place, S3Path, is_s3, place
from tuneyard.errors import InputError
from tuneyard.store import storage
from tuneyard.store.folder import SPEC, SearchFolder


def _contents(folder: SearchFolder) -> dict[Path, int]:
    """The bytes of all that is inside, by relative path. A link counts as itself."""
    if isinstance(root := folder.path, S3Path):
        listed = root.listing(recursive=True)
        return {Path(info.path).relative_to(root.key): info.size or 0 for info in listed}
    found = {}
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in folders + files):
            with suppress(FileNotFoundError):  # A running search replaces its checkpoints.
                found[path.relative_to(root)] = path.lstat().st_size
    return found


def sizes(folder: SearchFolder) -> Counter[str]:
    """The bytes in each of its files and folders."""
    found = Counter[str]()
    for path, size in _contents(folder).items():
        found[path.parts[0]] += size
    return found


def removable(named: str) -> SearchFolder:
    """The search with exactly this name, unless it is running."""
    folder = SearchFolder.find(named)
    if not is_s3(named) and Path(named).expanduser().is_symlink():
        raise InputError(f"{named} is a link. To remove the search itself, name {folder}.")
    if folder.path != place(named):
        raise InputError(f"{named} is only a part of a search. To remove it all, name {folder}.")
    try:
        folder.read_spec()
    except InputError:
        raise InputError(
            f"{named} is no search that this Tuneyard can read, so it is left alone. If you are "
            "sure of it, delete it by hand."
        ) from None
    if folder.is_running():
        raise folder.busy()
    contents = _contents(folder)
    for inner in (path.parent for path in contents if path.name == SPEC and path.parts[1:]):
        if inner / "journal" in contents:
            raise InputError(
                f"{named} holds another search, in {inner}. Remove or move that first."
            )
    return folder


def remove_search(folder: SearchFolder) -> None:
    """The spec goes last, so that a removal that was cut short can be repeated."""
    try:
        with folder.lock():
            entries: list[Place] = [*folder.path.iterdir()]
            for entry in sorted(entries, key=lambda entry: entry.name == SPEC):
                if not entry.name.startswith(".tuneyard."):
                    storage.remove(entry)
                    if entry.exists():
                        raise PermissionError
    except PermissionError:
        raise InputError(f"{folder} cannot be deleted. Allow writing there, and retry.") from None
    storage.remove(folder.path)
