"""Writes to a disk or to S3 that survive a kill or a power cut: whole, or not at all."""

import itertools
import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tuneyard.core import s3
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place, S3Path
from tuneyard.core.scratch import passing_folder

STAGING = ".staging-"
"""The prefix of unfinished writes. The next run removes those that a kill left behind."""


class Entry(NamedTuple):
    size: int
    changed_at: float


Contents = dict[str, Entry]
"""Files, links and empty folders, by their relative paths. A folder's ends with a slash."""


def contents(folder: Place, under: str = "") -> Contents:
    """All that is in a folder, with `under` as the folder's own path. It follows no link."""
    found, start = Contents(), f"{under}/" if under else ""
    if isinstance(folder, S3Path):
        for info in folder.listing(recursive=True):
            name = start + info.path.removeprefix(f"{folder.key}/") + ("" if info.is_file else "/")
            found[name] = Entry(info.size or 0, (info.mtime_ns or 0) / 1e9)
        return {name: found[name] for name in found.keys() - folders_of(n[:-1] for n in found)}
    with suppress(FileNotFoundError):  # A running search replaces its checkpoints.
        if under and (folder.is_symlink() or not folder.is_dir()):
            stat = folder.lstat()
            return {under: Entry(stat.st_size, stat.st_mtime)}
        with suppress(PermissionError):
            for path in folder.iterdir():
                found |= contents(path, start + path.name)
        return found or ({start: Entry(0, 0)} if under else {})
    return found


def folders_of(names: Iterable[str]) -> set[str]:
    """The folders on the way to these relative paths, each with its slash."""
    return {name[: at + 1] for name in names for at, sign in enumerate(name) if sign == "/"}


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


def remove_unfinished(folder: Place) -> None:
    """Removes the writes that a kill cut short. On S3 nothing is staged in place."""
    if isinstance(folder, Path):
        for leftover in folder.glob(f"{STAGING}*"):
            remove(leftover)


def remove_all_but(folder: Place, spared: Collection[str]) -> None:
    """Removes a folder; or if any of its relative paths are spared, all else in it."""
    kept = {name.removesuffix("/") for name in spared}
    holding = folders_of(kept)

    def clear(path: Place, name: str) -> None:
        if name in kept:
            return
        if f"{name}/" in holding or (kept and not name):
            for child in [*path.iterdir()] if path.is_dir() else []:
                clear(child, f"{name}/{child.name}".removeprefix("/"))
            return
        remove(path)
        if isinstance(path, Path) and path.exists():
            raise PermissionError(f"{path} cannot be deleted")

    clear(folder, "")


def set_aside(search: Place, name: str) -> None:
    """Moves a user's file to the same path under `kept/`, or if that is taken under `kept-2/`."""
    name = name.removesuffix("/")
    homes = itertools.chain(["kept"], (f"kept-{count}" for count in itertools.count(2)))
    source = search / name
    target = next(path for home in homes if not (path := search / home / name).exists())
    if isinstance(source, S3Path):
        if source.is_file():
            with s3.reaching(source):
                source.fs.move(source.key, target.key)  # type: ignore[union-attr]
    else:
        make_folder(target.parent)
        shutil.move(source, str(target))
    logging.getLogger(__name__).warning(f"Your {name} was in the way, and is now {target}.")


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


def copy_files(sources: Mapping[Place, Path]) -> None:
    """Copies files of this machine, each to the place that is its key."""

    def copy(target: Place) -> None:
        if isinstance(target, S3Path):
            s3.upload_file(sources[target], target)
        else:
            make_folder(target.parent)
            shutil.copy(sources[target], target)

    s3.side_by_side(copy, sources)


def publish(staged: Path, target: Place) -> None:
    """Puts a finished folder in its place, over any earlier one.

    S3 cannot do so in one step. There, a folder is whole if it has its manifest.
    """
    if isinstance(target, S3Path):
        target.remove()
        s3.upload(staged, target, seal=MANIFEST)
        return
    for path in [*staged.rglob("*"), staged]:
        flush(path)
    with staging(target) as earlier:
        if target.exists():
            target.rename(earlier)
        staged.rename(target)
        flush(target.parent)


def merge(staged: Path, target: Place, spared: Collection[str]) -> None:
    """Replaces all but the `spared` paths in `target` by a folder's files, the manifest last."""
    new = contents(staged)
    remove_all_but(target, {*spared, *new.keys() & contents(target).keys()})
    make_folder(target)
    if isinstance(target, S3Path):
        s3.upload(staged, target, seal=MANIFEST)
        return
    for name in sorted(new, key=MANIFEST.__eq__):
        make_folder((target / name).parent)
        flush(staged / name)
        if name == MANIFEST:
            for folder in ["", *folders_of(new)]:
                flush(target / folder)
        if name.endswith("/"):
            make_folder(target / name)
        else:
            (staged / name).replace(target / name)
    for folder in ["..", "", *folders_of(new)]:
        flush(target / folder)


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
