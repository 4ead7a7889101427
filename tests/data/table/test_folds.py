"""Folds, shares, weights and thresholds, as they are prepared."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import SourceFlags
from tuneyard.data.metrics import best_threshold, calibration
from tuneyard.data.reading import Table
from tuneyard.data.splits import Rule, fold_splits, split_table
from tuneyard.data.table.folds import Folds
from tuneyard.errors import InputError

DAYS = np.arange(1000) * 7 % 50
TABLE = Table(pd.DataFrame({"day": DAYS}), "t.csv")


def folds(rule, classes=None):
    flags = SourceFlags(split=rule)
    split = split_table(TABLE, flags, rule := Rule.given(TABLE, flags), 0, classes)
    return split.test, fold_splits(rule, 0, classes, split, 4)


@pytest.mark.parametrize("rule", ["random", "group:day"])
def test_each_row_outside_the_test_rows_validates_once_and_trains_otherwise(rule):
    test, splits = folds(rule)
    assert sorted(np.concatenate([test, *(one.val for one in splits)])) == list(range(1000))
    for one in splits:
        assert sorted([*one.train, *one.val, *test]) == list(range(1000))
        assert bool(set(DAYS[one.train]) & set(DAYS[one.val])) == (rule == "random")


def test_folds_by_time_validate_on_what_follows_their_training_rows():
    test, splits = folds("time:day")
    assert all(DAYS[one.train].max() < DAYS[one.val].min() for one in splits)
    assert DAYS[splits[-1].val].max() < DAYS[test].min()


def test_folds_share_out_a_rare_class():
    classes = (np.arange(1000) % 50 == 0).astype(int)
    counts = [classes[one.val].sum() for one in folds("random", classes)[1]]
    assert max(counts) - min(counts) <= 1


def test_each_fold_has_an_encoder_of_its_own_training_rows(prepare, sales):
    splits = Folds(WorkerContext(prepare(sales, target="won", features="size", cv=3)[2])).splits
    assert len({one.encoder.model_dump_json() for one in splits}) == 3
    for one in splits:
        assert one.train.numbers("standard").mean() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("shares", "rows"),
    [({"val_size": 0.25, "test_size": 0.2}, [220, 100, 80]), ({"test_size": 0}, [360, 40, 0])],
)
def test_shares_set_the_rows_held_out(prepare, sales, shares, rows):
    assert list(prepare(sales, target="revenue", **shares)[0].rows.values()) == rows


def test_balanced_classes_weigh_the_same_with_the_rows_own_weights_too(prepare, sales):
    sales = sales.assign(won=sales["size"] > 60, weight=np.arange(400) % 3)
    prepared, data, _ = prepare(
        sales, target="won", class_weight="balanced", sample_weight="weight"
    )
    assert np.bincount(data.train.targets, data.weights()) == pytest.approx([106, 106], rel=1e-5)
    assert sum(prepared.rows.values()) == 266 and "133 more: dropped, weight 0" in str(prepared)
    assert "weight" not in data.encoder.features and prepared.metric == "val_balanced_accuracy"


@pytest.mark.parametrize(
    ("cell", "flags", "message"),
    [
        (("won", "Maybe"), {"cv": 3}, '"Maybe" has 1 rows .* too few for 3 folds'),
        (("size", -1), {"sample_weight": "size"}, 'line 9: the weight in "size" is negative'),
        (("size", np.nan), {"sample_weight": "size"}, 'line 9: the weight in "size" is missing'),
        (("size", 1), {"sample_weight": "region"}, "needs numbers"),
        (("won", "Maybe"), {"threshold": "best"}, 'needs two classes, and "won" has 3'),
        (("size", 1), {"threshold": 1.5}, "above 0 and below 1"),
        (("size", 1), {"target": "revenue", "class_weight": "balanced"}, "is a number"),
        (("size", 1), {"cv": 3, "val_size": 0.2}, "takes no --val_size"),
        (("size", 1), {"val_size": 0.6, "test_size": 0.4}, "no rows to train on"),
    ],
)
def test_what_cannot_work_is_refused_before_training(prepare, sales, cell, flags, message):
    sales.loc[7, cell[0]] = cell[1]
    with pytest.raises(InputError, match=message):
        prepare(sales, **{"target": "won"} | flags)


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("loss", lambda truth, said: metrics.f1_score(truth, said, average="macro")),
    ],
)
def test_no_threshold_beats_the_best_one(name, score):
    random = np.random.default_rng(0)
    chance = random.beta(1, 3, 200).round(2)
    truth = random.random(200) < chance
    highest = max(score(truth, chance > cut) for cut in np.unique(chance)[:-1])
    assert score(truth, chance > best_threshold(truth, chance, name)) == pytest.approx(highest)


def test_calibration_gives_each_bin_its_mean_probability_share_and_rows():
    found = calibration(np.array([0, 1, 1, 1]) == 1, np.array([0.12, 0.18, 0.9, 1.0]))
    assert found == [[0.15, 0.5, 2], [0.95, 1.0, 2]]
