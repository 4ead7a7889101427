"""The option `--fork-server`, which starts `fork_server.py` for all of pytest's processes."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.running import FORKED_PYTHON

_WATCH_BY_PIPE = "RAY_enable_pipe_based_agent_to_parent_health_check"
"""Without it, Ray's agents end when they find that their parent is not the raylet."""


def fork_variables():
    """What an environment that is built from nothing needs, for the server to serve it."""
    names = ("TEST_FORK_SERVER", _WATCH_BY_PIPE)
    return {name: os.environ[name] for name in names if name in os.environ}


def pytest_addoption(parser):
    parser.addoption(
        "--fork-server",
        action="store_true",
        help="fork Ray's workers and other processes from one that has imported the libraries",
    )


def _is_on(config):
    # A fork cannot use CUDA once its parent has, and some imports may.
    possible = sys.platform == "linux" and not shutil.which("nvidia-smi")
    return possible and config.getoption("--fork-server")


def pytest_configure(config):
    if _is_on(config) and not hasattr(config, "workerinput"):  # xdist's workers share the one.
        stack = ExitStack()
        stack.enter_context(fork_server())
        config.add_cleanup(stack.close)


@contextmanager
def fork_server():
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv(_WATCH_BY_PIPE, "1")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            server = subprocess.Popen(
                [*command, str(listener.fileno())],
                env=os.environ | {"PYTHONHASHSEED": "0"},  # As Tuneyard gives its workers.
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        patch.setenv("TEST_FORK_SERVER", f"{folder}/socket")
        with server:
            yield


def pytest_collection_finish(session):
    """Waits until the server is ready, or Ray's own waits for its processes might run out."""
    if _is_on(session.config):
        forked = "import sys; assert 'ray' in sys.modules, 'The fork server is not serving.'"
        subprocess.run([*FORKED_PYTHON, "-c", forked], check=True)
