"""Users' own Trainables."""

import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from ray import tune
from support.running import ROOT, SPACES, WALK, assert_mirrored, numbers, status, tuneyard_run

import tuneyard
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow
on_ray = pytest.mark.usefixtures("ray_cluster")
debug = partial(tuneyard.search, debug=True)


@on_ray
def test_each_fault_ends_its_own_trial_only(tmp_path, capsys):
    faults = ["none", "raise", "nan", "done", "hang", "die_once"]
    uri, log = f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "log"
    flags = {"schedule": "grid", "fault": faults, "log": str(log), "checkpoint_freq": 2}
    tuneyard.search(WALK, **flags, epoch_timeout=3, mlflow=uri, output="s")
    trials = dict(zip(faults, status("s")["trials"], strict=True))
    assert {fault: (trial["state"], len(trial["history"])) for fault, trial in trials.items()} == {
        "none": ("finished", 9),
        "raise": ("failed", 2),
        "nan": ("diverged", 3),
        "done": ("finished", 3),
        "hang": ("failed", 2),
        "die_once": ("finished", 9),
    }
    assert "--epoch_timeout 3" in trials["hang"]["error"]
    assert 'walk.py", line' in trials["raise"]["error"]
    assert "worker.py" not in trials["raise"]["error"]
    assert [row["seen/iteration"] for row in trials["die_once"]["history"]] == list(range(9))
    assert [line for line, runs in Counter(log.read_text().splitlines()).items() if runs > 1] == [
        "trial_5 3"
    ]
    assert "Trial 5 lost its worker" in capsys.readouterr().out
    assert_mirrored(uri, "s")


# What counts as a leak depends on a worker's size, and a forked one is large from the start.
ONE_WORKER = ["--schedule=random", "--concurrency=1", "--output=s"]


def test_framework_that_a_later_trial_imports_is_no_leak(fresh_processes):
    tuneyard_run(WALK, "--fault=late_import", "--trials=3", *ONE_WORKER)
    assert [trial["history"][2]["leaked"] for trial in status("s")["trials"]] == [1, 2, 3]


def test_worker_is_reused_until_it_has_leaked_too_much(fresh_processes):
    said = tuneyard_run(WALK, "--fault=leak", "--trials=4", *ONE_WORKER).stdout
    assert [trial["history"][2]["leaked"] for trial in status("s")["trials"]] == [1, 2, 3, 1]
    assert "lost its worker" not in said


def test_three_failures_stop_the_search_and_a_mended_file_resumes_it(tmp_path):
    space = shutil.copytree(SPACES, tmp_path / "my code") / "walk.py"
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    with pytest.raises(tuneyard.SearchFailed) as failure:
        debug(space, fault="raise", schedule="random", output="s", mlflow=uri)
    assert str(failure.value).count("ValueError: the walk fell over") == 1
    assert (status("s")["state"], len(status("s")["trials"])) == ("failed", 3)

    space.write_text(space.read_text().replace('fault == "raise"', 'fault == "never"'))
    debug(space, resume="s")
    assert [trial["state"] for trial in status("s")["trials"]] == ["finished"] * 8
    assert_mirrored(uri, "s")


def test_bug_that_shows_only_on_resume_costs_no_checkpoint_and_no_winner(tmp_path):
    space = shutil.copytree(SPACES, tmp_path / "mine") / "walk.py"
    sound = space.read_text()
    space.write_text(sound.replace('checkpoint["speed"]', 'checkpoint["sped"]'))
    debug(space, schedule="random", trials=4, stop=2, output="s")
    before = numbers("s")[1:], sorted(Path("s/checkpoints").iterdir())
    with pytest.raises(tuneyard.SearchFailed, match="could not go on(.|\n)*KeyError: 'sped'"):
        debug(resume="s", stop=4)
    assert (numbers("s")[2:], sorted(Path("s/checkpoints").iterdir())) == (before[0][1:], before[1])

    space.write_text(sound)
    assert debug(space, resume="s").best.epoch == 4


AWKWARD_SPACE = """
import numpy as np
from models.net import OFFSET
from ray import tune
from tuneyard import SearchSpace

DRAWN, READ = np.random.rand(), np.loadtxt("number.txt")

class Mine(tune.Trainable):
    def setup(self, config, extra):
        self.extra = extra
    def step(self):
        return {"loss": self.extra + OFFSET + READ, "drawn": DRAWN, "name": np.str_("x")}

SPACE = SearchSpace(
    tune.with_parameters(Mine, extra=100), {"x": tune.uniform(0, 1)}, metric="loss", mlflow="off"
)
"""


@on_ray
def test_space_file_may_do_what_a_ray_script_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # As in a clone, with its own models/.
    (tmp_path / "models").mkdir()
    (tmp_path / "models/net.py").write_text("OFFSET = 20")
    (tmp_path / "number.txt").write_text("3")
    (tmp_path / "my-space.py").write_text(AWKWARD_SPACE)
    tuneyard.search("my-space.py", trials=1, stop=1, output="s")
    first, second = tuneyard.search(resume="s", trials=2).dataframe()[["loss", "drawn"]].to_numpy()
    assert first.tolist() == second.tolist() and first[0] == 123


def test_extended_search_equals_one_run_at_once_even_when_moved_from_its_code(tmp_path):
    space = shutil.copytree(SPACES, tmp_path / "mine") / "walk.py"
    debug(space, sampler="tpe", trials=24, output="whole")
    debug(space, sampler="tpe", trials=12, output="half")
    shutil.rmtree(space.parent)
    Path("half").rename("moved away")
    debug(resume="moved away", trials=24)
    assert numbers("moved away") == numbers("whole")


@on_ray
def test_higher_stop_and_higher_concurrency_leave_each_trials_numbers_alone():
    flags = {"schedule": "random", "trials": 4, "keep": 4}
    tuneyard.search(WALK, **flags, stop=12, concurrency=1, output="whole")
    tuneyard.search(WALK, **flags, stop=5, concurrency=2, output="short")
    tuneyard.search(resume="short", stop=12)
    assert numbers("short") == numbers("whole")


def test_full_disk_stops_the_search_and_a_damaged_checkpoint_falls_back(tmp_path, capsys):
    flags = {"trials": 2, "checkpoint_freq": 1}
    debug(WALK, **flags, output="whole")
    (tmp_path / "log.full").touch()
    with pytest.raises(tuneyard.SearchFailed, match="disk is full(.|\n)*--resume s"):
        debug(WALK, **flags, log=str(tmp_path / "log"), output="s")
    assert [trial["state"] for trial in status("s")["trials"]] == ["pending"]

    (tmp_path / "log.full").unlink()
    Path("s/checkpoints/t0-e2/last/position").write_text("0.0")
    debug(resume="s/checkpoints/t0-e2")
    assert "t0-e2 is damaged or missing. Trial 0 falls back to epoch 1" in capsys.readouterr().out
    assert numbers("s") == numbers("whole")


@on_ray
def test_time_budget_ends_a_search_normally_and_a_larger_one_continues_it():
    tuneyard.search(WALK, stop=10**9, pause=0.01, schedule="random", time_budget=4, output="s")
    before = status("s")
    assert [trial["state"] for trial in before["trials"]] == ["finished"] * 2
    spent = SearchFolder.find("s").read_state().seconds
    tuneyard.search(resume="s", time_budget=spent + 2)
    assert status("s")["state"] == before["state"] == "finished"
    for old, new in zip(before["trials"], status("s")["trials"], strict=True):
        assert new["history"][: len(old["history"])] == old["history"] != new["history"]


def test_restore_starts_a_new_search_from_the_winners_weights():
    first = debug(WALK, lr=0.2, output="a")
    assert json.loads(Path("a/best/position").read_text()) ** 2 == first.best.metrics["val_loss"]
    second = debug(WALK, restore="a", trials=1, stop=1, checkpoint_at_end=False)
    assert second.best.metrics["val_loss"] < 0.1  # From scratch, the first epoch ends near 1.
    assert not list(second.folder.glob("checkpoints/*/last"))


@on_ray
def test_class_from_a_notebook_runs_and_resumes_without_checkpoint_hooks():
    class Counter(tune.Trainable):
        def step(self):
            return {"score": min(self.training_iteration, self.config["cap"])}

    params = {"cap": tune.grid_search([2, 4])}
    space = tuneyard.SearchSpace(Counter, params, metric="score", mode="max", mlflow="off")
    results = tuneyard.search(space, patience=3, output="s")
    table = results.dataframe()
    assert table[["config/cap", "best_epoch", "epochs"]].to_numpy().tolist() == [
        [4, 5, 8],
        [2, 3, 6],
    ]

    with pytest.raises(tuneyard.InputError, match="notebook"):
        tuneyard.search(resume="s")
    assert tuneyard.search(space, resume=True, cap=[2, 4, 6]).best.metrics == {"score": 6}


def test_plain_trainable_example_learns():
    results = debug(ROOT / "examples/plain_trainable.py", mlflow="off")
    assert results.best.metrics["val_accuracy"] > 0.93
    assert (results.folder / "best/weights.npy").exists()
    with pytest.raises(tuneyard.InputError, match="plain Trainable"):
        tuneyard.load(results.folder)
