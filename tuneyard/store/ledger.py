"""The lists that tell Tuneyard's files in a search folder, and its trials', from a user's."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard.core.frames import FRAMES
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place, S3Path
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage, unlisted
from tuneyard.store.checkpoints import START

LEDGER = ".tuneyard.files"
LISTS = ".tuneyard.trials"
FOLDERS = ("best/", "code/", f"{FRAMES}/", f"checkpoints/{START}/")
_TRIAL = r"trial_\d+(r\d+)?(-\d+)*"
_OF_A_TRIAL = re.compile(rf"((trials|callbacks)/{_TRIAL}|interrupted/[^/]+)/")

Versions = dict[str, list[str]]
"""By a file's path in the search folder: the size and SHA-256 of each version written there."""


class Ledger:
    """The list of every file that Tuneyard has put in the `FOLDERS`. A file enters it first."""

    def __init__(self, search: Place, read_spec: Callable[[], SearchSpec]) -> None:
        self._search, self._file, self._read_spec = search, search / LEDGER, read_spec

    def begin(self) -> None:
        """Gives an older search its list, while the checkpoints that explain `best/` are there."""
        if not self._file.exists():
            storage.write_file(self._file, json.dumps(self.read()))

    def read(self, exact: bool = True) -> Versions:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._file.read_bytes())
        return self._infer(exact)

    def foreign(self, found: storage.Contents, exact: bool = True) -> set[str]:
        """The files that are not Tuneyard's, or were edited. Unless `exact`, it goes by size."""
        known = self.read(exact)
        folders = storage.folders_of(known)

        def is_ours(name: str) -> bool:
            if name in folders or "/__pycache__/" in name:
                return True
            alike = [one for one in known.get(name, ()) if int(one.split()[0]) == found[name].size]
            return bool(alike) and (not exact or _version(self._search, name, found) in alike)

        return {name for name in found if not is_ours(name)}

    @contextmanager
    def replacing(self, target: Place) -> Iterator[Path]:
        """A folder to fill, whose files then replace Tuneyard's own in `target`.

        A user's files stay where they are. Only edited copies, and files whose name is needed,
        move to `kept/`. The manifest goes first and comes last, so a folder that has one is whole.
        """
        storage.make_folder(target.parent)
        with storage.staging(target) as staged:
            staged.mkdir()
            yield staged
            home, new = str(target).removeprefix(f"{self._search}/"), storage.contents(staged)
            known = self.read()
            for name in new:
                versions = known.setdefault(f"{home}/{name}", [])
                versions[:] = {*versions, _version(staged, name, new)}
            storage.write_file(self._file, json.dumps(known))

            theirs = self.foreign(storage.contents(target, home))
            needed = storage.folders_of(f"{home}/{name}" for name in new)
            in_the_way = {
                name
                for name in theirs
                if name in known
                or f"{name}/" in needed
                or any(folder[:-1] in known for folder in storage.folders_of([name]))
            }
            first = in_the_way & {home, f"{home}/{MANIFEST}"}  # `home` itself may be a link.
            for name in first:
                storage.set_aside(self._search, name)
            if MANIFEST in new:
                storage.remove(target / MANIFEST)
            for name in in_the_way - first:
                storage.set_aside(self._search, name)
            spared = [name.removeprefix(f"{home}/") for name in theirs - in_the_way]
            storage.merge(staged, target, spared)

    def _infer(self, exact: bool) -> Versions:
        """The list for a search that has none. What changed after it ran counts as edited."""
        found = storage.Contents()
        for folder in FOLDERS:
            found |= storage.contents(self._search / folder[:-1], folder[:-1])
        if not (found and (self._search / "spec.json").exists()):
            return {}
        known, until = Versions(), unlisted.wrote_until(self._search)
        for name in unlisted.own_files(self._search, self._read_spec().code, found):
            size, changed_at = found[name]
            if changed_at > until:
                known[name] = []
            else:
                known[name] = [_version(self._search, name, found) if exact else str(size)]
        return known


def _version(folder: Place, name: str, found: storage.Contents) -> str:
    file, size = folder / name, found[name].size
    if name.endswith("/") or (isinstance(file, Path) and not file.is_file()):
        return f"{size} none"
    with file.open("rb") if isinstance(file, Path) else tempfile.TemporaryFile() as opened:
        if isinstance(file, S3Path):
            file.read_into(opened)
            opened.seek(0)
        return f"{size} {hashlib.file_digest(opened, 'sha256').hexdigest()}"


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
            until = unlisted.wrote_until(self._search, by_trials=True)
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
        self._write_run("theirs", self.foreign(self.contents()))
        self._begun = True

    def end(self, check_lock: Callable[[], None]) -> None:
        """Lists the trials' files, if this process began a run. No worker may be left."""
        if self._begun:
            self._begun, found = False, self.contents()
            check_lock()
            self._write_run("ours", found.keys() - self.foreign(found))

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

    def _write_run(self, whose: str, names: Iterable[str]) -> None:
        storage.make_folder(self._run.parent)
        storage.write_file(self._run, json.dumps({whose: sorted(names)}))

    def _list_of(self, folder: str) -> Place:
        return self._run.parent / f"{folder.removeprefix('trials/')}.json"


def _unlisted(names: Iterable[str], listed: list[str]) -> set[str]:
    return set(names).difference(listed, storage.folders_of(listed))


def _read(file: Place) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_bytes())
    return {}
