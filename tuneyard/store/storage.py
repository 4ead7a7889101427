"""Writes to a disk or to S3 that survive a kill or a power cut: whole, or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuneyard.core import s3
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place, S3Path
from tuneyard.core.scratch import passing_folder

STAGING = ".staging-"


def staging_path(target: Path) -> Path:
    """Where `target` is built. Whatever a kill leaves under such a name is swept later."""
    return target.with_name(f"{STAGING}{uuid.uuid4().hex[:12]}")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_durably(target: Path, text: str) -> None:
    staged = staging_path(target)
    try:
        staged.write_text(text, encoding="utf-8")
        flush(staged)
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)
    flush(target.parent)


def publish_folder(staged: Path, target: Path) -> None:
    """Puts a finished folder in its place, over any earlier one."""
    for path in [*staged.rglob("*"), staged]:
        flush(path)
    earlier = staging_path(target)
    if target.exists():
        target.rename(earlier)
    staged.rename(target)
    flush(target.parent)
    _remove_from_disk(earlier)


def _remove_from_disk(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_file(target: Place, text: str) -> None:
    """Whole, or not at all."""
    if isinstance(target, S3Path):
        target.write_bytes(text.encode())
    else:
        _write_durably(target, text)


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
    staged = staging_path(target)
    try:
        yield staged
    finally:
        _remove_from_disk(staged)


def publish(staged: Path, target: Place) -> None:
    """Puts a finished folder in its place, over any earlier one.

    S3 cannot do so in one step. There, a folder is whole if it has its manifest.
    """
    if isinstance(target, S3Path):
        s3.upload(staged, target, seal=MANIFEST)
    else:
        publish_folder(staged, target)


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
        _remove_from_disk(target)


def changed_at(file: Place) -> float:
    return file.info().mtime_ns / 1e9 if isinstance(file, S3Path) else file.stat().st_mtime
