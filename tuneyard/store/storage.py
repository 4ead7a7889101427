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
"""The prefix of unfinished writes. The next run removes those that a kill left behind."""


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(target: Place) -> None:
    """On S3 a folder exists once something is in it."""
    if isinstance(target, Path):
        target.mkdir(parents=True, exist_ok=True)


def remove(target: Place) -> None:
    """Removes a file or a whole folder, if it exists. It follows no link."""
    if isinstance(target, S3Path):
        target.remove()
    elif target.is_dir() and not target.is_symlink():
        shutil.rmtree(target, ignore_errors=True)
    else:
        target.unlink(missing_ok=True)


def changed_at(file: Place) -> float:
    return file.info().mtime_ns / 1e9 if isinstance(file, S3Path) else file.stat().st_mtime


@contextmanager
def staging(target: Place) -> Iterator[Path]:
    """A free path on this machine at which to build `target`. It is removed afterwards."""
    if isinstance(target, S3Path):
        with passing_folder() as folder:
            yield Path(folder) / target.name
        return
    staged = target.with_name(f"{STAGING}{uuid.uuid4().hex[:12]}")
    try:
        yield staged
    finally:
        remove(staged)


def write_file(target: Place, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if isinstance(target, S3Path):
        target.write_bytes(content)
        return
    with staging(target) as staged:
        staged.write_bytes(content)
        flush(staged)
        staged.replace(target)
    flush(target.parent)


def publish(staged: Path, target: Place) -> None:
    """Puts a finished folder in its place, over any earlier one.

    S3 cannot do so in one step. There, a folder is whole if it has its manifest.
    """
    if isinstance(target, S3Path):
        s3.upload(staged, target, seal=MANIFEST)
        return
    for path in [*staged.rglob("*"), staged]:
        flush(path)
    with staging(target) as earlier:
        if target.exists():
            target.rename(earlier)
        staged.rename(target)
        flush(target.parent)


@contextmanager
def new_folder(target: Place) -> Iterator[Path]:
    """A folder to fill, which becomes `target` unless filling it fails."""
    with staging(target) as staged:
        staged.mkdir()
        yield staged
        publish(staged, target)


@contextmanager
def on_disk(folder: Place) -> Iterator[Path]:
    """The folder itself, or a temporary copy. A file that vanishes meanwhile is left out."""
    if isinstance(folder, Path):
        yield folder
        return
    with staging(folder) as copy:
        copy.mkdir()  # S3 does not list an empty folder.
        with suppress(FileNotFoundError):
            s3.download(folder, copy)
        yield copy
