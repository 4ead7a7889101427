"""Derived columns: what they hold, and which rows' targets they may know."""

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.derivations import DERIVATIONS
from tuneyard.data.table.derived import Derived
from tuneyard.data.table.folds import Folds
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.table.rows import Rows, TableData

N = 900


def table():
    random = np.random.default_rng(0)
    words = np.array([f"w{n}x" for n in range(80)])
    rows = pd.DataFrame(
        {
            "day": np.arange(N) // 10,
            "patient": [f"p{n % 90}" for n in range(N)],
            "shop": [f"s{n}" for n in random.integers(30, size=N)],
            "hour": random.integers(4, size=N),
            "a": random.uniform(1, 9, N),
            "b": random.uniform(1, 9, N),
            "note": [" ".join(random.choice(words, 6)) for _ in range(N)],
        }
    )
    pair = random.normal(size=(30, 4))[rows["shop"].str[1:].astype(int), rows["hour"]]
    return rows.assign(y=pair + np.log(rows["a"] / rows["b"]) + random.normal(0, 0.1, N))


def first_fold(tmp_path, rows=None, **flags):
    (table() if rows is None else rows).to_csv("rows.csv", index=False)
    flags = {"data": "rows.csv", "target": "y", "cv": 3, "split": "random"} | flags
    prepare_table(TableFlags(**flags), 0, tmp_path, auto=True)
    return Folds(WorkerContext(tmp_path)).splits[0]


def with_targets(rows, change):
    return Rows(lambda name: change(rows.targets) if name == "targets" else rows.array(name))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DERIVATIONS)
def test_held_out_targets_reach_no_column(kind, tmp_path):
    data = first_fold(tmp_path)
    val, test = with_targets(data.val["val"], np.negative), with_targets(data.test, np.negative)
    other = TableData("other", data.encoder, data.train, {"val": val}, test, data.about)
    ours, theirs = (Derived.of(one, kind, tmp_path) for one in (data, other))
    for before, after in [(data.train, data.train), (data.val["val"], val), (data.test, test)]:
        assert np.nanstd(ours.columns(before)) > 0
        np.testing.assert_array_equal(ours.columns(before), theirs.columns(after))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "means"])
@pytest.mark.parametrize("split", ["random", "group:patient", "time:day"])
def test_training_row_learns_nothing_from_itself_its_group_or_later_rows(kind, split, tmp_path):
    data = first_fold(tmp_path, split=split)
    units = data.train.array("units")
    unit = np.sort(units)[len(units) // 2]
    changed = units >= unit if split == "time:day" else units == unit
    train = with_targets(data.train, lambda targets: targets + 50 * changed[:, None].astype("f4"))
    other = TableData("other", data.encoder, train, {}, None, data.about)
    before, after = (Derived.of(one, kind, tmp_path).columns(one.train) for one in (data, other))
    np.testing.assert_array_equal(before[units == unit], after[units == unit])
    assert not np.allclose(before, after, atol=0.01)


def test_means_are_those_of_pandas_drawn_to_the_overall_mean(tmp_path):
    data = first_fold(tmp_path, features=["shop"])
    train = pd.Series(data.train.targets[:, 0] - data.train.targets.mean())
    shops = train.groupby(data.train.numbers("native")[:, 0]).agg(["count", "sum"])
    expected = shops.loc[data.test.numbers("native")[:, 0]]
    share, mean = Derived.of(data, "means", tmp_path).columns(data.test).T
    np.testing.assert_allclose(share, expected["count"] / len(train), rtol=1e-5)
    np.testing.assert_allclose(mean, expected["sum"] / (expected["count"] + 4), atol=1e-5)


def test_the_pair_and_the_ratio_behind_the_target_come_first(tmp_path):
    data = first_fold(tmp_path)
    names = [data.encoder.inputs[at].name for at in data.encoder.owners("native")]
    for kind in ("pairs", "arithmetic"):
        Derived.of(data, kind, tmp_path).export(tmp_path / "out")
    pair = np.load(tmp_path / "out/fold0-pairs.npz")["columns"][0]
    _, *ratio = np.load(tmp_path / "out/fold0-arithmetic.npz")["formulas"][0]
    assert {names[at] for at in pair} == {"shop", "hour"}
    assert {names[at] for at in ratio} == {"a", "b"}


def test_second_worker_takes_the_columns_that_the_first_has_fitted(tmp_path, monkeypatch):
    data = first_fold(tmp_path)
    first = Derived.of(data, "linear", tmp_path).columns(data.train)
    monkeypatch.delattr(Derived, "_fit")
    again = Folds(WorkerContext(tmp_path)).splits[0]
    np.testing.assert_array_equal(Derived.of(again, "linear", tmp_path).columns(again.train), first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "kinds"),
    [
        ([f"the parcel number {n} came late" for n in range(N)], ["text"]),
        ([f"这个包裹来得太晚了{n}" for n in range(N)], ["text"]),
        ([f"oil on canvas {n % 50}" for n in range(N)], ["category", "text"]),
        ([f"New York {n % 5}" for n in range(N)], ["category"]),
        ([f"Invoice {n}" for n in range(N)], []),
        ([f"{n:08x}-41d4-a716-{n:04x}" for n in range(N)], []),
    ],
)
def test_prose_is_text_and_an_id_is_left_out(cells, kinds, tmp_path):
    data = first_fold(tmp_path, table().assign(note=cells))
    assert [one.kind for one in data.encoder.inputs if one.name == "note"] == kinds
