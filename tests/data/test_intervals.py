"""Intervals cover the truth as often as they say, over many seeded sets of test rows."""

import numpy as np
import pytest

from tuneyard.data.intervals import HeldOut, judge
from tuneyard.data.metrics import number_scores

RUNS = 200


def means(metric, values):
    """A model whose score is the mean of a value for each row."""
    return lambda split, kept: {metric: values[split][kept].mean()}


def held_out(units):
    return {
        "val": HeldOut(np.arange(10 * units[-1] + 10).repeat(len(units) // (units[-1] + 1))),
        "test": HeldOut(units),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("count", "each"), [(2, 10), (10, 10), (20, 1), (500, 1)])
@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_an_interval_covers_the_truth_also_where_rows_come_in_groups(metric, count, each):
    random, held, covered = np.random.default_rng(0), held_out(np.arange(count).repeat(each)), []
    for _ in range(RUNS):
        draws = {split: random.random(rows.count)[rows.units] for split, rows in held.items()}
        values = {s: x < 0.8 if metric == "accuracy" else 1.6 * x for s, x in draws.items()}
        low, high = judge({"model": means(metric, values)}, held).intervals["model"][metric]
        covered.append(low <= 0.8 <= high)
    assert 0.9 <= np.mean(covered) <= (1 if count < 20 else 0.99)


def test_a_perfect_score_on_few_rows_is_not_certain():
    held = held_out(np.arange(10))
    right = {split: np.ones(len(rows.units), bool) for split, rows in held.items()}
    low, high = judge({"model": means("accuracy", right)}, held).intervals["model"]["accuracy"]
    assert 0.6 < low < 0.75 and high == pytest.approx(1)


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.06), (0.05, 0.95, 1)])
def test_a_lead_is_judged_on_the_same_rows(gain, least, most):
    """The rows' own luck is several times the gain."""
    random, held, ahead = np.random.default_rng(0), held_out(np.arange(100)), []
    for _ in range(RUNS):
        shared = {split: random.normal(size=rows.count) for split, rows in held.items()}
        ours = {split: x + random.normal(gain, 0.1, len(x)) for split, x in shared.items()}
        leads = judge({"ours": means("own", ours), "theirs": means("own", shared)}, held).leads
        ahead.append(leads["theirs"]["test"]["own"][0] > 0)
    assert least <= np.mean(ahead) <= most


def test_by_time_an_interval_covers_the_next_period_of_a_score_that_drifts():
    random, covered = np.random.default_rng(0), []
    held = {"val": HeldOut(np.arange(500)), "test": HeldOut(np.arange(500, 600))}
    for _ in range(RUNS):
        rows = random.normal(size=7).repeat(100) + random.normal(size=700)
        model = means("own", {"val": rows[:500], "test": rows[500:600]})
        low, high = judge({"model": model}, held, by_time=True).intervals["model"]["own"]
        covered.append(low <= rows[600:].mean() <= high)
    assert 0.9 <= np.mean(covered) <= 0.99


def test_by_time_a_share_that_swings_widely_may_become_perfect():
    held = {"val": HeldOut(np.arange(500)), "test": HeldOut(np.arange(500, 600))}
    right = np.tile(np.arange(100), 6) < np.repeat([50, 20, 95, 30, 90, 70], 100)
    model = means("accuracy", {"val": right[:500], "test": right[500:]})
    assert judge({"model": model}, held, by_time=True).intervals["model"]["accuracy"][1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("signal", "least", "most"), [(0, 0, 0.05), (1, 0.95, 1)])
def test_learning_shows_in_heavy_tails_where_a_lead_would_not(signal, least, most):
    random, held, learnt = np.random.default_rng(0), held_out(np.arange(30)), []
    for _ in range(RUNS // 4):
        x, other, noise = random.lognormal(0, 1.5, size=(3, 300))
        truth = (x if signal else other) + 0.2 * noise

        def model(guess, truth=truth):
            return lambda split, kept: number_scores(
                truth[: len(kept)][kept], guess[: len(kept)][kept], ["y"]
            )

        models = {"ours": model(0.8 * x), "trivial": model(np.full(300, truth.mean()))}
        learnt.append(judge(models, held).has_learnt)
    assert least <= np.mean(learnt) <= most
