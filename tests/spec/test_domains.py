"""Domains are read and drawn as Ray reads and draws them."""

import random
from collections import Counter

import numpy as np
import pytest
from ray import tune
from ray.tune.search.variant_generator import generate_variants
from scipy import stats

from tuneyard.core.domains import identity
from tuneyard.decisions.samplers import draw, grid
from tuneyard.errors import InputError
from tuneyard.spec.hyperparameters import from_ray

COUNTABLE = [
    *(tune.qrandint(1, 10, 3), tune.qrandint(5, 40, 8), tune.qrandint(-7, 7, 5)),
    *(tune.qrandint(2, 6, 1), tune.randint(-2, 3), tune.lograndint(1, 9)),
    *(tune.qlograndint(3, 30, 4), tune.quniform(0, 1, 0.25), tune.qloguniform(0.25, 2, 0.25)),
]


def both(domain, n=4000):
    ours, chance = from_ray("x", domain), random.Random(0)
    rays = domain.sample(size=n, random_state=np.random.default_rng(0))
    return [draw(ours, chance) for _ in range(n)], list(rays)


@pytest.mark.parametrize("domain", COUNTABLE)
def test_countable_domain_draws_rays_values_as_often_as_ray(domain):
    ours, rays = map(Counter, both(domain))
    assert set(ours) == set(rays) == {point["x"] for point in grid({"x": from_ray("x", domain)})}
    assert max(abs(ours[value] - rays[value]) for value in rays) < 0.03 * 4000


@pytest.mark.parametrize(
    "domain",
    [tune.uniform(-1, 3), tune.loguniform(1e-5, 1), tune.randn(2, 3), tune.qrandn(0, 4, 2)],
)
def test_other_domain_has_rays_distribution(domain):
    assert stats.ks_2samp(*both(domain)).statistic < 0.04


def test_range_with_no_multiple_of_its_step_is_refused():
    with pytest.raises(InputError, match="empty range"):
        from_ray("x", tune.qrandint(5, 7, 4))


@pytest.mark.parametrize(
    "value",
    [
        tune.grid_search([{"cell": "gru", "gates": tune.grid_search([2, 3])}, {"cell": "plain"}]),
        tune.grid_search([[8, tune.grid_search([16, 32])], [{"w": tune.grid_search([1, 2])}]]),
        [tune.grid_search([1, 2]), tune.grid_search([3, 4])],
    ],
)
def test_grid_inside_a_listed_value_is_run_as_in_ray(value):
    rays = {identity(spec["x"]) for _, spec in generate_variants({"x": value})}
    assert set(map(identity, from_ray("x", value).values)) == rays and len(rays) > 2
