"""Tells the files that trials wrote into their folders from those that a user put there."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tuneyard.core.s3 import Place
from tuneyard.store import storage, unlisted

LISTS = ".tuneyard.trials"

_TRIAL = r"trial_\d+(r\d+)?(-\d+)*"
_OF_A_TRIAL = re.compile(rf"((trials|callbacks)/{_TRIAL}|interrupted/[^/]+)/")


class TrialLedger:
    """The lists of the files in the trials' folders.

    A trial's code chooses its files' names, so they can only be listed afterwards. `run.json` has
    the user's files while a run lasts, and the trials' once it is over. Until then, a trial that
    has left its worker has a list of its own, which also outlasts a kill.
    """

    def __init__(self, search: Place, named: Callable[[], Collection[str]]) -> None:
        """`named` gives the trials' folders that have names of their own, at the search's top."""
        self._search, self._named = search, named
        self._run = search / LISTS / "run.json"
        self._begun = False

    def contents(self) -> storage.Contents:
        """All that is in the trials' folders, by its path in the search folder."""
        found, named = storage.Contents(), self._named()
        for path in self._search.iterdir():
            is_named = path.name in named or re.sub(r"-\d+$", "", path.name) in named
            if is_named or path.name in ("trials", "callbacks", "interrupted"):
                inside = storage.contents(path, path.name).items()
                found |= {name: one for name, one in inside if is_named or _OF_A_TRIAL.match(name)}
        return found

    def foreign(self, found: storage.Contents) -> set[str]:
        """The user's files among `contents`. Without the lists, it goes by their times."""
        run = _read(self._run)
        if "ours" in run:
            return _unlisted(found, run["ours"])
        if "theirs" not in run:
            until = unlisted.trials_wrote_until(self._search)
            return {name for name, entry in found.items() if entry.changed_at > until}
        theirs, by_folder = found.keys() & set(run["theirs"]), dict[str, list[str]]()
        for name in found:
            if name.startswith("trials/"):
                by_folder.setdefault(name.split("/")[1], []).append(name)
        for folder, names in by_folder.items():
            if listed := _read(self._run.parent / f"{folder}.json"):
                theirs |= _unlisted(names, listed["ours"])
        return theirs

    def begin(self) -> None:
        _write(self._run, theirs=self.foreign(self.contents()))
        self._begun = True

    def end(self, check_lock: Callable[[], None]) -> None:
        """Lists the trials' files, if this process began a run. No worker may be left."""
        if self._begun:
            self._begun, found = False, self.contents()
            check_lock()
            _write(self._run, ours=found.keys() - self.foreign(found))

    def reopen(self, folder: str) -> set[str]:
        """Drops the list of a trial that writes again. Returns the user's files in its folder."""
        if folder.startswith("trials/"):
            storage.remove(self._list_of(folder))
        theirs = _read(self._run).get("theirs", ())
        return {one.removeprefix(f"{folder}/") for one in theirs if one.startswith(f"{folder}/")}

    def note(self, folder: str, local: Path) -> None:
        """Lists what a trial leaves in `local`, its folder on this machine, if anything."""
        if (names := storage.contents(local, folder)).keys() - {f"{folder}/"}:
            storage.make_folder(self._run.parent)
            self._list_of(folder).write_bytes(json.dumps({"ours": sorted(names)}).encode())

    def _list_of(self, folder: str) -> Place:
        return self._run.parent / f"{folder.removeprefix('trials/')}.json"


def _unlisted(names: Iterable[str], listed: list[str]) -> set[str]:
    return set(names).difference(listed, storage.folders_of(listed))


def _read(file: Place) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_bytes())
    return {}


def _write(file: Place, **lists: Iterable[str]) -> None:
    storage.make_folder(file.parent)
    storage.write_file(file, json.dumps({key: sorted(names) for key, names in lists.items()}))
