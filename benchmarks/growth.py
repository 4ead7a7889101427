"""Checks that a trial costs no more in a long search, and how many results the driver can take.

python benchmarks/growth.py
"""

import tempfile
import time
from pathlib import Path

import psutil
from ray import tune
from searches import TUNE_MAIN, timed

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


def measure(trials, sampler):
    """Start-up is left out of the time per trial, since it would flatter the long search."""
    memory, cpu = [], {}

    def watch(pid):
        driver = psutil.Process(pid)
        memory.append(driver.memory_info().rss)
        cpu[time.time()] = sum(driver.cpu_times()[:2])

    with tempfile.TemporaryDirectory() as folder:
        flags = ["--trials", trials, "--sampler", sampler, "--output", folder]
        timed(TUNE_MAIN, __file__, *flags, watch=watch)
        search = SearchFolder(Path(folder))
        times = [line.at for line in search.journal_reader().read() if line.type == "committed"]
        used = [seconds for at, seconds in cpu.items() if times[0] <= at <= times[-1]]
        print(
            f"{sampler}, {trials} trials: {1000 * (times[-1] - times[0]) / trials:.0f} ms each, "
            f"{len(times) / (used[-1] - used[0]):.0f} results per second of the driver's core, "
            f"driver {max(memory) >> 20} MiB, "
            f"{len(list(search.checkpoints.folder.iterdir()))} checkpoints"
        )


if __name__ == "__main__":
    for sampler in ("random", "tpe"):
        for count in (100, 1000):
            measure(count, sampler)
