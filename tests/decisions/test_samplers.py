"""What every sampler promises, and then what is particular to each."""

import pytest
from support.simulation import make_spec

from tuneyard.core.domains import Choice, Normal, Range, identity
from tuneyard.core.registry import SAMPLERS
from tuneyard.decisions.records import Committed, Issued
from tuneyard.decisions.samplers import sampler_of, trial_seed
from tuneyard.decisions.state import SearchState


def proposals(cost=lambda config: 0.0, renewed=False, **fields):
    """With `renewed`, each comes from a new sampler, as after a resume."""
    state = SearchState(make_spec(**fields))
    sampler = sampler_of(state)
    for number in range(state.spec.trials or 100):
        if (config := (sampler_of(state) if renewed else sampler).propose(number)) is None:
            break
        state.apply(Issued(trial=number, config=config, seed=trial_seed(0, number)))
        row = {"epoch": 1, "val_loss": cost(config)}
        state.apply(Committed(trial=number, rows=[row], ending="stop"))
    return [trial.config for trial in state.trials.values()]


@pytest.mark.parametrize("sampler", ["random", "tpe", "bayes"])
def test_no_setting_is_run_twice_and_a_small_space_is_used_up(sampler):
    params = {"a": Choice(values=[1, 2, 3]), "b": Range(low=1, high=6, integer=True)}
    configs = proposals(sampler=sampler, params=params, trials=50)
    assert len(configs) == len(set(map(identity, configs))) == 18


LISTED = {"a": Choice(values=[1, 2, 3, 4]), "b": Choice(values=["x", "y", [1], None])}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_new_sampler_over_the_same_trials_proposes_the_same(sampler):
    fields = {"sampler": sampler, "params": LISTED, "trials": 14, "cost": lambda one: one["a"]}
    assert proposals(renewed=True, **fields) == proposals(**fields)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_default_point_is_first_and_a_listed_space_is_covered_once(sampler):
    point = {"a": 3, "b": "y"}
    configs = proposals(sampler=sampler, params=LISTED, trials=50, default_point=point)
    assert configs[0] == point and len(configs) == len(set(map(identity, configs))) == 16
    assert sampler_of(SearchState(make_spec(sampler=sampler))).description


def test_default_point_comes_first_and_only_once():
    params = {"a": Choice(values=[1, 2, 3])}
    configs = proposals(sampler="grid", params=params, trials=None, default_point={"a": 2})
    assert [config["a"] for config in configs] == [2, 1, 3]


def test_what_the_default_point_leaves_out_is_drawn():
    first, *others = proposals(default_point={"x": 0.5})
    assert first["x"] == 0.5 and "width" in first
    assert others == proposals()[1:]


def test_seed_decides_the_draws():
    assert proposals(seed=1) == proposals(seed=1) != proposals(seed=2)


@pytest.mark.parametrize("sampler", ["random", "tpe", "bayes"])
def test_draws_stay_inside_their_domains(sampler):
    params = {
        "log": Range(low=1e-5, high=1e-1, log=True),
        "whole": Range(low=1, high=64, log=True, integer=True),
        "stepped": Range(low=0, high=0.5, step=0.1),
        "bell": Normal(mean=0, sd=1),
    }
    configs = proposals(sampler=sampler, params=params, trials=20)
    assert all(config[name] in params[name] for config in configs for name in params)
    assert all(isinstance(config["whole"], int) for config in configs)
    assert {config["stepped"] for config in configs} <= {0, 0.1, 0.2, 0.3, 0.4, 0.5}
    assert any(config["log"] < 1e-3 for config in configs)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_closes_in_on_the_optimum(mode):
    def distance(config):
        return abs(config["x"] - 0.3)

    def late_distance(sampler):
        cost = distance if mode == "min" else lambda config: -distance(config)
        return sum(map(distance, proposals(cost, sampler=sampler, trials=40, mode=mode)[20:]))

    assert late_distance("tpe") < 0.6 * late_distance("random")
