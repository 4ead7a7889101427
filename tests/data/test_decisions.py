"""Calibration, the positive class and weighted scores, against known truths and scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from tuneyard.core.flags import SourceFlags
from tuneyard.data.decisions import Tuning
from tuneyard.data.labels import positive_class
from tuneyard.data.metrics import class_scores, log_softmax, number_scores
from tuneyard.data.targets import ClassTarget
from tuneyard.errors import InputError


def tuned_on(how, logits, *truth_and_weights):
    target = ClassTarget(names=["y"], labels=[*range(logits.shape[1])])
    return target.tuned(how, logits, *truth_and_weights)


def drawn(shares, rows=20_000):
    """True logits, the classes that they give, and the log of the classes' shares."""
    random = np.random.default_rng(0)
    logits = np.log(shares) + random.normal(size=(rows, len(shares)))
    truth = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, truth, np.log(np.bincount(truth) / rows)


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.7, 0.2, 0.1]])
@pytest.mark.parametrize(("scale", "balanced"), [(0.4, False), (3, False), (1, True), (2, True)])
def test_calibration_finds_the_true_probabilities_and_weights_move_only_the_decision(
    shares, scale, balanced
):
    logits, truth, prior = drawn(shares)
    given = scale * (logits - prior * balanced)
    tuned = tuned_on(Tuning(prior, balanced, False, "val_loss"), given, truth)
    assert np.abs(tuned.natural(given) - np.exp(log_softmax(logits))).mean() < 0.005
    assert (tuned.decide(given) == (logits - prior * balanced).argmax(axis=1)).mean() > 0.98


def test_calibration_counts_a_weight_as_so_many_rows():
    logits, truth, prior = drawn([0.5, 0.5], 5000)
    how, weights = Tuning(prior + [0, 1], False, True, "val_f1"), 1 + 2 * truth
    weighed = tuned_on(how, logits, truth, weights)
    repeated = tuned_on(how, logits.repeat(weights, axis=0), truth.repeat(weights))
    np.testing.assert_allclose(weighed.calibrated(logits), repeated.calibrated(logits), atol=0.02)
    assert weighed.threshold == pytest.approx(repeated.threshold, abs=0.01)


def test_calibration_never_turns_a_ranking_round_and_bears_huge_logits():
    logits, truth, prior = drawn([0.5, 0.5], 500)
    for given in (-logits, 1e9 * logits, 0 * logits):
        tuned = tuned_on(Tuning(prior, False, False, "val_loss"), given, truth)
        assert tuned.scale > 0 and np.isfinite(tuned.natural(given)).all()


@pytest.mark.parametrize(
    ("labels", "commoner", "asked", "positive"),
    [
        (["fraud", "ok"], 1, None, "fraud"),
        (["fine", "fraud"], 0, None, "fraud"),
        (["No", "Yes"], 1, None, "Yes"),
        (["ja", "nein"], 0, None, "ja"),
        (["negative", "positive"], 1, None, "positive"),
        ([-1, 1], 1, None, 1),
        ([1, 2], 0, None, 2),
        ([False, True], 0, "no", False),
        (["fraud", "ok"], 1, "OK", "ok"),
    ],
)
def test_the_positive_class_follows_from_meaning(labels, commoner, asked, positive):
    classes = np.array([0, 1, commoner])
    assert labels[positive_class(labels, classes, SourceFlags(positive=asked))] == positive


def test_a_positive_class_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match='cannot be "fraod". Choose fraud or ok'):
        positive_class(["fraud", "ok"], np.array([0, 1]), SourceFlags(positive="fraod"))


def test_weighted_scores_equal_scikit_learns():
    logits, truth, _ = drawn([0.2, 0.8], 300)
    given, weights = np.exp(log_softmax(logits)).round(1), np.linspace(0.1, 5, 300)
    guess, each = given.argmax(axis=1), {"sample_weight": weights}
    assert class_scores(truth, given, given.argmax(axis=1), 0, weights) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, guess, **each),
            "f1": metrics.f1_score(truth, guess, average="macro", **each),
            "auc": metrics.roc_auc_score(truth == 0, given[:, 0], **each),
            "average_precision": metrics.average_precision_score(truth == 0, given[:, 0], **each),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, guess, **each),
        }
    )
    true, predicted = logits[:, 0], logits.mean(axis=1)
    assert number_scores(true, predicted, ["y"], weights) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(true, predicted, **each),
            "mae": metrics.mean_absolute_error(true, predicted, **each),
            "r2": metrics.r2_score(true, predicted, **each),
        }
    )
