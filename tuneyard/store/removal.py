"""Measures a search folder, and deletes what the search wrote there."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tuneyard.core.s3 import is_s3, place, side_by_side
from tuneyard.errors import InputError
from tuneyard.store import ledger, storage, unlisted
from tuneyard.store.checkpoints import NAME
from tuneyard.store.folder import OWN_NAMES, SPEC, SearchFolder

_OURS = re.compile(
    rf"""{SPEC} | report\.html | \.tuneyard\..* | (.*/)?{storage.STAGING}.*
    | ({"|".join(OWN_NAMES)})/
    | journal/\d+\.(jsonl|run)
    | logs/(t\d+(r\d+)?|search)\.log
    | tensorboard/trial_[^/]+/(events\.out\.tfevents\.0\.tuneyard)?
    | sagemaker/(job\.json | inputs/.* | [^/]+/(head\.json | (input|[\w-]*output)/.*)?)""",
    re.VERBOSE | re.DOTALL,
)


def sizes(folder: SearchFolder, without: Collection[str] = ()) -> Counter[str]:
    """The bytes in each of its files and folders."""
    found = Counter[str]()
    for name, entry in storage.contents(folder.path).items():
        if name not in without:
            found[name.partition("/")[0]] += entry.size
    return found


def foreign(folder: SearchFolder, exact: bool = False) -> set[str]:
    """The paths in it that the search did not write, or that were edited since.

    Unless `exact`, it reads no model and no checkpoint, and may miss a few.
    """
    found = storage.contents(folder.path)
    listed = {name: entry for name, entry in found.items() if name.startswith(ledger.FOLDERS)}
    theirs = folder.ledger.foreign(listed, exact)
    theirs |= folder.trials.foreign(of_trials := folder.trials.contents())
    saved = set()
    for name in found.keys() - listed.keys() - of_trials.keys():
        if checkpoint := re.match(rf"checkpoints/({NAME})/", name):
            saved.add(checkpoint[1])
        else:
            theirs.add(name)
    if exact:
        until = unlisted.wrote_until(folder.path, by_trials=True)
        theirs.update(*side_by_side(lambda one: folder.checkpoints.foreign(one, until), saved))
    return {name for name in theirs if not _OURS.fullmatch(name)}


def in_words(names: Collection[str], most: int = 8) -> str:
    """Paths for a message. A folder that the user made stands for all that is in it."""
    tops = {name: name.partition("/")[0] for name in names}
    shown = sorted({name if top in OWN_NAMES else top for name, top in tops.items()})
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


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
    contents = storage.contents(folder.path)
    for inner in storage.folders_of(name for name in contents if "/journal/" in name):
        if f"{inner}{SPEC}" in contents:
            raise InputError(
                f"{named} holds another search, in {inner}. Remove or move that first."
            )
    return folder


def remove_search(folder: SearchFolder) -> set[str]:
    """Returns the user's files, which stay. The folder itself goes only if there are none.

    What tells the search's files from theirs goes last, so a removal that was cut short can be
    repeated.
    """
    try:
        with folder.lock():
            with suppress(OSError):  # The disk may be full.
                folder.ledger.begin()
            theirs = foreign(folder, exact=True)
            held = {ledger.LEDGER, ledger.LISTS, ".tuneyard.lock", ".tuneyard.lease"}
            for later in ({"journal", SPEC}, {SPEC}, set()):
                storage.remove_all_but(folder.path, theirs | held | later)
    except PermissionError:
        raise InputError(f"{folder} cannot be deleted. Allow writing there, and retry.") from None
    storage.remove_all_but(folder.path, theirs)
    return theirs
