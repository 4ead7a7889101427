"""Runs `mlflow models serve` on a model that is registered in a folder's mlflow.db."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil

MODELS = ["-m", "mlflow", "models"]


def environment(home):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db", "PATH": path}


@contextmanager
def served(home, name):
    """Yields a function that sends CSV text or JSON, and returns predictions or a 400's message."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", name, "--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, *MODELS, "serve", *flags]
    server = psutil.Popen(command, env=environment(home), cwd=home, stdout=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(body):
        kind = {"Content-Type": "text/csv" if isinstance(body, str) else "application/json"}
        text = body if isinstance(body, str) else json.dumps(body)
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", text.encode(), kind
        )
        try:
            return pd.DataFrame(json.load(direct.open(request, timeout=120))["predictions"])
        except urllib.error.HTTPError as error:
            assert error.code == 400
            return json.load(error)["message"]

    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None
            time.sleep(0.2)
        yield post
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()
