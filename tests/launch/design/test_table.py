"""The table and the flags, before any data is read."""

from pathlib import Path

import pandas as pd
import pytest
from support.running import ROOT

from tuneyard.errors import InputError
from tuneyard.launch.design.options import sort_options
from tuneyard.launch.design.table import REQUIRED, read_design

HEADER = ",".join(REQUIRED)


@pytest.fixture
def read(write_design):
    usual = {"dataset_name": "imdb", "automodel_name": "bert-base-cased"}
    return lambda *rows: read_design(write_design(usual, rows))


def test_the_example_is_a_design():
    design = read_design(str(ROOT / "examples" / "design.csv"))
    assert [row.dataset_size for row in design.rows] == [500, 2000, 500, 2000]
    assert design.rows[0].hyperparameters == {"lr": 0.001}
    carried = design.table.frame.columns.drop([*design.headings.values()])
    assert list(carried) == ["question"] and design.warnings() == []


def test_a_european_spreadsheet_reads_like_a_plain_file():
    header = HEADER.replace("_", " ").title().replace(",", ";")
    text = f"My plan\r\n\r\n{header};LR;warmup\r\nimdb;bert;10.000;2;3,0;32;0,001;10%\r\n"
    Path("plan.csv").write_text(text, encoding="utf-16")
    (row,) = read_design("plan.csv").rows
    assert (row.dataset_size, row.num_nodes, row.epochs) == (10_000, 2, 3)
    assert row.hyperparameters == {"lr": 0.001, "warmup": 0.1}


def test_a_workbook_may_have_gaps_in_a_hyperparameter():
    rows = [["imdb", "bert", 1000, 1, 2, 8, 1.125], ["imdb", "bert", 2000.0, 1, 2, 8, None]]
    pd.DataFrame(rows, columns=[*REQUIRED, "weight_decay"]).to_excel("plan.xlsx", index=False)
    rows = read_design("plan.xlsx").rows
    assert [row.dataset_size for row in rows] == [1000, 2000]
    assert [row.hyperparameters for row in rows] == [{"weight_decay": 1.125}, {}]


@pytest.mark.parametrize("cell", ["10000", "10,000", "10 000", "1e4", "10000.0", " 10000 "])
def test_spellings_of_a_size(read, cell):
    assert read({"dataset_size": cell}).rows[0].dataset_size == 10_000


@pytest.mark.parametrize(
    ("column", "cell", "said"),
    [
        ("dataset_size", "10.000", "may be 10 or 10000"),
        ("dataset_size", "10k", 'It is "10k"'),
        ("num_nodes", "0", "whole number from 1"),
        ("epochs", "2.5", "whole number from 1"),
        ("per_device_train_batch_size", "", "It is empty"),
        ("automodel_name", "N/A", "It is empty"),
        ("learning_rate", "[1e-4,1e-3]", "not one number"),
        ("learning_rate", "0", "above 0"),
        ("learning_rate", "#REF!", "a formula's error"),
        ("dataset_name", "im\x1bdb", "control character"),
        ("warmup", "500", "from 0 to 1"),
        ("s3_bucket", "My_Bucket", "cannot be a bucket"),
        ("s3_bucket", "gs://data", "not supported"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(read, column, cell, said):
    with pytest.raises(InputError) as refusal:
        read({}, {column: cell})
    assert str(refusal.value).startswith(f'Row 2 (plan.csv line 3), column "{column}": ')
    assert said in str(refusal.value)


def test_all_bad_cells_are_shown_at_once(read):
    with pytest.raises(InputError) as refusal:
        read({"epochs": 0}, {"num_nodes": "two"}, {"epochs": 0})
    first, second = str(refusal.value).splitlines()
    assert first.startswith("Row 1") and first.endswith("The same in row 3.")
    assert second.startswith("Row 2") and '"two"' in second


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADER.replace("epochs", "epoch") + "\na,b,9,1,1,8", 'Is "epoch" meant to be "epochs"'),
        (HEADER + ",lr,learning_rate\na,b,9,1,1,8,1,1", "Keep one"),
        (HEADER, "has no rows"),
        ("a,b,9,1,1,8\na,b,9,2,1,8", "not a header"),
    ],
)
def test_a_bad_header_is_refused_without_advice_that_is_for_data_files(text, said):
    Path("plan.csv").write_text(text + "\n")
    with pytest.raises(InputError, match=said) as refusal:
        read_design("plan.csv")
    assert "--" not in str(refusal.value)


def test_a_carried_column_that_looks_like_a_setting_gets_a_warning(read):
    design = read({"warmup_ratio": 0.2, "max_length": 64, "owner": "Ana"})
    ratio, length = design.warnings()
    assert 'Did you mean "warmup"' in ratio and "--max_length is a flag" in length


def test_paths_are_looked_for_beside_the_table_and_then_here(tmp_path):
    (tmp_path / "plans").mkdir()
    for name in ("plans/both.csv", "both.csv", "here.csv"):
        (tmp_path / name).touch()
    Path("plans/plan.csv").write_text(f"{HEADER}\na,b,9,1,1,8\n")
    found = map(read_design("plans/plan.csv").locate, ["both.csv", "here.csv", "imdb"])
    assert list(found) == [str(tmp_path / "plans/both.csv"), str(tmp_path / "here.csv"), "imdb"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"epochs": "3"}, 'The column "epochs" sets that'),
        ({"trials": "3"}, "one trial"),
        ({"val": "dev.csv"}, "a tenth of its own rows"),
        ({"lr": "[1e-4,1e-3]"}, "add a column"),
        ({"stage_onyl": True}, "Did you mean --stage_only"),
        ({"spot": True}, "Add --role"),
        ({"role": "trainer", "address": "auto"}, "--address or --role"),
    ],
)
def test_flags_that_do_not_suit_a_design(flags, said):
    with pytest.raises(InputError, match=said):
        sort_options(flags)
