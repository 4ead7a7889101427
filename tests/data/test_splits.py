import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import SourceFlags
from tuneyard.data.reading import Table
from tuneyard.data.splits import Rule, split_table
from tuneyard.errors import InputError

DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(1000) * 7 % 50, "D")
TABLE = Table(pd.DataFrame({"day": DAYS.strftime("%d/%m/%Y"), "one": "x"}), "t.csv")


def parts(seed=0, classes=None, **flags):
    given = SourceFlags(**flags)
    split = split_table(TABLE, given, Rule.given(TABLE, given), seed, classes)
    return [split.train, split.val, split.test]


@pytest.mark.parametrize("split", ["random", "group:day", "time:day"])
@pytest.mark.parametrize(
    ("files", "sizes"),
    [({}, [800, 100, 100]), ({"test": "t"}, [900, 100, 0]), ({"val": {"v": "v"}}, [1000, 0, 0])],
)
def test_every_row_is_in_one_part_of_the_documented_size(split, files, sizes):
    found = parts(split=split, **files)
    assert list(map(len, found)) == sizes
    assert sorted(np.concatenate(found)) == list(range(1000))


def test_the_seed_alone_decides_the_split():
    assert parts(seed=1)[1].tolist() == parts(seed=1)[1].tolist() != parts(seed=2)[1].tolist()


def test_classes_keep_their_shares_and_rare_ones_train():
    classes = np.array([0] * 880 + [1] * 100 + list(range(2, 22)))
    train, val, test = parts(classes=classes)
    assert set(classes[train]) == set(classes)
    assert {(classes[val] == 1).sum(), (classes[test] == 1).sum()} <= {9, 10, 11}


def test_no_group_is_in_two_parts():
    assert sum(DAYS[part].nunique() for part in parts(split="group:DAY")) == 50


def test_the_latest_rows_test():
    train, val, test = (DAYS[part] for part in parts(split="time:day"))
    assert train.max() < val.min() and val.max() < test.min()


def test_dataset_size_samples_from_the_whole_file():
    rows = np.concatenate(parts(dataset_size=100))
    assert len(set(rows)) == 100 and rows.max() > 900


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"split": "group"}, "must be auto, random, group:COL or time:COL"),
        ({"split": "group:dya"}, 'Did you mean "day"'),
        ({"split": "group:one"}, "needs 3 different values"),
        ({"split": "time:one"}, 't.csv row 1: "x" in "one" is not a number'),
        ({"dataset_size": 2}, "too few to split"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(flags, message):
    with pytest.raises(InputError, match=message):
        parts(**flags)
