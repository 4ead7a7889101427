"""A new family, learner or scheduler is one file and one line of registration."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from support.running import SPACES, WALK, status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core import registry
from tuneyard.models.table import learner
from tuneyard.spec.space import find_space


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


@pytest.fixture
def auto_with_toy_learner(monkeypatch):
    find_space("auto")  # The space as it was is put back afterwards.
    monkeypatch.delitem(sys.modules, "tuneyard.search_spaces.auto")
    monkeypatch.delattr(tuneyard.search_spaces, "auto")
    monkeypatch.syspath_prepend(SPACES)
    monkeypatch.setattr(learner, "LEARNERS", [*learner.LEARNERS, "toy_learner:RIDGE"])


def test_toy_learner_is_searched_by_auto_joins_the_ensemble_and_predicts(
    auto_with_toy_learner, shop_files
):
    flags = shop_files | {"target": "rent", "drop": "band", "mlflow": "off", "debug": True}
    tuneyard.search("auto", **flags, derived="none", trials=2, stop=3, output="s")
    found = status("s")
    configs = [trial["config"] for trial in found["trials"]]
    assert [config["family"] for config in configs] == ["lightgbm", "ridge"]
    assert configs[1] == {"family": "ridge", "penalised": True, "penalty": 0.1}
    assert found["best"]["trial"] == 1
    assert {member["trial"] for member in found["ensemble"]["members"]} > {1}
    assert Path("s/best/trial1/ridge.npy").exists()

    assert run(["predict", "s", "--data", str(shop_files["test"]), "--output", "out.csv"]) == 0
    rows = pd.read_csv("out.csv")
    error = (rows["prediction"] - rows["rent"]).abs().mean()
    assert error == pytest.approx(found["ensemble"]["test"]["mae"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"penalty": -1}, "penalty must be a number above 0"),
        ({"family": "forest", "penalty": 1}, "--penalty counts.* holds in no trial"),
        ({"penalised": False, "penalty": 1}, "--penalty counts.* holds in no trial"),
        ({"family": "ridge", "backend": "jax"}, "--backend has no effect"),
    ],
)
def test_toy_learners_settings_are_checked(auto_with_toy_learner, flags, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.search("auto", **flags)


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
