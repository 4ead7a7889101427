"""Times a search as a user would run it: one command, from start to exit."""

import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME

from tuneyard.decisions.state import SearchState
from tuneyard.engine.cluster import private_settings
from tuneyard.store.folder import SearchFolder

TUNE_MAIN = Path(__file__).resolve().parents[1] / "tune_main.py"
PEERS = Path(__file__).resolve().with_name("peers")
ROWS = ["--data", "train.csv", "--val", "val.csv"]
"""The flags for the files that `rows` writes."""


class Run(NamedTuple):
    seconds: float
    output: str
    state: SearchState | None
    """Of the search that the command left in its folder's `results/`."""


def timed(*command, rows=None, limit=float("inf"), watch=None, python=sys.executable):
    """Runs `python *command` in an empty folder, with empty caches but for downloaded models.

    `rows(folder)` writes its data first. `watch(pid)` is called ten times a second while it runs.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if rows:
            rows(folder)
        variables = os.environ | {
            "HF_HOME": HF_HOME,
            "HF_DATASETS_CACHE": str(folder / "datasets"),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }
        variables |= _for_peer(folder) if Path(command[0]).parent == PEERS else {}
        program, log = [python, *map(str, command)], folder / "output"
        began = time.monotonic()
        with log.open("w") as said:
            process = subprocess.Popen(program, cwd=folder, env=variables, stdout=said, stderr=said)
        while process.poll() is None:
            if time.monotonic() - began > limit:
                process.terminate()  # Killed, a search would leave Ray's processes behind.
                process.wait(60)
                sys.exit(f"Unfinished after {limit:.0f} s:\n{log.read_text()[-2000:]}")
            if watch:
                watch(process.pid)
            time.sleep(0.1 if watch else 0.02)
        seconds = time.monotonic() - began
        if process.returncode:
            sys.exit(f"Failed:\n{log.read_text()[-4000:]}")
        search = next(folder.glob("results/*"), None)
        return Run(seconds, log.read_text(), search and SearchFolder(search).read_state())


def _for_peer(folder):
    """No usage reports, and Ray on 127.0.0.1, as under Tuneyard."""
    return private_settings(folder) | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PEERS), os.environ.get("PYTHONPATH")])),
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def best_score(run):
    """A peer prints its own, as `score 0.93`."""
    return run.state.winner.best_score if run.state else printed("score", run)


def printed(name, run):
    return float(re.findall(rf"^{name} (\S+)$", run.output, re.MULTILINE)[-1])


def versions(libraries):
    return ", ".join(f"{name} {metadata.version(name)}" for name in libraries.split())
