"""What every executor promises, and what `--debug` adds."""

import subprocess
from pathlib import Path

import pytest
from support.running import WALK, numbers, program, status

import tuneyard

EXECUTORS = {"ray": {"concurrency": 1}, "debug": {"debug": True}}
on_each = pytest.mark.parametrize("executor", EXECUTORS.values(), ids=EXECUTORS)
pytestmark = pytest.mark.slow


@on_each
@pytest.mark.parametrize("first", EXECUTORS.values(), ids=EXECUTORS)
def test_either_executor_resumes_the_others_search(first, executor, tmp_path, ray_cluster):
    flags = {"sampler": "tpe", "trials": 10, "checkpoint_freq": 1}
    tuneyard.search(WALK, **flags, debug=True, output="whole")
    (tmp_path / "log.full").touch()
    with pytest.raises(tuneyard.SearchFailed, match="disk is full"):
        tuneyard.search(WALK, **flags, **first, log=str(tmp_path / "log"), output="s")
    (tmp_path / "log.full").unlink()
    tuneyard.search(resume="s", **executor)
    assert numbers("s") == numbers("whole")
    resumed, whole = (
        {str(path.relative_to(top)) for path in Path(top).rglob("*e*/*/*")}
        for top in ("s", "whole")
    )
    # Trial 0 had written a line since its last checkpoint, so its file was copied, then set back.
    assert resumed == whole | {"interrupted/trial_0-1/steps.txt"}


@on_each
def test_failing_trial_ends_alone(executor, ray_cluster):
    tuneyard.search(WALK, schedule="grid", fault=["raise", "none"], **executor, output="s")
    failed, finished = status("s")["trials"]
    assert "the walk fell over" in failed["error"] and finished["state"] == "finished"


@on_each
def test_dry_run_creates_nothing(executor, ray_cluster):
    assert tuneyard.search(WALK, **executor, dry_run=True, output="s").best is None
    assert not Path("s").exists()


DEBUGGED = """
import ray
from tuneyard import SearchSpace

class Curious(ray.tune.Trainable):
    def step(self):
        print("Ray is running:", ray.is_initialized())
        secret = 6 * 7
        breakpoint()
        return {"loss": secret}

SPACE = SearchSpace(Curious, metric="loss", stop=2, mlflow="off")
"""


def test_debug_shows_prints_and_stops_at_a_breakpoint_and_quitting_interrupts():
    Path("curious.py").write_text(DEBUGGED)
    command = program("curious.py", "--debug", "--output", "s")
    done = subprocess.run(command, input="p secret\nc\nq\n", capture_output=True, text=True)
    assert "Ray is running: False" in done.stdout and "(Pdb) 42" in done.stdout
    assert (done.returncode, status("s")["state"]) == (130, "interrupted")


@pytest.mark.parametrize("flag", [{"concurrency": 2}, {"address": "auto"}, {"epoch_timeout": 5}])
def test_debug_refuses_what_would_have_no_effect(flag):
    with pytest.raises(tuneyard.InputError, match=f"--{next(iter(flag))} .* no effect"):
        tuneyard.search(WALK, debug=True, **flag)
