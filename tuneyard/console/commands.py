"""Commands for the user to paste."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def command(*arguments: object) -> str:
    """Spelled the way this program was started."""
    script = sys.argv[0] if sys.argv else ""
    start = (
        [program("python"), script] if script.endswith("tune_main.py") else [program("tuneyard")]
    )
    return shlex.join([*start, *map(str, arguments)])


def program(name: str) -> str:
    """A program of this environment: its bare name if that finds it, else its path."""
    ours = Path(sys.executable).parent / name
    found = shutil.which(name)
    if not ours.exists() or (found and Path(found).parent == ours.parent):
        return name
    return os.path.relpath(ours) if ours.is_relative_to(Path.cwd()) else str(ours)
