import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.doubts import Doubts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("scaling", "averaged"), [("standard", True), ("quantile", False), ("embedding", True)]
)
def test_predictions_reproduce_the_epochs_score(
    new_trainer, amounts, history, val_frame, tmp_path, scaling, averaged
):
    from tuneyard.models.table.predictor import TablePredictor

    trainer = new_trainer(amounts)
    config = {"layers": [8], "dropout": 0.1, "scaling": scaling, "average_weights": averaged}
    scores = history(trainer, config)[-1]
    trainer.export(tmp_path)
    error = TablePredictor(tmp_path).predict(val_frame)["prediction"] - val_frame["amount"]
    assert np.sqrt((error**2).mean()) == pytest.approx(scores["val_rmse"], rel=1e-5)


@pytest.fixture(scope="module")
def exported(keras, new_trainer, sizes, history, tmp_path_factory):
    class NotImportable(keras.optimizers.Adam):
        pass

    folder, trainer = tmp_path_factory.mktemp("best"), new_trainer(sizes)
    scores = history(trainer, {"layers": [8], "lr": 0.02, "optimizer": NotImportable})[-1]
    trainer.export(folder)
    return folder, scores


def test_process_without_the_backend_predicts_the_same_and_prints_nothing_else(
    keras, exported, val_frame, tmp_path
):
    folder, scores = exported
    val_frame.to_csv(tmp_path / "val.csv", index=False)
    code = "import sys; sys.modules[sys.argv.pop()] = None; import tuneyard.cli.main as m; m.main()"
    (folder / "tuneyard.json").write_text('{"format": 2, "kind": "keras", "model": null}')
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "KERAS_"))}
    arguments = ["predict", folder, "--data", "val.csv", "--output", "out.csv"]
    command = [sys.executable, "-c", code, *arguments, keras.backend.backend()]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == (f"Wrote {len(val_frame)} rows to out.csv\n", "")
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert (predicted["prediction"] == predicted["size"]).mean() == scores["val_accuracy"]


def test_a_default_device_without_kernels_is_passed_over(keras, exported, val_frame, monkeypatch):
    from tuneyard.models.table.predictor import TablePredictor

    expected, device, asked = TablePredictor(exported[0]).predict(val_frame), keras.device, []
    monkeypatch.setattr(keras, "device", lambda name: asked.append(name) or device(name))
    monkeypatch.setattr(keras.ops, "exp", lambda x: 1 / 0)
    assert TablePredictor(exported[0]).predict(val_frame).equals(expected)
    assert asked == ["cpu:0"] * 2


def test_each_call_is_told_of_its_own_odd_rows(exported, val_frame):
    from tuneyard.models.table.predictor import TablePredictor

    predictor = TablePredictor(exported[0])
    for rows in (3, 2):
        predictor.predict(val_frame.head(rows).assign(shop="elsewhere"), doubts := Doubts())
        [warning] = doubts.summary()
        assert warning.startswith("Rows with unseen") and warning.endswith(f'in "shop": {rows}.')


def test_long_and_empty_frames_keep_their_rows(exported, val_frame):
    from tuneyard.models.table.predictor import TablePredictor

    predictor = TablePredictor(exported[0])
    long = predictor.predict(val_frame.loc[np.tile(val_frame.index, 40)])
    once = predictor.predict(val_frame)
    np.testing.assert_allclose(long["confidence"], np.tile(once["confidence"], 40), rtol=1e-5)
    assert predictor.predict(val_frame.head(0)).empty
