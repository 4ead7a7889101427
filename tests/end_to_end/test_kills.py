"""Kills real searches, each with a Ray cluster of its own, and resumes them.

TUNEYARD_KILLS=long runs the long mode, which docs/resume.md describes.
"""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support.running import SPACES, as_flags, assert_mirrored, numbers, program, tuneyard_run

pytestmark = pytest.mark.slow

SCHEDULES = {
    "grid": {"schedule": "grid", "lr": "[0.003,0.01,0.03]"},
    "asha": {"trials": 12},
    "tpe": {"sampler": "tpe", "trials": 16},
}
EVERY = 2
"""Epochs between checkpoints, and so the most that one kill may cost."""

BACKENDS = ("jax", "tensorflow")

if os.environ.get("TUNEYARD_KILLS") == "long":
    CASES = [(None, name, 12) for name in SCHEDULES]
    CASES += [(backend, name, 6) for backend in BACKENDS for name in SCHEDULES]
else:
    CASES = [(None, "tpe", 4), ("jax", "asha", 1), ("tensorflow", "grid", 1)]


def commits(folder):
    return sum(path.read_bytes().count(b'"committed"') for path in Path(folder).glob("journal/*"))


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(arguments, after_commits, delay, number):
    """Sends the signal once the journal is that long. Returns whether the search was running."""
    with Path("output").open("w") as output:
        process = subprocess.Popen(
            program(*arguments), stdout=output, stderr=output, start_new_session=True
        )
    while process.poll() is None and not (
        Path("s/spec.json").exists() and commits("s") >= after_commits
    ):
        time.sleep(0.01)
    time.sleep(delay)
    if process.poll() is not None:
        assert process.returncode == 0, Path("output").read_text()
        return False
    family = psutil.Process(process.pid).children(recursive=True)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    code, said = process.wait(60), Path("output").read_text()
    if number == signal.SIGKILL:
        for orphan in filter(alive, family):  # Ray's agents would idle on for a minute.
            if "Agent" in orphan.name():
                orphan.kill()
    elif code:
        assert code == 128 + number, said
        assert "--resume s" in said and "Traceback" not in said, said
        assert not list(filter(alive, psutil.wait_procs(family, timeout=2)[1]))
    return code != 0


@pytest.mark.parametrize(("backend", "schedule", "kills"), CASES)
def test_killed_search_equals_unbroken_search(backend, schedule, kills, shop_files, tmp_path):
    space = "counted_keras" if backend else "walk"
    flags = SCHEDULES[schedule] | {"concurrency": 1, "checkpoint_freq": EVERY, "stop": 18}
    flags |= {"pause": 0.03} | (
        shop_files | {"target": "rent", "backend": backend} if backend else {}
    )
    start = [SPACES / f"{space}.py", *as_flags(flags)]
    tuneyard_run(*start, "--log", tmp_path / "whole.log", "--output", "whole")

    chance, uri = random.Random(f"{space}/{schedule}"), f"sqlite:///{tmp_path}/mlflow.db"
    arguments = [*start, "--log", tmp_path / "s.log", "--output", "s", "--mlflow", uri]
    early = kills // 6 or int(kills > 1)
    moments = [0] * early + sorted(chance.sample(range(1, commits("whole") - 2), kills - early))
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT] * kills
    for moment, number in zip(moments, signals, strict=False):
        # Never the same commit twice, so that each kill strikes a run that has begun to work.
        moment = moment and max(moment, commits("s") + 1)
        assert kill(
            arguments, moment, chance.uniform(0, 0.15) if moment else chance.uniform(1, 5), number
        )
        arguments = ["--resume", "s"]
    tuneyard_run("--resume", "s")

    assert numbers("s") == numbers("whole")
    assert sorted(os.listdir("s/checkpoints")) == sorted(os.listdir("whole/checkpoints"))  # noqa: PTH208
    whole, broken = (Counter(Path(f"{n}.log").read_text().splitlines()) for n in ("whole", "s"))
    assert set(broken) == set(whole)
    assert (broken - whole).total() <= EVERY * kills
    assert_mirrored(uri, "s")
    print(f"{kills} kills, {kills - early} after a commit; {(broken - whole).total()} epochs rerun")
