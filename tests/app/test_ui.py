import socket
import sys

import pytest

from tuneyard.app.mlflow_ui import MlflowUi, listen
from tuneyard.cli.main import run
from tuneyard.errors import InputError


def test_a_busy_port_is_passed_over_unless_it_was_asked_for():
    with socket.create_server(("127.0.0.1", 0)) as other:
        busy = other.getsockname()[1]
        with listen(None, busy, "--port") as ours:
            assert ours.getsockname()[0] == "127.0.0.1" and ours.getsockname()[1] != busy
        with pytest.raises(InputError, match=f"--port {busy} cannot be used: Address already"):
            listen(busy, 8501, "--port")


def test_without_streamlit_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "streamlit", None)
    assert run(["ui"]) == 2
    assert "[ui]" in capsys.readouterr().err


def test_a_stores_password_reaches_searches_by_the_environment_only():
    tracking = MlflowUi("https://ann:pw@mlflow.example", named=True)
    assert (tracking.address, tracking.named) == ("https://ann@mlflow.example", None)
    assert tracking.environment == {"MLFLOW_TRACKING_URI": "https://ann:pw@mlflow.example"}
