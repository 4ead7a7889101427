"""Confirmation on real Ray, MLflow and Keras."""

import json
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from support.nodes import kill_families
from support.running import SPACES, program, status

import tuneyard
from tuneyard.cli.main import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

LUCKY = SPACES / "lucky.py"


def mlflow_runs(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("tuneyard").experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}, client


def test_killed_confirmation_goes_on_and_all_agree_on_its_winner(tmp_path, capsys, monkeypatch):
    log, hold, uri = tmp_path / "log", tmp_path / "log.hold", f"sqlite:///{tmp_path}/mlflow.db"
    assert tuneyard.search(LUCKY, log=str(log), concurrency=1, output="s").best.trial == 2
    said = capsys.readouterr().out
    assert "confirm s\n" in said and "s/report.html" in said

    hold.touch()
    command = ["confirm", "s", "--seeds", "3"]
    with subprocess.Popen(program(*command), stdout=subprocess.DEVNULL) as process:
        try:
            while "trial_1r2 2" not in log.read_text():
                assert process.poll() is None
                time.sleep(0.02)
            assert status("s")["state"] == "running"
        finally:
            kill_families([psutil.Process(process.pid)])
    hold.unlink()
    assert (status("s")["state"], status("s")["best"]["trial"]) == ("interrupted", 2)

    assert run([*command, "--mlflow", uri]) == 0
    assert "Trial 1 is really ahead of trials 2 and 0" in capsys.readouterr().out
    epochs = Counter(log.read_text().splitlines())
    assert len(epochs) == (3 + 3 * 3) * 2
    assert [epoch for epoch, count in epochs.items() if count > 1] == ["trial_1r2 2"]

    found = status("s")
    best, leader = found["best"], found["confirmation"]["finalists"][0]
    assert (best["trial"], len(set(leader["scores"])), len(found["trials"])) == (1, 3, 3)
    assert float(Path("s/best/loss").read_text()) + 1 / 2 == best["metrics"]["val_loss"]
    manifest = json.loads(Path("s/best/tuneyard.json").read_text())
    assert (manifest["trial"], manifest["repeat"]) == (1, best["repeat"])
    assert "Trial 1 is really ahead" in Path("s/report.html").read_text()

    runs, client = mlflow_runs(uri)
    assert len(runs) == 1 + 3 + 3 * 3
    assert runs["s"].data.tags["tuneyard.winner"] == f"trial 1 repeat {best['repeat']}, epoch 2"
    assert runs["s"].data.metrics["confirmed_gain"] == found["confirmation"]["gain"]["mean"]
    assert runs["trial 1"].data.metrics["confirmed_val_loss"] == leader["mean"]
    repeat = runs["trial 1 repeat 2"]
    assert repeat.data.tags["mlflow.parentRunId"] == runs["trial 1"].info.run_id
    assert [p.step for p in client.get_metric_history(repeat.info.run_id, "val_loss")] == [1, 2]

    monkeypatch.setattr("tuneyard.report.page.write_report", lambda folder: 1 / 0)
    assert run([*command, "--mlflow", "off"]) == 0
    assert "Warning: The report could not be written" in capsys.readouterr().out
    assert tuneyard.search(resume="s").best.trial == 1
    assert (status("s"), Counter(log.read_text().splitlines())) == (found, epochs)


def test_keras_winner_predicts_as_its_repeat_scored(shop_files):
    grid = {"layers": [8], "batch_size": 64, "optimizer": "SGD", "lr": [1e-6, 0.05]}
    flags = {"target": "rent", "drop": "band", "stop": 3, "mlflow": "off", "output": "s"}
    before = tuneyard.search("a", **shop_files, **grid, **flags, concurrency=1).best
    # Gives the setting that learns nothing the luck to top the leaderboard.
    journal, luck = Path("s/journal/000001.jsonl"), status("s")["trials"][0]["history"][-1]
    journal.write_text(journal.read_text().replace(repr(luck["val_loss"]), "0.0"))
    assert status("s")["best"]["trial"] == 0

    assert run(["confirm", "s", "--seeds", "2"]) == 0
    best = status("s")["best"]
    assert best["trial"] == before.trial and best["repeat"] and best["test"] != before.test
    for split, expected in {
        "val": best["metrics"]["val_rmse"],
        "test": best["test"]["rmse"],
    }.items():
        rows = pd.read_csv(shop_files[split])
        errors = tuneyard.load("s").predict(rows)["prediction"] - rows["rent"]
        assert np.sqrt((errors**2).mean()) == pytest.approx(expected, rel=1e-5)
