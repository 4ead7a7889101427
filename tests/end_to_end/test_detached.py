"""A real search that is detached, steered and killed."""

import os
import random
import signal
import subprocess
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.running import FORKED_PYTHON, WALK, numbers, program, status, trial_files, tuneyard_run

import tuneyard
from tuneyard.cli.main import run
from tuneyard.decisions.records import Steered
from tuneyard.decisions.state import SearchState
from tuneyard.service import detaching
from tuneyard.service.launches import launch_of
from tuneyard.store.folder import SearchFolder
from tuneyard.store.requests import Requests

pytestmark = pytest.mark.slow

ROUNDS = range(6 if os.environ.get("TUNEYARD_KILLS") == "long" else 1)
FLAGS = {"sampler": "bayes", "trials": 9, "concurrency": 1, "checkpoint_freq": 2, "stop": 9}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield (folder := SearchFolder(tmp_path / "s"))
    if launch := launch_of(folder):
        launch.interrupt()


def wait_until(folder, condition):
    deadline = time.monotonic() + 120
    while not condition(folder.read_state()):
        assert time.monotonic() < deadline, launch_of(folder).output()
        time.sleep(0.02)


def place_of(state):
    """How many trials had begun, and how far the last had come."""
    return len(state.trials), state.trials[len(state.trials) - 1].epoch


def unbroken(folder, monkeypatch):
    """Runs the search again in one go, and steers it at the same places in its journal."""
    due, past = [], SearchState(folder.read_spec())
    for record in folder.journal_reader().read():
        if isinstance(record, Steered):
            count, epoch = place_of(past)
            due.append(((count, epoch * (record.stop is not None)), record))
        past.apply(record)

    def take(requests):
        state = SearchFolder.find("whole").read_state()
        while due and state.trials and place_of(state) >= due[0][0]:
            yield due.pop(0)[1]

    monkeypatch.setattr(Requests, "take", take)
    tuneyard.search(WALK, **FLAGS, debug=True, output="whole")
    assert not due


@pytest.mark.parametrize("seed", ROUNDS)
def test_steered_search_whose_driver_is_killed_ends_as_the_unbroken_one(folder, monkeypatch, seed):
    chance, flags = random.Random(seed), [f"--{name}={value}" for name, value in FLAGS.items()]
    started = tuneyard_run(WALK, *flags, "--pause=0.06", "--output=s", "--detach")
    assert started.stdout == "s\n" and "Search walk" in started.stderr
    following = [*FORKED_PYTHON, *program("logs", "s", "--follow")[1:]]
    follower = subprocess.Popen(following, stdout=subprocess.PIPE, text=True)

    def kill():
        time.sleep(chance.uniform(0, 0.5))
        runs, driver = len(folder.read_state().runs), psutil.Process(folder.holder().pid)
        agents = [one for one in driver.children(recursive=True) if "Agent" in one.name()]
        for process in (driver, *agents):  # Ray's agents would idle on for a minute.
            process.send_signal(signal.SIGKILL)
        assert folder.is_running()
        return runs

    wait_until(folder, lambda state: state.trials and state.trials[0].epoch)
    assert run(["stop", "s", "--trial", "0"]) == 0
    assert run(["steer", "s", "--add", '{"lr": 0.45}']) == 0
    kill()
    assert run(["steer", "s", "--lr", "uniform(0.2,0.4)"]) == 0  # The next driver answers.
    wait_until(folder, lambda state: len(state.trials) >= chance.randint(4, 6))
    assert run(["steer", "s", "--trials", "12", "--lr", "uniform(0.3,0.5)"]) == 0
    kill()
    printed = follower.communicate(timeout=120)[0]
    assert "Restart 2 of 5" in printed and printed.count("Winner: trial") == 1

    unbroken(folder, monkeypatch)
    assert len(status("s")["steering"]) == 4 and len(status("s")["trials"]) == 12
    assert numbers("s") == numbers("whole")
    theirs, ours = trial_files("whole"), trial_files("s")
    del theirs["trial_0/steps.txt"], ours["trial_0/steps.txt"]  # It was stopped in mid-epoch.
    assert ours == theirs


def test_stop_ends_a_trial_that_hangs_and_then_the_search_for_good(folder, capsys):
    flags = {"fault": "hang", "concurrency": 1, "checkpoint_freq": 1, "schedule": "random"}
    tuneyard.search(WALK, **flags, output="s", detach=True)
    wait_until(folder, lambda state: state.trials and state.trials[0].epoch == 2)
    assert run(["stop", "s", "--trial", "0"]) == 0
    wait_until(folder, lambda state: 1 in state.trials and state.trials[1].epoch == 2)
    assert run(["stop", "s"]) == 0 and run(["status", "s", "--watch"]) == 0
    assert "s: interrupted after" in capsys.readouterr().out
    assert [trial["state"] for trial in status("s")["trials"]] == ["stopped", "pending"]
    assert status("s")["best"]["trial"] in (0, 1) and len(folder.read_state().runs) == 1


def test_check_that_only_the_driver_can_make_fails_the_command_and_leaves_no_folder(folder):
    said = tuneyard_run(WALK, "--cpu=9999", "--output=s", "--detach", expect=2)
    assert "Lower --cpu" in said.stderr and not said.stdout and not Path("s").exists()


def test_refused_resume_keeps_the_old_code_so_that_the_next_one_tells_of_the_mend(folder):
    Path("train.sh").write_text("[ $1 = 1 ] && echo loss=$1")
    flags = {"command": "sh train.sh {x}", "x": "[1,2]", "metric": "loss", "mlflow": "off"}
    tuneyard.search("script", **flags, output="s", debug=True)
    Path("train.sh").write_text("echo loss=$1")
    with pytest.raises(tuneyard.InputError, match="Lower --cpu"):
        tuneyard.search(resume="s", cpu=9999, detach=True)
    tuneyard.search(resume="s", debug=True)
    assert "train.sh changed when 2 trials had begun" in " ".join(
        folder.read_state().runs[-1].notices
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"keep_alive": True}, "own terminal"),
        ({"debug": True}, "--detach True would have no effect"),
        ({"address": "http://127.0.0.1:9"}, "No Ray dashboard takes jobs"),
        ({"address": "http://me:secret@127.0.0.1:9"}, "token goes in RAY_AUTH_TOKEN"),
    ],
)
def test_search_that_cannot_be_detached_is_refused(folder, flags, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.search(WALK, **flags, output="s", detach=True)
    assert not Path("s").exists()


@pytest.fixture
def submit(monkeypatch):
    """Writes a script's search as for a Ray job, with no cluster to take it."""
    monkeypatch.setattr(detaching, "RayJob", lambda address: SimpleNamespace(address=address))
    monkeypatch.setattr(detaching, "_begin", lambda *arguments: "nothing")
    flags = {"x": "[1]", "metric": "loss", "mlflow": "off", "address": "http://head:8265"}
    return partial(tuneyard.search, "script", **flags, output="s", detach=True)


def test_jobs_script_runs_from_its_copy_until_the_user_mends_the_original(submit):
    Path("train.sh").write_text("exit 1")
    submit(command="sh train.sh {x}")
    Path("train.sh").unlink()
    with pytest.raises(tuneyard.SearchFailed, match="exited with code 1"):
        tuneyard.search(resume="s", debug=True)
    Path("train.sh").write_text("echo loss=$1")
    assert tuneyard.search(resume="s", debug=True).best.metrics == {"loss": 1}


@pytest.mark.parametrize(
    "text", ['{"private_key": "-----BEGIN PRIVATE KEY-----"}', "WANDB_API_KEY=0123456789abcdef"]
)
def test_scripts_file_of_keys_is_not_copied_for_a_job(submit, text):
    Path("account").write_text(text)
    with pytest.raises(tuneyard.InputError, match="account seems to hold a credential"):
        submit(command="echo {x} --login account")
    assert not Path("s").exists()
    Path("account").write_text("tokenizer: bert-base-multilingual\neos_token: <|endoftext|>")
    submit(command="echo {x} --login account")
