"""Times whole commands, from start to exit: Tuneyard and its peers, in turn, on two cores.

python benchmarks/side_by_side.py [keras] [text] [--only NAME ...]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import workloads
from huggingface_hub.constants import HF_HOME
from searches import TUNE_MAIN

from tuneyard.engine.cluster import private_settings
from tuneyard.store.folder import SearchFolder

HERE = Path(__file__).resolve().parent
TUNEYARD = [
    TUNE_MAIN,
    "--output",
    "s",
    "--data",
    "train.csv",
    "--val",
    "val.csv",
]
KERAS_GRID = [
    *("a", "--target", "y", "--layers", "[[64,64],[128,128]]", "--lr", "[1e-4,1e-3,1e-2]"),
    *("--batch_size", "[128,256]", "--stop", "60", "--patience", "0"),
]
TEXT_GRID = [
    *("text", "--first_sequence", "text", "--label", "category", "--schedule", "grid"),
    *("--lr", "[5e-5,1e-4,2e-4,4e-4]", "--batch_size", "32", "--stop", "2"),
    *("--warmup", "0", "--weight_decay", "0"),  # Trainer's defaults.
]
WORK = {
    "keras": (
        workloads.write_table,
        {
            "tuneyard": [*TUNEYARD, *KERAS_GRID],
            "ray": [HERE / "peers/ray_tune.py"],
            "optuna": [HERE / "peers/optuna_fit.py"],
            "kerastuner": [HERE / "peers/kerastuner_grid.py"],
        },
    ),
    "text": (
        workloads.write_text,
        {
            "tuneyard": [*TUNEYARD, *TEXT_GRID],
            "trainer": [HERE / "peers/hf_trainer.py"],
            "trainer-fast": [HERE / "peers/hf_trainer.py", "fast"],
        },
    ),
}
LIBRARIES = "ray optuna keras-tuner tensorflow keras mlflow torch transformers accelerate"


def on_loopback(folder):
    """The peers' environment: no usage reports, and Ray on 127.0.0.1, as under Tuneyard."""
    return private_settings(folder) | {
        "PYTHONPATH": str(HERE / "peers"),
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def empty_caches(folder):
    """Nothing but the downloaded model is kept from one command to the next."""
    return {
        "HF_HOME": HF_HOME,
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


def measure(name, command, write_rows):
    """Seconds and the best validation score. Every run starts in an empty folder."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_rows(folder)
        variables = os.environ | empty_caches(folder)
        variables |= {} if name == "tuneyard" else on_loopback(folder)
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True
        )
        seconds = time.monotonic() - began
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        if name == "tuneyard":
            return seconds, SearchFolder(folder / "s").read_state().winner.best_score
        return seconds, float(re.findall(r"^score (\S+)$", done.stdout, re.MULTILINE)[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=" or ".join(WORK))
    parser.add_argument("--only", nargs="+", help="tuneyard, or the names of some peers")
    given = parser.parse_args()
    if set(given.work) - set(WORK):
        parser.error(f"choose from {', '.join(WORK)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES.split()))
    for work in given.work or WORK:
        write_rows, commands = WORK[work]
        if work == "text":
            workloads.download_model()
        ours = None
        for name, command in commands.items():
            if name in (given.only or commands):
                seconds, score = measure(name, command, write_rows)
                ours = seconds if name == "tuneyard" else ours
                ratio = f"{seconds / ours:5.1f}x" if ours else ""
                print(
                    f"{work:6} {name:13} {seconds:6.1f} s  score {score:.4f}  {ratio}", flush=True
                )


if __name__ == "__main__":
    main()
