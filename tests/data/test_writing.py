import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import read_table
from tuneyard.data.writing import write_table
from tuneyard.errors import InputError

PACKED = ["csv.gz", "csv.bz2", "csv.xz", "tsv.zst", "csv.zip"]
FRAME = pd.DataFrame({"name": ["NA", "007", 'é, "x"\ny'], "score": [-1.5, 2.25, 3.5]})


@pytest.mark.parametrize(
    "ending", ["csv", "tsv", *PACKED, "parquet", "feather", "json", "jsonl", "xlsx"]
)
def test_chunks_read_back_as_one_table(tmp_path, ending):
    path = tmp_path / f"out.{ending}"
    assert write_table([FRAME[:2], FRAME[2:]], path) == 3
    frame = read_table(path, ReadFlags()).frame
    assert frame.astype({"score": float}).to_dict("list") == FRAME.to_dict("list")
    assert list(tmp_path.iterdir()) == [path]


def failing():
    yield FRAME
    raise RuntimeError("pulled")


@pytest.mark.parametrize("ending", ["csv", "csv.zip", "parquet", "xlsx"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, ending):
    path = tmp_path / f"out.{ending}"
    path.write_text("old")
    with pytest.raises(RuntimeError):
        write_table(failing(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"), [("out.txt", "no ending that tells"), ("no/out.csv", "cannot be written")]
)
def test_a_bad_path_is_refused_before_any_work(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_table(failing(), tmp_path / name)


def test_formulas_stay_text_in_csv_and_negative_numbers_stay_numbers(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "a\r=1", "-5", "-1.5e-3", "-"]
    write_table([pd.DataFrame({"=x": cells})], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == ["'=x", "'=1+1", "'@SUM(A1)", "'-2+3", "' +A1", "a\n=1", *cells[5:]]


def test_formulas_stay_text_in_xlsx(tmp_path):
    write_table([pd.DataFrame({"a": ["=1+1"], "b": [-2], "c": [None]})], tmp_path / "out.xlsx")
    row = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in row] == [("=1+1", "s"), (-2, "n"), (None, "n")]


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_a_long_array_is_written_whole(tmp_path, ending):
    values = np.arange(1200) / 7
    write_table([pd.DataFrame({"name": ["a"], "x": [values]})], path := tmp_path / f"out.{ending}")
    table = read_table(path, ReadFlags(columns="name,x"))
    assert json.loads(table.frame["x"][0]) == values.tolist()


def test_json_keeps_every_digit_and_is_strict(tmp_path):
    day = pd.Timestamp("2024-03-05 14:30")
    frame = pd.DataFrame({"x": [1.23456789e-12, np.inf], "day": [day, None], "b": [b"\xff", b"a"]})
    write_table([frame], tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [
        {"x": 1.23456789e-12, "day": "2024-03-05T14:30:00", "b": "ff"},
        {"x": None, "day": None, "b": "a"},
    ]
