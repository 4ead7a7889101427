"""Measures and deletes a search folder."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tuneyard.core.s3 import S3Path, is_s3, place
from tuneyard.errors import InputError
from tuneyard.store import storage
from tuneyard.store.folder import SPEC, SearchFolder


def sizes(folder: SearchFolder) -> Counter[str]:
    """The bytes in each of its files and folders. A link counts as itself."""
    root, found = folder.path, Counter[str]()
    if isinstance(root, S3Path):
        for info in root.listing(recursive=True):
            found[info.path.removeprefix(f"{root.key}/").partition("/")[0]] += info.size or 0
        return found
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in folders + files):
            with suppress(FileNotFoundError):  # A running search replaces its checkpoints.
                found[path.relative_to(root).parts[0]] += path.lstat().st_size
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
    return folder


def remove_search(folder: SearchFolder) -> None:
    """The spec goes last, so that a removal that was cut short can be repeated."""
    with folder.lock():
        for entry in folder.path.iterdir():
            if entry.name != SPEC and not entry.name.startswith(".tuneyard."):
                storage.remove(entry)
                if entry.exists():
                    raise InputError(f"{entry} cannot be deleted. Allow writing there, and retry.")
        storage.remove(folder.path / SPEC)
    storage.remove(folder.path)
