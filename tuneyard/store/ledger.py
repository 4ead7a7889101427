"""Tells Tuneyard's files in `best/`, `code/` and `checkpoints/start/` from a user's."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place, S3Path
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage, unlisted
from tuneyard.store.checkpoints import START

LEDGER = ".tuneyard.files"
FOLDERS = ("best/", "code/", f"checkpoints/{START}/")

Versions = dict[str, list[str]]
"""By a file's path in the search folder: the size and SHA-256 of each version written there."""


class Ledger:
    """The list of every file that Tuneyard has put in these folders. A file enters it first."""

    def __init__(self, search: Place, read_spec: Callable[[], SearchSpec]) -> None:
        self._search, self._file, self._read_spec = search, search / LEDGER, read_spec

    def begin(self) -> None:
        """Gives an older search its list, while the checkpoints that explain `best/` are there."""
        if not self._file.exists():
            self._write(self.read())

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
            self._write(known)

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

    def _write(self, known: Versions) -> None:
        storage.write_file(self._file, json.dumps(known))

    def _infer(self, exact: bool) -> Versions:
        """The list for a search that has none. What changed after it ran counts as edited."""
        found = storage.Contents()
        for folder in FOLDERS:
            found |= storage.contents(self._search / folder[:-1], folder[:-1])
        if not (found and (self._search / "spec.json").exists()):
            return {}
        known, until = Versions(), unlisted.driver_wrote_until(self._search)
        for name in unlisted.own_files(self._search, self._read_spec().code, found):
            if found[name].changed_at > until:
                known[name] = []
            elif exact:
                known[name] = [_version(self._search, name, found)]
            else:
                known[name] = [str(found[name].size)]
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
