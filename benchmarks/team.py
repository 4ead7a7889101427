"""Times `steer` and `stop` on a running search, and `list` on 200 searches.

python benchmarks/team.py [s3://BUCKET/NAME]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from growth import Cheap
from ray import tune
from searches import TUNE_MAIN

from tuneyard import SearchSpace
from tuneyard.core import s3
from tuneyard.store.folder import SearchFolder


class Slow(Cheap):
    def step(self) -> dict:
        time.sleep(self.config["seconds"])
        return super().step()


PARAMS = {"x": tune.uniform(0, 1), "seconds": 600}
SPACE = SearchSpace(Slow, PARAMS, metric="val_loss", trials=50, stop=3, mlflow="off")


def tuneyard(*words):
    began = time.monotonic()
    subprocess.run([sys.executable, TUNE_MAIN, *map(str, words)], check=True, capture_output=True)
    return time.monotonic() - began


def show(what, seconds):
    print(f"{what}: median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s")


def requests(search):
    """Every trial is in the middle of a ten-minute epoch."""
    show("--detach", [tuneyard(__file__, "--output", search, "--concurrency", 1, "--detach")])
    show("steer", [tuneyard("steer", search, "--x", f"uniform(0,{n + 2})") for n in range(10)])
    taken, folder = [], SearchFolder(search)
    for number in range(10):
        began = time.monotonic()
        tuneyard("stop", search, "--trial", number)
        while number + 1 not in folder.read_state().trials:
            time.sleep(0.05)
        taken.append(time.monotonic() - began)
    show("stop --trial, until the next trial is out", taken)
    show("stop, until the folder is free", [tuneyard("stop", search)])


def listing(place, local):
    tuneyard(__file__, "--seconds", 0, "--output", local, "--debug")
    # `list` reads only a search's top, so the copies leave out what is in its folders.
    shutil.rmtree(local / "checkpoints")
    for number in range(200):
        if isinstance(target := place / f"search{number}", Path):
            shutil.copytree(local, target)
        else:
            for name in ("spec.json", ".tuneyard.summary"):
                s3.upload_file(local / name, target / name)
    show("list", [tuneyard("list", place) for _ in range(5)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home = s3.place(sys.argv[1] if sys.argv[1:] else scratch)
        requests(home / "steered")
        listing(home / "team", Path(scratch, "one"))
