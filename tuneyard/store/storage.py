"""What a search folder asks of the place that holds it: a disk, or S3."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard import s3
from tuneyard.hooks import MANIFEST
from tuneyard.s3 import Place, S3Path
from tuneyard.scratch import passing_folder
from tuneyard.store import durable


def write_file(target: Place, text: str) -> None:
    """Whole, or not at all."""
    if isinstance(target, S3Path):
        target.write_bytes(text.encode())
    else:
        durable.write_file(target, text)


def make_folder(target: Place) -> None:
    """On S3 a folder exists once something is in it."""
    if isinstance(target, Path):
        target.mkdir(parents=True, exist_ok=True)


@contextmanager
def staging(target: Place) -> Iterator[Path]:
    """A path on this machine at which to build a folder for `publish`. It is removed afterwards."""
    if isinstance(target, S3Path):
        with passing_folder() as folder:
            yield Path(folder) / target.name
        return
    staged = durable.staging_path(target)
    try:
        yield staged
    finally:
        durable.remove(staged)


def publish(staged: Path, target: Place) -> None:
    """Puts a finished folder in its place, over any earlier one.

    S3 cannot do so in one step. There, a folder is whole if it has its manifest.
    """
    if isinstance(target, S3Path):
        s3.upload(staged, target, seal=MANIFEST)
    else:
        durable.publish_folder(staged, target)


@contextmanager
def new_folder(target: Place) -> Iterator[Path]:
    """A folder to fill, which becomes `target` unless filling it fails."""
    with staging(target) as staged:
        staged.mkdir()
        yield staged
        publish(staged, target)


@contextmanager
def on_disk(folder: Place) -> Iterator[Path]:
    """The folder itself, or a passing copy. A file that vanishes meanwhile is left out."""
    if isinstance(folder, Path):
        yield folder
        return
    with passing_folder() as parent:
        copy = Path(parent) / folder.name
        copy.mkdir()  # S3 does not list an empty folder.
        with suppress(FileNotFoundError):
            s3.download(folder, copy)
        yield copy


def remove(target: Place) -> None:
    if isinstance(target, S3Path):
        target.remove()
    else:
        durable.remove(target)


def changed_at(file: Place) -> float:
    return file.info().mtime_ns / 1e9 if isinstance(file, S3Path) else file.stat().st_mtime
