"""What `tuneyard.Tuner` returns: results, checkpoints and errors."""

import math
import pickle
import sys
import threading
from pathlib import Path

import pytest
from ray import tune
from support.tuner import curve, fit, step_of

import tuneyard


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


@pytest.mark.slow
def test_metric_may_be_named_afterwards():
    grid = fit(metric=None, mode=None)
    assert step_of(grid.get_best_result("loss", "max").checkpoint) == "2"
    with pytest.raises(ValueError, match="No metric is provided"):
        grid.get_best_result()
    returned = fit(lambda config: config["x"], metric=None, mode=None)
    assert returned.get_best_result("_metric", "max").config == {"x": 5}


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_best_result_is_no_nan_and_is_within_the_limits():
    def train(config):
        tune.report({"loss": 0, "size": 1})
        tune.report({"loss": config["x"] if config["x"] > 1 else math.nan, "size": 9 - config["x"]})

    assert fit(train).get_best_result(scope="all").config == {"x": 2}
    assert fit(train, flags={"constraint": "size<=5"}).get_best_result().config == {"x": 4}
    with pytest.raises(RuntimeError, match="NaN"):
        fit(train, {"x": 1}).get_best_result()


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
