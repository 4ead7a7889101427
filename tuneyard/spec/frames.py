"""Gives each DataFrame that a spec names a file to be read from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.frames import FRAMES, with_paths, write_frame
from tuneyard.core.s3 import Place, local_copy
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec


def with_files(
    spec: SearchSpec, given: Mapping[str, Any], scratch: Path, kept: Place | None = None
) -> tuple[SearchSpec, list[Path]]:
    """The spec with a path for each DataFrame, and all their files if any of them is new.

    `given` has the DataFrames of this call, and `kept` is the `frames/` of a resumed search.
    """
    files = []

    def file_of(name: str) -> Path:
        file, old = scratch / FRAMES / name, kept and local_copy(kept / name)
        if file.stem in given:
            file.parent.mkdir(exist_ok=True)
            write_frame(given[file.stem], file)
        if old and old.is_file() and (file.stem not in given or _have_same_rows(old, file)):
            file = old
        if not file.is_file():
            raise InputError(
                f"The search has no copy of {file.stem} in {FRAMES}/. Give it in Python: "
                "tuneyard.search(data=..., resume=...)."
            )
        files.append(file)
        return file

    located = spec.changed(data=with_paths(spec.data, file_of))
    return located, files if any(file.parent == scratch / FRAMES for file in files) else []


def _have_same_rows(one: Path, other: Path) -> bool:
    """Another version of pyarrow writes other bytes, which a resume would take for other data."""
    from pyarrow.parquet import read_table

    return read_table(one).equals(read_table(other))
