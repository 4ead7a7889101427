"""The Gaussian process, the cube that it works in, and warm starts."""

import math

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from support.simulation import make_spec

from tuneyard.core.domains import Choice, Computed, Normal, Range, identity
from tuneyard.decisions.bayes import lesson_from
from tuneyard.decisions.cube import Cube
from tuneyard.decisions.gaussian_process import GaussianProcess
from tuneyard.decisions.records import Committed, Issued
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import Code

PLANE = {"x": Range(low=0, high=1), "lr": Range(low=1e-5, high=1, log=True)}
MIXED = {
    "kind": Choice(values=["tree", "net", [1]]),
    "depth": Range(low=1, high=64, log=True, integer=True),
    "rate": Range(low=0, high=0.5, step=0.1),
    "bell": Normal(mean=0, sd=1),
    "size": Choice(values=[64, 16, 32]),
    "fixed": Choice(values=[7]),
}
ONLY_IF = {"depth": {"kind": ["tree"]}, "rate": {"depth": [1, 2]}, "bell": {"fixed": [7]}}


def valley(config, x=0.3):
    return (config["x"] - x) ** 2 + (math.log10(config["lr"]) + 3) ** 2 / 25


def searched(cost=valley, trials=20, **fields):
    state = SearchState(make_spec(**{"sampler": "bayes", "params": PLANE} | fields))
    sampler = sampler_of(state)
    for number in range(trials):
        state.apply(Issued(trial=number, config=(config := sampler.propose(number)), seed=0))
        rows = [{"epoch": 1, "val_loss": (score := cost(config))}]
        state.apply(Committed(trial=number, rows=rows, ending="stop" if score else "diverged"))
    return state


def test_a_config_comes_back_from_its_point_and_inactive_settings_leave_no_trace():
    cube = Cube(make_spec(params=MIXED, only_if=ONLY_IF))
    tree = {"kind": "tree", "depth": 2, "rate": 0.3, "bell": 1.5, "size": 32, "fixed": 7}
    assert cube.config(cube.points([tree])[0]) == tree

    def differ(first, second):
        return not np.allclose(*cube.features(cube.points([tree | first, tree | second])))

    assert all(
        differ({}, {name: value}) for name, value in [("rate", 0), ("bell", 0), ("size", 16)]
    )
    assert not differ({"depth": 9}, {"depth": 9, "rate": 0})
    assert not differ({"kind": "net"}, {"kind": "net", "depth": 1, "rate": 0})


def test_it_learns_which_branch_of_a_conditional_space_is_good():
    def cost(config):
        return 1 + abs(config["depth"] - 20) / 64 if config["kind"] == "tree" else 3

    state = searched(cost, 24, params=MIXED, only_if=ONLY_IF)
    configs = [trial.config for trial in state.trials.values()]
    assert all(("depth" in one) == (one["kind"] == "tree") for one in configs)
    assert sum(one["kind"] == "tree" for one in configs[12:]) > 6


@pytest.mark.parametrize("mode", ["min", "max"])
def test_it_ends_nearer_the_optimum_than_random_search(mode):
    def best(sampler):
        cost = valley if mode == "min" else lambda config: -valley(config)
        states = (searched(cost, sampler=sampler, mode=mode, seed=seed) for seed in range(3))
        return sum(abs(state.winner.best_score) for state in states)

    assert best("bayes") < 0.3 * best("random")


@pytest.mark.slow
@pytest.mark.parametrize("trials", [16, 30])
def test_it_halves_the_regret_of_random_search_on_an_optimum_inside_the_ranges(trials):
    centre = {"a": 0.35, "b": 0.6, "c": 0.45, "d": 0.7, "e": 0.3}
    params = dict.fromkeys(centre, Range(low=0, high=1))

    def bowl(config):
        return sum((config[name] - at) ** 2 for name, at in centre.items())

    def regret(sampler):
        states = (searched(bowl, trials, sampler=sampler, params=params, seed=n) for n in range(5))
        return np.median([state.winner.best_score for state in states])

    assert regret("bayes") < regret("random") / 2


def test_the_process_predicts_fresh_points_as_well_as_scikit_learns_and_knows_its_error():
    points = np.random.default_rng(0).random((240, 3))
    costs = np.sin(7 * points[:, 0]) + 3 * points[:, 0] * points[:, 1] - 0.75
    mean, deviation = GaussianProcess(points[:40], costs[:40]).predict(points[40:])
    kernel = 1 * kernels.Matern([1, 1, 1], (0.01, 1e9), nu=2.5)
    theirs = GaussianProcessRegressor(kernel, alpha=1e-4).fit(points[:40], costs[:40])
    errors = abs(mean - costs[40:])
    assert errors.mean() < 2 * abs(theirs.predict(points[40:]) - costs[40:]).mean()
    assert (errors < 2 * deviation).mean() > 0.9 and deviation.mean() < 0.1


def test_a_huge_loss_among_diverged_trials_leaves_the_good_ones_in_order():
    losses = iter([0.3, 0.1, 1e9, 0.2, 0.9, *[None] * 5])
    earlier = searched(lambda config: next(losses), 10, sampler="random")
    costs = lesson_from("earlier", earlier, earlier.spec).costs
    assert np.diff(costs[:6]).min() > 0.1


def test_it_keeps_away_from_where_trials_diverge():
    state = searched(lambda config: valley(config) if config["lr"] < 3e-3 else None, 30)
    assert sum(trial.ending == "diverged" for trial in list(state.trials.values())[10:]) <= 6


def test_trials_that_run_together_spread_out():
    state = searched(trials=8)
    for number in range(8, 14):
        state.apply(Issued(trial=number, config=sampler_of(state).propose(number), seed=0))
    points = Cube(state.spec).points(state.trials[number].config for number in range(8, 14))
    apart = np.linalg.norm(points[:, None] - points, axis=2) + np.eye(6)
    assert apart.min() > 0.05


@pytest.mark.slow
def test_it_repeats_no_point_under_a_tuner_either():
    params = {"x": Range(low=0, high=1, step=0.1), "lr": Choice(values=[1e-4, 1e-3, 1e-2])}
    trials = list(
        searched(trials=15, params=params, policy={"repeats_configs": True}).trials.values()
    )
    assert len({identity(trial.config) for trial in trials[5:]}) == 10
    assert len(searched(trials=80, params=params, policy={"repeats_configs": True}).trials) == 80


def test_listed_models_each_have_a_turn_before_it_steers():
    params = PLANE | {"model": Choice(values=list("abcdefgh"))}
    trials = searched(trials=8, params=params, crossed=["model"]).trials.values()
    assert [trial.config["model"] for trial in trials] == list("abcdefgh")


def test_a_space_of_functions_alone_is_drawn_at_random():
    state = searched(trials=8)
    state.spec = make_spec(sampler="bayes", params={"x": Computed()})
    assert sampler_of(state).propose(8, lambda config, seed: {"x": "computed"}) == {"x": "computed"}


def test_a_warm_start_begins_at_the_earlier_best_and_a_misleading_one_is_outgrown():
    earlier = searched(lambda config: valley(config, x=0.35))
    lessons = [lesson_from("earlier", earlier, make_spec(params=PLANE))]
    warm = searched(trials=2, lessons=lessons)
    assert warm.trials[0].config == pytest.approx(earlier.winner.config)
    assert len(warm.trials) == 2 and warm.winner.best_score == valley(warm.winner.config)
    misled = searched(lambda config: valley(config, x=0.95), 25, lessons=lessons)
    assert misled.winner.best_score < 0.01


def test_a_warm_start_takes_what_overlaps():
    params = {"x": Range(low=0.5, high=2), "new": Choice(values=["a", "b", "c"])}
    lesson = lesson_from(
        "earlier", searched(trials=130, sampler="random"), make_spec(params=params)
    )
    assert len(lesson.configs) == 100 and {name for one in lesson.configs for name in one} == {"x"}
    state = searched(lambda config: config["x"], 4, params=params, lessons=[lesson])
    assert state.trials[0].config["x"] == 0.5
    assert all(t.config[name] in params[name] for t in state.trials.values() for name in params)


@pytest.mark.parametrize(
    ("fields", "trials", "reason"),
    [
        ({"params": {"y": Range(low=0, high=1)}}, 3, "it varied x, lr, and this search varies y"),
        ({"params": {"x": Range(low=5, high=6)}}, 3, "all its values of x lie outside"),
        ({"code": Code(trainable="", kind="transformer")}, 3, "different kinds of data"),
        ({}, 1, "fewer than two"),
    ],
)
def test_an_unrelated_search_is_refused_with_the_reason(fields, trials, reason):
    earlier = searched(trials=trials, code=Code(trainable="", kind="keras"))
    with pytest.raises(InputError, match=f"cannot learn from old: .*{reason}"):
        lesson_from("old", earlier, make_spec(**{"params": PLANE} | fields))
