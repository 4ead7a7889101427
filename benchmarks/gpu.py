"""Times a MiniLM search on Banking77 on one card: beside Trainer, and on shares of the card.

python benchmarks/gpu.py [--gpus 1 0.5 0.25] [--no-peer] [--trials 8] [--epochs 4] [--limit 1200]

Without a card, `--gpus 0 --rows 200 --trials 2 --epochs 1` rehearses it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from side_by_side import HERE, TUNEYARD, empty_caches, on_loopback
from transformers import AutoModel, AutoTokenizer
from workloads import public

from tuneyard.core.flags import TextFlags
from tuneyard.store.folder import SearchFolder


class Result(NamedTuple):
    seconds: float
    """Of the whole command."""
    epoch: float
    """The mean seconds of an epoch with its validation. Capturing and warm-up count."""
    score: float


def run(command, folder, variables, limit):
    """The command's seconds and its output. It runs beside the rows, with empty caches."""
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | empty_caches(folder) | variables | {"CUDA_VISIBLE_DEVICES": first_card}
    log, began = folder / "output", time.monotonic()
    with log.open("w") as output:
        command = [sys.executable, *map(str, command)]
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
    try:
        process.wait(limit)
    except subprocess.TimeoutExpired:
        process.terminate()  # Killed, a search would leave Ray's processes behind.
        process.wait(60)
        sys.exit(f"Unfinished after {limit:.0f} s:\n{log.read_text()[-2000:]}")
    if process.returncode:
        sys.exit(f"Failed:\n{log.read_text()[-4000:]}")
    return time.monotonic() - began, log.read_text()


def tuneyard(folder, given, gpu):
    command = [
        *(*TUNEYARD, "text", "--first_sequence", "text", "--label", "category", "--gpu", gpu),
        *("--model_name_or_path", given.model, "--schedule", "grid", "--lr", given.rates),
        *("--batch_size", 32, "--stop", given.epochs),
        *("--warmup", 0, "--weight_decay", 0),  # Trainer's defaults.
        *([] if util.find_spec("mlflow") else ["--mlflow", "off", "--dashboard", "false"]),
    ]
    seconds, said = run(command, folder, {}, given.limit)
    for fallback in re.findall(r".*(?:without CUDA graphs|uses fp32).*", said):
        print(fallback)
    state = SearchFolder(folder / "s").read_state()
    trials = state.trials.values()
    epoch = sum(trial.seconds for trial in trials) / sum(trial.epoch for trial in trials)
    return Result(seconds, epoch, state.winner.best_score)


def trainer(folder, given):
    command = [HERE / "peers/hf_trainer.py", "gpu", "--model", given.model]
    command += ["--epochs", given.epochs, "--rates", *given.rates]
    seconds, said = run(command, folder, on_loopback(folder), given.limit)
    epoch, score = re.findall(r"epoch (\S+)\nscore (\S+)", said)[-1]
    return Result(seconds, float(epoch), float(score))


def measure(name, search, given, *arguments):
    """Every search starts in an empty folder. Banking77's test file is its validation rows."""
    with tempfile.TemporaryDirectory() as folder:
        for part, source in {"train": "train", "val": "test"}.items():
            rows = pd.read_csv(public(f"banking77/{source}.csv"))
            rows = rows.groupby("category").head(-(-given.rows // 77)) if given.rows else rows
            rows.to_csv(Path(folder) / f"{part}.csv", index=False)
        result = search(Path(folder), given, *arguments)
    seconds, epoch, score = result
    print(f"{name:20} {seconds:6.1f} s  {epoch:6.2f} s an epoch  score {score:.4f}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", type=float, nargs="+", default=[1, 0.5, 0.25], help="per trial")
    parser.add_argument("--no-peer", action="store_true", help="leave Trainer out")
    parser.add_argument(
        "--model", default=TextFlags().model_name_or_path, help="or an absolute path"
    )
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rows", type=int, help="train and validate on about this many")
    parser.add_argument("--limit", type=float, default=1200, help="seconds for each search")
    given = parser.parse_args()
    given.rates = [float(f"{rate:.2g}") for rate in np.geomspace(5e-5, 4e-4, given.trials)]
    if any(given.gpus) and not torch.cuda.is_available():
        sys.exit(f"torch finds no card. {__doc__.splitlines()[-1]}")
    card = torch.cuda.get_device_name() if any(given.gpus) else "No card"
    versions = (f"{name} {metadata.version(name)}" for name in ("ray", "torch", "transformers"))
    print(f"{card}; {', '.join(versions)}; {given.trials} trials of {given.epochs} epochs")
    for auto in (AutoModel, AutoTokenizer):  # Or the first search would pay for the download.
        auto.from_pretrained(given.model)

    first, *others = given.gpus
    ours = measure(f"tuneyard --gpu {first:g}", tuneyard, given, first)
    for gpu in others:
        shared = measure(f"tuneyard --gpu {gpu:g}", tuneyard, given, gpu)
        print(f"  {ours.seconds / shared.seconds:.2f}x as fast as --gpu {first:g}", flush=True)
    if not given.no_peer:
        peer = measure("trainer", trainer, given)
        scores = f"score {ours.score:.4f} against {peer.score:.4f}"
        print(f"An epoch      {peer.epoch / ours.epoch:5.1f}x  {scores}")
        print(f"Whole command {peer.seconds / ours.seconds:5.1f}x  {scores}")


if __name__ == "__main__":
    main()
