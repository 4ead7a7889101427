"""A model that writes, logging each stretch that begins."""

import time
from pathlib import Path

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.transformer import WriterTrainable


class CountedWriter(WriterTrainable):
    def step(self):
        with Path(self.config["log"]).open("a") as log:
            log.write(f"{self.trial_id} {self.iteration + 1}\n")
        time.sleep(self.config["pause"])
        return super().step()


SPACE = SearchSpace(
    trainable=CountedWriter,
    params={
        "lora": tune.choice([2, 4]),
        "lr": tune.loguniform(1e-3, 3e-2),
        "log": "",
        "pause": 0.0,
    },
    schedule="asha",
    dashboard=False,
)
