"""Prediction intervals, on rows whose noise is known."""

import numpy as np
import pytest

from tuneyard.data.conformal import Conformal, folds_of
from tuneyard.data.drift import Profile
from tuneyard.errors import InputError

pytestmark = pytest.mark.slow


def rows(count, rng, width=3):
    """The first column sets the noise, which is skewed. The others tell nothing."""
    columns = {(f"x{at}", "number"): rng.random(count) for at in range(width)}
    predicted = rng.normal(5, 1, count)
    noise = (0.2 + 2 * columns["x0", "number"]) * (rng.exponential(size=count) - 1)
    return columns, predicted, predicted + noise


def fitted(count, rng, width=3, never_negative=False):
    columns, predicted, truth = rows(count, rng, width)
    profiles = [Profile.fit(*key, values, np.arange(count)) for key, values in columns.items()]
    folds = folds_of(np.arange(count), by_time=False)
    return Conformal.fit(profiles, columns, predicted, truth, folds, never_negative)


def covered(conformal, fresh, level):
    low, high = conformal.bounds(*fresh[:2], level)
    return (low <= fresh[2]) & (fresh[2] <= high)


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_quiet_and_noisy_rows_are_covered_alike(level):
    rng = np.random.default_rng(0)
    fresh = rows(20_000, rng)
    hits, noise = covered(fitted(4000, rng), fresh, level), fresh[0]["x0", "number"]
    assert hits.mean() == pytest.approx(level, abs=0.02)
    for part in (noise < 0.2, noise > 0.8):
        assert hits[part].mean() == pytest.approx(level, abs=0.1)


def test_a_scale_with_more_traits_than_rows_does_not_flatter_itself():
    rng = np.random.default_rng(1)
    fresh = rows(2000, rng, width=30)
    shares = [covered(fitted(99, rng, width=30), fresh, 0.9).mean() for _ in range(30)]
    assert np.mean(shares) == pytest.approx(0.9, abs=0.025)


def test_a_never_negative_target_has_no_negative_end():
    rng = np.random.default_rng(2)
    conformal, columns = fitted(200, rng, never_negative=True), rows(50, rng)[0]
    low, high = conformal.bounds(columns, np.full(50, 0.01), 0.9)
    assert (low == 0).all() and (high > 0.01).all()


def test_a_level_needs_enough_rows():
    conformal = fitted(19, np.random.default_rng(3))
    assert conformal.rank(0.9) == 1
    with pytest.raises(InputError, match="errors of 39 validation rows.* at most 0.9,"):
        conformal.rank(0.95)


def test_folds_keep_units_whole_and_periods_in_order():
    units = np.repeat(np.arange(20), 3)
    assert (np.diff(folds_of(units, by_time=True)) >= 0).all()
    folds = folds_of(units, by_time=False).reshape(20, 3)
    assert not np.ptp(folds, axis=1).any() and len(np.unique(folds)) == 5
