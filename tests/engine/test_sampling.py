import pytest
from support.simulation import make_spec

from tuneyard.core.domains import Choice, Normal, Range, identity
from tuneyard.engine.resources import Node, allot
from tuneyard.errors import InputError
from tuneyard.search.records import Committed, Issued
from tuneyard.search.samplers import Sampler, trial_seed
from tuneyard.search.state import SearchState


def proposals(cost=lambda config: 0.0, **fields):
    state = SearchState(make_spec(**fields))
    sampler = Sampler(state.spec, state.trials)
    while (config := sampler.propose()) is not None:
        number = len(state.trials)
        state.apply(Issued(trial=number, config=config, seed=trial_seed(0, number)))
        row = {"epoch": 1, "val_loss": cost(config)}
        state.apply(Committed(trial=number, rows=[row], ending="stop"))
    return [trial.config for trial in state.trials.values()]


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_no_setting_is_run_twice_and_a_small_space_is_used_up(sampler):
    params = {"a": Choice(values=[1, 2, 3]), "b": Range(low=1, high=6, integer=True)}
    configs = proposals(sampler=sampler, params=params, trials=50)
    assert len(configs) == len(set(map(identity, configs))) == 18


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


@pytest.mark.parametrize("sampler", ["random", "tpe"])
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


def test_absent_gpus_are_announced_and_the_search_makes_do():
    given = allot(make_spec(gpu=2), [Node(cpus=8, gpus=1)], local=True)
    assert (given.gpus, given.concurrency) == (1, 1)
    assert "has 1 GPU" in given.notices[0]


@pytest.mark.parametrize(
    ("flags", "gpus", "concurrency"),
    [({}, 1, 4), ({"gpu": 2}, 2, 2), ({"gpu": 0.25}, 0.25, 8), ({"gpu": 0, "cpu": 3}, 0, 2)],
)
def test_as_many_trials_run_as_fit(flags, gpus, concurrency):
    given = allot(make_spec(**flags), [Node(cpus=8, gpus=4)], local=True)
    assert (given.gpus, given.concurrency, given.notices) == (gpus, concurrency, [])


@pytest.mark.parametrize(
    ("flags", "local"),
    [({"gpu": 2, "strict_resources": True}, True), ({"gpu": 2}, False), ({"cpu": 9}, True)],
)
def test_trial_that_fits_nowhere_is_refused(flags, local):
    with pytest.raises(InputError, match="Lower --"):
        allot(make_spec(**flags), [Node(cpus=8, gpus=1)], local)
