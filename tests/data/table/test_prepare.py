import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.family import WorkerContext
from tuneyard.data.metrics import merge_sets
from tuneyard.data.reading import content_hash
from tuneyard.data.reading.source import SAMPLES
from tuneyard.data.table.baselines import baselines
from tuneyard.data.table.folds import Folds
from tuneyard.errors import InputError


def test_each_column_gets_a_role_or_a_reason(prepare, sales):
    sales = sales.assign(
        order_id=np.arange(400)[::-1] * 7,
        token=[f"t{n}" for n in range(400)],
        remark=[f"the customer said thing {n}" for n in range(400)],
        year=2023,
        blank=None,
    )
    prepared, data, _ = prepare(sales, target="WON", drop="revenue")
    assert prepared.summary[1:6] == [
        "Target: won (2 classes: No, Yes; Yes is positive)",
        "Numbers: size, spend (some missing)",
        "Dates: day",
        "Categories: region (3), shop (30, embedded)",
        "Left out: revenue (--drop), order_id (ID-like), token (ID-like), remark (free text), "
        "year (constant), blank (empty)",
    ]
    assert prepared.rows == {"train_rows": 320, "val_rows": 40, "test_rows": 40}
    assert prepared.warnings == []
    encoder = data.encoder
    assert (encoder.n_continuous, encoder.n_numbers, encoder.cardinalities) == (7, 11, [31])
    assert set(np.unique(data.train.numbers("quantile")[:, 7:])) == {0, 1}


@pytest.mark.parametrize("drop", ["spend, USD,size", 'size, "spend, USD"', ["spend, USD", "size"]])
def test_a_column_with_a_comma_is_named_among_others(prepare, sales, drop):
    priced = sales.rename(columns={"spend": "spend, USD"})
    [left_out] = [
        line for line in prepare(priced, target="won", drop=drop)[0].summary if "drop" in line
    ]
    assert "spend, USD (--drop)" in left_out and "size (--drop)" in left_out


def test_preparing_twice_gives_the_same_bytes(prepare, sales):
    first, second = (prepare(sales, target="won")[2] for _ in range(2))
    assert all(file.read_bytes() == (second / file.name).read_bytes() for file in first.iterdir())


def test_nothing_is_fitted_on_held_out_rows(prepare, sales):
    flags = {"target": "revenue", "split": "time:day"}
    prepared, data, _ = prepare(sales, **flags)
    late = sales["day"].rank(method="max") > prepared.rows["train_rows"]
    sales.loc[late, ["size", "revenue", "region"]] = [1e6, -5, "Mars"]
    assert prepare(sales, **flags)[1].encoder == data.encoder


@pytest.mark.parametrize("scaling", ["standard", "quantile"])
def test_an_outlier_does_not_flatten_the_other_values(prepare, save, sales, scaling):
    sales.loc[0, "size"] = 1e12
    data = prepare(sales, target="won", val={"val": save(sales, "val.csv")})[1]
    assert data.train.numbers(scaling)[1:, 0].std() > 0.4


def test_the_metrics_are_those_that_scoring_gives(prepare, save, sales):
    val = {"en": save(sales[:50], "en.csv"), "de": save(sales[50:80], "de.csv")}
    prepared, data, _ = prepare(sales, target="revenue,size", val=val)
    scores = {
        name: data.encoder.target.scores(rows, rows.targets) for name, rows in data.val.items()
    }
    assert prepared.metrics == ["loss", *merge_sets(scores)]
    assert "val_rmse/size/de" in prepared.metrics
    assert prepared.rows == {"train_rows": 400, "val_rows": 80, "test_rows": 0}
    assert any('30 of the 30 "de" validation rows repeat' in line for line in prepared.warnings)


def test_rows_without_a_target_are_dropped_with_a_note(prepare, sales):
    sales.loc[[3, 9], "won"] = [None, "NA"]
    prepared = prepare(sales, target="won")[0]
    assert sum(prepared.rows.values()) == 398
    assert "sales.csv line 5 and 1 more: dropped, no target." in prepared.summary


def test_a_label_spelled_na_survives(prepare, sales):
    assert prepare(sales, target="region")[1].encoder.target.labels == ["Asia", "EU", "NA"]


def test_test_labels_with_a_final_full_stop_match_with_a_note(prepare, save, sales):
    test = save(sales.assign(won=sales["won"] + "."), "test.csv")
    prepared, data, _ = prepare(sales, target="won", test=test)
    assert data.test.targets.tolist() == (sales["won"] == "Yes").tolist()
    assert any("test.csv line 2" in line and 'final "."' in line for line in prepared.summary)
    with pytest.raises(InputError, match='line 2: the label "Maybe" is not among'):
        prepare(sales, target="won", test=save(sales.assign(won="Maybe"), "test.csv"))


@pytest.mark.parametrize(
    ("target", "leak"),
    [
        ("won", lambda sales: sales["won"].map({"Yes": "paid", "No": "open"})),
        ("won", lambda sales: sales["size"].where(sales["won"] == "Yes", 0)),
        ("revenue", lambda sales: sales["revenue"] * 1.2),
    ],
)
def test_a_feature_that_gives_the_target_away_is_named(prepare, sales, target, leak):
    [warning] = prepare(sales.assign(leak=leak), target=target)[0].warnings
    assert warning.startswith(f'"leak" alone all but gives "{target}" away')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "with --target. Choose from: size, spend"),
        ({"target": "revenu"}, 'Did you mean "revenue"'),
        ({"target": "won", "drop": "shpo"}, 'Did you mean "shop"'),
        ({"target": "won", "task": "regression"}, "does not hold numbers"),
        ({"target": "revenue", "task": "classification"}, "too many for classes"),
        ({"target": "won,size"}, "Several targets must all be numbers"),
        ({"target": "won", "split": "time:region"}, "not a number or a date, which --split"),
        ({"target": "day"}, "holds dates"),
        ({"target": "one"}, "nothing to learn"),
        ({"target": "won", "features": "won,size"}, '"won" is the target'),
        ({"target": "won", "features": "one"}, r"no column to learn from.*one \(constant\)"),
    ],
)
def test_flags_that_do_not_suit_the_data_say_why(prepare, sales, flags, message):
    with pytest.raises(InputError, match=message):
        prepare(sales.assign(one=1), **flags)


def test_restore_keeps_the_saved_encoder_and_refuses_conflicts(prepare, sales):
    _, first, folder = prepare(sales, target="won", drop="revenue")
    assert prepare(sales.assign(size=sales["size"] * 2), restore=folder)[1].encoder == first.encoder
    for flag, value in {
        "target": "region",
        "task": "regression",
        "features": "size",
        "drop": "size",
        "split": "group:shop",
    }.items():
        with pytest.raises(InputError, match=f"--{flag} {value} conflicts with --restore"):
            prepare(sales, restore=folder, **{flag: value})


@pytest.mark.slow
def test_a_model_of_the_sample_takes_the_raw_weather_file(prepare):
    data = prepare("sample:weather", target="temp", dataset_size=500)[1]
    raw = pd.read_csv(SAMPLES / "weather.csv.gz", nrows=5)
    assert data.encoder.numbers(data.encoder.read(raw)[0], "standard").shape == (
        5,
        data.encoder.n_numbers,
    )


def baseline_scores(folder):
    folds = Folds(WorkerContext(folder))
    return [folds.all_scores(*outputs) for outputs in baselines(folds).values()]


@pytest.mark.parametrize(("target", "metric"), [("won", "accuracy"), ("revenue", "r2")])
def test_boosting_beats_the_trivial_baseline(prepare, sales, target, metric):
    trivial, boosting = baseline_scores(prepare(sales, target=target)[2])
    assert trivial["test"][metric] < 0.6 < boosting["test"][metric]
    assert boosting["val"]["val_loss"] < trivial["val"]["val_loss"]


def test_baselines_need_no_test_rows_and_bear_a_class_of_one_row(prepare, save, sales):
    sales.loc[0, "won"] = "Maybe"
    prepared, _, folder = prepare(sales[:60], target="won", val={"val": save(sales, "val.csv")})
    assert [list(scores) for scores in baseline_scores(folder)] == [["val"], ["val"]]
    assert any("Maybe (1)" in line for line in prepared.warnings)


@pytest.mark.skipif("TUNEYARD_TEST_DATA" not in os.environ, reason="needs TUNEYARD_TEST_DATA")
def test_adult_is_prepared_as_published(prepare):
    adult = Path(os.environ["TUNEYARD_TEST_DATA"]) / "adult"
    flags = {"columns": list("abcdefghijklmno"), "target": "o", "test": str(adult / "adult.test")}
    data = prepare(str(adult / "adult.data"), **flags)[1]
    assert np.bincount(data.test.targets).tolist() == [12435, 3846]


@pytest.mark.parametrize("labels", [["+", "-"], ["DNS", "NAT"]])
def test_labels_that_resemble_gaps_survive(prepare, sales, labels):
    sales["won"] = [labels[won == "Yes"] for won in sales["won"]]
    prepared, data, _ = prepare(sales, target="won")
    assert data.encoder.target.labels == labels and sum(prepared.rows.values()) == 400


def test_an_id_with_a_gap_and_a_repeat_is_still_left_out(prepare, sales):
    ids = [None, *[9000] * 9, *range(5000, 1100, -10)]
    prepared = prepare(sales.assign(order_id=ids), target="won")[0]
    assert "Left out: order_id (ID-like)" in prepared.summary


def test_gaps_among_codes_are_not_blamed_for_their_being_names(prepare, sales):
    sales.loc[::10, "shop"] = "?"
    assert "among its numbers" not in " ".join(prepare(sales, target="won")[0].summary)


def test_a_column_of_bytes_is_left_out(prepare, sales, tmp_path):
    sales.assign(shape=[b"\xff%d" % n for n in range(400)]).to_parquet(tmp_path / "t.parquet")
    assert (
        "Left out: shape (ID-like)" in prepare(str(tmp_path / "t.parquet"), target="won")[0].summary
    )


def test_a_target_of_many_words_is_not_sent_to_regression(prepare, sales):
    with pytest.raises(InputError, match='"0 crates" are not numbers either'):
        prepare(sales.assign(won=[f"{n} crates" for n in range(400)]), target="won")


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["", "$", "₪", " days"])
def test_the_fingerprint_is_the_hash_that_every_release_stored(prepare, save, sales, unit):
    path = save(sales.assign(size=sales["size"].astype("str") + unit))
    released = hashlib.sha256(json.dumps([content_hash(path), {}, None]).encode()).hexdigest()
    assert prepare(path, target="won")[0].fingerprint == released


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("won", ["15 min", "45 min"]),
        ("won", ["08:30", "17:00"]),
        ("size", ["14 days", "14 days"]),
        ("size", ["12EUR", "$7.50 USD"]),
    ],
)
def test_no_note_speaks_of_seconds_that_the_model_does_not_get(prepare, sales, column, cells):
    prepared = prepare(sales.assign(**{column: cells * 200}), target="won")[0]
    assert "seconds" not in str(prepared.summary)


OTHER_READINGS = {
    "names for numbers": lambda rows: rows.assign(size="size " + (rows["size"] // 5).astype(str)),
    "a column left out": lambda rows: rows.drop(columns="day"),
    "another century": lambda rows: rows.assign(day=rows["day"] + pd.DateOffset(years=100)),
    "gaps for merged cells": lambda rows: rows.assign(region=rows["region"].mask(rows.index < 9)),
    "one number misread": lambda rows: rows.assign(size=rows["size"].mask(rows.index == 1, 50)),
    "a target in thousands": lambda rows: rows.assign(revenue=rows["revenue"] / 1000),
}


@pytest.mark.slow
@pytest.mark.parametrize("misread", OTHER_READINGS.values(), ids=OTHER_READINGS)
def test_a_model_that_was_trained_on_another_reading_is_noticed(prepare, sales, misread):
    flags = {"target": "revenue", "drop": "won", "cv": 2}
    prepared, _, same = prepare(sales, **flags)
    other = prepare(misread(sales), **flags)[2]
    assert prepared.is_read_as_before([same.rglob("*")])
    assert not prepared.is_read_as_before([other.rglob("*")])


@pytest.mark.slow
@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("column", ["size", "region", "revenue"])
@pytest.mark.parametrize("part", ["data", "val", "test"])
def test_one_cell_in_any_part_changes_the_hash_of_the_values(
    prepare, save, sales, part, column, restored
):
    flags = {"target": "revenue", "drop": "won"}
    restore = prepare(sales, **flags)[2] if restored else None

    def values_hash(rows, **options):
        files = {name: save(sales, f"{name}.csv") for name in ("data", "val", "test")}
        save(rows, f"{part}.csv", **options)
        val = {"val": files.pop("val")}
        return prepare(**files, val=val, restore=restore, **flags)[0].values_hash

    other = sales.copy()
    other.loc[0, column] = sales[column][sales[column] != sales[column][0]].iloc[0]
    assert values_hash(sales) == values_hash(sales, sep=";") != values_hash(other)


@pytest.mark.slow
def test_the_hash_of_the_values_is_the_one_that_searches_have_stored(prepare):
    stored = "c8f648d35cb15b96e223670706a0eed202a33e794c092631f6b03cfac8189fb0"
    assert prepare("sample:weather", target="temp")[0].values_hash == stored


@pytest.mark.slow
def test_a_merged_cell_counts_as_another_reading_only_if_it_is_used(prepare, sales, tmp_path):
    with pd.ExcelWriter(path := str(tmp_path / "t.xlsx"), engine="openpyxl") as writer:
        sales[:60].to_excel(writer, index=False)
        writer.book.active.merge_cells("D2:D4")
    unfilled = sales[:60].assign(region=sales["region"].mask(sales.index.isin([1, 2])))
    for flags, is_same in [({}, False), ({"drop": "region"}, True)]:
        earlier = prepare(unfilled, target="won", **flags)[2]
        prepared = prepare(path, target="won", **flags)[0]
        assert prepared.is_read_as_before([earlier.iterdir()]) == is_same


def test_models_with_no_encoder_or_a_damaged_one_are_passed_over(prepare, sales, tmp_path):
    prepared = prepare(sales, target="won")[0]
    other = prepare(sales.drop(columns="day"), target="won")[2]
    (damaged := tmp_path / "encoder.json").write_text("{")
    silent = [[], [tmp_path / "trees.txt"], [damaged]]
    assert prepared.is_read_as_before(silent)
    assert not prepared.is_read_as_before([*silent, other.iterdir()])


def test_a_scale_with_open_ends_is_a_category(prepare, sales):
    years = np.resize(["<1", *map(str, range(1, 16)), ">15"], len(sales))
    assert "years (17)" in str(prepare(sales.assign(years=years), target="won")[0].summary)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("target", "nope"),
        ("target", "day"),
        ("drop", "nope"),
        ("split", "group:nope"),
        ("split", "time:nope"),
        ("split", "time:region"),
        ("sample_weight", "nope"),
        ("sample_weight", "region"),
    ],
)
def test_an_unknown_or_unfit_column_is_laid_at_its_flag(prepare, sales, flag, value):
    with pytest.raises(InputError) as refusal:
        prepare(sales, **{"target": "won", flag: value})
    assert refusal.value.flag == flag
