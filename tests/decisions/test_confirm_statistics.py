import random
import statistics

import pytest
from scipy import stats
from support.luck import confirmed_searches

from tuneyard.decisions.selection import margin_between, mean_interval, step_down


def tied(leader, *rivals):
    margins = step_down(leader, dict(enumerate(rivals)), {})
    return [rival for rival, margin in margins.items() if not margin.is_clear]


def test_intervals_are_students_and_for_one_pair_welchs():
    first, second = [1.0, 1.2, 0.9, 1.1], [2.0, 2.2, 1.9, 2.1]
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert mean_interval(first) == pytest.approx(tuple(expected))
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert margin_between(first, second, among=2).interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("means", "spreads"),
    [([0, 0], [1, 1]), ([0] * 4, [1] * 4), ([0] * 4, [1, 1, 3, 3]), ([0, 0, 50, 50], [1] * 4)],
)
@pytest.mark.slow
def test_equal_settings_are_all_tied_at_about_the_stated_rate(means, spreads):
    chance, right, runs = random.Random(0), 0, 1000
    for _ in range(runs):
        samples = [
            [chance.gauss(*both) for _ in range(5)] for both in zip(means, spreads, strict=True)
        ]
        right += len(tied(*sorted(samples, key=sum))) == means.count(0) - 1
    assert 0.93 <= right / runs <= 0.98


def test_difference_that_convinces_between_two_does_not_among_many():
    leader = [0.0, 1, 2, 3, 4]
    rival = [score + 2.6 for score in leader]
    assert tied(leader, rival) == []
    assert tied(leader, rival, leader, leader) == [0, 1, 2]
    hopeless = [score + 100 for score in leader]
    assert tied(leader, rival, hopeless, hopeless) == []


def test_scores_that_never_vary_too_few_scores_and_huge_ones():
    assert mean_interval([0.1] * 3) == (0.1, 0.1)
    assert tied([0.1] * 3, [0.1] * 3, [0.2] * 3, [0.5, 0.51, 0.52]) == [0]
    assert mean_interval([1.0]) is None
    assert tied([1.0], [9.0]) == [0]
    assert tied([1.0, 2.0], [1e200, 1e300]) == [0]
    assert mean_interval([1e308, -1e308]) is None


@pytest.mark.usefixtures("no_flushing")
@pytest.mark.slow
def test_confirmed_winner_is_truly_better_than_the_leaderboards(tmp_path):
    outcomes = list(confirmed_searches(tmp_path / "s", "bowl", searches=120, trials=8))
    gains = [outcome.before - outcome.after for outcome in outcomes]
    assert statistics.mean(gains) > 2 * stats.sem(gains)
    assert sum(outcome.best_are_tied for outcome in outcomes) >= 0.95 * len(outcomes)
