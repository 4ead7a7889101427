"""Conditional settings, the space's own functions, and grids crossed with samples."""

import random
from collections import Counter

import numpy as np
import pytest
from ray import tune
from support.running import status

import tuneyard
from tuneyard.cli.main import run

OPTIMIZERS = {"optimizer": tune.choice(["sgd", "adam"]), "momentum": tune.uniform(0, 1)}
ONLY_SGD = {"momentum": {"optimizer": "sgd"}}

pytestmark = pytest.mark.usefixtures("no_flushing")


def configs(params, output="s", only_if=None, score=lambda config: 0, **flags):
    space = tuneyard.SearchSpace(score, params, only_if=only_if, metric="loss", mlflow="off")
    tuneyard.search(space, debug=True, output=output, **flags)
    return [trial["config"] for trial in status(output)["trials"]]


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_inactive_setting_is_absent(sampler, capsys):
    params = OPTIMIZERS | {"lr": tune.uniform(0, 1)}
    drawn = configs(params, only_if=ONLY_SGD, sampler=sampler, trials=14, score=len)
    assert {(one["optimizer"], "momentum" in one) for one in drawn} == {
        ("sgd", True),
        ("adam", False),
    }
    assert status("s")["best"]["metrics"]["loss"] == 2
    assert "momentum: 0 to 1, only if optimizer is sgd" in capsys.readouterr().out


def test_conditional_grid_runs_each_distinct_point_once(capsys):
    params = {
        "optimizer": tune.grid_search(["sgd", "adam"]),
        "momentum": tune.grid_search([0, 0.9]),
        "nesterov": tune.grid_search([False, True]),
    }
    assert len(configs(params, only_if=ONLY_SGD | {"nesterov": {"momentum": [0.9]}})) == 4
    assert "4 trials from the grid" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("only_if", "said"),
    [
        ({"momentun": {"optimizer": "sgd"}}, 'Did you mean "momentum"'),
        ({"momentum": {"optimizer": "SGD"}}, "but it is sgd | adam"),
        ({"momentum": "sgd"}, "takes the form"),
        (ONLY_SGD | {"optimizer": {"momentum": 0.5}}, "circle"),
    ],
)
def test_bad_condition_is_refused(only_if, said):
    with pytest.raises(tuneyard.InputError, match=said):
        configs(OPTIMIZERS, only_if=only_if)


def test_grid_is_crossed_with_samples():
    params = {
        "a": tune.grid_search([1, 2]),
        "b": tune.grid_search([3, 4, 5]),
        "c": tune.uniform(0, 1),
    }
    assert set(Counter((one["a"], one["b"]) for one in configs(params, trials=12)).values()) == {2}


COMPUTED = {
    "net": {"width": tune.sample_from(lambda: 2 ** np.random.randint(2, 9))},
    "twice": tune.sample_from(lambda config: 2 * config["net"]["width"]),
    "sizes": [8, tune.randint(1, 4)],
    "old style": tune.sample_from(lambda spec: spec.config.twice + random.random()),
    "cell": tune.choice([{"name": "gru", "drop": tune.uniform(0, 1)}, {"name": "plain"}]),
}


def define(trial):
    kind = trial.suggest_categorical("kind", ["tree", "line"])
    if kind == "tree":
        depth = trial.suggest_int("depth", 1, 9, step=2)
        trial.suggest_int("leaves", 1, 2**depth)
    return {"label": kind.upper(), "folds": 3}


def test_sample_from_sees_the_other_settings():
    drawn = configs(COMPUTED, trials=10)
    assert all(one["twice"] == 2 * one["net/width"] == int(one["old style"]) for one in drawn)
    assert {tuple(one["sizes"]) for one in drawn} == {(8, 1), (8, 2), (8, 3)}
    assert len({one["net/width"] for one in drawn}) > 2
    assert {tuple(one["cell"]) for one in drawn} == {("name", "drop"), ("name",)}


def test_define_by_run_function_gives_each_trial_its_own_branch():
    drawn = configs(define, sampler="tpe", trials=20, score=lambda one: -one.get("leaves", 0))
    trees = [one for one in drawn if one["kind"] == "tree"]
    assert all(one["depth"] % 2 and one["leaves"] <= 2 ** one["depth"] for one in trees)
    assert [one for one in drawn if one not in trees] == [
        {"kind": "line", "label": "LINE", "folds": 3}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("params", [COMPUTED, define])
def test_extended_search_draws_what_one_run_draws(params):
    whole = configs(params, "whole", sampler="tpe", trials=12)
    configs(params, sampler="tpe", trials=9)
    assert configs(params, resume="s", trials=12) == whole


def test_space_file_gives_its_functions_again_on_resume(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import random, ray.tune, tuneyard\n"
        "params = {'x': ray.tune.sample_from(lambda: random.random())}\n"
        "SPACE = tuneyard.SearchSpace(lambda c: c['x'], params, metric='loss', mlflow='off')"
    )
    assert run(["mine.py", "--trials", "1", "--output", "s", "--debug"]) == 0
    (tmp_path / "mine.py").unlink()
    assert run(["--resume", "s", "--trials", "3", "--debug"]) == 0
    assert len({trial["config"]["x"] for trial in status("s")["trials"]}) == 3


@pytest.mark.parametrize("params", [{"x": tune.sample_from(lambda: 1 / 0)}, lambda trial: 1 / 0])
def test_function_that_fails_is_refused_before_anything_is_made(params, tmp_path):
    with pytest.raises(tuneyard.InputError, match="ZeroDivisionError"):
        configs(params)
    assert not (tmp_path / "s").exists()
