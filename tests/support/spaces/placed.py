"""The walk, which also logs where each epoch runs, and waits at epoch 5 while a gate is shut."""

import json
import os
import time
from pathlib import Path

import walk

import tuneyard


class Placed(walk.Walk):
    def step(self):
        log = Path(self.config["log"])
        where = {"trial": self.trial_id, "epoch": self.iteration + 1, "pid": os.getpid()}
        where |= {"node": os.environ.get("TEST_NODE"), "code": [tuneyard.__file__, walk.__file__]}
        where["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
        with log.with_suffix(".places").open("a") as places:
            places.write(json.dumps(where) + "\n")
        while self.iteration == 4 and log.with_suffix(".gate").exists():
            time.sleep(0.05)
        return super().step()


SPACE = tuneyard.SearchSpace(
    trainable=Placed,
    params=walk.SPACE.params,
    **walk.SPACE.flags | {"schedule": "random", "trials": 4, "checkpoint_freq": 2},
)
