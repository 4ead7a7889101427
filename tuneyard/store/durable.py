"""Writes that survive a kill or a power cut: whole, or not at all."""

import os
import shutil
import uuid
from pathlib import Path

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


def write_file(target: Path, text: str) -> None:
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
    remove(earlier)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
