"""Tells Tuneyard's files in `best/`, `code/` and `checkpoints/start/` from a user's."""

import hashlib
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard.core.manifest import MANIFEST, UNLISTED_EXPORT
from tuneyard.core.s3 import Place, S3Path
from tuneyard.core.script import Script
from tuneyard.core.usercode import source_files
from tuneyard.spec.search_spec import Code, SearchSpec
from tuneyard.store import storage
from tuneyard.store.checkpoints import START
from tuneyard.store.journal import segments

LEDGER = ".tuneyard.files"
FOLDERS = ("best/", "code/", f"checkpoints/{START}/")

_OF_A_TABLE = re.compile(
    r"((trial|fold)\d+/)*((encoder|network|members)\.json|\w+\.npz|trees\.txt|model\.keras)"
)
"""Which of the names in `UNLISTED_EXPORT` are a table model's, and so no transformer's."""
_BESIDE_SOURCES = re.compile(r"(model|space)\.pickle|trainable(_globals)?\.txt|elsewhere/.*")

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
        """Those that Tuneyard did not write, or that were edited. Unless `exact`, by size alone."""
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
        """Lists what this search would have written. What changed after it ran counts as edited."""
        found = storage.Contents()
        for folder in FOLDERS:
            found |= storage.contents(self._search / folder[:-1], folder[:-1])
        if not (found and (self._search / "spec.json").exists()):
            return {}
        code, until = self._read_spec().code, last_run(self._search)[0]
        ours = {f"best/{name}" for name in _exported(self._search, code)}
        ours |= {name for name in found if name.startswith(f"checkpoints/{START}/")}
        for home in {"code/", "best/code/"} & storage.folders_of(found):
            with storage.on_disk(self._search / home[:-1]) as copy:
                ours |= {home + name for name in _program(copy.resolve(), code)}
        return {
            name: [_version(self._search, name, found) if exact else str(entry.size)]
            if entry.changed_at <= until
            else []
            for name, entry in found.items()
            if name in ours
        }


def _exported(search: Place, code: Code) -> set[str]:
    """The names in an export of this kind of model, and those in the winner's checkpoints."""
    about, names = {}, {MANIFEST}
    with suppress(OSError, ValueError):
        about = json.loads((search / "best" / MANIFEST).read_bytes())
    if "files" in about:
        return names.union(about["files"])
    trial = about.get("trial", r"\d+")
    part = re.compile(rf"t{trial}[r-][^/]+/(?:best|last)/(.+)")
    names |= {one[1] for one in map(part.match, storage.contents(search / "checkpoints")) if one}
    for name in storage.contents(search / "best") if code.family else ():
        fits = bool(_OF_A_TABLE.fullmatch(name)) != (code.kind == "transformer")
        if fits and UNLISTED_EXPORT.fullmatch(name) and not name.startswith("code/"):
            names.add(name)
    return names


def _program(copy: Path, code: Code) -> set[str]:
    """The names in a `code/` that belong to the search's program."""
    found, files = storage.contents(copy), []
    if code.file and (file := copy / Path(code.file).name).is_file():
        files = source_files(file)
    elif code.command:
        words = [word.replace(f"{code.folder}/", f"{copy}/") for word in code.command]
        files = [file.resolve() for file in Script(words, copy).program_files()]
    elif code.folder:  # A Tuner's program has no first file, only the folder that it came from.
        files = [copy / n for n in found if n.endswith(".py") and Path(code.folder, n).exists()]
    names = {file.relative_to(copy).as_posix() for file in files if file.is_relative_to(copy)}
    return names | set(filter(_BESIDE_SOURCES.fullmatch, found))


def last_run(search: Place) -> tuple[float, bool]:
    """The latest time of change that the search gave a file, and whether its last run ended."""
    for segment in reversed(segments(search / "journal")):
        with suppress(ValueError, IndexError, KeyError):
            record = json.loads(segment.read_bytes().splitlines()[-1])
            written = storage.changed_at(segment)
            # A copy's files came in any order. S3 rounds times down to the second.
            was_copied = not -1 < written - record["at"] < 0.25
            return written + 60 * was_copied, record["type"] == "ended"
    return math.inf, False


def _version(folder: Place, name: str, found: storage.Contents) -> str:
    file, size = folder / name, found[name].size
    if name.endswith("/") or (isinstance(file, Path) and not file.is_file()):
        return f"{size} none"
    with file.open("rb") if isinstance(file, Path) else tempfile.TemporaryFile() as opened:
        if isinstance(file, S3Path):
            file.read_into(opened)
            opened.seek(0)
        return f"{size} {hashlib.file_digest(opened, 'sha256').hexdigest()}"
