"""Retried trials and restored searches of `tuneyard.Tuner`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import ray
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from support.running import FORKED_PYTHON, status, tuneyard_run
from support.tuner import AfterTrials, curve, fit, step_of

import tuneyard


@pytest.mark.parametrize(("retries", "losses"), [(0, [0, 1, 2]), (1, [0, 1, 2, 3, 4])])
def test_failed_trial_keeps_its_results_and_a_retry_starts_from_its_checkpoint(retries, losses):
    def train(config):
        saved = tune.get_checkpoint()
        for step in range(int(step_of(saved)) + 1 if saved else 0, 5):
            if step == 3 and not saved:
                raise OSError("lost the connection")
            Path("step").write_text(str(step))
            tune.report({"loss": step}, checkpoint=tune.Checkpoint.from_directory(Path.cwd()))

    run = {"failure_config": tune.FailureConfig(max_failures=retries)}
    (result,) = fit(train, {}, run, flags={"checkpoint_freq": 2})
    assert list(result.metrics_dataframe["loss"]) == losses and bool(result.error) != retries


def test_shorter_retry_leaves_no_result_of_the_failed_try():
    def train(config):
        failed = Path("failed").exists()
        for _ in range(2 if failed else 4):
            tune.report({"loss": 9 if failed else 0})
        Path("failed").touch()
        assert failed

    (result,) = fit(train, {}, {"failure_config": tune.FailureConfig(max_failures=1)})
    assert list(result.metrics_dataframe["loss"]) == [9, 9]


def test_restart_keeps_the_failed_trys_checkpoints():
    def train(config):
        curve(config)
        raise ValueError

    (first,) = fit(train, {"x": 1})
    (second,) = tuneyard.Tuner.restore("s", train, restart_errored=True, debug=True).fit()
    paths = [Path(saved.path) for one in (first, second) for saved, _ in one.best_checkpoints]
    assert len(set(paths)) == 6 and all((path / "step").exists() for path in paths)


@pytest.mark.slow
@pytest.mark.parametrize(
    "searcher", [None, lambda: OptunaSearch(sampler=optuna.samplers.TPESampler(n_startup_trials=3))]
)
def test_interrupted_search_draws_and_stops_as_its_twin_does(searcher, tmp_path):
    """Its searcher has no seed, and its stopper has a state."""

    def train(config):
        if flag.exists() and tune.get_context().get_trial_id().endswith(flag.read_text()):
            raise KeyboardInterrupt
        return config["x"] + config["y"]

    space = {"x": tune.uniform(0, 1), "y": tune.sample_from(lambda _: np.random.rand())}
    (flag := tmp_path / "flag").write_text("00000")
    with pytest.raises(KeyboardInterrupt):
        fit(
            train,
            space,
            {"stop": AfterTrials(7)},
            search_alg=searcher and searcher(),
            num_samples=20,
        )
    shutil.copytree("s", "twin")
    flag.write_text("00004")
    with pytest.raises(KeyboardInterrupt):
        tuneyard.search(resume="s", debug=True)
    flag.unlink()
    grids = [tuneyard.Tuner.restore(name, train, debug=True).fit() for name in ("s", "twin")]
    broken, whole = ([one.config for one in grid] for grid in grids)
    assert broken == whole and len({one["y"] for one in whole}) == 7


SCRIPT = """
import os, sys
import numpy as np
from ray import tune
from sibling import OFFSET
from tuneyard import Tuner

def train(config, data):
    if os.path.exists(HERE + "/broken") and config["x"] > 0.5:
        raise OSError("broken")
    tune.report({"loss": config["x"] + data.sum() + OFFSET + 0.01 * np.random.rand()})

HERE = os.path.dirname(os.path.abspath(__file__))
trainable = tune.with_parameters(train, data=np.ones(3))
tuner = Tuner(
    trainable,
    param_space={"x": tune.uniform(0, 1)},
    tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=6, reuse_actors=True),
    run_config=tune.RunConfig(name="s", storage_path=HERE),
    mlflow="off",
    dashboard=False,
)
assert not Tuner.can_restore(HERE + "/s")
open(HERE + "/broken", "w").close()
assert tuner.fit().num_errors
os.remove(HERE + "/broken")
assert Tuner.can_restore(HERE + "/s")
assert Tuner.restore(HERE + "/s", trainable, debug=True).fit().num_errors
assert not Tuner.restore(HERE + "/s", trainable, restart_errored=True, debug=True).fit().errors
"""


@pytest.mark.slow
def test_script_restores_and_the_command_line_extends_and_confirms_its_search(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sibling.py").write_text("OFFSET = 10")
    (tmp_path / "mine/script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "mine/script.py"], check=True)
    tuneyard_run("--resume", "mine/s", "--trials", 8, "--debug")
    tuneyard_run("confirm", "mine/s", "--seeds", 2, "--debug")
    found = status("mine/s")
    assert len(found["trials"]) == 8 and found["confirmation"]["complete"]
    assert 13 < found["best"]["metrics"]["loss"] < 13.5


@pytest.mark.slow
def test_reference_from_a_ray_job_that_has_ended_is_refused_until_it_is_made_again(
    ray_cluster, monkeypatch, capsys
):
    def train(config):
        return {"loss": ray.get(config["rows"], timeout=20)}

    class Log(tune.Callback):
        def __init__(self):
            self.level = ray.put("all")

        def on_trial_result(self, **arguments):
            ray.get(self.level, timeout=20)

    flags = {"mlflow": "off", "debug": True}
    options = {"run_config": tune.RunConfig(callbacks=[Log()]), "output": "s"}
    tuneyard.Tuner(train, param_space={"rows": ray.put(1)}, **options, **flags).fit()
    monkeypatch.setattr(ray.runtime_context.RuntimeContext, "get_job_id", lambda self: "later")
    with pytest.raises(tuneyard.InputError, match="a Ray job that has ended"):
        tuneyard.search(resume="s", trials=2, debug=True)
    again = tuneyard.Tuner.restore("s", train, param_space={"rows": ray.put(2)}, trials=2, **flags)
    assert [result.metrics["loss"] for result in again.fit()] == [1, 2]
    assert "Log refers to an object or actor" in "".join(capsys.readouterr())


ACTOR_JOB = """
import sys, ray, tuneyard
from ray import tune
from tuneyard.engine.ray_compat import loopback_only

@ray.remote(num_cpus=0)
class Rows:
    def count(self):
        return 3

def train(config, rows):
    return {"loss": ray.get(rows.count.remote(), timeout=60)}

with loopback_only():
    ray.init(address=sys.argv[1])
train, flags = tune.with_parameters(train, rows=Rows.remote()), {"mlflow": "off", "debug": True}
if tuneyard.Tuner.can_restore("s"):
    tuneyard.Tuner.restore("s", train, trials=2, **flags).fit()
else:
    tuneyard.Tuner(train, output="s", **flags).fit()
"""


@pytest.mark.slow
def test_search_with_an_actor_is_restored_by_a_later_job_on_the_same_cluster(ray_cluster):
    Path("job.py").write_text(ACTOR_JOB)
    for _ in range(2):
        address = ray.get_runtime_context().gcs_address
        subprocess.run([*FORKED_PYTHON, "job.py", address], check=True, timeout=180)
    assert [trial["history"][0]["loss"] for trial in status("s")["trials"]] == [3, 3]


def test_class_that_seeds_itself_resumes_with_the_draws_of_an_unbroken_search():
    class Seeded(tune.Trainable):
        def setup(self, config):
            np.random.seed(42)

        def step(self):
            return {"loss": np.random.rand()}

        def save_checkpoint(self, folder):
            return {"weights": 1}

        def load_checkpoint(self, saved):
            np.random.rand()

    flags = {"mlflow": "off", "debug": True}
    ranking = tune.TuneConfig(metric="loss", mode="min")
    tuneyard.Tuner(Seeded, tune_config=ranking, stop=2, output="s", **flags).fit()
    (result,) = tuneyard.Tuner.restore("s", Seeded, stop=4, **flags).fit()
    assert list(result.metrics_dataframe["loss"]) == list(np.random.RandomState(42).rand(4))
