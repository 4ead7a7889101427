"""Runs the real program, and reads what it leaves."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tuneyard.core.s3 import local_copy, place
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import status_json

ROOT = Path(__file__).parents[2]
SPACES = Path(__file__).parent / "spaces"
WALK = SPACES / "walk.py"
FORKED_PYTHON = [sys.executable, "-X", "fork"]
"""Runs a file, `-c` or `-m`. Not for a test of imports, of signals or of the process tree."""


def program(*arguments):
    return [sys.executable, str(ROOT / "tune_main.py"), *map(str, arguments)]


def tuneyard_run(*arguments, expect=0, fresh=False, **options):
    """Runs the program to its end, in a process of its own.

    Under `--fork-server` that process has imported the libraries already, unless it is `fresh`.
    """
    command = program(*arguments) if fresh else [*FORKED_PYTHON, *program(*arguments)[1:]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def as_flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def status(folder):
    return status_json(SearchFolder.find(folder))


def numbers(folder):
    """Trials, histories, fates and the winner's weights: all that a resume must not change."""
    found = status(folder)
    for entry in [found["best"], *found["trials"]]:
        del entry["config"]["log"]
        entry["config"].pop("pause", None)  # Only a search that is to be killed needs one.
        for row in [entry.get("metrics") or {}, *entry.get("history", ())]:
            row.pop("rows_per_second", None)  # A measure of time.
    best = local_copy(place(folder) / "best")
    files = sorted([*best.rglob("position"), *best.rglob("trees.txt"), *best.glob("*.safetensors")])
    weights = [file.read_bytes() for file in files]
    for file in sorted([*best.rglob("weights.npz"), *best.rglob("forest.npz")]):
        with np.load(file) as arrays:
            weights += [array.tobytes() for array in arrays.values()]
    assert weights
    return found["state"], found["trials"], found["best"], found["ensemble"], weights


def trial_files(folder):
    """What the trials have written into their folders, by path."""
    trials = local_copy(place(folder) / "trials")
    files = filter(Path.is_file, trials.rglob("*"))
    return {file.relative_to(trials).as_posix(): file.read_bytes() for file in files}


def mlflow_runs(uri, folder):
    """The search's parent run, its children by trial, and the client."""
    from mlflow import MlflowClient

    client, search = MlflowClient(uri), SearchFolder.find(folder).read_spec().id
    experiment = client.get_experiment_by_name("tuneyard").experiment_id
    runs = client.search_runs([experiment], f"tags.`tuneyard.search` = '{search}'")
    (parent,) = [run for run in runs if "tuneyard.trial" not in run.data.tags]
    children = [run for run in runs if run is not parent]
    return parent, sorted(children, key=lambda run: int(run.data.tags["tuneyard.trial"])), client


def assert_mirrored(uri, folder):
    """One run per trial, one point per epoch, each in its true state."""
    parent, children, client = mlflow_runs(uri, folder)
    found = status(folder)
    assert parent.data.tags["tuneyard.state"] == found["state"]
    assert "RUNNING" not in {run.info.status for run in [parent, *children]}
    for run, trial in zip(children, found["trials"], strict=True):
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.tags["tuneyard.state"] == trial["state"]
        assert len(run.data.params) == len(trial["config"])
        points = client.get_metric_history(run.info.run_id, found["metric"])
        logged = sorted((p.step, None if np.isnan(p.value) else p.value) for p in points)
        own = [*enumerate(trial["history"], 1)][trial.get("inherited", 0) :]
        assert logged == [(step, row[found["metric"]]) for step, row in own]
    return parent
