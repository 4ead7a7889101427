"""Runs a search as a user would, for the benchmarks that time whole commands."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuneyard.store.folder import SearchFolder

TUNE_MAIN = Path(__file__).resolve().parents[1] / "tune_main.py"


def run_search(*arguments):
    """The command's seconds, from start to exit, and the search's state. Paths must be absolute."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, TUNE_MAIN, *map(str, arguments), "--output", "s"]
        began = time.monotonic()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began, SearchFolder(Path(folder) / "s").read_state()
