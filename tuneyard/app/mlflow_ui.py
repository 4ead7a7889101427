"""MLflow's own UI, served beside the app, and the links into it."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tuneyard.app.processes import calling
from tuneyard.core.scratch import scratch_folder
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.tracking import sqlite_file, without_password
from tuneyard.tracking.process import PRIVATE

HOST = "127.0.0.1"
_PORT = 5000
_STORE = "MLFLOW_BACKEND_STORE_URI"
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
        self._named = named
        self._served = False

    @property
    def flags(self) -> list[str]:
        """What sends a new search to this store. A password goes by `environment` instead."""
        uri = self.store or "off"
        return ["--mlflow", uri] if self._named and uri == without_password(uri) else []

    @property
    def environment(self) -> dict[str, str]:
        secret = self.store and self.store != without_password(self.store)
        return {"MLFLOW_TRACKING_URI": str(self.store)} if secret else {}

    @contextmanager
    def serving(self, port: int | None, warn: Callable[[str], None]) -> Iterator[None]:
        """Serves a database. A tracking server has a UI of its own."""
        if not self.store or self.store.startswith((*_SERVERS, "databricks")):
            yield
            return
        with listen(port, _PORT, "--mlflow_port") as probe:
            port = probe.getsockname()[1]
        settings = {_STORE: self.store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with scratch_folder() as scratch:
            process = subprocess.Popen(
                [*calling(run_server), str(port)],
                env=os.environ | PRIVATE | settings,
                cwd=scratch,  # MLflow's server imports from its working folder.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self.address, self._served = f"http://{HOST}:{port}", True
            threading.Thread(target=self._watch, args=(process, warn), daemon=True).start()
            try:
                yield
            finally:
                self._served = False
                # Before `wait`, so that the id cannot have been reused.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _watch(self, process: subprocess.Popen[bytes], warn: Callable[[str], None]) -> None:
        last = ""
        for line in process.stdout or ():
            last = line.decode(errors="replace").strip() or last
        if self._served:
            self.address, self._served = None, False
            store = str(self.store)
            warn(f"MLflow's UI has stopped. {last.replace(store, without_password(store))}")

    def link(self, spec: SearchSpec) -> str | None:
        """Where to see a search: its own run if our server has it. Asks no other server."""
        if not self._served or spec.mlflow != without_password(str(self.store)):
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
        request = urllib.request.Request(
            f"{self.address}/api/2.0/mlflow/{question}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        unproxied = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with unproxied.open(request, timeout=1) as answer:
            return json.load(answer)


def _link(uri: str | None) -> str | None:
    return without_password(uri) if uri and uri.startswith(_SERVERS) else None


def run_server() -> None:
    """The server's process. It ends with the app, even if the app is killed."""

    def follow_the_app() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_the_app, daemon=True).start()
    options = ["--host", HOST, "--port", sys.argv[1], "--workers", "1", "--no-serve-artifacts"]
    if file := sqlite_file(os.environ[_STORE]):
        options += ["--default-artifact-root", str(Path(file).parent / "mlartifacts")]
        if not file.exists():
            from tuneyard.tracking.mirror import connect

            connect(os.environ[_STORE])  # Made in one step, since a search may want it too.

    from mlflow.cli import cli

    cli(["server", *options])
