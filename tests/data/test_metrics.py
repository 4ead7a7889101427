import numpy as np
import pytest
from sklearn import metrics

from tuneyard.data.metrics import class_scores, merge_sets, number_scores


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
    assert class_scores(truth, probabilities) == pytest.approx(expected)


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
    classes = class_scores(np.array([0, 1]), np.array([[np.nan, 0.5], [0.1, 0.9]]))
    numbers = number_scores(np.array([1.0, 2.0]), np.array([np.nan, 2.0]), ["y"])
    assert [*classes, *numbers] == ["accuracy", "f1", "auc", "rmse", "mae", "r2"]
    assert np.isnan([*classes.values(), *numbers.values()]).all()


def test_several_sets_get_their_own_names_and_a_plain_mean():
    assert merge_sets({"val": {"f1": 0.5}}) == {"val_f1": 0.5}
    merged = merge_sets({"en": {"f1": 1.0}, "de": {"f1": 0.5}})
    assert merged == {"val_f1": 0.75, "val_f1/en": 1.0, "val_f1/de": 0.5}
