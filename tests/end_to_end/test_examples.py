"""The PyTorch examples learn, and go on from their checkpoints."""

import json
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
from support.running import FORKED_PYTHON, ROOT, status

import tuneyard
from tuneyard.cli.main import run

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
FLAGS = ["--mlflow", "off", "--debug"]
LEARNT = 0.9
"""Guessing gets one digit in ten right."""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On so small a model, torch's other threads only spin."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def accuracy(folder):
    return status(folder)["best"]["metrics"]["val_accuracy"]


def test_function_learns_and_goes_on_exactly():
    search = [str(EXAMPLES / "torch_function.py"), "--lr", "0.05", "--width", "32", *FLAGS]
    assert run([*search, "--stop", "4", "--output", "whole"]) == 0
    assert run([*search, "--stop", "2", "--output", "s"]) == 0
    assert run(["--resume", "s", "--stop", "4", "--debug"]) == 0
    assert status("s")["trials"] == status("whole")["trials"]
    assert accuracy("s") > LEARNT


def test_tuner_script_learns_and_restores(monkeypatch, capsys):
    class Brief(tuneyard.Tuner):
        def __init__(self, trainable, **arguments):
            super().__init__(trainable, **arguments, trials=trials, mlflow="off", debug=True)

    monkeypatch.setattr(tuneyard, "Tuner", Brief)
    monkeypatch.syspath_prepend(EXAMPLES)
    for trials in (1, 3):
        runpy.run_path(str(EXAMPLES / "torch_tuner.py"))
        found = status("results/digits")
        assert len(found["trials"]) == trials
        assert f"Loaded epoch {found['best']['epoch']} of" in capsys.readouterr().out
    assert accuracy("results/digits") > LEARNT


def test_script_learns_and_goes_on_from_its_checkpoint():
    program = [*FORKED_PYTHON, str(EXAMPLES / "torch_script.py"), "--epochs", "4"]
    command = shlex.join([*program, "--lr", "{lr}", "--checkpoint", "{checkpoint}"])
    flags = ["--lr", "0.03", "--metric", "val_loss", "--output", "s", *FLAGS]
    assert run(["script", command, *flags]) == 0
    assert accuracy("s") > LEARNT

    about = json.loads(Path("s/best/tuneyard.json").read_text())
    next_epoch = about.get("weights_epoch", about["epoch"]) + 1
    again = [*program, "--epochs", str(next_epoch), "--checkpoint", "s/best"]
    (line,) = subprocess.run(again, capture_output=True, check=True).stdout.splitlines()
    assert json.loads(line)["epoch"] == next_epoch and json.loads(line)["val_accuracy"] > LEARNT
