"""One search folder."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tuneyard.errors import InputError
from tuneyard.hooks import FORMAT
from tuneyard.spec import SearchSpec
from tuneyard.store import durable
from tuneyard.store.checkpoints import START, Checkpoints
from tuneyard.store.journal import JournalReader, JournalWriter
from tuneyard.store.state import SearchState

_SPEC = "spec.json"
_LOCK = ".tuneyard.lock"


class SearchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best"
        self.code = path / "code"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.start = self.checkpoints.folder / START

    @classmethod
    def find(cls, where: str | os.PathLike[str]) -> "SearchFolder":
        """The search at `where`, which may also be its `best/` or one of its checkpoints."""
        path = Path(where).expanduser().resolve()
        if not path.exists():
            raise InputError(f"{where} does not exist. Name a search folder.")
        for candidate in [path, *path.parents[:3]]:
            if (candidate / _SPEC).is_file():
                return cls(candidate)
        raise InputError(f"{where} is not a search folder: it holds no {_SPEC}.")

    def __str__(self) -> str:
        """The path as the user would type it from here."""
        inside = self.path.is_relative_to(Path.cwd())
        return str(self.path.relative_to(Path.cwd()) if inside else self.path)

    def exists(self) -> bool:
        return (self.path / _SPEC).exists()

    def check_unused(self) -> None:
        """Raises unless a new search may be written here. Creates nothing."""
        if self.exists():
            raise InputError(
                f"{self} already holds a search. Continue it with --resume, or name a new --output."
            )
        nearest = next(path for path in [self.path, *self.path.parents] if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder you can write to. Name another --output.")
        # With our lock file and no spec, it is a search that was killed while being created.
        if self.path.exists() and any(self.path.iterdir()) and not (self.path / _LOCK).exists():
            raise InputError(f"{self} is not empty. Name a new folder with --output.")

    def read_spec(self) -> SearchSpec:
        try:
            stored = json.loads((self.path / _SPEC).read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{self} has format {stored['format']}, from a newer Tuneyard; this one reads "
                    f"up to format {FORMAT}. Upgrade Tuneyard."
                )
            return SearchSpec.model_validate(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self}/{_SPEC} is damaged, or from a newer Tuneyard. Restore it from a copy, "
                f"or upgrade.\n{error}"
            ) from None

    def write_spec(self, spec: SearchSpec) -> None:
        durable.write_file(self.path / _SPEC, spec.model_dump_json(indent=2) + "\n")

    def read_state(self) -> SearchState:
        return SearchState(self.read_spec(), self.journal_reader().read())

    def journal_reader(self) -> JournalReader:
        return JournalReader(self.path / "journal")

    def journal_writer(self) -> JournalWriter:
        return JournalWriter(self.path / "journal")

    def changed_at(self) -> float:
        return max(
            path.stat().st_mtime for path in [self.path / _SPEC, *self.path.glob("journal/*")]
        )

    def keep_files(self, target: Path, files: Mapping[Path, Path]) -> None:
        """Copies files, given by their new relative path, into a folder of this search."""
        target.parent.mkdir(exist_ok=True)
        with durable.new_folder(target) as staged:
            for relative, source in files.items():
                (staged / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, staged / relative)

    def new_best(self) -> AbstractContextManager[Path]:
        """A folder to fill, which then replaces `best/` whole."""
        return durable.new_folder(self.best)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the folder for this process. The system lets go when the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("a") as file:
            # `is_running` in another process holds the lock for an instant.
            for _ in range(20):
                if _try_lock(file.fileno(), fcntl.LOCK_EX):
                    break
                time.sleep(0.025)
            else:
                raise self.busy()
            for leftover in self.path.glob(f"{durable.STAGING}*"):
                durable.remove(leftover)
            yield

    def busy(self) -> InputError:
        return InputError(f"Another process is running {self}. Wait for it, or stop it first.")

    def is_running(self) -> bool:
        try:
            with (self.path / _LOCK).open() as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
