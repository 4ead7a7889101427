"""What samplers learn from trials that were pruned or are still running."""

import numpy as np
import pytest
from support.simulation import make_spec

from tuneyard.core.domains import Range
from tuneyard.decisions.records import Committed, Issued
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.standings import standings
from tuneyard.decisions.state import SearchState


def add(state, losses, ending, x=0.5):
    number = len(state.trials)
    rows = [{"epoch": epoch, "val_loss": loss} for epoch, loss in enumerate(losses, 1)]
    state.apply(Issued(trial=number, config={"x": x}, seed=0))
    state.apply(Committed(trial=number, rows=rows, ending=ending))


def costs(*trials):
    state = SearchState(make_spec())
    for losses, ending in trials:
        add(state, losses, ending)
    return [cost for _, cost in standings(state.objective, [*state.trials.values()], 0)]


def test_unfinished_trials_gain_what_longer_ones_gained_after_their_epoch():
    found = costs(([5, 3, 2], "stop"), ([6, 5], "pruned"), ([8], None), ([9, None], "diverged"))
    assert found == [2, 4, 5.5, np.inf]


def test_trials_that_ended_sooner_do_not_shrink_a_forecast():
    assert costs(([5, 4, 1], "stop"), *[([7], "patience")] * 11, ([6, 6], "pruned"))[-1] == 3


def test_no_forecast_beats_the_best_score():
    assert costs(([50, 0.3], "stop"), ([2], None)) == [0.3, 0.3]


@pytest.mark.parametrize("sampler", ["tpe", "bayes"])
def test_samplers_follow_the_good_trials_while_those_still_run(sampler):
    state = SearchState(make_spec(sampler=sampler, params={"x": Range(low=0, high=1)}))
    for x in np.linspace(0, 1, 30).tolist():
        loss = abs(x - 0.8) + 1
        add(state, *(([loss, loss - 0.5], None) if loss < 1.12 else ([loss], "pruned")), x)
    drawn = [sampler_of(state).propose(number)["x"] for number in range(30, 40)]
    assert np.median(abs(np.array(drawn) - 0.8)) < 0.08
