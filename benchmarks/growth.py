"""Checks that a trial costs no more in a long search than in a short one.

python benchmarks/growth.py [random|tpe]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from ray import tune

from tuneyard import SearchSpace
from tuneyard.store.folder import SearchFolder


class Cheap(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.x = config["x"]

    def step(self) -> dict:
        return {"val_loss": (self.x - 0.3) ** 2 + 1 / (self.iteration + 1)}

    def save_checkpoint(self, checkpoint_dir: str) -> dict:
        return {"x": self.x}

    def load_checkpoint(self, checkpoint: dict) -> None:
        self.x = checkpoint["x"]


SPACE = SearchSpace(Cheap, {"x": tune.uniform(0, 1)}, metric="val_loss", schedule="asha", stop=9)


def measure(trials: int, sampler: str) -> None:
    """Start-up is left out of the time per trial, since it would flatter the long search."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).parents[1] / "tune_main.py", __file__]
        command += ["--trials", str(trials), "--sampler", sampler, "--output", "s"]
        began, memory = time.monotonic(), 0
        driver = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            memory = max(memory, driver.memory_info().rss)
            time.sleep(0.2)
        search = SearchFolder(Path(folder) / "s")
        state = search.read_state()
        times = [at for trial in state.trials.values() for at in trial.times]
        print(
            f"{len(state.trials)} trials: {1000 * (max(times) - min(times)) / trials:.0f} ms each, "
            f"{time.monotonic() - began:.0f} s in all, driver {memory >> 20} MiB, "
            f"{len(list(search.checkpoints.folder.iterdir()))} checkpoints"
        )


if __name__ == "__main__":
    for count in (100, 1000):
        measure(count, sys.argv[1] if sys.argv[1:] else "random")
