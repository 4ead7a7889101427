"""Every epoch here takes a second."""

from support.simulation import make_spec

from tuneyard.decisions.records import Committed, Issued, Shortlist, Started
from tuneyard.decisions.state import SearchState
from tuneyard.report.progress import time_left


def ran(trial, epochs, ending=None, repeat=None):
    rows = [{"epoch": epoch, "val_loss": 1 / epoch} for epoch in range(1, epochs + 1)]
    about = {"trial": trial, "repeat": repeat}
    return [
        Issued(**about, config={}, seed=0, at=0),
        Committed(**about, rows=rows, seconds=epochs, ending=ending, at=epochs),
    ]


def state(*records, **fields):
    return SearchState(make_spec(**{"stop": 81} | fields), [Started(at=0), *records])


PRUNED = [*ran(0, 1, "pruned"), *ran(1, 1, "pruned"), *ran(2, 3, "pruned")]


def test_last_trial_needs_the_epochs_to_its_next_rung_and_gains_nothing_from_idle_workers():
    last = state(*PRUNED, *ran(3, 27), trials=4)
    assert time_left(last, 0, concurrency=8, reached={}) == 81 - 27
    assert time_left(last, 0, concurrency=8, reached={3: 60.5}) == 81 - 60.5


def test_patience_and_the_budget_bring_the_end_nearer():
    assert time_left(state(*PRUNED, *ran(3, 27), trials=4, patience=5), 0, 1, {}) == 5
    assert time_left(state(*PRUNED, *ran(3, 27), trials=4, time_budget=40), 30, 1, {}) == 10


def test_trials_to_come_share_the_workers():
    assert time_left(state(*ran(0, 81, "stop"), schedule="random", trials=9), 0, 2, {}) == 4 * 81


def test_confirmation_counts_its_repeats_and_has_no_budget():
    begun = Started(at=0, shortlist=Shortlist(top=2, seeds=2, trials=[0, 1]))
    confirming = state(*PRUNED, begun, *ran(0, 10, repeat=1), time_budget=1)
    assert time_left(confirming, 5, 1, {}) == 4 * 81 - 10
