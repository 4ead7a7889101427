"""The walk as a training function, which saves every other epoch and logs each that it begins."""

import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import tune

from tuneyard import SearchSpace


def walk(config):
    checkpoint = tune.get_checkpoint()
    done, position = 0, 1 + 0.1 * np.random.rand()  # Drawn again on resume, as a model's weights.
    if checkpoint:
        with checkpoint.as_directory() as folder:
            done, position = json.loads(Path(folder, "position").read_text())
    for epoch in range(done + 1, 41):
        if config["log"]:
            with Path(config["log"]).open("a") as log:
                log.write(f"{tune.get_context().get_trial_id()} {epoch}\n")
        time.sleep(config["pause"])
        position += 0.02 * np.random.normal() + 0.01 * random.random() - config["lr"] * position
        with Path("steps.txt").open("a") as steps:
            steps.write(f"{position}\n")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "position").write_text(json.dumps([epoch, position]))
            saved = tune.Checkpoint.from_directory(folder) if epoch % 2 == 0 else None
            tune.report({"val_loss": position**2}, checkpoint=saved)


SPACE = SearchSpace(
    trainable=walk,
    params={"lr": tune.loguniform(0.003, 0.3), "log": "", "pause": 0.0},
    metric="val_loss",
    schedule="asha",
    trials=8,
    stop=9,
    mlflow="off",
    dashboard=False,
)
