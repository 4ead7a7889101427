"""MLflow in a database server. The tests of PostgreSQL skip where it is not installed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from support.running import ROOT
from support.simulation import make_folder

from tuneyard.errors import InputError
from tuneyard.spec.tracking import artifact_folder, tracking_uri
from tuneyard.store.folder import SearchFolder
from tuneyard.tracking.process import MirrorProcess

PREDICT = """
import sys
uri, model, data, absent = sys.argv[1:]
sys.modules[absent] = None
import mlflow, pandas
mlflow.set_tracking_uri(uri)
mlflow.pyfunc.load_model(model).predict(pandas.read_csv(data)).to_csv("out.csv")
assert "mlartifacts" in sys.modules["tuneyard"].__file__
"""


@pytest.fixture(scope="module")
def postgres():
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not (initdb := next(filter(None, found), None)):
        pytest.skip("needs PostgreSQL")
    user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as data:
        shutil.chown(data, user or os.getuid())

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", data, *arguments]
            subprocess.run(command, user=user, cwd="/", check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=ann", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "-l", f"{data}/log")
        try:
            yield f"postgresql://ann@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "backend", "absent"),
    [("format2/table", "jax", "tensorflow"), ("format1/own_keras", "tensorflow", "jax")],
)
def test_winner_outlives_its_search_and_loads_elsewhere_with_the_backend_that_it_names(
    postgres, tmp_path, monkeypatch, search, backend, absent
):
    import mlflow

    folder = shutil.copytree(ROOT / "tests/releases" / search, tmp_path / "s")
    (folder / "journal/000002.jsonl").unlink()  # Back to where it had just finished.
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", backend)
    assert MirrorProcess(SearchFolder(folder), tracking_uri(postgres)).finish(None) is None
    shutil.rmtree(folder)

    client = mlflow.MlflowClient(postgres)
    experiment = client.get_experiment_by_name(backend).experiment_id
    (run,) = client.search_runs([experiment], "tags.`tuneyard.winner` LIKE 'trial%'")
    (pins,) = tmp_path.glob("mlartifacts/models/*/artifacts/requirements.txt")
    names = {pin.partition("==")[0] for pin in pins.read_text().split()}
    assert backend in names and absent not in names

    (elsewhere := tmp_path / "elsewhere").mkdir()
    weather = pd.read_csv(ROOT / "data/samples/weather.csv.gz")[::2000]
    weather.to_csv(elsewhere / "rows.csv", index=False)
    env = {k: v for k, v in os.environ.items() if k != "KERAS_BACKEND"}
    env["PYTHONPATH"] = str(ROOT / "tests/support/site")  # And no folder that holds Tuneyard.
    arguments = [postgres, run.data.tags["tuneyard.model"], "rows.csv", absent]
    subprocess.run([sys.executable, "-c", PREDICT, *arguments], cwd=elsewhere, env=env, check=True)
    predicted = pd.read_csv(elsewhere / "out.csv", index_col=0)
    assert len(predicted) == len(weather) and predicted.notna().all(axis=None)
    if backend == "jax":
        expected = json.loads((ROOT / "tests/releases/format2/expected.json").read_text())
        assert list(predicted["prediction_temp"]) == pytest.approx(
            expected["prediction_temp"], rel=1e-4
        )


@pytest.mark.slow
def test_experiment_whose_models_would_be_lost_gets_a_lasting_place(
    postgres, tmp_path, monkeypatch
):
    from tuneyard.tracking.mirror import Mirror, connect

    monkeypatch.setattr("mlflow.set_tracking_uri", lambda uri: None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "earlier")
    connect(postgres).create_experiment("earlier", "/tmp/tmpk3_x9w1q/mlruns/1")
    Mirror(make_folder(tmp_path / "s"), postgres, artifact_folder(postgres))
    place = connect(postgres).get_experiment_by_name("earlier").artifact_location
    assert place == (tmp_path / "mlartifacts").as_uri()


@pytest.mark.parametrize(
    ("scheme", "module", "package"),
    [
        ("postgresql+psycopg", "psycopg", r"'psycopg\[binary]'"),
        ("mysql", "MySQLdb", "mysqlclient"),
        ("mysql+pymysql", "pymysql", "pymysql"),
        ("mssql", "pyodbc", "pyodbc"),
    ],
)
def test_missing_driver_is_named_before_the_search(monkeypatch, tmp_path, scheme, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    uri = f"{scheme}://ann:hunter2@127.0.0.1/db"
    with pytest.raises(InputError, match=f"`pip install {package}`") as refusal:
        tracking_uri(uri)
    assert "hunter2" not in str(refusal.value)
    assert artifact_folder(uri) == tmp_path / "mlartifacts"


@pytest.mark.parametrize("uri", ["mysql+nosuch://127.0.0.1/db", "mssql://127.0.0.1:port/db"])
def test_address_that_cannot_work_is_refused(uri):
    with pytest.raises(InputError, match="not a database address"):
        tracking_uri(uri)
