"""`tuneyard.Tuner` in the place of Ray's."""

import json
import math
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest
import ray
from ray import tune
from ray.tune import schedulers, search
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.variant_generator import generate_variants
from support.running import status, tuneyard_run

import tuneyard
from tuneyard.launch.tuner import translation
from tuneyard.store.folder import SearchFolder

EXAMPLES = Path(ray.__file__).parent / "tune" / "examples"
RUNNING = {
    "tune_basic_example": 10,
    "custom_func_checkpointing": 5,
    "optuna_define_by_run_example": 10,
    "optuna_example": 10,
    "optuna_multiobjective_example": 10,
    "pbt_function": 8,
    "pbt_example": 8,
    "async_hyperband_example": 20,
    "logging_example": 5,
    "custom_checkpointing_with_callback": 3,
    "lightgbm_example": 4,
}
"""With the number of results of each one's smoke test."""
REFUSED = {
    "hyperband_example": "HyperBandScheduler",
    "hyperband_function_example": "HyperBandScheduler",
}


def run_example(name, monkeypatch, tmp_path):
    """On the tests' cluster, with reused actors, and with fewer epochs where there are 100."""
    grids = []

    class Swapped(tuneyard.Tuner):
        def fit(self):
            self._flags |= {"mlflow": "off", "output": tmp_path / "s"}
            self._flags |= {"stop": 4} if "optuna" in name else {}
            self._arguments[2].reuse_actors = True
            grids.append(super().fit())
            return grids[-1]

    monkeypatch.setattr(tune, "Tuner", Swapped)
    monkeypatch.setattr(ray, "init", lambda **options: None)
    monkeypatch.setattr(sys, "argv", [name, "--smoke-test"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return grids


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNING)
def test_rays_own_example_runs(name, ray_cluster, monkeypatch, tmp_path):
    (grid,) = run_example(name, monkeypatch, tmp_path)
    assert (len(grid), grid.num_terminated, grid.errors) == (RUNNING[name], RUNNING[name], [])
    assert status(grid.experiment_path)["state"] == "finished"


@pytest.mark.parametrize("name", REFUSED)
def test_rays_other_example_is_refused_by_name(name, monkeypatch, tmp_path):
    with pytest.raises(tuneyard.InputError, match=REFUSED[name]):
        run_example(name, monkeypatch, tmp_path)


def curve(config):
    """Best at its second epoch."""
    for step, extra in enumerate([2, -config["x"] * 3, 1]):
        if config["x"] == config.get("fails"):
            raise ValueError("bad x")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            metrics = {"loss": config["x"] + extra, "epoch": step, "tag": "t", "deep": {"n": step}}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def fit(function=curve, space=None, run=None, flags=None, **tune_config):
    return tuneyard.Tuner(
        function,
        param_space={"x": tune.grid_search([1, 2, 3, 4, 5])} if space is None else space,
        tune_config=tune.TuneConfig(**{"metric": "loss", "mode": "min"} | tune_config),
        run_config=tune.RunConfig(**{"name": "s", "storage_path": str(Path.cwd())} | (run or {})),
        **{"mlflow": "off", "debug": True} | (flags or {}),
    ).fit()


def step_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return Path(folder, "step").read_text()


def test_results_read_as_rays_do():
    grid = fit(space={"x": tune.grid_search([1, 2, 3, 4, 5, 6]), "fails": 6})
    best = grid.get_best_result()
    assert best.config == {"x": 1, "fails": 6} and step_of(best.checkpoint) == "2"
    expected = {"loss": 2, "epoch": 2, "tag": "t", "deep": {"n": 2}, "training_iteration": 3}
    assert expected.items() <= best.metrics.items()
    assert list(best.metrics_dataframe["loss"]) == [3, -2, 2]
    assert list(best.metrics_dataframe["epoch"]) == [0, 1, 2]
    assert step_of(best.get_best_checkpoint("loss", "min")) == "1"
    assert step_of(best.get_best_checkpoint("loss", "max")) == "0"
    assert grid.get_best_result(scope="all").config["x"] == 5
    assert grid.get_best_result("loss", "max").config["x"] == 5
    assert list(grid.get_dataframe()["config/x"]) == [1, 2, 3, 4, 5]
    assert list(grid.get_dataframe("loss", "min")["loss"]) == [-2, -4, -6, -8, -10]
    assert (len(grid), grid.num_errors) == (6, 1) and 'raise ValueError("bad x")' in str(
        grid[5].error
    )


def test_samples_repeat_the_grid_and_objects_arrive_as_they_are():
    table = np.eye(2)

    def train(config):
        assert config["betas"] in [(0.9, 0.99), (0.5, 0.5)] and config["act"](2) == 4
        return {"loss": config["net"]["table"].sum() + (config["limit"] == float("inf"))}

    space = {"betas": tune.grid_search([(0.9, 0.99), (0.5, 0.5)]), "act": lambda x: x * x}
    grid = fit(train, space | {"net": {"table": table}, "limit": float("inf")}, num_samples=2)
    assert [one.config["betas"] for one in grid] == [(0.9, 0.99), (0.5, 0.5)] * 2
    assert [one.metrics["loss"] for one in grid] == [3] * 4


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ([tune.grid_search([1, 2, 3]), tune.grid_search([4, 5])], 6),
        (tune.grid_search([1, 2, 2]), 3),
        ((tune.grid_search([1, 2]), 9), 2),
    ],
)
def test_grid_has_rays_points(value, count):
    ours = [result.config["x"] for result in fit(lambda config: 0, {"x": value})]
    rays = [spec["x"] for _, spec in generate_variants({"x": value})]
    assert sorted(map(json.dumps, ours)) == sorted(map(json.dumps, rays)) and len(ours) == count


def test_range_inside_another_value_is_drawn_or_refused():
    (result,) = fit(lambda config: config["betas"][0], {"betas": (tune.uniform(2, 3), 0.9)})
    assert 2 < result.metrics["loss"] < 3
    for value in ({1: tune.uniform(0, 1)}, tune.grid_search([{"a": tune.uniform(0, 1)}, {}])):
        with pytest.raises(tuneyard.InputError, match="must be text|a grid and a range"):
            fit(space={"x": value})


def test_each_trial_gets_its_own_copy_of_what_it_is_given():
    def train(config, model):
        model["steps"] += 1
        config["seen"].add(len(config["seen"]))
        return model["steps"] + len(config["seen"])

    grid = fit(tune.with_parameters(train, model={"steps": 0}), {"seen": set()}, num_samples=3)
    assert [result.metrics["loss"] for result in grid] == [2, 2, 2]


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


def test_metric_may_be_named_afterwards():
    grid = fit(metric=None, mode=None)
    assert step_of(grid.get_best_result("loss", "max").checkpoint) == "2"
    with pytest.raises(ValueError, match="No metric is provided"):
        grid.get_best_result()
    returned = fit(lambda config: config["x"], metric=None, mode=None)
    assert returned.get_best_result("_metric", "max").config == {"x": 5}


class AfterTrials(tune.Stopper):
    def __init__(self, count):
        self.count, self.seen = count, set()

    def __call__(self, trial_id, result):
        self.seen.add(trial_id)
        return False

    def stop_all(self):
        return len(self.seen) == self.count


@pytest.mark.parametrize(
    ("stop", "lengths"),
    [
        ({"training_iteration": 2}, [2] * 5),
        ({"loss": 6}, [3, 3, 3, 1, 1]),
        ({"epoch": 1}, [2] * 5),
        (lambda trial_id, result: result["loss"] < -5, [3, 3, 2, 2, 2]),
        (AfterTrials(2), [3, 1]),
    ],
)
def test_stop_conditions_end_trials_where_ray_would(stop, lengths):
    assert [one.metrics["training_iteration"] for one in fit(run={"stop": stop})] == lengths


def test_callbacks_see_each_result_and_rays_loggers_write_their_files():
    events = []

    class Mine(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            events.append((trial.config["x"], result["training_iteration"]))

        def on_trial_error(self, iteration, trials, trial, **info):
            events.append("error")

    callbacks = [Mine(), tune.logger.JsonLoggerCallback(), tune.logger.CSVLoggerCallback()]
    fit(space={"x": tune.grid_search([1, 2]), "fails": 2}, run={"callbacks": callbacks})
    assert events == [(1, 1), (1, 2), (1, 3), "error"]
    lines = Path("s/callbacks/trial_0/result.json").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [3, -2, 2]


def test_failures_are_results_unless_the_failure_config_says_otherwise(tmp_path):
    def flaky(config):
        with calls.open("a") as file:
            file.write(str(config["x"]))
        if len(calls.read_text()) <= 4:
            raise OSError("not yet")
        return 1

    calls = tmp_path / "calls"
    for failures, called, errors in [
        ({}, "12345", 4),
        ({"max_failures": 2}, "11122345", 1),
        ({"fail_fast": True}, "1", 1),
    ]:
        calls.write_text("")
        grid = fit(flaky, run={"failure_config": tune.FailureConfig(**failures)})
        assert (grid.num_errors, calls.read_text()) == (errors, called)
    assert sorted(path.name for path in Path().glob("s*")) == ["s", "s-2", "s-3"]


def test_asha_optuna_and_the_limiter_become_the_spec():
    space = {"x": optuna.distributions.FloatDistribution(1, 2)}
    searcher = OptunaSearch(space, "loss", "min", points_to_evaluate=[{"x": 1.5}], seed=4)
    grid = fit(
        space={"fails": 0},
        search_alg=search.ConcurrencyLimiter(searcher, 3),
        scheduler=schedulers.ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2),
        num_samples=2,
        time_budget_s=500,
    )
    spec = SearchFolder.find("s").read_spec()
    assert (spec.schedule, spec.stop, spec.grace_period, spec.reduction_factor) == ("asha", 8, 2, 2)
    assert (spec.sampler, spec.seed, spec.concurrency, spec.time_budget) == ("tpe", 4, 3, 500)
    assert grid[0].config == {"x": 1.5, "fails": 0} and 1 <= grid[1].config["x"] <= 2


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"scheduler": schedulers.MedianStoppingRule()}, "MedianStoppingRule"),
        ({"scheduler": schedulers.ASHAScheduler(time_attr="time_total_s")}, "by the clock"),
        ({"scheduler": schedulers.ASHAScheduler(brackets=2)}, "brackets=1"),
        ({"scheduler": schedulers.ASHAScheduler(metric="gain", mode="min")}, '"gain"'),
        ({"search_alg": search.Searcher()}, "Searcher is not supported"),
        ({"search_alg": OptunaSearch(storage=optuna.storages.InMemoryStorage())}, "storage"),
        ({"search_alg": search.ConcurrencyLimiter(OptunaSearch(), 2, batch=True)}, "batch=True"),
        ({"chdir_to_trial_dir": False}, "chdir_to_trial_dir"),
        ({"search_alg": OptunaSearch()}, "grid_search"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(given, said):
    with pytest.raises(tuneyard.InputError, match=said):
        fit(**given)


LEFT_TO_RAY = """
TUNE_DISABLE_AUTO_INIT TUNE_FORCE_TRIAL_CLEANUP_S TUNE_MAX_PENDING_TRIALS_PG
TUNE_PLACEMENT_GROUP_PREFIX TUNE_PLACEMENT_GROUP_RECON_INTERVAL TUNE_RESULT_DELIM
TUNE_STATE_REFRESH_PERIOD RAY_TRAIN_ENABLE_STATE_TRACKING RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS
TUNE_ORIG_WORKING_DIR
"""
HOLD_ANYWAY = """
TUNE_DISABLE_SIGINT_HANDLER TUNE_FUNCTION_THREAD_TIMEOUT_S TUNE_GLOBAL_CHECKPOINT_S
TUNE_MAX_LEN_IDENTIFIER TUNE_RESULT_BUFFER_LENGTH TUNE_RESULT_BUFFER_MAX_TIME_S
TUNE_RESULT_BUFFER_MIN_TIME_S
"""


def test_every_variable_that_tune_reads_has_been_thought_of():
    home, ours = EXAMPLES.parents[1], Path(translation.__file__).read_text()
    files = [*home.glob("tune/**/*.py"), *home.glob("air/*.py"), home / "train/constants.py"]
    source = "".join(file.read_text() for file in files if "tests" not in file.parts)
    names = set(
        re.findall(r'"((?:TUNE_(?!WARN)|RAY_(?:AIR|CHDIR|TRAIN|STORAGE))[A-Z_0-9]*)"', source)
    )
    assert {name for name in names if name not in ours} == {*(LEFT_TO_RAY + HOLD_ANYWAY).split()}


@pytest.mark.parametrize("name", translation.REFUSED_VARIABLES)
def test_variable_that_cannot_be_followed_is_refused_by_name(name, monkeypatch):
    monkeypatch.setenv(name, "1")
    with pytest.raises(tuneyard.InputError, match=name):
        fit()
    assert not Path("s").exists()


def test_keep_bounds_the_checkpoints_and_the_plan_says_so(capsys):
    assert [len(one.best_checkpoints) for one in fit()] == [3] * 5
    assert "With keep=3" in capsys.readouterr().out
    grid = fit(flags={"keep": 2})
    assert [[step_of(c) for c, _ in one.best_checkpoints] for one in grid] == [["2", "1"]] * 2 + [
        []
    ] * 3
    assert sorted(one.name for one in Path("s-2/checkpoints").iterdir()) == [
        "t0-e2",
        "t0-e3",
        "t1-e2",
        "t1-e3",
    ]
    assert len(tuneyard.Tuner.restore("s", curve).get_results()[4].best_checkpoints) == 0


def test_best_result_is_no_nan_and_is_within_the_limits():
    def train(config):
        tune.report({"loss": 0, "size": 1})
        tune.report({"loss": config["x"] if config["x"] > 1 else math.nan, "size": 9 - config["x"]})

    assert fit(train).get_best_result(scope="all").config == {"x": 2}
    assert fit(train, flags={"constraint": "size<=5"}).get_best_result().config == {"x": 4}
    with pytest.raises(RuntimeError, match="NaN"):
        fit(train, {"x": 1}).get_best_result()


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


@pytest.mark.slow
def test_resource_that_the_cluster_lacks_is_refused_before_anything_starts(ray_cluster):
    train = tune.with_resources(lambda config: 1, {"cpu": 1, "custom_resources": {"tpu_pod": 1}})
    with pytest.raises(tuneyard.InputError, match="tpu_pod"):
        fit(train, flags={"debug": False})
    assert not Path("s").exists()


def test_trial_that_reserves_no_gpu_sees_those_that_ray_would_leave_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    (result,) = fit(lambda config: {"loss": 0, "seen": os.environ["CUDA_VISIBLE_DEVICES"]}, {})
    assert result.metrics["seen"] == "3"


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
        subprocess.run([sys.executable, "job.py", address], check=True, timeout=180)
    assert [trial["history"][0]["loss"] for trial in status("s")["trials"]] == [3, 3]


def test_results_can_be_pickled():
    def train(config, scale):
        return {"loss": config["x"] * scale}

    trainable, space = tune.with_parameters(train, scale=2), {"x": tune.uniform(0, 1)}
    results = tuneyard.Tuner(trainable, param_space=space, mlflow="off", debug=True).fit()
    assert pickle.loads(pickle.dumps(results))[0].metrics == results[0].metrics


def test_search_without_a_metric_gets_a_report():
    tuneyard.Tuner(lambda config: {"loss": 1}, mlflow="off", debug=True, output="s").fit()
    assert "Best score against time" in Path("s/report.html").read_text()


HUGE_ERROR = UnicodeDecodeError("utf-8", bytes(2**20), 0, 1, "invalid start byte")


class NeedsTwo(KeyError):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize("error", [NeedsTwo(1, 2), KeyError(threading.Lock()), HUGE_ERROR])
def test_error_that_cannot_be_stored_is_still_given(error, monkeypatch):
    monkeypatch.setattr(sys, "error_to_raise", error, raising=False)

    def train(config):
        raise sys.error_to_raise

    (result,) = tuneyard.Tuner(train, mlflow="off", debug=True, output="s").fit()
    assert type(error).__name__ in str(result.error)
    assert str(tune.Result.from_path(result.path).error) == str(result.error)
    assert sum(file.stat().st_size for file in Path("s/journal").iterdir()) < 2**16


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


@pytest.mark.parametrize("space", [{"opt/lr": 1}, {"w": {0: 1, 1: tune.grid_search([2])}}])
def test_keys_that_would_come_back_changed_are_refused(space):
    with pytest.raises(tuneyard.InputError, match="must be text"):
        tuneyard.Tuner(lambda config: 1, param_space=space).fit()
