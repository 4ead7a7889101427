"""What `--split auto` makes of tables that leak, and of those that only look as if they did."""

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import FoundSplit


@pytest.fixture
def random():
    return np.random.default_rng(0)


def numbers(random, rows):
    return pd.DataFrame(random.normal(size=(rows, 4)).round(4)).add_prefix("x")


def visits(random):
    """Near copies of each of 80 patients, whose labels are random."""
    rows = numbers(random, 80).assign(who=range(500, 580), y=random.choice(["a", "b"], 80))
    rows = rows.loc[rows.index.repeat(5)].sample(frac=1, random_state=0)
    rows.iloc[:, :4] += random.normal(size=(400, 4)) * 0.02
    return rows


def found(prepared):
    return FoundSplit(**prepared.settled["found_split"])


def shared_units(data):
    return np.intersect1d(data.train.array("units"), data.test.array("units"))


def test_a_dropped_entity_stays_on_one_side_and_both_scores_are_said(prepare, random):
    prepared, data, _ = prepare(visits(random), target="y", drop="who")
    assert found(prepared).rule == "group:who" and not len(shared_units(data))
    assert len(set(data.test.array("units"))) == 8
    assert "accuracy 1.00 under it, and 0." in prepared.warnings[0]


def test_an_entity_that_is_a_feature_leaves_the_split_and_gets_one_of_its_own(prepare, random):
    rows = visits(random).rename(columns={"who": "shop_id"})
    (prepared, data, folder), (_, plain, _) = (
        prepare(rows, target="y", split=split) for split in ("auto", "random")
    )
    assert found(prepared).entity == "shop_id" and data.encoder == plain.encoder
    new = type(data).read(folder / "new_entities")
    assert (len(new.train), len(new.test)) == (320, 80) and not len(shared_units(new))


@pytest.mark.parametrize("column", ["when", "timestamp", "step"])
def test_a_drifting_table_is_split_by_time(prepare, random, column):
    rows = numbers(random, 400).assign(y=random.normal(size=400).cumsum())
    times = {"when": pd.date_range("2020", periods=400), "timestamp": 1.7e9 + np.arange(400) * 60}
    rows[column] = times.get(column, np.arange(400) / 2)
    prepared, data, _ = prepare(rows if column == "step" else rows.sample(frac=1), target="y")
    assert found(prepared).rule == f"time:{column}" and prepared.wants_refit
    assert sorted(data.test.array("values").ravel()) == pytest.approx(sorted(rows.y[-40:]))


def test_a_date_is_found_after_many_categories(prepare, random):
    rows = pd.DataFrame(random.integers(30, size=(400, 60))).map("k{}".format).add_prefix("c")
    rows = rows.assign(when=pd.date_range("2020", periods=400), y=random.normal(size=400).cumsum())
    assert found(prepare(rows, target="y")[0]).rule == "time:when"


def test_a_date_in_parts_is_one_time(prepare, random):
    days = pd.date_range("2020", periods=800)
    rows = numbers(random, 800).assign(year=days.year, month=days.month, day=days.day)
    rows["y"] = random.normal(size=800).cumsum()
    data = prepare(rows.sample(frac=1, random_state=0), target="y")[1]
    assert sorted(data.test.array("values").ravel()) == pytest.approx(sorted(rows.y[-80:]))


def test_a_date_that_follows_from_the_class_is_named_but_does_not_split(prepare, random):
    left = random.random(600) < 0.4
    seen = pd.Timestamp("2024") + pd.to_timedelta(random.integers(99, size=600) - 70 * left, "D")
    rows = numbers(random, 600).assign(y=left, seen=seen)
    prepared = prepare(rows, target="y", drop="seen")[0]
    assert found(prepared).rule == "random" and "--split time:seen" in prepared.warnings[0]


@pytest.mark.parametrize(("name", "rule"), [("patient", "group:patient"), ("kind", "random")])
def test_a_column_of_few_values_splits_only_if_it_is_named_as_an_entity(
    prepare, random, name, rule
):
    rows = numbers(random, 14).assign(**{name: range(14)}, y=np.resize(["a", "b"], 14))
    rows = rows.loc[rows.index.repeat(20)]
    rows.iloc[:, :4] += random.normal(size=(280, 4)) * 0.02
    seen = found(prepare(rows, target="y", drop=name)[0])
    assert (seen.rule, seen.entity) == (rule, None if name == "patient" else name)


def test_an_oversampled_class_stays_on_one_side(prepare, random):
    rows = numbers(random, 1025).assign(y=np.arange(1025) < 25)
    prepared, data, _ = prepare(rows.loc[rows.index.repeat(1 + 39 * rows.y)], target="y")
    assert found(prepared).copies == 975 and not len(shared_units(data))


@pytest.mark.slow
def test_a_large_table_is_probed_on_whole_entities(prepare, random):
    rows = numbers(random, 20_000).assign(case=range(20_000), y=random.normal(size=20_000))
    rows = pd.concat([rows, rows.assign(x0=rows.x0 + 0.001)]).sample(frac=1, random_state=0)
    assert found(prepare(rows, target="y", drop="case")[0]).rule == "group:case"


@pytest.mark.parametrize("times", [[2] * 200, [1] * 190 + [3] * 10])
def test_copies_stay_on_one_side_whatever_their_ids(prepare, random, times):
    rows = numbers(random, 200).assign(y=random.choice(["a", "b"], 200))
    rows = rows.loc[rows.index.repeat(times)].assign(id=lambda rows: range(len(rows)))
    prepared, data, _ = prepare(rows, target="y")
    first = [
        set(part.numbers("standard")[:, 0]) for part in (data.train, data.val["val"], data.test)
    ]
    assert sum(map(len, first)) == 200 and not prepared.warnings
    assert len(data.test) == len(rows) // 10 and found(prepared).copies == len(rows) - 200


def harmless(random, name):
    rows = numbers(random, 600)
    rows["y"] = rows.x0 + 0.3 * random.normal(size=600)
    if name == "alike by chance":
        return (rows > 0).astype(int), {}
    if name == "a catalogue":
        rows = numbers(random, 60).loc[random.integers(60, size=600)]
        return rows.assign(y=random.choice(["a", "b"], 600)), {}
    if name == "dates that say nothing":
        return rows.assign(day=pd.date_range("2020", periods=600)), {}
    if name == "a birth date":
        return rows.assign(birth_date=pd.Timestamp("1980") + pd.to_timedelta(rows.y * 3e3, "D")), {}
    if name == "sorted by the target":
        return rows.sort_values("y").assign(id=range(600)), {}
    if name == "bands of the target":
        return rows.assign(band=pd.qcut(rows.y, 12, labels=False)), {"drop": "band"}
    if name == "a measurement":
        return rows.assign(level=(3 * rows.y + random.normal(size=600) / 3).round()), {
            "drop": "level"
        }
    if name == "the classes' codes":
        codes = pd.qcut(rows.y, 12, labels=False)
        return rows.assign(code=codes, y=[f"c{code}" for code in codes]), {"drop": "code"}
    return rows.assign(user=random.integers(100, size=600)), {"drop": "user"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("alike by chance", "a catalogue", "dates that say nothing", "a birth date"),
        *("sorted by the target", "bands of the target", "the classes' codes", "like users"),
        "a measurement",
    ],
)
def test_where_nothing_leaks_the_rows_split_at_random(prepare, random, name):
    rows, flags = harmless(random, name)
    (prepared, data, _), (_, plain, _) = (
        prepare(rows, target="y", split=split, **flags) for split in ("auto", "random")
    )
    assert found(prepared) == FoundSplit() and "repeat a training row" not in str(prepared.warnings)
    np.testing.assert_array_equal(data.test.numbers("standard"), plain.test.numbers("standard"))


def test_a_resume_splits_as_the_search_did_without_probing_again(prepare, random):
    kept = FoundSplit(rule="time:x1")
    prepared, *_ = prepare(visits(random), target="y", drop="who", found_split=kept)
    assert 'by time in "x1"' in prepared.summary[0]
