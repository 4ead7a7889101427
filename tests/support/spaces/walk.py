"""A cheap plain Trainable that draws from the global generators, and misbehaves on request."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

from ray import tune

from tuneyard import SearchSpace

LEAKED = []


class Walk(tune.Trainable):
    def setup(self, config):
        assert not hasattr(self, "position"), "an earlier trial's state was handed down"
        self.position, self.speed = 1.0, 0.0

    def step(self):
        from drift import drift

        config = self.config
        if config["log"]:
            with Path(config["log"]).open("a") as log:
                log.write(f"{self.trial_id} {self.iteration + 1}\n")
        time.sleep(config["pause"])
        self.speed = 0.5 * self.speed - config["lr"] * self.position + drift()
        self.position += self.speed
        with Path("steps.txt").open("a") as steps:
            steps.write(f"{self.position}\n")
        result = {"val_loss": self.position**2, "seen": {"iteration": self.iteration}, "note": "x"}
        result["speed"] = abs(self.speed)
        if self.iteration == 2:
            result |= self.misbehave(config["fault"])
        return result

    def misbehave(self, fault):
        if fault == "raise":
            raise ValueError("the walk fell over")
        if fault == "leak":
            LEAKED.append(b"x" * 250 * 2**20)
            return {"leaked": len(LEAKED)}
        if fault == "late_import":
            if len(LEAKED) == 1:
                sys.modules.update({f"late{n}": ModuleType(f"late{n}") for n in range(500)})
            LEAKED.append(b"x" * 500 * 2**20 if len(LEAKED) == 1 else b"")
            return {"leaked": len(LEAKED)}
        if fault == "hang":
            time.sleep(600)
        marker = Path(self.config["log"] + ".died")
        if fault == "die" or (fault == "die_once" and not marker.exists()):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"nan": {"val_loss": float("nan")}, "done": {"done": True}}.get(fault, {})

    def save_checkpoint(self, checkpoint_dir):
        full = self.config["log"] and Path(self.config["log"] + ".full").exists()
        with Path(
            "/dev/full" if full and self.iteration > 2 else f"{checkpoint_dir}/position"
        ).open("w") as file:
            json.dump(self.position, file)
        time.sleep(self.config["pause"])  # So that kills land inside a save too.
        return {"speed": self.speed, "position": self.position, "iteration": self.iteration}

    def load_checkpoint(self, checkpoint):
        assert self.iteration in (0, checkpoint["iteration"])
        self.position, self.speed = checkpoint["position"], checkpoint["speed"]


SPACE = SearchSpace(
    trainable=Walk,
    params={"lr": tune.loguniform(0.003, 0.3), "fault": "none", "log": "", "pause": 0.0},
    default_point={"lr": 0.03},
    metric="val_loss",
    schedule="asha",
    trials=8,
    stop=9,
    mlflow="off",
    dashboard=False,
)
