"""A machine whose GPU Ray counts, and the framework cannot use."""

import subprocess
from pathlib import Path

import pytest
from support.running import FORKED_PYTHON, status

pytestmark = pytest.mark.slow

SPACE = """
from tuneyard import KerasTrainable, SearchSpace

class Driverless(type(KerasTrainable.model_family)):
    def gpu_problem(self, gpus):
        import ray
        return f"Install a driver for {len(ray.get_gpu_ids())} card."

class Blind(KerasTrainable):
    model_family = Driverless()

SPACE = SearchSpace(Blind, {"layers": [4]}, stop=1, mlflow="off", dashboard=False)
"""
PROGRAM = """
from tuneyard.cli.main import main
from tuneyard.engine import cluster
cluster.this_machine = lambda: cluster.Node(cpus=2, gpus=1)
main()
"""


def search(shop_files, *flags):
    Path("blind.py").write_text(SPACE)
    flags = [*flags, "--data", shop_files["data"], "--target", "rent", "--output", "s"]
    command = [*FORKED_PYTHON, "-c", PROGRAM, "blind.py", "--gpu", "1", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_search_says_so_first_and_last_and_trains_on_the_cpu(shop_files):
    code, said = search(shop_files)
    assert code == 0, said
    assert said.count("Trials run on the CPU. Install a driver for 1 card.") == 2
    assert "2 at a time, each on 1 CPU and 0 GPU" in said
    assert [trial["state"] for trial in status("s")["trials"]] == ["finished"]


def test_strict_search_is_refused_and_creates_nothing(shop_files):
    code, said = search(shop_files, "--strict_resources")
    assert (code, said) == (2, "Error: Install a driver for 1 card.")
    assert not Path("s").exists()
