"""The winner in MLflow's registry, behind MLflow's own server."""

import json
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.running import FORKED_PYTHON, as_flags, tuneyard_run
from support.served import MODELS, environment, served

import tuneyard
from tuneyard.cli.main import run

pytestmark = pytest.mark.slow

NAME = "models:/shop band/1"
CSV = "note,town,age,area\nx,007,3,50\n,NA,,120\ny,,40,?\nz,7,7,81\n"
COLUMNS = ["area", "age", "town"]
ROWS = [
    ([50, 3, "007"], []),
    ([50, 3, "7"], []),
    ([120.5, 40, "NA"], []),
    (["?", 7, "east"], []),
    ([81, 20, "Atlantis"], ['unseen categories in "town"']),
    ([9000, 20, "7"], ['values of "area" far outside the training range']),
    ([None, None, None], ['missing values of "age", which had none in training']),
]
"""Cells, each with the warnings that they must get."""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a search `s`, whose winner is registered in its mlflow.db."""
    rng, towns = np.random.default_rng(0), ["007", "7", "NA", "east"]
    area, age, town = rng.uniform(20, 200, 600), rng.integers(0, 60, 600), rng.integers(0, 4, 600)
    band = np.where(area - age + 50 * town + rng.normal(0, 20, 600) > 150, "dear", "cheap")
    rows = {"area": np.where(age % 9, area, np.nan), "age": age, "town": np.take(towns, town)}
    with chdir(folder := tmp_path_factory.mktemp("served")):
        pd.DataFrame(rows | {"band": band}).to_csv("shops.csv", index=False)
        flags = {
            "data": "shops.csv",
            "target": "band",
            "family": "lightgbm",
            "trials": 2,
            "stop": 2,
        }
        flags |= {"mlflow": f"sqlite:///{folder}/mlflow.db", "register": "shop band", "output": "s"}
        tuneyard_run("auto", *as_flags(flags), "--debug")
        tuneyard_run("--resume", "s", "--debug")
    return folder


@pytest.fixture(scope="module")
def env(home):
    return environment(home)


@pytest.fixture(scope="module")
def post(home):
    with served(home, NAME) as post:
        yield post


def test_a_winner_is_registered_once_and_served_on_csv_as_predict_answers(home, env, post):
    import mlflow

    client = mlflow.MlflowClient(env["MLFLOW_TRACKING_URI"])
    (version,) = client.search_model_versions("name = 'shop band'")
    assert int(version.version) == 1

    (about,) = (home / "mlartifacts").rglob("MLmodel")
    model = mlflow.models.Model.load(about)
    needs = {line.partition("==")[0] for line in (about.parent / "requirements.txt").open()}
    assert "lightgbm" in needs and needs.isdisjoint({"jax", "keras", "ray", "tensorflow", "torch"})
    assert model.signature.inputs.input_names() == COLUMNS
    assert model.signature.outputs.required_input_names() == ["prediction", "confidence"]

    Path("new.csv").write_text(CSV)
    assert run(["predict", str(home / "s"), "--data", "new.csv", "--output", "out.csv"]) == 0
    expected = pd.read_csv("out.csv")[["prediction", "confidence"]]
    arguments = ["-m", NAME, "--env-manager", "local", "-t", "csv", "-i", "new.csv", "-o", "o"]
    subprocess.run([*FORKED_PYTHON, *MODELS, "predict", *arguments], env=env, check=True)
    batch = pd.DataFrame(json.loads(Path("o").read_text())["predictions"])
    for answer in (post(CSV), post(CSV.replace(",", ";")), batch):
        pd.testing.assert_frame_equal(answer.drop(columns="warnings"), expected)
    assert 'no column "area"' in post("town\neast\n")
    twice = {"columns": ["age", *COLUMNS], "data": [[9, 50, 3, "7"]]}
    assert 'two columns named "age"' in post({"dataframe_split": twice})
    assert "not a table" in post({"inputs": {"area": [1, 2], "age": [3], "town": ["7"]}})
    assert len(post(json.loads(model.get_serving_input(about.parent)))) == 1


def as_request(rows, form):
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object).assign(note="")
    records = frame.to_dict("records")
    return [
        frame.to_csv(index=False),
        {"dataframe_records": records},
        {"dataframe_split": frame.set_axis([7] * len(rows)).to_dict("split")},
        {"inputs": frame.to_dict("list")},
        # A gap may be an absent key, as long as some record has that key.
        {"instances": records[:1] + [{k: v for k, v in r.items() if v} for r in records[1:]]},
    ][form]


@pytest.mark.filterwarnings("ignore:Rows with")
def test_1000_mixed_requests_from_8_clients_each_get_their_own_answer(home, post):
    model = tuneyard.load(home / "s")
    alone = pd.concat(model.predict(pd.DataFrame([cells], columns=COLUMNS)) for cells, _ in ROWS)
    assert alone["confidence"].nunique() == len(ROWS)

    def ask(number):
        draw = random.Random(number)
        chosen = draw.choices(range(len(ROWS)), k=draw.randint(1, 4))
        rows, doubts = ([list(ROWS[at][part]) for at in chosen] for part in (0, 1))
        if number % 4 == 0:
            rows.insert(at := draw.randint(0, len(rows)), [60, f"bad {number}", "east"])
            refusal = f'Row {at + 1}: "bad {number}" in "age" cannot be read as a number.'
            assert refusal in post(as_request(rows, number % 5))
            return
        answer = post(as_request(rows, number % 5))
        assert list(answer["prediction"]) == list(alone["prediction"].iloc[chosen])
        assert list(answer["confidence"]) == pytest.approx(list(alone["confidence"].iloc[chosen]))
        assert list(answer.get("warnings", [])) == (doubts if any(doubts) else [])

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(ask, range(1000)))


def test_a_last_row_that_adds_up_the_others_gets_its_answer(post):
    assert len(post("area,age,town\n20,2,7\n30,3,east\n50,5,7\n100,10,east\n")) == 4


def test_loading_through_mlflow_takes_untidy_frames_and_leaves_mlflow_alone(home):
    import mlflow
    from mlflow.pyfunc import scoring_server

    (about,) = (home / "mlartifacts").rglob("MLmodel")
    before = [dict(vars(module)) for module in (mlflow.pyfunc, scoring_server)]
    model = mlflow.pyfunc.load_model(str(about.parent))
    assert [vars(module) for module in (mlflow.pyfunc, scoring_server)] == before

    columns = {"note": ["a", "b"], "area": ["50", "?"], "age": ["3", "7"], "town": ["007", "7"]}
    expected = tuneyard.load(home / "s").predict(pd.DataFrame(columns)).iloc[:, -2:]
    for rows in (columns, pd.DataFrame(columns).assign(area=[50, None], age=[3, 7])):
        pd.testing.assert_frame_equal(model.predict(rows), expected)
    with pytest.raises(mlflow.MlflowException, match='"two" in "age"'):
        model.predict({"area": 50, "age": "two", "town": "7"})


@pytest.mark.filterwarnings("ignore:Rows with")
def test_model_that_was_logged_with_typed_columns_takes_whole_numbers_and_gaps(home, tmp_path):
    import mlflow

    (about,) = (home / "mlartifacts").rglob("MLmodel")
    earlier = str(shutil.copytree(about.parent, tmp_path / "earlier"))
    rows = pd.DataFrame({"area": [50.0, 60], "age": [3.0, None], "town": ["007", "7"]})
    mlflow.models.set_signature(earlier, mlflow.models.infer_signature(rows))
    answers = mlflow.pyfunc.load_model(earlier).predict(rows.assign(area=[50, 60], age=[3, "?"]))
    assert answers["confidence"].equals(tuneyard.load(home / "s").predict(rows)["confidence"])
