"""A failure is given its real cause."""

import os
import signal
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from support.running import ROOT, WALK, status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.engine.faults import describe_death


def errors(faults, **flags):
    class Unpicklable(Exception):
        def __init__(self, code, *, where):
            super().__init__(f"code {code} at {where}")
            self.handle = (line for line in "")

    class Faulty(tune.Trainable):
        def step(self):
            fault = self.config["fault"]
            if fault == "name":
                raise OSError("cannot open " + os.fsdecode(b"\xfcber.png"))
            if fault == "unpicklable":
                raise Unpicklable(7, where="disk")
            if fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            return {"loss": {"none": None, "text": "0.5", "list": [1, 2]}.get(fault, 1.0)}

    params = {"fault": tune.grid_search(["fine", *faults])}
    space = tuneyard.SearchSpace(Faulty, params, metric="loss", stop=1, mlflow="off")
    tuneyard.search(space, output="s", **flags)
    return [trial["error"] for trial in status("s")["trials"][1:]]


def test_score_that_is_no_number_is_shown():
    none, text, listed = errors(["none", "text", "list"], debug=True)
    assert 'reported None for "loss"' in none and "'0.5'" in text and "[1, 2]" in listed


@pytest.mark.slow
def test_awkward_exception_is_shown_and_a_death_is_not_blamed_on_memory(ray_cluster):
    name, unpicklable, crash = errors(["name", "unpicklable", "crash"])
    assert "OSError: cannot open \\udcfcber.png" in name and "code 7 at disk" in unpicklable
    assert "died with no Python error" in crash and "memory" not in crash.lower()


@pytest.mark.parametrize("cause", [(ray.exceptions.OutOfMemoryError("full"), False), (None, True)])
def test_memory_is_blamed_when_ray_or_the_kernel_says_so(cause):
    assert "out of memory" in describe_death(*cause)


@pytest.mark.parametrize("name", ["pandas", "numpy"])
def test_file_that_hides_a_library_from_every_worker_is_named(name, capsys):
    Path(f"{name}.py").write_text("x = 1")
    assert run([str(WALK)]) == 2
    assert f"{name}.py is imported in place of the library" in capsys.readouterr().err


def test_file_that_hides_a_library_from_the_space_is_named():
    Path("colorsys.py").write_text("x = 1")
    Path("mine.py").write_text(
        "import sys; sys.modules.pop('colorsys', None)\nfrom colorsys import rgb_to_hls"
    )
    with pytest.raises(tuneyard.InputError, match="colorsys.py is imported in place of"):
        tuneyard.search("mine.py")
    del sys.modules["colorsys"]


def test_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(SystemExit, match="inside WSL"):
        exec((ROOT / "tuneyard/__init__.py").read_text(), {})


def test_flag_that_the_schedule_does_not_read_is_warned_of(capsys):
    tuneyard.search(WALK, schedule="random", grace_period=3, debug=True, dry_run=True)
    assert "--grace_period has no effect under --schedule random" in capsys.readouterr().out
