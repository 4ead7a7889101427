import json

import numpy as np
import pytest
from sklearn import metrics

from tuneyard.data.metrics import class_scores, confusion, merge_sets, number_scores, residuals
from tuneyard.data.targets import Answers, ClassTarget


@pytest.mark.parametrize("n_classes", [2, 3, 40])
def test_class_scores_equal_scikit_learns(n_classes):
    random = np.random.default_rng(n_classes)
    truth = random.integers(min(n_classes, 30), size=60)
    probabilities = random.dirichlet(np.ones(n_classes), size=60).round(1)  # With ties.
    predicted = probabilities.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "f1": metrics.f1_score(truth, predicted, average="macro"),
    }
    if n_classes == 2:
        expected["auc"] = metrics.roc_auc_score(truth, probabilities[:, 1])
        expected["average_precision"] = metrics.average_precision_score(truth, probabilities[:, 1])
    expected["balanced_accuracy"] = metrics.balanced_accuracy_score(truth, probabilities.argmax(1))
    assert class_scores(truth, probabilities, predicted, 1, None) == pytest.approx(expected)


def test_number_scores_equal_scikit_learns_for_each_target_and_their_mean():
    truth, predicted = np.random.default_rng(0).normal(size=(2, 50, 3))
    truth[:, 2] = 4
    scores = number_scores(truth, predicted, ["a", "b", "constant"])
    for name, score in [
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ]:
        assert scores[name] == pytest.approx(score(truth, predicted))
        assert scores[f"{name}/b"] == pytest.approx(score(truth[:, 1], predicted[:, 1]))


def test_nan_outputs_give_nan_scores_under_the_usual_names():
    answers, outputs = Answers({"targets": np.array([0, 1])}.get), [[np.nan, 0.5], [0.1, 0.9]]
    classes = ClassTarget(names=["y"], labels=[0, 1]).scores(answers, np.array(outputs))
    numbers = number_scores(np.array([1.0, 2.0]), np.array([np.nan, 2.0]), ["y"])
    assert [*classes, *numbers] == [
        "loss",
        "accuracy",
        "f1",
        "auc",
        "average_precision",
        "balanced_accuracy",
        "rmse",
        "mae",
        "r2",
    ]
    assert np.isnan([*classes.values(), *numbers.values()]).all()


def test_several_sets_get_their_own_names_and_a_plain_mean():
    assert merge_sets({"val": {"f1": 0.5}}) == {"val_f1": 0.5}
    merged = merge_sets({"en": {"f1": 1.0}, "de": {"f1": 0.5}})
    assert merged == {"val_f1": 0.75, "val_f1/en": 1.0, "val_f1/de": 0.5}


def test_few_classes_give_the_whole_confusion_matrix():
    rng = np.random.default_rng(0)
    truth, logits = rng.integers(0, 4, 300), rng.normal(size=(300, 5))
    fit = confusion(truth, logits.argmax(axis=1), [3, 4, 5, 6, 7])
    assert fit["counts"] == metrics.confusion_matrix(truth, logits.argmax(axis=1)).tolist()
    assert fit["labels"] == ["3", "4", "5", "6", "7"]
    assert fit["wrong"] == (logits.argmax(axis=1) != truth).sum()


def test_of_many_classes_the_most_confused_are_kept_and_no_row_is_lost():
    truth = np.arange(6000) % 300
    predicted = np.where(truth == 250, 17, truth)
    predicted[0] = 299
    fit = confusion(truth, predicted, [f"{n}" + "x" * n for n in range(300)])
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
