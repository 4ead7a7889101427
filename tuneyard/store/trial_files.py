"""A trial's own folder, `trials/trial_3/` in the search folder, as its worker holds it."""

import filecmp
import itertools
import logging
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tuneyard.core import s3
from tuneyard.core.s3 import Place, S3Path
from tuneyard.store import storage

MOST_BYTES, MOST_FILES = 32 * 2**20, 1000
"""A larger folder is kept too, but only its latest files that fit are copied into checkpoints."""

Listing = dict[str, tuple[int, int]]
"""Each file's size and time of change, by its relative path."""


class TrialFiles:
    """On a disk, the trial writes in place. For S3 it writes to a copy, which `send` uploads."""

    def __init__(self, target: Place, work: Path) -> None:
        self._target, self._snapshot = target, work / "snapshot"
        self.path = target if isinstance(target, Path) else work / target.name
        self.path.mkdir(parents=True, exist_ok=True)
        self._sent: Listing = {}
        self.copied: Listing = {}
        """The files of the latest snapshot."""
        self._told = False
        if isinstance(target, S3Path):
            s3.download(target, self.path)
            self._sent = listing(self.path)

    def set_aside(self, home: Place) -> None:
        """For a trial that starts again: moves all that it holds to a new folder in `home`."""
        if not (entries := list(self.path.iterdir())):
            return
        aside = self._new_folder(home)
        if isinstance(aside, S3Path):
            copy_into(listing(self.path), self.path, aside)
        for entry in entries:
            if isinstance(aside, Path):
                entry.rename(aside / entry.name)
            else:
                storage.remove(entry)

    def _new_folder(self, home: Place) -> Place:
        names = (home / f"{self.path.name}-{count}" for count in itertools.count(1))
        folder = next(name for name in names if not name.exists())
        storage.make_folder(folder)
        return folder

    def roll_back(self, saved: Path, home: Place, theirs: Collection[str] = ()) -> None:
        """Puts back a checkpoint's files, except `theirs`, which are a user's.

        What was written since may not be written again. So newer files stay, and changed ones are
        first copied to a new folder in `home`.
        """
        files = listing(saved).keys() - set(theirs)
        _, changed, _ = filecmp.cmpfiles(saved, self.path, files, shallow=False)
        if changed:
            copy_into(changed, self.path, self._new_folder(home))
        copy_into(files, saved, self.path)

    def take_snapshot(self) -> None:
        """Notes the files as they are now, for the next checkpoint. Only changes are copied."""
        every, files, room = listing(self.path), Listing(), MOST_BYTES
        for name in sorted(every, key=lambda name: -every[name][1]):
            if len(files) < MOST_FILES and every[name][0] <= room:
                files[name], room = every[name], room - every[name][0]
        if len(files) < len(every) and not self._told:
            self._told = True
            text = (
                f"A trial's folder holds over {MOST_BYTES // 2**20} MB or {MOST_FILES:,} files. "
                "All is kept, but a resume sets back only the latest files that fit. Keep data "
                "sets and caches elsewhere, since each trial's copy stays with the search."
            )
            logging.getLogger(__name__).warning(text)
            print(text)
        for name in self.copied.keys() - files.keys():
            (self._snapshot / name).unlink(missing_ok=True)
        copy_into(dict(files.items() - self.copied.items()), self.path, self._snapshot)
        self.copied = files

    def write_snapshot(self, folder: Path) -> None:
        copy_into(self.copied, self._snapshot, folder)

    def send(self) -> None:
        if isinstance(target := self._target, S3Path):
            files = listing(self.path)
            copy_into(dict(files.items() - self._sent.items()), self.path, target)
            for name in self._sent.keys() - files.keys():
                (target / name).remove()
            self._sent = files

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()


def listing(folder: Path) -> Listing:
    """It follows no link to a folder. A file that vanishes meanwhile is left out."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file():
                    stat = path.stat()
                    found[path.relative_to(folder).as_posix()] = stat.st_size, stat.st_mtime_ns
    return found


def copy_into(names: Iterable[str], source: Path, target: Place) -> None:
    """Copies those files of a folder on this machine, and leaves the target's others alone."""

    def upload(name: str) -> None:
        with suppress(FileNotFoundError):
            s3.upload_file(source / name, target / name)  # type: ignore[arg-type]

    if isinstance(target, S3Path):
        s3.side_by_side(upload, names)
        return
    for name in names:
        if not (target / name).is_symlink():  # What it points to is not the trial's.
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).unlink(missing_ok=True)  # It may be read-only.
            with suppress(FileNotFoundError):
                shutil.copy(source / name, target / name)
