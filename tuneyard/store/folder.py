"""One search folder, on a disk or on S3, and how the recent ones are found."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard.core.frames import FRAMES
from tuneyard.core.manifest import FORMAT, MANIFEST
from tuneyard.core.s3 import Place, S3Path, place
from tuneyard.core.scratch import cache_folder, passing_folder, scratch_path
from tuneyard.decisions.records import Issued, Key
from tuneyard.decisions.state import SearchState
from tuneyard.errors import Busy, InputError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage
from tuneyard.store.checkpoints import START, Checkpoints
from tuneyard.store.journal import JournalReader, JournalWriter, segments
from tuneyard.store.ledger import Ledger, TrialLedger
from tuneyard.store.lock import DiskLock, Held, Holder, lock_of
from tuneyard.store.requests import Requests
from tuneyard.store.trial_files import copy_into, listing

RESULTS = Path("results")
SPEC = "spec.json"
OWN_NAMES = {
    *(SPEC, "journal", "checkpoints", "trials", "logs", "code", "best", "report.html"),
    *("callbacks", "tensorboard", "sagemaker", "interrupted", "kept", FRAMES),
}
"""What Tuneyard may put at the top of a search folder, besides names that begin with a dot."""


class SearchFolder:
    def __init__(self, path: Place) -> None:
        self.path = path
        self.best = path / "best"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.code = path / "code"
        self.frames = path / FRAMES
        self.interrupted = path / "interrupted"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.start = self.checkpoints.folder / START
        self.job_file = path / "sagemaker" / "job.json"
        self.inputs = path / ".tuneyard.inputs"
        """Copies of the files that a Ray job needs from the machine that submitted it."""
        self.output = path / "logs" / "search.log"
        self.summary = path / ".tuneyard.summary"
        self.requests = Requests(path)
        self.ledger = Ledger(path, self.read_spec)
        self.trials = TrialLedger(path, self._named_folders)
        self._journal = path / "journal"
        self._lock = lock_of(path)
        self.check_lock = self._lock.check
        self.supervision = lock_of(path / ".tuneyard.supervisor")
        """Held by the process that starts a detached search again if it dies."""

    @classmethod
    def find(cls, where: str | os.PathLike[str]) -> "SearchFolder":
        """The search at `where`, which may also be its `best/` or one of its checkpoints."""
        path = place(where)
        if not path.exists():
            raise InputError(f"{where} does not exist. Name a search folder.")
        candidates: list[Place] = [path, *path.parents[:3]]
        for candidate in candidates:
            if (candidate / SPEC).is_file():
                return cls(candidate)
        raise InputError(f"{where} is not a search folder: it holds no {SPEC}.")

    def __str__(self) -> str:
        """The path as the user would type it from here."""
        if isinstance(self.path, Path) and self.path.is_relative_to(Path.cwd()):
            return str(self.path.relative_to(Path.cwd()))
        return str(self.path)

    def log(self, trial: Key) -> Place:
        return self.path / "logs" / f"t{trial}.log"

    def exists(self) -> bool:
        return (self.path / SPEC).exists()

    @property
    def is_temporary(self) -> bool:
        """Whether it goes when its search ends, as an estimator's does."""
        return str(self.path).startswith(str(scratch_path("").resolve()))

    def on_sagemaker(self) -> bool:
        """Whether it has run as a SageMaker job. Then `--resume` starts another job."""
        return isinstance(self.path, S3Path) and self.job_file.is_file()

    def check_unused(self, resumable: bool = True) -> None:
        """Raises unless a new search, or else a model, may be written here. Creates nothing."""
        if resumable and self.exists():
            raise InputError(
                f"{self} already holds a search. Continue it with --resume, or name a new --output."
            )
        _check_room(self.path)
        names = [path.name for path in self.path.iterdir()] if self.path.exists() else []
        foreign = any(not name.startswith(storage.STAGING) for name in names)
        # With our lock and no spec, it is a search that was killed while being created.
        if foreign and not (resumable and self._lock.place.name in names):
            raise InputError(f"{self} is not empty. Name a new folder with --output.")

    def read_spec(self) -> SearchSpec:
        try:
            stored = json.loads((self.path / SPEC).read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{self} has format {stored['format']}, from a newer Tuneyard; this one reads "
                    f"up to format {FORMAT}. Upgrade Tuneyard."
                )
            return SearchSpec.model_validate(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self}/{SPEC} is damaged, or from a newer Tuneyard. Restore it from a copy, "
                f"or upgrade.\n{error}"
            ) from None

    def write_spec(self, spec: SearchSpec) -> None:
        storage.write_file(self.path / SPEC, spec.model_dump_json(indent=2) + "\n")

    def read_state(self) -> SearchState:
        return SearchState(self.read_spec(), self.journal_reader().read())

    def journal_reader(self) -> JournalReader:
        return JournalReader(self._journal, self.read_spec)

    def _named_folders(self) -> set[str]:
        """The trials' folders that a stored space's observer named. A damaged journal has none."""
        with suppress(InputError):
            records = self.journal_reader().read() if self.read_spec().code.stored else ()
            return {one.names.folder for one in records if isinstance(one, Issued) and one.names}
        return set()

    def journal_writer(self) -> JournalWriter:
        return JournalWriter(self._journal, self._lock.check)

    def changed_at(self) -> float:
        return max(map(storage.changed_at, [self.path / SPEC, *segments(self._journal)[-1:]]))

    def saved_models(self) -> Iterator[list[Place]]:
        """The files of each trial's checkpoint, and last those of the export."""
        for home in [*self.checkpoints.of_trials(), self.best]:
            yield [home / name for name in storage.contents(home)]

    def keep_files(self, target: Place, files: Mapping[Path, Path]) -> None:
        """Copies files, given by their new relative path, into a folder of this search."""
        with self.ledger.replacing(target) as staged:
            for relative, source in files.items():
                (staged / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, staged / relative)

    @contextmanager
    def new_best(self) -> Iterator[Path]:
        """A folder to fill, which then replaces the export in `best/`. A user's files stay."""
        with self.ledger.replacing(self.best) as staged:
            yield staged
            if (file := staged / MANIFEST).exists():
                files = sorted(storage.contents(staged).keys() - {MANIFEST})
                about = json.loads(file.read_bytes()) | {"files": files}
                file.write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")

    @contextmanager
    def exported(self) -> Iterator[Path]:
        """`best/` on this machine, to be published: without the files that a user has put there.

        Those in its `code/` go along, since the model's own code may need them.
        """
        with storage.on_disk(self.best) as whole, passing_folder() as passing:
            found, about = listing(whole), json.loads((whole / MANIFEST).read_bytes())
            if (known := about.get("files")) is None:  # Formats 1 and 2 listed none.
                listed = self.ledger.read(exact=False)
                known = [name for name in found if f"best/{name}" in listed]
            code = (n for n in found if n.startswith("code/") and "__pycache__/" not in n)
            if (names := found.keys() & {MANIFEST, *known, *code}) == found.keys():
                yield whole
            else:
                copy_into(names, whole, copy := Path(passing, "best"))
                yield copy

    @contextmanager
    def lock(self, say: Callable[[str], None] = print) -> Iterator[None]:
        """Holds the folder for this process. `say` explains a wait."""
        try:
            with self._lock.hold(say):
                try:
                    yield
                finally:
                    with suppress(OSError):  # The disk may be full, or the lease lost.
                        self.trials.end(self._lock.check)
        except Held:
            raise self.busy() from None

    def busy(self) -> Busy:
        return Busy(f"Another process is running {self}. Wait for it, or stop it first.")

    def is_running(self) -> bool:
        """Also true while a detached search is being started again."""
        return self._lock.is_held() or self.supervision.is_held()

    def announce(self, dashboard: str) -> None:
        """Tells `holder` where the dashboard is. The caller holds the lock."""
        if isinstance(self._lock, DiskLock):
            self._lock.announce(dashboard)

    def holder(self) -> Holder | None:
        """Who is running a folder on a disk."""
        return self._lock.holder() if isinstance(self._lock, DiskLock) else None

    def check_idle(self) -> None:
        """Raises if another process runs it. On S3 this waits for a dead holder's lease to end."""
        if self.is_running():
            with self.lock():
                pass


def _check_room(path: Place) -> None:
    if isinstance(path, S3Path):
        if not path.parents:
            raise InputError(f"{path} is a whole bucket. Name a folder in it: {path}/NAME.")
        if path.is_file():
            raise InputError(f"{path} is a file. Name another --output.")
        path.check_bucket()
        return
    nearest = next(folder for folder in [path, *path.parents] if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder you can write to. Name another --output.")


def _index() -> Path:
    """The list of the searches that were started from the working folder."""
    return cache_folder() / "searches" / hashlib.sha256(bytes(Path.cwd())).hexdigest()[:24]


def remember(folder: SearchFolder) -> None:
    """Notes a search outside `results/`. Without the note, the user has to name its folder."""
    if folder.path.parent != RESULTS.resolve() and not folder.is_temporary:
        with suppress(OSError):
            _index().parent.mkdir(parents=True, exist_ok=True)
            with _index().open("a") as file:
                file.write(json.dumps(str(folder.path)) + "\n")


def remembered() -> list[SearchFolder]:
    """Where searches were started from the working folder. Some may be gone."""
    paths: set[Place] = {path.resolve() for path in RESULTS.glob("*")}
    with suppress(OSError, ValueError):
        paths |= {place(json.loads(line)) for line in _index().read_text().splitlines()}
    return [*map(SearchFolder, paths)]


def searches() -> list[SearchFolder]:
    """The most recently changed first."""
    times = {}
    for folder in remembered():
        with suppress(OSError):  # S3 may be out of reach from here, or today.
            if folder.exists():
                times[folder] = folder.changed_at()
    return sorted(times, key=times.__getitem__, reverse=True)


def latest(space: str | None = None) -> SearchFolder:
    for folder in searches():
        with suppress(InputError):
            if space is None or folder.read_spec().space == space:
                return folder
    of = f' of "{space}"' if space else ""
    raise InputError(f"No search{of} was started from this folder. Name a search folder.")
