"""Searches that format 3 wrote. They must open in every later release, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.running import status, tuneyard_run

import tuneyard

FOLDERS = Path(__file__).with_name("format3")
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())


@pytest.mark.slow
def test_averaged_weights_predict_as_they_did_and_go_on_as_if_unbroken():
    """The search was exported, and then killed while it was being extended."""
    folder = shutil.copytree(FOLDERS / "table", Path("table"))
    tuneyard_run("predict", folder, "--data", "sample:weather", "--output", "out.csv")
    predicted = pd.read_csv("out.csv")["prediction_temp"][::2000]
    assert list(predicted) == pytest.approx(EXPECTED["prediction_temp"], rel=1e-4)

    assert "damaged" not in tuneyard_run("--resume", folder, "--debug").stdout
    losses = [[row["val_loss"] for row in one["history"]] for one in status(folder)["trials"]]
    assert losses == [pytest.approx(unbroken, rel=1e-3) for unbroken in EXPECTED["val_loss"]]


@pytest.mark.slow
def test_text_and_derived_columns_predict_as_they_did_and_are_derived_again_alike():
    spec = shutil.copytree(FOLDERS / "auto", Path("s")) / "spec.json"
    spec.write_text(spec.read_text().replace("/home/user", str(FOLDERS.parent)))
    rows, before = pd.read_csv(FOLDERS / "parcels.csv")[::20], status("s")["ensemble"]
    predicted = tuneyard.load("s").predict(rows)["prediction"]
    assert list(predicted) == pytest.approx(EXPECTED["auto"], rel=1e-4)
    shutil.rmtree("s/best")
    tuneyard.search(resume="s", debug=True)
    # Another processor's rounding may move a derived value across a tree's threshold.
    assert status("s")["ensemble"]["test"]["rmse"] == pytest.approx(
        before["test"]["rmse"], rel=0.01
    )
