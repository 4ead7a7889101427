"""MLflow's own UI, served beside the app, and the links into it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tuneyard.app.guard import HOST, run_guarded
from tuneyard.core.process import calling
from tuneyard.core.scratch import scratch_folder
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.tracking import artifact_folder, without_password
from tuneyard.tracking.process import PRIVATE

_PORT = 5000
_SERVERS = ("http://", "https://")


def listen(asked: int | None, usual: int, flag: str) -> socket.socket:
    """On the port that was asked for, or else on the first free one from `usual` on."""
    if asked is None:
        for port in range(usual, usual + 20):
            with suppress(OSError):
                return socket.create_server((HOST, port))
    try:
        return socket.create_server((HOST, asked or 0))
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(
            f"{flag} {asked} cannot be used: {reason}. Name another, or leave the flag out."
        ) from None


class MlflowUi:
    def __init__(self, store: str | None, named: bool = False) -> None:
        """`store` is a tracking URI, or None for off. `named`: whether a flag gave it."""
        self.store = store
        self.address = _link(store)
        self.served = False
        """Whether `address` is our own server, which asks for the token."""
        self._token = ""
        uri = store or "off"
        has_password = uri != without_password(uri)
        self.named = uri if named and not has_password else None
        """The `--mlflow` of a new search. A password goes by `environment` instead."""
        self.environment = {"MLFLOW_TRACKING_URI": uri} if has_password else {}

    @contextmanager
    def serving(self, port: int | None, token: str, warn: Callable[[str], None]) -> Iterator[None]:
        """Serves a database, behind the token. A tracking server has a UI of its own."""
        if not self.store or self.store.startswith((*_SERVERS, "databricks")):
            yield
            return
        with scratch_folder() as scratch:
            with listen(port, _PORT, "--mlflow_port") as listener:
                process = subprocess.Popen(
                    calling(__name__, "run_server"),
                    env=os.environ | PRIVATE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                    cwd=scratch,  # For whatever MLflow writes into its working folder.
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                settings = [listener.fileno(), token, self.store, str(artifact_folder(self.store))]
                self.address = f"http://{HOST}:{listener.getsockname()[1]}"
            assert process.stdin
            os.write(process.stdin.fileno(), f"{json.dumps(settings)}\n".encode())
            self.served, self._token = True, token
            threading.Thread(target=self._watch, args=(process, warn), daemon=True).start()
            try:
                yield
            finally:
                self.served = False
                # Before `wait`, so that the id cannot have been reused.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _watch(self, process: subprocess.Popen[bytes], warn: Callable[[str], None]) -> None:
        last = ""
        for line in process.stdout or ():
            if re.match(rb"[\w.]*(Error|Exception): ", line):
                last = line.decode(errors="replace").strip()
        if self.served:
            self.address, self.served = None, False
            store = str(self.store)
            warn(f"MLflow's UI has stopped. {last.replace(store, without_password(store))}")

    def link(self, spec: SearchSpec) -> str | None:
        """Where to see a search: its own run if our server has it. Asks no other server."""
        if not self.served or spec.mlflow != without_password(str(self.store)):
            return _link(spec.mlflow)
        with suppress(OSError, ValueError, LookupError):
            found = self._ask("experiments/search", max_results=1000)["experiments"]
            query = {
                "experiment_ids": [experiment["experiment_id"] for experiment in found],
                "filter": f"tags.`tuneyard.search` = '{spec.id}'",
                "order_by": ["attributes.start_time ASC"],  # The parent comes first.
            }
            run = self._ask("runs/search", max_results=1, **query)["runs"][0]["info"]
            page = f"experiments/{run['experiment_id']}/runs/{run['run_id']}"
            return f"{self.address}/#/{page}?workflowType=machine_learning"
        return self.address

    def _ask(self, question: str, **body: Any) -> Any:
        """Not by `urllib`, which would send the token through the environment's proxy."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._token}"}
        with closing(HTTPConnection(str(self.address).removeprefix("http://"), timeout=1)) as ours:
            ours.request("POST", f"/api/2.0/mlflow/{question}", json.dumps(body), headers)
            return json.load(ours.getresponse())


def _link(uri: str | None) -> str | None:
    return without_password(uri) if uri and uri.startswith(_SERVERS) else None


def run_server() -> None:
    """The server's process. It ends with the app, even if the app is killed.

    Not `mlflow server`, which would listen on a port of its own, outside the guard.
    """
    descriptor, token, store, artifacts = json.loads(sys.stdin.readline())

    def follow_the_app() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_the_app, daemon=True).start()

    from mlflow.server import constants, handlers

    from tuneyard.tracking.mirror import connect

    connect(store, Path(artifacts))  # Makes the database in one step: a search may want it too.
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(store, store, artifacts)

    from mlflow.server.fastapi_app import app

    run_guarded(app, socket.socket(fileno=descriptor), token)
