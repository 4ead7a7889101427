import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import Table, read_chunks, read_table, summaries
from tuneyard.data.reading.summaries import without_summaries

NUMBERS = ["kg", "crates"]


@pytest.fixture
def harvest():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "farm": np.repeat(["Nord", "Ost", "Süd", "West"], [14, 1, 3, 12]),
            "fruit": random.choice(["Apfel", "Birne"], 30),
            "kg": random.uniform(10, 900, 30).round(2),
            "crates": random.integers(1, 400, 30),
        }
    )


def summary(rows, how="sum", **labels):
    return pd.DataFrame([labels | rows[NUMBERS].agg(how).round(2).to_dict()])


def full(rows, how):
    return summary(rows, how, farm=how, fruit="all")


def grouped(rows, how="sum", **labels):
    groups = [group for _, group in rows.groupby("farm")]
    return [part for group in groups for part in (group, summary(group, how, **labels))]


LAYOUTS = {
    "total": lambda rows: [rows, summary(rows, farm="合計")],
    "total in a full row": lambda rows: [rows, summary(rows, farm="Alle", fruit="Alle")],
    "total of one column": lambda rows: [rows, summary(rows)[["kg"]]],
    "total on top": lambda rows: [summary(rows, farm="Celkem"), rows],
    "average": lambda rows: [rows, summary(rows, "mean", farm="Moyenne")],
    "footer": lambda rows: [rows, *(summary(rows, h, farm=h) for h in ("sum", "mean", "max"))],
    "subtotals": lambda rows: [*grouped(rows, farm="Итого"), summary(rows, farm="Всего")],
    "group averages": lambda rows: grouped(rows, "mean", farm="Ø"),
    "count, then total": lambda rows: [rows, *(full(rows, how) for how in ("count", "sum"))],
    "range, then mean": lambda rows: [rows, *(full(rows, how) for how in ("min", "max", "mean"))],
    "total in the middle": lambda rows: [rows[:18], full(rows[:18], "sum"), rows[18:]],
    "grand total on top": lambda rows: [summary(rows), *grouped(rows)],
    "two levels": lambda rows: [
        *grouped(rows[:15]),
        summary(rows[:15]),
        *grouped(rows[15:]),
        summary(rows[15:]),
        summary(rows),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_summary_rows_are_skipped_with_a_note(harvest, layout):
    frame = pd.concat(LAYOUTS[layout](harvest), ignore_index=True)[harvest.columns]
    table = without_summaries(Table(frame, "t"))
    pd.testing.assert_frame_equal(table.frame, harvest, check_dtype=False)
    assert "skipped as a total or an average" in table.notes[0]


def test_a_total_is_predicted_but_not_learnt_from(harvest, tmp_path):
    frame = pd.concat([harvest, summary(harvest, farm="Summe")])
    frame.to_csv(tmp_path / "t.csv", index=False, sep=";", decimal=",")
    [chunk] = read_chunks(tmp_path / "t.csv", ReadFlags())
    assert len(chunk.frame) == 31 and not chunk.notes
    table = read_table(tmp_path / "t.csv", ReadFlags())
    assert len(table.frame) == 30 and table.notes[0].startswith("t.csv line 32: skipped")


def test_a_total_that_does_not_add_up_is_kept_and_named(harvest):
    table = without_summaries(Table(pd.concat([harvest, summary(harvest[5:])]), "t"))
    assert len(table.frame) == 31 and table.notes[0].startswith("t row 31: kept")


def test_a_company_called_total_is_a_row(harvest):
    harvest.loc[29, "farm"] = "Total"
    assert len(without_summaries(Table(harvest, "t")).frame) == 30


@pytest.mark.slow
def test_no_row_of_a_random_table_is_taken_for_a_summary():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = random.choice([5, 12, 40, 300]), random.integers(1, 5)
        values = random.lognormal(random.integers(4), 1, shape).round(random.integers(3))
        values[random.random(shape) < random.choice([0, 0.05, 0.3])] = np.nan
        assert len(without_summaries(Table(pd.DataFrame(values), "t")).frame) == len(values)


@pytest.mark.parametrize("columns", [NUMBERS, ["kg"]])
def test_an_unexplained_row_after_a_total_is_named(harvest, columns):
    frame = pd.concat([harvest, full(harvest, "sum"), full(harvest, "max")])[["farm", *columns]]
    table = without_summaries(Table(frame, "t"))
    assert table.frame["farm"].tolist() == [*harvest["farm"], "max"]
    assert [note[:14] for note in table.notes] == ["t row 32: kept", "t row 31: skip"]


def test_two_long_sums_outweigh_ratios(harvest):
    frame = pd.concat([harvest, full(harvest, "sum")], ignore_index=True)
    frame = frame.assign(load=frame.kg / frame.crates, share=frame.crates / frame.kg, year=2021)
    assert len(without_summaries(Table(frame, "t")).frame) == 30


def test_rows_that_a_stale_total_misses_are_kept(harvest):
    frame = pd.concat([harvest, summary(harvest[:-3], farm="Total", fruit="all")])
    assert without_summaries(Table(frame, "t")).frame["kg"].tolist() == harvest["kg"].tolist()


@pytest.mark.parametrize("visits", [["day 1", "later"], ["", "follow-up"]])
def test_paired_rows_are_no_subtotals(harvest, visits):
    pairs = harvest.loc[harvest.index.repeat(2)].assign(visit=visits * 30)
    for frame in (pairs, pd.concat([pairs, summary(pairs)])):
        assert len(without_summaries(Table(frame, "t")).frame) == 60


def test_a_series_that_doubles_has_no_total():
    frame = pd.DataFrame({"cells": 3 * 2 ** np.arange(30), "mass": 0.7 * 2 ** np.arange(30)})
    assert len(without_summaries(Table(frame, "t")).frame) == 30


def test_a_table_longer_than_a_sheet_loses_its_total(harvest, monkeypatch):
    for limit in ("SHEET_ROWS", "_LONG"):
        monkeypatch.setattr(summaries, limit, 20)
    assert len(without_summaries(Table(pd.concat([harvest, summary(harvest)]), "t")).frame) == 30
