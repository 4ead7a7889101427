"""Times writing a report, imports included, and opening it in headless Chromium.

python benchmarks/report.py [FOLDER]

The searches are simulated: the real controller and ASHA, with a formula in place of training. With
FOLDER they are kept there.
"""

import math
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from searches import TUNE_MAIN, printed, timed
from support.browser import browser
from support.simulation import make_folder, simulate

from tuneyard.core.domains import Choice, Range
from tuneyard.decisions.tasks import TrialTask

PARAMS = {
    "layers": Choice(values=[[width] * depth for depth in (1, 2, 4) for width in (64, 256)]),
    "optimizer": Choice(values=["Adam", "SGD", "RMSprop"]),
    "dropout": Range(low=0, high=0.5),
    "weight_decay": Range(low=1e-6, high=0.1, log=True),
    "lr": Range(low=1e-5, high=1, log=True),
}
SEARCHES = [(12, "asha", 27), (16, "asha", 27), (1000, "asha", 81), (1000, "random", 50)]
# What a search has loaded by its end anyway, and then what the report adds.
WRITE = """
import sys, time, ray.tune, tuneyard.api
from tuneyard.store.folder import SearchFolder
for name in [name for name in sys.modules if name.startswith("jinja2")]:
    del sys.modules[name]
began = time.perf_counter()
from tuneyard.report.page import write_report
write_report(SearchFolder.find(sys.argv[1]))
print("seconds", time.perf_counter() - began)
"""


def loss(task: TrialTask, epoch: int) -> float | None:
    config, noise = task.trial.config, random.Random(f"{task.trial.seed}/{epoch}").gauss(0, 0.004)
    if config["lr"] > 0.3:
        return None if epoch > 2 else 1e6 * config["lr"]
    floor = 0.2 + 0.05 * (math.log10(config["lr"]) + 2.5) ** 2 + (config["dropout"] - 0.15) ** 2
    return floor + 0.08 / len(config["layers"]) + 0.8 / epoch**0.8 + noise


def opening(file: Path) -> float:
    """From a new tab until the last plot is on the screen."""
    with browser() as chromium:
        page = chromium.new_page(viewport={"width": 1280, "height": 900})
        began = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
        return time.perf_counter() - began


def measure(parent: Path, trials: int, schedule: str, stop: int) -> None:
    path = parent / f"{schedule}-{trials}"
    if not path.exists():
        folder = make_folder(path, params=PARAMS, trials=trials, schedule=schedule, stop=stop)
        with mock.patch.object(os, "fsync"):
            simulate(folder, loss, workers=4)
    alone = statistics.median(timed(TUNE_MAIN, "report", path).seconds for _ in range(3))
    added = statistics.median(printed("seconds", timed("-c", WRITE, path)) for _ in range(3))
    opened = statistics.median(opening(path / "report.html") for _ in range(3))
    size = (path / "report.html").stat().st_size / 1e6
    print(
        f"{trials} trials, {schedule}, --stop {stop}: adds {added:.2f} s to a search, `report` "
        f"takes {alone:.2f} s, {size:.1f} MB, opens in {opened:.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as passing:
        for search in SEARCHES:
            measure(Path(sys.argv[1] if sys.argv[1:] else passing).absolute(), *search)
