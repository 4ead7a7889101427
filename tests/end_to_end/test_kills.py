"""Kills real searches, each with a Ray cluster of its own, and resumes them.

TUNEYARD_KILLS=long runs the long mode, which docs/resume.md describes.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support.running import (
    SPACES,
    WALK,
    as_flags,
    assert_mirrored,
    numbers,
    program,
    status,
    trial_files,
    tuneyard_run,
)

import tuneyard

pytestmark = pytest.mark.slow

SCHEDULES = {
    "grid": {"schedule": "grid", "lr": "[0.003,0.01,0.03]"},
    "asha": {"trials": 12},
    "tpe": {"sampler": "tpe", "trials": 16},
    "bayes": {"sampler": "bayes", "trials": 14},
    "pbt": {"schedule": "pbt", "trials": 4},
}
EVERY = 2
"""Epochs between checkpoints, and so the most that one kill may cost."""

SCRIPT = f"{sys.executable} {SPACES}/walk_script.py " + (
    "{lr} {seed} {checkpoint} {trial_dir} {log} {pause}"
)
CODES = {
    "class": [SPACES / "walk.py"],
    "function": [SPACES / "walk_function.py"],
    "script": ["script", SCRIPT, "--pause=0.2", "--metric=val_loss", "--dashboard=false"],
    "jax": [SPACES / "counted_keras.py", "--backend=jax"],
    "tensorflow": [SPACES / "counted_keras.py", "--backend=tensorflow"],
    "auto": [SPACES / "counted_auto.py", "--drop=band"],
    "text": [SPACES / "counted_text.py"],
    "generate": [SPACES / "counted_writer.py"],
}
SLOWED = ("class", "function", "jax", "tensorflow", "auto", "generate")
"""These pause in each epoch while they are being killed. The script always does."""

if os.environ.get("TUNEYARD_KILLS") == "long":
    CASES = [(code, name, 12) for code in ("class", "function") for name in SCHEDULES]
    CASES += [(code, name, 6) for code in ("jax", "tensorflow") for name in SCHEDULES]
    CASES += [("script", "grid", 6), ("auto", "asha", 6), ("auto", "tpe", 6)]
    CASES += [("text", "grid", 6), ("text", "asha", 6), ("generate", "asha", 6)]
else:
    CASES = [
        ("class", "bayes", 4),
        ("auto", "asha", 2),
        ("tensorflow", "grid", 1),
        ("text", "grid", 1),
        ("generate", "asha", 2),
    ]
    CASES += [("function", "tpe", 2), ("script", "grid", 2), ("class", "pbt", 2)]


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


@pytest.mark.parametrize(("code", "schedule", "kills"), CASES)
def test_killed_search_equals_unbroken_search(code, schedule, kills, shop_files, tmp_path, request):
    flags = SCHEDULES[schedule] | {"concurrency": 1, "checkpoint_freq": EVERY, "stop": 18}
    flags |= shop_files | {"target": "rent"} if code in ("jax", "tensorflow", "auto") else {}
    if code == "script":  # Under a forked worker, its processes would not be the search's family.
        request.getfixturevalue("fresh_processes")
    if code == "auto":
        del flags["val"]  # It has folds.
    if code == "text":
        fixtures = map(request.getfixturevalue, ["topics_jsonl", "tiny_model", "tiny_decoder"])
        data, *models = map(str, fixtures)
        flags |= {"data": data, "model_name_or_path": ",".join(models), "lr": 0.001, "stop": 6}
    if code == "generate":  # It is scored, saved and killed inside its one epoch.
        data, models = map(request.getfixturevalue, ["chats_jsonl", "tiny_writers"])
        flags |= {"data": data, "model_name_or_path": models["chat"], "eval_every": 12, "stop": 1}
        del flags["checkpoint_freq"]
    if (code, schedule) == ("class", "bayes"):
        tuneyard.search(WALK, debug=True, output="earlier")
        flags |= {"warm_start": "earlier", "metric": "val_loss,speed", "mode": "min,min"}
    start = [*CODES[code], *as_flags(flags)]
    tuneyard_run(
        *start, "--log", tmp_path / "whole.log", "--mlflow=off", "--debug", "--output", "whole"
    )
    if Path("earlier").exists():
        Path("earlier").rename("lessons")

    if code in SLOWED:
        start.append("--pause=0.03")
    # On a fast machine a search may end before its last kills. Another one then takes those.
    chance = random.Random(f"{code}/{schedule}")
    for attempt in range(1, 7):
        kills -= kill_and_compare(start, code, kills, chance, attempt)
        if not kills:
            break
        shutil.rmtree("s")
        Path("s.log").unlink()
    assert not kills


def kill_and_compare(start, code, kills, chance, attempt):
    """Runs the search `s` beside the unbroken one, `whole`. Returns how many kills struck it."""
    if Path("lessons").exists():
        shutil.copytree("lessons", "earlier")
    uri = f"sqlite:///{Path.cwd()}/mlflow{attempt}.db"
    # The mirror does not know what a trial runs, so it need not be killed with each kind of code.
    mirror = uri if code == "class" else "off"
    arguments = [*start, "--log", Path("s.log").resolve(), "--output", "s", "--mlflow", mirror]
    early = kills // 6 or int(kills > 1)
    moments = [0] * early + sorted(chance.sample(range(1, commits("whole") - 2), kills - early))
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT] * kills
    struck = 0
    for moment, number in zip(moments, signals, strict=False):
        # Never the same commit twice, so that each kill strikes a run that has begun to work.
        moment = moment and max(moment, commits("s") + 1)
        delay = chance.uniform(0, 0.15) if moment else chance.uniform(1, 5) / attempt
        # Pruned trials commit every 50 ms, so a delay there could leave no work for later kills.
        is_late = kills > 4 and moment > commits("whole") - kills
        was_running = kill(arguments, moment, 0 if is_late else delay, number)
        shutil.rmtree("earlier", ignore_errors=True)
        if not was_running:
            break
        arguments, struck = ["--resume", "s"], struck + 1
    tuneyard_run("--resume", "s", "--mlflow", uri)

    assert numbers("s") == numbers("whole")
    assert trial_files("s") == trial_files("whole")
    assert bool(trial_files("s")) == (code in ("class", "function", "script"))
    assert status("s")["pareto"] == status("whole")["pareto"]
    assert bool(status("s")["ensemble"]) == (code == "auto")
    assert sorted(os.listdir("s/checkpoints")) == sorted(os.listdir("whole/checkpoints"))  # noqa: PTH208
    whole, broken = (Counter(Path(f"{n}.log").read_text().splitlines()) for n in ("whole", "s"))
    assert set(broken) == set(whole)
    # A script is not held back while its epochs are committed.
    assert (broken - whole).total() <= {"script": EVERY + 1, "generate": 1}.get(
        code, EVERY
    ) * struck
    assert_mirrored(uri, "s")
    print(f"{struck} kills; {(broken - whole).total()} epochs rerun")
    return struck
