import json

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from tuneyard.data.metrics import confusion, residuals


def test_few_classes_give_the_whole_confusion_matrix():
    rng = np.random.default_rng(0)
    truth, logits = rng.integers(0, 4, 300), rng.normal(size=(300, 5))
    fit = confusion(truth, logits, [3, 4, 5, 6, 7])
    assert fit["counts"] == confusion_matrix(truth, logits.argmax(axis=1)).tolist()
    assert fit["labels"] == ["3", "4", "5", "6", "7"]
    assert fit["wrong"] == (logits.argmax(axis=1) != truth).sum()


def test_of_many_classes_the_most_confused_are_kept_and_no_row_is_lost():
    truth = np.arange(6000) % 300
    predicted = np.where(truth == 250, 17, truth)
    predicted[0] = 299
    fit = confusion(truth, np.eye(300)[predicted], [f"{n}" + "x" * n for n in range(300)])
    assert [label.rstrip("x") for label in fit["labels"][:4]] == ["250", "17", "0", "299"]
    assert fit["counts"][0][:2] == [0, 20] and np.sum(fit["counts"]) == 6000
    assert [count for *_, count in fit["mistakes"]] == [20, 1]
    assert len(json.dumps(fit)) < 4000


def test_residuals_are_true_less_predicted_and_bounded():
    predicted = np.random.default_rng(0).normal(size=(20_000, 9))
    fit = residuals(3 * predicted, predicted, list("abcdefghi"))
    assert (fit["rows"], fit["all_targets"], len(fit["targets"])) == (20_000, 9, 6)
    for target in fit["targets"]:
        assert target["residual"] == pytest.approx(2 * np.array(target["predicted"]), rel=1e-3)
    assert len(json.dumps(fit)) < 70_000


def test_diverged_outputs_have_no_summary():
    outputs = np.array([[0, np.nan]])
    assert confusion(np.array([0]), outputs, ["a", "b"]) is None
    assert residuals(np.zeros((1, 2)), outputs, ["a", "b"]) is None
