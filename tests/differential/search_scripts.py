"""Scripts about choosing trials: spaces, searchers and schedulers."""

import dataclasses
import time
from math import inf, nan

import numpy as np
import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from differential.harness import script
from differential.trainables import (
    Counter,
    add_up,
    curves,
    follow_curve,
    grid,
    report_and_save,
    saved_state,
)
from differential.views import attempt, grid_view

EVERY_DOMAIN = {
    "uniform": tune.uniform(-1, 1),
    "log": tune.loguniform(1e-4, 1e-1),
    "stepped": tune.quniform(0, 1, 0.25),
    "integer": tune.randint(0, 100),
    "log integer": tune.lograndint(1, 1000),
    "stepped integer": tune.qrandint(0, 100, 5),
    "choice": tune.choice(["relu", "tanh", "gelu"]),
}


def counted(results):
    return grid_view(results) | {"count": len(results)}


@script(scores=[111, 112, 121, 122, 211, 212, 221, 222] * 2)
def order_of_several_grids(api):
    def train(config):
        tune.report({"score": config["a"] + config["model"]["depth"] + config["z"]})

    space = {"z": grid(100, 200), "a": grid(1, 2), "model": {"depth": grid(10, 20), "act": "relu"}}
    return grid_view(api.fit(train, space, num_samples=2))


@script(scores=[13, 16, 23, 26])
def objects_and_sample_from(api):
    @dataclasses.dataclass
    class Scaler:
        factor: int

    def train(config):
        tune.report({"score": config["scaler"].factor + config["pick"](config["sizes"])})

    space = {
        "scaler": grid(Scaler(10), Scaler(20)),
        "pick": max,
        "base": grid(1, 2),
        "sizes": [0, tune.sample_from(lambda config: config["base"] * 3)],
        "shape": (2, 3),
        "nothing": None,
    }
    return grid_view(api.fit(train, space))


@script(count=4)
def numpy_seed_fixes_the_draws(api):
    np.random.seed(7)
    space = EVERY_DOMAIN | {"normal": tune.randn(0, 2), "nested": {"x": tune.uniform(0, 1)}}
    return counted(api.fit(add_up, space, num_samples=4))


@script(count=4, distinct=2)
def random_state_and_constant_grid_search(api):
    searcher = BasicVariantGenerator(random_state=3, constant_grid_search=True, max_concurrent=1)
    space = EVERY_DOMAIN | {"x": grid(1, 2)}
    results = api.fit(add_up, space, search_alg=searcher, num_samples=2, max_concurrent_trials=None)
    return counted(results) | {"distinct": len({result.config["log"] for result in results})}


@script(count=5)
def points_to_evaluate_come_first(api):
    points = [{"x": 0.5, "y": 2}, {"x": 0.25}]
    searcher = BasicVariantGenerator(points_to_evaluate=points, random_state=0, max_concurrent=1)
    space = {"x": tune.uniform(0, 1), "y": grid(1, 2)}
    return counted(
        api.fit(add_up, space, search_alg=searcher, num_samples=3, max_concurrent_trials=None)
    )


@script(count=13)
def seeded_optuna(api):
    """TPE draws its first ten trials at random, and models the rest."""
    space = EVERY_DOMAIN | {"nested": {"x": tune.uniform(0, 1)}, "constant": 3}
    return counted(api.fit(add_up, space, search_alg=OptunaSearch(seed=1), num_samples=13))


@script(count=5)
def optuna_with_its_own_space_sampler_and_history(api):
    searcher = OptunaSearch(
        space={
            "x": optuna.distributions.FloatDistribution(0, 1),
            "y": optuna.distributions.IntDistribution(1, 9),
        },
        metric="score",
        mode="min",
        points_to_evaluate=[{"x": 0.1, "y": 2}, {"x": 0.9, "y": 8}],
        evaluated_rewards=[2.1, 8.9],
        sampler=optuna.samplers.TPESampler(seed=4, n_startup_trials=3, n_ei_candidates=8),
        study_name="mine",
    )
    return counted(api.fit(add_up, search_alg=searcher, num_samples=5, mode="min"))


def conditional_space(trial):
    """A define-by-run space. It is not local to its script, because Ray pickles it by name."""
    if trial.suggest_categorical("kind", ["tree", "net"]) == "tree":
        trial.suggest_int("depth", 1, 8)
    else:
        trial.suggest_float("rate", 1e-3, 1, log=True)
    return {"bias": 1}


@script(count=5, first={"kind": "tree", "depth": 4, "bias": 1})
def optuna_define_by_run_behind_a_limiter(api):
    points = [{"kind": "tree", "depth": 4}]
    searcher = OptunaSearch(
        conditional_space, metric="score", mode="max", seed=2, points_to_evaluate=points
    )
    limited = ConcurrencyLimiter(searcher=searcher, max_concurrent=1)
    results = api.fit(add_up, search_alg=limited, num_samples=5, max_concurrent_trials=None)
    return counted(results) | {"first": results[0].config}


@script(quick=True, epochs=[8, 1, 8, 2, 4])
def asha_judges_the_latest_result(api):
    space = curves([5] * 9, [4] + [9] * 8, [6] * 9, [9, 1] + [9] * 7, [9, 9, 9, 1] + [9] * 5)
    asha = ASHAScheduler(max_t=8, grace_period=1, reduction_factor=2)
    return grid_view(api.fit(follow_curve, space, scheduler=asha))


@script(epochs=[7, 2, 7, 6, 3])
def asha_with_its_own_metric_counts_epochs_from_zero(api):
    def train(config):
        for epoch, score in enumerate(config["curve"]):
            tune.report({"score": score, "epoch": epoch})

    asha = ASHAScheduler(
        time_attr="epoch", metric="score", mode="min", max_t=6, grace_period=1, reduction_factor=3
    )
    space = curves([5] * 9, [0, 6] + [0] * 7, [4] * 9, [3] * 6, [1, 1, 9])
    results = api.fit(train, space, scheduler=asha, metric=None, mode=None)
    # Unless it is named again, Ray raises here, and Tuneyard goes by the scheduler's metric.
    return grid_view(results) | {"winner": results.get_best_result("score", "min").config}


@script(epochs=[4, 1, 2, 5, 1])
def asha_with_steps_that_jump_over_rungs(api):
    def train(config):
        stride, *scores = config["curve"]
        for number, score in enumerate(scores, 1):
            tune.report({"score": score, "step": number * stride})

    asha = ASHAScheduler(time_attr="step", max_t=200, grace_period=10, reduction_factor=2)
    space = curves([50, 5, 5, 5, 5, 5], [45, 4, 9], [90, 6, 1, 9], [15, 1, 7, 7, 7, 7], [300, 0, 0])
    return grid_view(api.fit(train, space, scheduler=asha))


@script(epochs=[4, 1, 4])
def asha_counts_timesteps(api):
    def train(config):
        for _ in range(9):
            tune.report({"score": config["x"], "timesteps_this_iter": 100})

    asha = ASHAScheduler(time_attr="timesteps_total", max_t=400, grace_period=100)
    return grid_view(api.fit(train, {"x": grid(2, 1, 3)}, scheduler=asha))


@script(epochs=[4, 4, 1, 1, 4, 4])
def asha_with_nan_and_infinity(api):
    space = curves([2] * 5, [nan] * 5, [1] * 5, [-inf] * 5, [3, nan, 3, 3, 3], [inf] * 5)
    asha = ASHAScheduler(max_t=4, reduction_factor=2)
    return grid_view(api.fit(follow_curve, space, scheduler=asha))


def population(results, key="rate", clock="training_iteration"):
    """The final members as (hyperparameter, score, length). Which trial holds which may vary."""
    members = [(r.config[key], r.metrics["score"], r.metrics[clock]) for r in results]
    return {"population": sorted(members), "num_errors": results.num_errors}


def climb(config):
    """Adds the rate to its score in each of six epochs."""
    done, score = map(float, (saved_state() or "0 0").split())
    for epoch in range(int(done) + 1, 7):
        score += config["rate"]
        report_and_save({"score": score, "epoch": epoch}, f"{epoch} {score}")


@script(population=[(2.0, 12.0, 4), (4.0, 16.0, 4)])
def synchronous_pbt_perturbs_a_copy_of_the_best(api):
    pbt = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"rate": tune.uniform(0.5, 8)},
        quantile_fraction=0.5,
        resample_probability=0,
        perturbation_factors=(0.5, 0.5),
        synch=True,
    )
    space, stop = {"rate": grid(1.0, 4.0)}, {"training_iteration": 4}
    return population(api.fit(Counter, space, scheduler=pbt, stop=stop, max_concurrent_trials=None))


@script(population=[(1.0, 6.0, 6), (2.0, 12.0, 6), (3.0, 10.0, 6)])
def synchronous_pbt_resamples_after_a_burn_in(api):
    pbt = PopulationBasedTraining(
        time_attr="epoch",
        metric="score",
        mode="min",
        perturbation_interval=3,
        burn_in_period=4,
        hyperparam_mutations={"rate": lambda: 3.0},
        resample_probability=1,
        log_config=False,
        synch=True,
    )
    space = {"rate": grid(1.0, 2.0, 4.0)}
    results = api.fit(
        climb, space, scheduler=pbt, metric=None, mode=None, max_concurrent_trials=None
    )
    return population(results, clock="epoch")


@script(population=[(4.0, 4.0, 20), (4.0, 4.0, 20)])
def asynchronous_pbt_replaces_the_worst(api):
    """The outcome is the same whenever the copy is made, as long as both trials run at once."""
    folder = api.folder

    def train(config):
        (folder / f"started {config['rate']}").touch()
        deadline = time.monotonic() + 30
        while len(list(folder.glob("started *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        for epoch in range(int(saved_state() or 0) + 1, 21):
            time.sleep(0.1)
            report_and_save({"score": config["rate"], "epoch": epoch}, epoch)

    pbt = PopulationBasedTraining(
        time_attr="epoch",
        perturbation_interval=4,
        hyperparam_mutations={"rate": tune.uniform(0.5, 8)},
        resample_probability=0,
        perturbation_factors=(1.0, 1.0),
        synch=False,
    )
    results = api.fit(train, {"rate": grid(1.0, 4.0)}, scheduler=pbt, max_concurrent_trials=2)
    return population(results, clock="epoch")


@script(population=[(1.0, 6.0, 6), (4.0, 24.0, 6)], strict={"raises": ["TuneError"]})
def pbt_without_its_time_attribute(api):
    def fit(require):
        pbt = PopulationBasedTraining(
            time_attr="step",
            perturbation_interval=2,
            hyperparam_mutations={"rate": [1.0, 4.0]},
            require_attrs=require,
        )
        return population(api.fit(climb, {"rate": grid(1.0, 4.0)}, scheduler=pbt))

    return fit(False) | {"strict": attempt(lambda: fit(True))}


@script(draws=np.random.RandomState(0).rand(3).tolist())
def one_seed_for_several_searches(api):
    np.random.seed(0)
    drawn = [api.fit(add_up, {"x": tune.uniform(0, 1)})[0].config["x"] for _ in range(2)]
    return {"draws": [*drawn, np.random.rand()]}


@script(distinct=3)
def repeats_of_a_grid_draw_apart(api):
    np.random.seed(0)
    repeats = [
        api.fit(lambda config: {"score": np.random.rand()}, {"x": grid(1)}) for _ in range(3)
    ]
    return {"distinct": len({results[0].metrics["score"] for results in repeats})}


@script(first={"opt": {"lr": 0.5}})
def optuna_point_of_a_nested_space(api):
    searcher = OptunaSearch(points_to_evaluate=[{"opt/lr": 0.5}], seed=1)
    results = api.fit(add_up, {"opt": {"lr": tune.uniform(0, 1)}}, search_alg=searcher)
    return {"first": results[0].config}
