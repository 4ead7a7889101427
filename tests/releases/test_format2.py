"""Searches that format 2 wrote. They must open in every later release, so never rewrite them."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.running import SPACES, status, tuneyard_run

import tuneyard

FOLDERS = Path(__file__).with_name("format2")
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())


@pytest.fixture
def folder():
    """A JAX search that was exported, and then killed while it was being extended."""
    return shutil.copytree(FOLDERS / "table", Path("table"))


def test_folder_opens(folder):
    found = status(folder)
    assert (found["state"], len(found["trials"])) == ("interrupted", 2)
    assert found["best"]["metrics"]["val_loss"] > 0


@pytest.mark.slow
def test_it_predicts_as_it_did_and_resumes_where_tensorflow_is_not_installed(folder, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import sys; sys.modules['tensorflow'] = None"
    )
    env = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "site"), env.get("PYTHONPATH", "")])

    tuneyard_run("predict", folder, "--data", "sample:weather", "--output", "out.csv", env=env)
    predicted = pd.read_csv("out.csv")["prediction_temp"][::2000]
    assert list(predicted) == pytest.approx(EXPECTED["prediction_temp"], rel=1e-4)

    before = status(folder)["trials"]
    said = tuneyard_run("--resume", folder, env=env).stdout
    assert "Backend: jax" in said and "damaged" not in said
    after = status(folder)
    assert after["state"] == "finished"
    for old, new, unbroken in zip(before, after["trials"], EXPECTED["val_loss"], strict=True):
        assert new["history"][: len(old["history"])] == old["history"]
        assert [row["val_loss"] for row in new["history"]] == pytest.approx(unbroken, rel=1e-3)


def test_function_under_pbt_that_was_killed_after_an_exchange_ends_as_it_would_have():
    tuneyard.search(resume=shutil.copytree(FOLDERS / "pbt", Path("s")), debug=True)
    assert status("s")["trials"] == json.loads((FOLDERS / "pbt-trials.json").read_text())


@pytest.mark.slow
def test_tuners_search_gives_its_results_and_checkpoints_and_goes_on(monkeypatch):
    monkeypatch.syspath_prepend(SPACES)
    from walk_function import walk

    def seen(grid):
        return [
            {
                "config": one.config,
                "val_loss": list(one.metrics_dataframe["val_loss"]),
                "checkpoints": [
                    Path(c.path, "position").read_text() for c, _ in one.best_checkpoints
                ],
            }
            for one in grid
        ]

    folder = shutil.copytree(FOLDERS / "tuner", Path("s"))
    expected = json.loads((FOLDERS / "tuner-results.json").read_text())
    tuner = tuneyard.Tuner.restore(folder, walk, trials=4, keep=4, debug=True)
    assert seen(tuner.get_results()) == expected
    *old, new = seen(tuner.fit())
    assert old == expected and len(new["val_loss"]) == 4 and new["checkpoints"]
    assert tuneyard.search(resume="s", stop=6, debug=True).best.epoch == 6
    assert Path("s/callbacks/trial_3/result.json").exists()


@pytest.mark.slow
def test_ensemble_of_trees_and_a_network_on_folds_predicts_as_it_did_and_goes_on():
    folder = shutil.copytree(FOLDERS / "auto", Path("s"))
    tuneyard_run("predict", folder, "--data", "sample:weather", "--output", "out.csv")
    predicted = pd.read_csv("out.csv")["prediction"][::2000]
    assert list(predicted) == pytest.approx(EXPECTED["auto"], rel=1e-4)
    before = status(folder)
    said = tuneyard_run("--resume", folder, "--trials", 3, "--debug").stdout
    after = status(folder)
    assert "damaged" not in said and after["trials"][:2] == before["trials"]
    assert after["state"] == "finished" and after["ensemble"]


@pytest.mark.slow
def test_lora_on_several_labels_predicts_as_it_did_and_is_exported_again_from_its_adapters():
    spec = shutil.copytree(FOLDERS / "text", Path("s")) / "spec.json"
    spec.write_text(spec.read_text().replace("/home/user", str(FOLDERS.parent)))
    rows = pd.read_json(FOLDERS / "topics.jsonl", lines=True)[:6]
    expected = pd.read_json(FOLDERS / "text-predictions.jsonl", lines=True)
    as_written = tuneyard.load("s").predict(rows, probabilities=True)
    shutil.rmtree("s/best")
    tuneyard.search(resume="s", debug=True)
    for predicted in (as_written, tuneyard.load("s").predict(rows, probabilities=True)):
        pd.testing.assert_frame_equal(predicted[expected.columns], expected, rtol=1e-4)
