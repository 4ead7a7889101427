"""Profiles of columns, and the drift that they show."""

import numpy as np
import pytest

from tuneyard.data.drift import Profile, drifted, of_texts

RNG = np.random.default_rng(0)


def drift(before, after, units=None):
    count, new = (len(next(iter(columns.values()))) for columns in (before, after))
    profiles = [Profile.fit(*key, values, np.arange(count)) for key, values in before.items()]
    return drifted(profiles, count, after, units or new)


def wide(count):
    columns = {(f"x{at}", "number"): RNG.lognormal(size=count) for at in range(40)}
    codes = {(f"c{n}", "name"): RNG.integers(n, size=count).astype(str) for n in (3, 60, 500)}
    return columns | {key: names.astype(object) for key, names in codes.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "new"), [(30, 3000), (300, 8), (300, 300), (3000, 3000)])
def test_rows_of_the_same_source_seldom_raise_an_alarm(trained, new):
    assert sum(bool(drift(wide(trained), wide(new))) for _ in range(10)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "trait"),
    [
        (lambda x: x + 1, "are above"),
        (lambda x: 3 * x, "are above"),
        (lambda x: np.where(x**2 < 0.05, np.nan, x), "are missing"),
    ],
)
def test_a_shift_a_wider_spread_and_new_gaps_are_named(change, trait):
    before, after = RNG.normal(size=(2, 2000))
    [found] = drift({("x", "number"): before}, {("x", "number"): change(after)})
    assert found.trait.startswith(trait)


def test_a_slight_shift_is_not_named_however_many_rows_show_it():
    before, after = RNG.normal(size=(2, 100_000))
    assert drift({("x", "number"): before}, {("x", "number"): after + 0.1}) == []


@pytest.mark.slow
def test_rows_of_a_few_groups_count_as_a_few():
    before, after = {("x", "number"): RNG.random(500)}, {("x", "number"): np.repeat([0.6, 0.7], 99)}
    assert drift(before, after) and not drift(before, after, units=2)


@pytest.mark.slow
def test_another_language_shows_in_the_words():
    [found] = drift(of_texts("t", ["the cat"] * 50), of_texts("t", ["die Kuh"] * 50))
    assert found.text == '"t": 0.0% of the rows contain "cat", against 100.0% in training.'


def test_a_profile_holds_nothing_of_one_row_or_one_group():
    patients = np.arange(100) // 10
    notes = [{"well", "smith"} if patient == 3 else {"well"} for patient in patients]
    assert Profile.fit("note", "words", notes, patients).names == ["well"]
    assert Profile.fit("debt", "number", np.append(np.zeros(99), 7000), patients).cuts == []
