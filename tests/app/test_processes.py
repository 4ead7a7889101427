"""Which process Stop signals, and what the app makes of one that has ended."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tuneyard.app import processes
from tuneyard.app.searches import Search, known
from tuneyard.errors import InputError
from tuneyard.store.folder import SearchFolder

HOLD = """
import pathlib, signal, sys
from tuneyard.store.lock import DiskLock
signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
with DiskLock(pathlib.Path("search").absolute()).hold(print):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def folder():
    return SearchFolder(Path("search").absolute())


@contextmanager
def python(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        yield process


def test_stop_reaches_a_search_that_a_terminal_started(folder):
    with python(HOLD) as search:
        processes.stop(folder)
        assert search.wait(30) == 130


def test_stop_spares_a_process_that_only_has_the_number(folder):
    with python(HOLD) as search, python("print(flush=True); input()") as bystander:
        # As if the holder ran on another machine, where it has this number.
        folder.holder().lock.write_text(json.dumps({"pid": bystander.pid, "dashboard": None}))
        with pytest.raises(InputError, match="another machine"):
            processes.stop(folder)
        bystander.communicate(b"\n")
    assert (search.returncode, bystander.returncode) == (0, 0)


def test_a_launch_is_detached_and_has_its_secret_in_its_environment_only(folder, monkeypatch):
    waiting = [sys.executable, "-c", "import time; print('up'); time.sleep(60)"]
    monkeypatch.setattr(processes, "_program", lambda: waiting)
    launch = processes.start(folder, ["table"], {"HF_TOKEN": "sesame"})
    try:
        while launch.output() != "up\n":
            time.sleep(0.02)
        assert os.getsid(launch.pid) == launch.pid
        assert psutil.Process(launch.pid).environ()["HF_TOKEN"] == "sesame"
        assert not any("sesame" in file.read_text() for file in launch.log.parent.iterdir())
        assert Search.read(folder).status == "starting"
        with pytest.raises(InputError, match="Another process"):
            processes.start(folder, ["table"], {})
        # A record whose number has been given to another process.
        assert not launch.model_copy(update={"pid": os.getppid()}).is_alive()
    finally:
        os.kill(launch.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_search_that_is_refused_after_its_tab_has_closed_is_listed_with_the_reason(folder):
    launch = processes.start(folder, ["tabel"], {})
    while launch.is_alive():
        time.sleep(0.02)
    (search,) = map(Search.read, known())
    assert search.status == "not started" and 'Did you mean "table"?' in search.refusal
    assert not folder.path.exists()
    launch.forget()
    assert known() == []


def test_typed_keys_are_lent_to_their_own_search_only(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "own")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "own")
    monkeypatch.setitem(processes._secrets, "s3://b/typed", {"AWS_ACCESS_KEY_ID": "typed"})
    with processes.using_secrets("s3://b/typed"):
        assert (os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SESSION_TOKEN"]) == ("typed", "")
    assert (
        processes.child_environment(processes.secrets_of("s3://b/other"))["AWS_ACCESS_KEY_ID"]
        == "own"
    )
