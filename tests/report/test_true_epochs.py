"""What is said and drawn of a search whose epochs each have four evaluations."""

from support.journals import review_of

from tuneyard.engine.worker import Heartbeat
from tuneyard.report.advice import advise
from tuneyard.report.curves import learning_curves, time_spent
from tuneyard.report.progress import _activity, time_left
from tuneyard.report.verdict import facts

QUARTERS = {"eval_every": 25, "rows": {"train_rows": 100}, "stop": 2, "grace_period": 0.25}
WHOLE = ({"x": 0.5, "width": [2]}, [8, 7, 6, 5, 4, 3, 2, 1])
PRUNED = ({"x": 0.4, "width": [1]}, [9], "pruned")


def test_the_report_counts_and_draws_true_epochs():
    review = review_of([WHOLE, PRUNED], trials=2, **QUARTERS)
    shown = {tuple(vars(fact).values()) for fact in facts(review)}
    assert ("epochs", "2.25", "instead of up to 4") in shown
    assert ("val_loss", "1.000", "trial 0, epoch 2") in shown
    assert "2.25 epochs ran. Pruning 1 trial saved 1.75 epochs, 44%" in time_spent(review).note
    *_, curve, peak = learning_curves(review).figure["data"]
    assert curve["x"] == [at / 4 for at in range(1, 9)] and peak["x"] == [2]


def test_a_winner_is_still_improving_only_if_it_was_best_near_the_end():
    def said(scores):
        review = review_of([(WHOLE[0], scores)], trials=1, **QUARTERS)
        return " ".join(advice.text for advice in advise(review))

    assert "was 2 of 2, and val_loss improved by 1.000 in the last 0.25 epochs" in said(WHOLE[1])
    assert "Its best epoch" not in said([8, 7, 6, 1, 2, 3, 4, 5])


def test_progress_tells_the_stretch_and_forecasts_the_evaluations_to_come():
    running = (WHOLE[0], [8, 7, 6], None)
    state = review_of([running], ended=False, schedule="random", trials=2, **QUARTERS).state
    line = _activity(state, state.trials[0], Heartbeat(epoch=4, batch=1, batches=5))
    assert line == "trial 0: epoch 0.75 to 1 of at most 2, batch 1/5"
    assert time_left(state, 0, 1, {}) == 5 + 8
