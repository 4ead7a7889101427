"""A plain Trainable whose loss is x, plus noise. In the search itself, x = 0.3 is lucky."""

import random
import time
from pathlib import Path

from ray import tune

from tuneyard import SearchSpace


class Lucky(tune.Trainable):
    def setup(self, config):
        luck = -0.25 if self.trial_id == "trial_2" else 0
        self.loss = config["x"] + luck + 0.01 * random.random()

    def step(self):
        if log := self.config["log"]:
            with Path(log).open("a") as file:
                file.write(f"{self.trial_id} {self.iteration + 1}\n")
            held = (self.trial_id, self.iteration) == ("trial_1r2", 1)
            while held and Path(f"{log}.hold").exists():
                time.sleep(0.05)
        return {"val_loss": self.loss + 1 / (self.iteration + 1)}

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "loss").write_text(repr(self.loss))

    def load_checkpoint(self, checkpoint):
        self.loss = float(Path(checkpoint, "loss").read_text())


SPACE = SearchSpace(
    trainable=Lucky,
    params={"x": tune.grid_search([0.9, 0.1, 0.3]), "log": ""},
    default_point={"x": 0.9},
    metric="val_loss",
    stop=2,
    checkpoint_freq=1,
    mlflow="off",
    dashboard=False,
)
