"""Folders that format 1 wrote. They must open in every later release, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.running import as_flags, status, tuneyard_run

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import read_table

FOLDERS = Path(__file__).with_name("format1")
EVERY = slice(None, None, 2000)


def copy(name):
    return shutil.copytree(FOLDERS / name, Path(name))


@pytest.mark.parametrize(("name", "state"), [("table", "finished"), ("plain", "interrupted")])
def test_folder_opens(name, state):
    found = status(copy(name))
    assert (found["state"], len(found["trials"])) == (state, 2)
    assert found["best"]["metrics"]["val_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "plain"])
def test_folder_resumes_from_its_checkpoints(name, monkeypatch, capsys):
    before = status(copy(name))["trials"]
    resume = ["--resume", name, "--stop", "8", "--debug"]
    if name == "table":  # It fixes Keras's backend for its process.
        said = tuneyard_run(*resume).stdout
    else:
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Its trials pause in each epoch.
        assert run(resume) == 0
        said = capsys.readouterr().out
    assert "damaged" not in said and ("Backend: tensorflow" in said) == (name == "table")
    for old, new in zip(before, status(name)["trials"], strict=True):
        assert (new["state"], len(new["history"])) == ("finished", 8)
        assert new["history"][: len(old["history"])] == old["history"]


@pytest.mark.slow
def test_exported_table_model_predicts_as_it_did():
    rows = read_table("sample:weather", ReadFlags()).frame[EVERY]
    predicted = tuneyard.load(FOLDERS / "table").predict(rows)
    expected = pd.read_csv(FOLDERS / "table-predictions.csv")
    for column in expected:
        assert list(predicted[column]) == pytest.approx(list(expected[column]), rel=1e-4, abs=1e-6)


@pytest.fixture(params=["text", "own_keras"])
def half_done(request, tmp_path):
    """A search that was exported, and then killed while it was being extended."""
    spec = copy(request.param) / "spec.json"
    spec.write_text(spec.read_text().replace("/home/user/inputs", str(FOLDERS / "inputs")))
    return spec.parent


@pytest.mark.slow
def test_half_done_search_predicts_as_it_did_and_ends_as_it_would_have(half_done):
    expected = pd.read_csv(FOLDERS / f"{half_done}-predictions.csv")
    text = half_done.name == "text"
    data, rows = (FOLDERS / "inputs/reviews.csv", slice(8)) if text else ("sample:weather", EVERY)
    tuneyard_run("predict", half_done, "--data", data, "--output", "out.csv")
    predicted = pd.read_csv("out.csv")[rows].reset_index()[expected.columns]
    pd.testing.assert_frame_equal(predicted, expected, rtol=1e-4)

    assert status(half_done)["state"] == "interrupted"
    assert "damaged" not in tuneyard_run("--resume", half_done, "--debug").stdout
    losses = json.loads((FOLDERS / "resumed-losses.json").read_text())[half_done.name]
    for trial, unbroken in zip(status(half_done)["trials"], losses, strict=True):
        assert [row["val_loss"] for row in trial["history"]] == pytest.approx(unbroken, rel=1e-3)


RECORDED = {
    "grid": {
        "schedule": "grid",
        "lr": [0.003, 0.03, 0.1, 0.3],
        "stop": 6,
        "patience": 2,
        "seed": 1,
    },
    "asha_tpe": {"sampler": "tpe", "trials": 14, "seed": 2},
    "confirm": {"trials": 6, "seed": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"concurrency": 1}, {"debug": True}], ids=["ray", "debug"])
@pytest.mark.parametrize("name", RECORDED)
def test_seeded_search_gives_the_history_that_it_gave(name, where, ray_cluster):
    tuneyard.search(FOLDERS / "plain/code/walk.py", **RECORDED[name], **where, output="s")
    if name == "confirm":
        assert run(["confirm", "s", "--top", "2", "--seeds", "3", *as_flags(where)]) == 0
    # TPE's draws differ in their last digits between processors, in format 1's code too.
    recorded, found = (
        json.loads(text, parse_float=lambda number: f"{float(number):.10g}")
        for text in ((FOLDERS / f"histories/{name}.json").read_text(), json.dumps(status("s")))
    )
    assert {key: found[key] for key in recorded} == recorded
