"""A search's checkpoints: each holds a trial's last state and its best epoch's weights."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place
from tuneyard.decisions.records import Checkpoint, Key, Part
from tuneyard.errors import TuneyardError
from tuneyard.store import storage

START = "start"
"""The name under which a search keeps the weights that `--restore` gave it."""

NAME = r"t\d+(?:r\d+)?(?:-\d+)?-e\d+"
"""The pattern of a checkpoint's name."""


class DamagedCheckpoint(TuneyardError):
    """Its files are missing, or are not the ones that were committed."""


class UnwritableCheckpoint(TuneyardError):
    """Writing it to the search folder failed."""


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnwritableCheckpoint(str(error)) from error


def checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(f"{path.relative_to(folder).as_posix()}\0{content}\0".encode())
    return digest.hexdigest()


class Checkpoints:
    def __init__(self, folder: Place) -> None:
        self.folder = folder

    def write(
        self,
        trial: Key,
        epoch: int,
        parts: Mapping[Part, Callable[[Path], object]],
        manifest: Mapping[str, Any],
    ) -> Checkpoint:
        """Calls each part's function with a folder to fill. It counts once the journal names it."""
        target = self.folder / f"t{trial}-e{epoch}"
        with storage.staging(target) as staged:
            for part, fill in parts.items():
                with _writing():
                    staged.mkdir(exist_ok=True)
                    (staged / part).mkdir()
                fill(staged / part)
            with _writing():
                about = {**manifest, "files": sorted(storage.contents(staged))}
                (staged / MANIFEST).write_text(json.dumps(about), encoding="utf-8")
                checksums = {part: checksum(staged / part) for part in parts}
                storage.publish(staged, target)
        return Checkpoint(name=target.name, epoch=epoch, checksums=checksums)

    @contextmanager
    def open(self, checkpoint: Checkpoint, part: Part) -> Iterator[Path]:
        """The part's folder, once its checksum is found right."""
        with storage.on_disk(self.folder / checkpoint.name / part) as path:
            if not path.is_dir() or checksum(path) != checkpoint.checksums.get(part):
                raise DamagedCheckpoint(checkpoint.name)
            yield path

    def has(self, checkpoint: Checkpoint, part: Part) -> bool:
        return (self.folder / checkpoint.name / part).is_dir()

    def of_trials(self) -> list[Place]:
        """The folders that are there, whether the journal names them or not."""
        found = self.folder.iterdir() if self.folder.is_dir() else []
        return [path for path in found if re.fullmatch(NAME, path.name)]

    def foreign(self, checkpoint: str, until: float = math.inf) -> set[str]:
        """The files that a user has put into it, by their paths in the search folder.

        If its manifest lists no files, those in its parts are its own unless newer than `until`.
        """
        found = storage.contents(self.folder / checkpoint)
        in_parts = (name for name in found if name.partition("/")[0] in get_args(Part))
        ours = [name for name in in_parts if found[name].changed_at <= until]
        with suppress(FileNotFoundError, ValueError, KeyError):
            ours = json.loads((self.folder / checkpoint / MANIFEST).read_bytes())["files"]
        return {
            f"{self.folder.name}/{checkpoint}/{name}"
            for name in found.keys() - {MANIFEST, *ours}
            if not name.endswith("/") and "__pycache__/" not in name
        }

    def remove(self, checkpoint: str, part: Part | None = None) -> None:
        """A user's files in it move to `kept/` first."""
        for name in self.foreign(checkpoint):
            if part in (None, name.split("/")[2]):
                storage.set_aside(self.folder.parent, name)
        storage.remove(self.folder / checkpoint / (part or ""))

    def sweep(self, checkpoints: Collection[str]) -> None:
        """Removes all but these, and what a kill left behind. A user's own files stay."""
        storage.make_folder(self.folder)
        storage.remove_unfinished(self.folder)
        for path in self.of_trials():
            if path.name not in checkpoints:
                self.remove(path.name)
