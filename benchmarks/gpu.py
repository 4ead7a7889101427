"""Times a MiniLM search on Banking77 on one card: beside Trainer, and on shares of the card.

Then it times `generate` on E2E beside SFTTrainer.

python benchmarks/gpu.py [--gpus 1 0.5 0.25] [--no-peer] [--trials 8] [--epochs 4] [--limit 1200]

Without a card, `--gpus 0 --rows 16 --trials 2 --epochs 1` rehearses it.
"""

import argparse
import os
import re
import sys
from functools import partial
from importlib import util
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from searches import PEERS, ROWS, TUNE_MAIN, best_score, printed, timed, versions
from side_by_side import writing
from workloads import download_model, public, write_responses

from tuneyard.core.flags import TextFlags

UNTRACKED = [] if util.find_spec("mlflow") else ["--mlflow", "off", "--dashboard", "false"]


class Result(NamedTuple):
    seconds: float
    """Of the whole command."""
    epoch: float
    """The mean seconds of an epoch with its validation. Capturing and warm-up count."""
    score: float


def tuneyard(given, gpu):
    return [
        *(TUNE_MAIN, "text", *ROWS, "--first_sequence", "text", "--label", "category"),
        *("--model_name_or_path", given.model, "--schedule", "grid", "--lr", given.rates),
        *("--batch_size", 32, "--stop", given.epochs, "--gpu", gpu),
        *("--warmup", 0, "--weight_decay", 0),  # Trainer's defaults.
        *UNTRACKED,
    ]


def trainer(given):
    flags = ["--model", given.model, "--epochs", given.epochs, "--rates", *given.rates]
    return [PEERS / "hf_trainer.py", "gpu", *flags]


def measure(name, command, given):
    def write_rows(folder):
        for part, source in {"train": "train", "val": "test"}.items():
            rows = pd.read_csv(public(f"banking77/{source}.csv"))
            rows = rows.groupby("category").head(-(-given.rows // 77)) if given.rows else rows
            rows.to_csv(folder / f"{part}.csv", index=False)

    run = timed(*command, rows=write_rows, limit=given.limit)
    for fallback in re.findall(r".*(?:without CUDA graphs|uses fp32).*", run.output):
        print(fallback)
    if run.state:
        trials = run.state.trials.values()
        epoch = sum(trial.seconds for trial in trials) / sum(trial.epoch for trial in trials)
    else:
        epoch = printed("epoch", run)
    score = best_score(run)
    print(f"{name:20} {run.seconds:6.1f} s  {epoch:6.2f} s an epoch  score {score:.4f}", flush=True)
    return Result(run.seconds, epoch, score)


def measure_writing(given):
    download_model(given.writer)
    rows, ours = partial(write_responses, train_rows=given.rows or 4096), None
    for name, command in writing(given.writer).items():
        if (is_peer := name == "sft-trainer") and given.no_peer:
            continue
        flags = [] if is_peer else ["--gpu", min(given.gpus), *UNTRACKED]
        run = timed(*command, *flags, rows=rows, limit=given.limit)
        ours = ours or run.seconds
        score, ratio = best_score(run), run.seconds / ours
        print(
            f"generate {name:11} {run.seconds:6.1f} s  loss {score:.4f}  {ratio:5.1f}x", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", type=float, nargs="+", default=[1, 0.5, 0.25], help="per trial")
    parser.add_argument("--no-peer", action="store_true", help="leave Trainer out")
    parser.add_argument(
        "--model", default=TextFlags().model_name_or_path, help="or an absolute path"
    )
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rows", type=int, help="train and validate on about this many")
    parser.add_argument("--limit", type=float, default=1200, help="seconds for each search")
    given = parser.parse_args()
    given.rates = [float(f"{rate:.2g}") for rate in np.geomspace(5e-5, 4e-4, given.trials)]
    if any(given.gpus) and not torch.cuda.is_available():
        sys.exit(f"torch finds no card. {__doc__.splitlines()[-1]}")
    card = torch.cuda.get_device_name() if any(given.gpus) else "No card"
    print(f"{card}; {versions('ray torch transformers')}")
    print(f"{given.trials} trials of {given.epochs} epochs")
    download_model(given.model)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    first, *others = given.gpus
    ours = measure(f"tuneyard --gpu {first:g}", tuneyard(given, first), given)
    for gpu in others:
        shared = measure(f"tuneyard --gpu {gpu:g}", tuneyard(given, gpu), given)
        print(f"  {ours.seconds / shared.seconds:.2f}x as fast as --gpu {first:g}", flush=True)
    if not given.no_peer:
        peer = measure("trainer", trainer(given), given)
        scores = f"score {ours.score:.4f} against {peer.score:.4f}"
        print(f"An epoch      {peer.epoch / ours.epoch:5.1f}x  {scores}")
        print(f"Whole command {peer.seconds / ours.seconds:5.1f}x  {scores}")
    measure_writing(given)


if __name__ == "__main__":
    main()
