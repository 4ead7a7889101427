"""Copies files and folders between S3 and this machine."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tuneyard.s3.connection import reaching
from tuneyard.s3.path import Place, S3Path, is_s3, place
from tuneyard.scratch import lasting_scratch

_BLOCK = 16 * 2**20
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_copies: dict[tuple[S3Path, bytes | None], Path] = {}


def side_by_side(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """A request spends its time waiting."""
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def upload_file(source: Path, target: S3Path) -> None:
    with (
        source.open("rb") as file,
        reaching(target),
        # Left to itself, pyarrow would pack a file whose name ends in .gz once more.
        target.fs.open_output_stream(target.key, compression=None) as stream,
    ):
        shutil.copyfileobj(file, stream, _BLOCK)


def upload(source: Path, target: S3Path, seal: str) -> None:
    """Makes `target` a copy of a folder. The file named `seal` is there only while it is whole."""
    paths = {target / path.relative_to(source).as_posix(): path for path in source.rglob("*")}
    earlier = {S3Path(info.path) for info in target.listing(recursive=True)}
    if target / seal in earlier:
        (target / seal).remove()

    def send(remote: S3Path) -> None:
        if paths[remote].is_file():
            upload_file(paths[remote], remote)
        elif not any(paths[remote].iterdir()):
            with reaching(remote):
                remote.fs.create_dir(remote.key)

    side_by_side(send, paths.keys() - {target / seal})
    for stale in sorted(earlier - paths.keys()):
        stale.remove()
    if target / seal in paths:
        send(target / seal)


def _download_file(source: S3Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        target.open("wb") as file,
        reaching(source),
        source.fs.open_input_file(source.key) as stream,
    ):
        shutil.copyfileobj(stream, file, _BLOCK)


def download(source: S3Path, target: Path) -> None:
    """Copies a folder's content into `target`."""
    files = []
    for info in source.listing(recursive=True):
        relative = Path(info.path.removeprefix(f"{source.key}/"))
        if relative.is_absolute() or ".." in relative.parts:
            continue  # A key may hold anything, but nothing is written outside the target.
        if info.is_file:
            files.append((S3Path(info.path), target / relative))
        else:
            (target / relative).mkdir(parents=True, exist_ok=True)
    side_by_side(lambda pair: _download_file(*pair), files)


def local_copy(source: Place) -> Path:
    """A file or folder on this machine, under the same name, until this process ends.

    A file is downloaded once, unless it changes. What S3 lacks is lacking here too.
    """
    if isinstance(source, Path):
        return source
    if not source.is_file():
        copy = Path(tempfile.mkdtemp(dir=lasting_scratch())) / source.name
        download(source, copy)
        return copy
    with reaching(source), source.fs.open_input_file(source.key) as stream:
        version = source, stream.metadata().get("ETag")
    if version not in _copies or version[1] is None:
        copy = Path(tempfile.mkdtemp(dir=lasting_scratch())) / source.name
        _download_file(source, copy)
        _copies[version] = copy
    return _copies[version]


def local_folder(value: Any) -> Any:
    """A flag's value, in which the address of a folder on S3 has become that of a local copy."""
    if isinstance(value, dict):
        return {name: local_folder(item) for name, item in value.items()}
    if isinstance(value, str) and is_s3(value) and (folder := place(value)).is_dir():
        return str(local_copy(folder))
    return value
