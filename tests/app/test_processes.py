"""How Stop reaches a search, and what the app makes of one that has ended."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tuneyard.app import processes
from tuneyard.app.searches import Search, known
from tuneyard.core.process import user_name
from tuneyard.errors import InputError
from tuneyard.store.folder import SearchFolder


@pytest.fixture
def folder():
    return SearchFolder(Path("search").absolute())


def test_stop_asks_a_running_search_through_its_folder_and_leaves_nothing_in_an_idle_one(folder):
    folder.path.mkdir()
    processes.stop(folder)
    assert not [*folder.requests.take()]
    with folder.lock():
        processes.stop(folder)
    assert [(one.by, one.stop) for one in folder.requests.take()] == [(user_name(), "search")]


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
    assert [(entry.folder, entry.state) for entry in known()] == [("search", "not started")]
    assert 'Did you mean "table"?' in Search.read(folder).refusal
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
