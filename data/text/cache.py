"""Folders that are built once and found again by the hash of what went into them."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from tuneyard.errors import InputError


def cached_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled now unless it was before.

    It gets its name only when it is whole, so a kill leaves nothing that looks finished.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = root / "tuneyard" / "tokens" / key
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return folder
