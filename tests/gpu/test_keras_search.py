"""Keras on JAX and a real card. It needs neither MLflow nor TensorFlow."""

import signal
from pathlib import Path

import pandas as pd
import pytest
from end_to_end.test_kills import kill
from support.running import ROOT, SPACES, as_flags, status, tuneyard_run

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

QUIET = {"mlflow": "off", "dashboard": "false", "target": "rent", "strict_resources": "true"}
REPORTING = """
import jax
from tuneyard import KerasTrainable, SearchSpace

class Reporting(KerasTrainable):
    def step(self):
        scores = super().step()
        devices = self.model_trainer.learners[0]._epoch.variables[0].value.devices()
        cards = [device.memory_stats() for device in devices if device.platform == "gpu"]
        return scores | {"cards": len(cards), "limit": sum(card["bytes_limit"] for card in cards)}

SPACE = SearchSpace(Reporting, {"layers": [16], "batch_size": 85, "dropout": 0.1}, stop=3)
"""


def scores(folder, name="val_loss"):
    return [row[name] for trial in status(folder)["trials"] for row in trial["history"]]


@pytest.mark.parametrize("gpus", [0.25, 2])
def test_jax_trains_on_its_share_of_the_cards_as_on_the_cpu(shop_files, gpus):
    from tuneyard.engine.cluster import this_machine
    from tuneyard.models.devices import card_bytes, memory_share

    if gpus > this_machine().gpus:
        pytest.skip("needs two cards")
    Path("reporting.py").write_text(REPORTING)
    start = ["reporting.py", *as_flags(shop_files | QUIET)]
    assert "Backend: jax" in tuneyard_run(*start, "--gpu", gpus, "--output", "gpu").stdout
    tuneyard_run(*start, "--gpu", 0, "--output", "cpu")
    assert set(scores("gpu", "cards")) == {max(1, gpus)}
    # A card multiplies matrices in TF32.
    assert scores("gpu") == pytest.approx(scores("cpu"), rel=1e-2)
    if gpus < 1:
        assert scores("gpu", "limit")[0] == pytest.approx(memory_share(gpus, card_bytes()), 0.02)


def test_a_model_in_plain_keras_gets_jax(shop_files):
    flags = as_flags(shop_files | QUIET | {"gpu": 1, "trials": 2, "stop": 2})
    done = tuneyard_run(ROOT / "examples" / "own_keras_model.py", *flags, "--output", "s")
    assert "Backend: jax" in done.stdout
    assert {trial["state"] for trial in status("s")["trials"]} <= {"finished", "pruned"}


def test_a_killed_search_ends_as_an_unbroken_one_and_predicts(shop_files, tmp_path):
    flags = shop_files | QUIET | {"gpu": 1, "concurrency": 1, "checkpoint_freq": 2, "stop": 12}
    flags |= {"schedule": "grid", "lr": "[0.003,0.01]", "pause": 0.05, "log": tmp_path / "log"}
    start = [SPACES / "counted_keras.py", *as_flags(flags)]
    tuneyard_run(*start, "--output", "whole")
    assert kill([*start, "--output", "s"], after_commits=8, delay=0, number=signal.SIGKILL)
    assert len(scores("s")) < len(scores("whole"))
    assert "Backend: jax" in tuneyard_run("--resume", "s").stdout
    assert scores("s") == pytest.approx(scores("whole"), rel=1e-3)

    tuneyard_run("predict", "s", "--data", shop_files["val"], "--output", "out.csv")
    rows = pd.read_csv("out.csv")
    rmse = ((rows["prediction"] - rows["rent"]) ** 2).mean() ** 0.5
    assert rmse == pytest.approx(status("s")["best"]["metrics"]["val_rmse"], rel=1e-2)
