"""The winner in MLflow's registry, behind MLflow's own server."""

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
import pytest
from support.running import as_flags, tuneyard_run

from tuneyard.cli.main import run

pytestmark = pytest.mark.slow

MODELS = [sys.executable, "-m", "mlflow", "models"]
CSV = "note,town,age,area\nx,east,3,50\n,north,,120\ny,,40,?\nz,south,7,81\n"


@contextmanager
def served(model, env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", model, "--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    server = psutil.Popen([*MODELS, "serve", *flags], env=env)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(body, kind):
        address = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(address, body.encode(), {"Content-Type": kind})
        return pd.DataFrame(json.load(direct.open(request, timeout=120))["predictions"])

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


def test_a_winner_is_registered_once_and_served_on_csv_as_predict_answers(shop_files, tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    flags = {"data": shop_files["data"], "target": "band", "drop": "rent", "family": "lightgbm"}
    flags |= {"trials": 2, "stop": 2, "mlflow": uri, "register": "shop band", "output": "s"}
    tuneyard_run("auto", *as_flags(flags), "--debug")
    tuneyard_run("--resume", "s", "--debug")
    (version,) = mlflow.MlflowClient(uri).search_model_versions("name = 'shop band'")
    assert int(version.version) == 1

    env = os.environ | {"MLFLOW_TRACKING_URI": uri}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    (about,) = Path("mlartifacts").rglob("MLmodel")
    model = mlflow.models.Model.load(about)
    types = [
        {c.name: c.type.name for c in s} for s in (model.signature.inputs, model.signature.outputs)
    ]
    assert types[0] == {"area": "double", "age": "double", "town": "string"}
    assert types[1] == {"prediction": "string", "confidence": "double"}

    Path("new.csv").write_text(CSV)
    assert run(["predict", "s", "--data", "new.csv", "--output", "out.csv"]) == 0
    expected = pd.read_csv("out.csv")[["prediction", "confidence"]]
    records = json.loads(pd.read_csv("new.csv").to_json(orient="records"))
    arguments = ["-m", (name := "models:/shop band/1"), "--env-manager", "local", "-t", "csv"]
    batch = subprocess.Popen([*MODELS, "predict", *arguments, "-i", "new.csv", "-o", "o"], env=env)
    with batch, served(name, env) as post:
        answers = [post(CSV, "text/csv"), post(CSV.replace(",", ";"), "text/csv")]
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post("town\neast\n", "text/csv")
        for key in ("dataframe_records", "instances"):
            answers.append(post(json.dumps({key: records}), "application/json"))
        assert len(post(model.get_serving_input(about.parent), "application/json")) == 1
    answers.append(pd.DataFrame(json.loads(Path("o").read_text())["predictions"]))
    for answer in answers:
        pd.testing.assert_frame_equal(answer, expected)
