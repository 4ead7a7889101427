"""A fork of `support/fork_server.py` behaves as the process that it replaces."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.running import FORKED_PYTHON, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TEST_FORK_SERVER" not in os.environ, reason="needs --fork-server"),
]

ECHO = """
import json, os, sys
print(json.dumps([sys.argv[1:], os.getcwd(), os.environ["WORD"], input()]))
sys.exit(3)
"""
IMPORTS = """
import sys
assert "ray" in sys.modules, "This is no fork."
assert not {"jax", "keras", "tensorflow", "torch", "transformers", "tuneyard"} & set(sys.modules)
import torch
assert "torch.nn" in sys.modules and "tensorflow" not in sys.modules
"""
WAITS = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


def python(*arguments, **variables):
    options = {"env": os.environ | variables, "input": "typed", "capture_output": True}
    return subprocess.run([*FORKED_PYTHON, *arguments], **options, text=True)


def test_fork_has_the_arguments_folder_variables_and_streams_and_gives_its_status():
    done = python("-c", ECHO, "--flag", WORD="given")
    assert json.loads(done.stdout) == [["--flag"], str(Path.cwd()), "given", "typed"]
    assert done.returncode == 3


def test_fork_sees_no_framework_until_it_imports_one():
    done = python("-c", IMPORTS)
    assert done.returncode == 0, done.stderr


def test_process_that_sets_what_a_library_reads_on_import_is_no_fork():
    assert "This is no fork." in python("-c", IMPORTS, JAX_ENABLE_X64="1").stderr


def test_fork_on_a_node_cannot_read_what_is_hidden_from_it():
    Path("secret").touch()
    node = {
        "PYTHONPATH": str(ROOT / "tests/support/node_site"),
        "HIDDEN_FROM_NODES": str(Path.cwd()),
    }
    done = python("-P", "-c", f"{IMPORTS}open({str(Path('secret').resolve())!r})", **node)
    assert "Not on this node" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("struck", ["stand-in", "fork"])
def test_signal_to_either_ends_both(struck, number):
    with subprocess.Popen([*FORKED_PYTHON, "-c", WAITS], stdout=subprocess.PIPE) as stand_in:
        fork = psutil.Process(int(stand_in.stdout.readline()))
        assert fork.pid != stand_in.pid
        (fork if struck == "fork" else stand_in).send_signal(number)
        assert stand_in.wait(60) == -number
    assert psutil.wait_procs([fork], timeout=60)[1] == []
