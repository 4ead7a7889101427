"""The Keras spaces, from a user's files to a model that predicts."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support.running import ROOT, assert_mirrored, status, tuneyard_run

import tuneyard

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

LOAD_FROM_MLFLOW = """
import sys, mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model(sys.argv[2])
model.predict(pandas.read_csv(sys.argv[3])).to_csv("served.csv", index=False)
assert "ray" not in sys.modules
"""


@pytest.fixture(scope="module")
def rents(tmp_path_factory, shop_files, ray_cluster):
    folder = tmp_path_factory.mktemp("rents")
    uri = f"sqlite:///{folder}/mlflow.db"
    grid = {"layers": [16], "batch_size": 64, "optimizer": "SGD", "lr": [0.03, 0.1, 1e6]}
    flags = {"target": "rent", "drop": "band", "stop": 40, "mlflow": uri, "output": folder / "s"}
    return tuneyard.search("a", **shop_files, **grid, **flags), uri


def test_winner_beats_the_trivial_baseline_and_a_nan_trial_diverges(rents):
    found = status(rents[0].folder)
    assert [trial["state"] for trial in found["trials"]] == ["finished", "finished", "diverged"]
    assert found["data"] == {"train_rows": 600, "val_rows": 150, "test_rows": 150}
    assert found["best"]["test"]["rmse"] < 0.5 * found["baselines"]["trivial"]["test"]["rmse"]
    scores = [row["val_loss"] for trial in found["trials"][:2] for row in trial["history"]]
    assert found["best"]["metrics"]["val_loss"] == min(scores)


def test_predict_and_mlflow_reproduce_the_leaderboard_in_new_processes(rents, shop_files):
    results, uri = rents
    shutil.copytree(results.folder / "best", "alone")
    files = ["--data", shop_files["val"], "--output", "out.csv"]
    done = tuneyard_run("predict", "alone", *files, fresh=True)
    assert done.stderr == ""
    predicted = pd.read_csv("out.csv")
    rmse = np.sqrt(((predicted["prediction"] - predicted["rent"]) ** 2).mean())
    assert rmse == pytest.approx(results.best.metrics["val_rmse"], rel=1e-5)

    parent = assert_mirrored(uri, results.folder)
    model = f"runs:/{parent.info.run_id}/model"
    subprocess.run(
        [sys.executable, "-c", LOAD_FROM_MLFLOW, uri, model, shop_files["val"]], check=True
    )
    np.testing.assert_allclose(pd.read_csv("served.csv")["prediction"], predicted["prediction"])


def test_predict_never_writes_over_its_input(rents, shop_files):
    arguments = ["--data", shop_files["val"], "--output", shop_files["val"]]
    assert "input file" in tuneyard_run("predict", rents[0].folder, *arguments, expect=2).stderr


def test_restore_takes_weights_shape_and_preprocessing(rents, shop_files):
    earlier = rents[0]
    flags = {"data": shop_files["test"], "val": shop_files["val"], "restore": earlier.folder}
    with pytest.raises(tuneyard.InputError, match="--layers .* conflicts with --restore"):
        tuneyard.search("a", **flags, layers=[8])
    results = tuneyard.search("a", **flags, lr=1e-9, batch_size=64, stop=1, mlflow="off")
    assert results.best.config["layers"] == [16]
    assert results.best.metrics["val_rmse"] == pytest.approx(earlier.best.metrics["val_rmse"], 1e-4)


def test_own_keras_model_example_keeps_data_handling_export_and_predict(shop_files, tmp_path):
    space = shutil.copy(ROOT / "examples/own_keras_model.py", tmp_path)
    flags = {"target": "band", "drop": "rent", "trials": 2, "stop": 9, "concurrency": 1}
    results = tuneyard.search(space, **shop_files, **flags, mlflow="off")
    (tmp_path / "own_keras_model.py").unlink()
    tuneyard_run("predict", results.folder, "--data", shop_files["val"], "--output", "out.csv")
    predicted = pd.read_csv("out.csv")
    accuracy = (predicted["prediction"] == predicted["band"]).mean()
    assert accuracy == pytest.approx(results.best.metrics["val_accuracy"])
    assert accuracy > 0.7 and predicted["confidence"].between(0.5, 1).all()


def test_model_from_a_notebook_is_exported_with_its_class(shop_files):
    class Linear(tuneyard.KerasModel):
        token = "hf_" + "a1" * 17

        def build(self, config):
            import keras

            return keras.Sequential([keras.layers.Dense(self.n_outputs)])

    space = tuneyard.SearchSpace(model=Linear, params={"lr": 0.05}, stop=20, mlflow="off")
    results = tuneyard.search(space, **shop_files, target="rent", drop="band")
    assert b"hf_a1" not in (results.folder / "best/code/model.pickle").read_bytes()
    rows = pd.read_csv(shop_files["test"]).iloc[::-1]
    predicted = tuneyard.load(results.folder).predict(rows)
    assert predicted.index.equals(rows.index)
    assert (predicted["prediction"] - rows["rent"]).abs().mean() == pytest.approx(
        json.loads((results.folder / "best/tuneyard.json").read_text())["test"]["mae"], rel=1e-4
    )
