"""The built-in Keras Trainable with dropout, logging each epoch that it begins."""

import time
from pathlib import Path

from ray import tune

from tuneyard import KerasTrainable, SearchSpace


class Counted(KerasTrainable):
    def step(self):
        with Path(self.config["log"]).open("a") as log:
            log.write(f"{self.trial_id} {self.iteration + 1}\n")
        time.sleep(self.config["pause"])
        return super().step()


SPACE = SearchSpace(
    trainable=Counted,
    params={
        "lr": tune.loguniform(1e-3, 3e-2),
        "dropout": tune.choice([0.1, 0.3]),
        "layers": [16, 16],
        "batch_size": 64,
        "log": "",
        "pause": 0.0,
    },
    default_point={"lr": 3e-3},
    schedule="asha",
    trials=8,
    stop=9,
    mlflow="off",
    dashboard=False,
)
