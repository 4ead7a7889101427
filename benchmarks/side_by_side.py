"""Times whole commands, from start to exit: Tuneyard and its peers, in turn, on two cores.

python benchmarks/side_by_side.py [keras] [text] [generate] [--only NAME ...]
"""

import argparse
import json
import os

import workloads
from searches import PEERS, ROWS, TUNE_MAIN, best_score, timed, versions

KERAS_GRID = [
    *("a", "--target", "y", "--layers", "[[64,64],[128,128]]", "--lr", "[1e-4,1e-3,1e-2]"),
    *("--batch_size", "[128,256]", "--stop", "60", "--patience", "0"),
    *("--weight_decay", "0", "--average_weights", "false"),  # As the peers train.
]
TEXT_GRID = [
    *("text", "--first_sequence", "text", "--label", "category", "--schedule", "grid"),
    *("--lr", "[5e-5,1e-4,2e-4,4e-4]", "--batch_size", "32", "--stop", "2"),
    *("--warmup", "0", "--weight_decay", "0"),  # Trainer's defaults.
]
WRITER = "distilbert/distilgpt2"
LORA_GRID = {"lr": [3e-4, 6e-4, 1.2e-3, 2.4e-3], "lora": [8, 32]}


def writing(model):
    """The commands that tune LoRA on this model."""
    ours = [
        *(TUNE_MAIN, "generate", *ROWS, "--prompt", "mr", "--response", "ref"),
        *("--model_name_or_path", model, "--lr", LORA_GRID["lr"], "--lora", LORA_GRID["lora"]),
        *("--lora_alpha", 32, "--batch_size", 8, "--stop", 1, "--warmup", 0),  # As the peer trains.
    ]
    return {
        "tuneyard": [*ours, "--sampler", "grid"],
        "unpruned": [*ours, "--schedule", "grid"],
        "sft-trainer": [
            PEERS / "sft_trainer.py",
            "--model",
            model,
            "--grid",
            json.dumps(LORA_GRID),
        ],
    }


WORK = {
    "keras": (
        workloads.write_table,
        {
            "tuneyard": [TUNE_MAIN, *KERAS_GRID, *ROWS],
            "ray": [PEERS / "ray_tune.py"],
            "optuna": [PEERS / "optuna_fit.py"],
            "kerastuner": [PEERS / "kerastuner_grid.py"],
        },
    ),
    "text": (
        workloads.write_text,
        {
            "tuneyard": [TUNE_MAIN, *TEXT_GRID, *ROWS],
            "trainer": [PEERS / "hf_trainer.py"],
            "trainer-fast": [PEERS / "hf_trainer.py", "fast"],
        },
    ),
    "generate": (workloads.write_responses, writing(WRITER)),
}
LIBRARIES = "ray optuna keras-tuner tensorflow jax keras mlflow torch transformers accelerate trl"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=" or ".join(WORK))
    parser.add_argument("--only", nargs="+", help="tuneyard, or the names of some peers")
    given = parser.parse_args()
    if set(given.work) - set(WORK):
        parser.error(f"choose from {', '.join(WORK)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(versions(LIBRARIES))
    for work in given.work or WORK:
        write_rows, commands = WORK[work]
        if work != "keras":
            workloads.download_model(WRITER if work == "generate" else None)
        ours = None
        for name, command in commands.items():
            if name in (given.only or commands):
                run = timed(*command, rows=write_rows)
                seconds, score = run.seconds, best_score(run)
                ours = seconds if name == "tuneyard" else ours
                ratio = f"{seconds / ours:5.1f}x" if ours else ""
                print(
                    f"{work:8} {name:13} {seconds:6.1f} s  score {score:.4f}  {ratio}", flush=True
                )


if __name__ == "__main__":
    main()
