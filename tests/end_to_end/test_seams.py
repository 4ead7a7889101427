"""A new family or scheduler is one file and one line of registration."""

from pathlib import Path

import pandas as pd
import pytest
from support.running import SPACES, WALK, status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core import registry


def test_toy_family_is_searched_resumed_shown_and_predicts(monkeypatch, capsys):
    monkeypatch.syspath_prepend(SPACES)
    monkeypatch.setitem(registry.FAMILIES, "constant", "toy_family:Constant")
    Path("rows.csv").write_text("y\n6\n10\n")
    search = [str(SPACES / "toy_family.py"), "--data", "rows.csv", "--output", "s", "--debug"]
    assert run(search) == run(["--resume", "s", "--stop", "3", "--debug"]) == 0
    assert [len(trial["history"]) for trial in status("s")["trials"]] == [3, 3]

    capsys.readouterr()
    assert run(["status", "s"]) == 0 and "predict s --data" in capsys.readouterr().out
    assert "trial 1" in Path("s/report.html").read_text().lower()
    assert run(["predict", "s", "--data", "rows.csv", "--output", "out.csv"]) == 0
    assert list(pd.read_csv("out.csv")["prediction"]) == [7, 7]


TOY_SCHEDULER = """
from tuneyard.decisions.schedulers import Scheduler

class OddOnesOut(Scheduler):
    rungs = [2]
    description = "odd trials stop after epoch 2"

    def decide(self, trial):
        return "stop" if trial.number % 2 and trial.epoch == 2 else "continue"
"""


def test_toy_scheduler_is_searched_resumed_and_shown(monkeypatch, capsys, tmp_path):
    with pytest.raises(tuneyard.InputError, match='--schedule cannot be "odd"'):
        tuneyard.search(WALK, schedule="odd")
    (tmp_path / "toy_scheduler.py").write_text(TOY_SCHEDULER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.SCHEDULERS, "odd", "toy_scheduler:OddOnesOut")
    tuneyard.search(WALK, schedule="odd", trials=2, debug=True, output="s")
    tuneyard.search(resume="s", trials=4, debug=True)
    assert "odd trials stop after epoch 2" in capsys.readouterr().out
    assert [len(trial["history"]) for trial in status("s")["trials"]] == [9, 2, 9, 2]
    assert run(["status", "s"]) == 0 and "2 finished, 2 pruned" in capsys.readouterr().out
    assert "pruned" in Path("s/report.html").read_text()
