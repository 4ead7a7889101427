"""Ray's spaces, settings and variables, which `tuneyard.Tuner` follows or refuses."""

import json
import os
import re
from pathlib import Path

import numpy as np
import optuna
import pytest
import ray
from ray import tune
from ray.tune import schedulers, search
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.variant_generator import generate_variants
from support.tuner import AfterTrials, fit

import tuneyard
from tuneyard.launch.tuner import translation
from tuneyard.store.folder import SearchFolder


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


@pytest.mark.slow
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
    home, ours = Path(ray.__file__).parent, Path(translation.__file__).read_text()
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


@pytest.mark.parametrize("space", [{"opt/lr": 1}, {"w": {0: 1, 1: tune.grid_search([2])}}])
def test_keys_that_would_come_back_changed_are_refused(space):
    with pytest.raises(tuneyard.InputError, match="must be text"):
        tuneyard.Tuner(lambda config: 1, param_space=space).fit()


def test_a_flag_is_reached_past_a_hyperparameter_of_its_name():
    def drawn(output, param_space, **flags):
        config = tune.TuneConfig(metric="loss", mode="min", num_samples=2)
        results = tuneyard.Tuner(
            lambda config: {"loss": config["x"]},
            param_space={"x": tune.uniform(0, 1), **param_space},
            tune_config=config,
            **{"debug": True, "mlflow": "off", "output": output} | flags,
        ).fit()
        return [result.config["x"] for result in results]

    assert (
        drawn("a", {"seed": 1}, tuneyard_seed=3) == drawn("b", {}, seed=3) != drawn("c", {}, seed=4)
    )
