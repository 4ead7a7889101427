"""Folders that format 1 wrote. They must open in every later release, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.running import status

import tuneyard
from tuneyard.data.reading import read_table
from tuneyard.flags import ReadFlags

FOLDERS = Path(__file__).with_name("format1")


def copy(name):
    return shutil.copytree(FOLDERS / name, Path(name))


@pytest.mark.parametrize(("name", "state"), [("table", "finished"), ("plain", "interrupted")])
def test_folder_opens(name, state):
    found = status(copy(name))
    assert (found["state"], len(found["trials"])) == (state, 2)
    assert found["best"]["metrics"]["val_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "plain"])
def test_folder_resumes_from_its_checkpoints(name, ray_cluster, capsys):
    before = status(copy(name))["trials"]
    tuneyard.search(resume=name, stop=8)
    said = capsys.readouterr().out
    assert "damaged" not in said and ("Backend: tensorflow" in said) == (name == "table")
    stored = json.loads(Path(name, "spec.json").read_text())
    assert stored["format"] == 1 and "backend" not in stored
    for old, new in zip(before, status(name)["trials"], strict=True):
        assert (new["state"], len(new["history"])) == ("finished", 8)
        assert new["history"][: len(old["history"])] == old["history"]


@pytest.mark.slow
def test_exported_table_model_predicts_as_it_did():
    rows = read_table("sample:weather", ReadFlags()).frame[::2000]
    predicted = tuneyard.load(FOLDERS / "table").predict(rows)
    expected = pd.read_csv(FOLDERS / "table-predictions.csv")
    for column in expected:
        assert list(predicted[column]) == pytest.approx(list(expected[column]), rel=1e-4, abs=1e-6)
