"""`auto`, and what it shares with the Keras spaces: folds, weights, refits, ensembles, arrays."""

import json
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ray import tune
from sklearn import metrics
from support.running import FORKED_PYTHON, ROOT, as_flags, assert_mirrored, status, tuneyard_run

import tuneyard
from tuneyard.cli.main import run
from tuneyard.store.folder import SearchFolder
from tuneyard.trainables.auto import AutoTrainable

pytestmark = pytest.mark.slow

QUIET = {"mlflow": "off", "debug": True}
TREES = {"family": "lightgbm", "stop": 3, "trials": 2}
FOREST = {"family": "forest", "trials": 1}
NETWORK = {"layers": [8], "lr": 0.02, "batch_size": 64, "optimizer": "Adam", "stop": 8}
NETWORK |= {"backend": "tensorflow"}  # That of the other tests in this process.
SERVE = """
import sys, mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model(sys.argv[2])
model.predict(pandas.read_csv(sys.argv[3])).to_csv("served.csv", index=False)
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def bands(shop_files):
    return {
        "data": shop_files["data"],
        "test": shop_files["test"],
        "target": "band",
        "drop": "rent",
    }


def log_loss(rows):
    return metrics.log_loss(rows["band"], rows["probability_dear"])


def test_ensemble_of_both_families_is_one_model_to_predict_mlflow_and_the_report(bands, tmp_path):
    uri, flags = f"sqlite:///{tmp_path}/mlflow.db", {"cv": 2, "stop": 12}
    flags |= {"layers": [16], "lr": 0.02, "backend": "tensorflow", "mlflow": uri, "debug": True}
    flags |= {"family": ["lightgbm", "mlp"], "trials": 13}
    results = tuneyard.search("auto", **bands, **flags)
    found = status(results.folder)
    blend = found["ensemble"]
    families = {found["trials"][one["trial"]]["config"]["family"] for one in blend["members"]}
    assert families == {"lightgbm", "mlp"}
    assert blend["metrics"]["val_loss"] < found["best"]["metrics"]["val_loss"]

    shutil.copytree(results.folder / "best", "alone")
    files = ["--data", bands["test"], "--output", "out.csv"]
    assert tuneyard_run("predict", "alone", *files, "--probabilities", fresh=True).stderr == ""
    rows = pd.read_csv("out.csv")
    assert log_loss(rows) == pytest.approx(blend["test"]["loss"], rel=1e-5)
    assert (rows["prediction"] == rows["band"]).mean() == pytest.approx(blend["test"]["accuracy"])

    parent = assert_mirrored(uri, results.folder)
    assert parent.data.metrics["test_loss"] == pytest.approx(blend["test"]["loss"])
    model = f"runs:/{parent.info.run_id}/model"
    subprocess.run([*FORKED_PYTHON, "-c", SERVE, uri, model, bands["test"]], check=True)
    np.testing.assert_allclose(pd.read_csv("served.csv")["confidence"], rows["confidence"], 1e-5)
    page = (results.folder / "report.html").read_text()
    assert all(words in page for words in ("An ensemble of", "Calibration", "columns matter"))


def test_trees_alone_need_no_keras_and_predict_their_leaderboards_scores(shop_files):
    program = (
        "import sys; from tuneyard.cli.main import run; assert not run(sys.argv[1:]); "
        "assert not {'jax', 'keras', 'tensorflow'} & set(sys.modules)"
    )
    flags = shop_files | TREES | QUIET | {"target": "rent", "ensemble": 1, "output": "s"}
    files = ["--data", shop_files["val"], "--output", "out.csv"]
    for arguments in (["auto", *as_flags(flags)], ["predict", "s", *files]):
        subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    rows, found = pd.read_csv("out.csv"), status("s")
    rmse = metrics.root_mean_squared_error(rows["rent"], rows["prediction"])
    assert rmse == pytest.approx(found["best"]["metrics"]["val_rmse"], rel=1e-5)
    assert found["ensemble"] is None
    exported = SearchFolder(Path("s")).read_state().export
    assert exported.fit["importance"][0][0] in ("area", "band")


def test_prose_is_learnt_named_in_the_report_refitted_and_its_costs_are_told(capsys):
    rows = pd.read_csv(ROOT / "data/samples/sentiment.csv.gz")
    rows["noise"] = np.random.default_rng(0).normal(size=len(rows))
    rows[::2].to_csv("train.csv", index=False)
    rows[1::2].to_csv("test.csv", index=False)
    flags = {"data": "train.csv", "test": "test.csv", "target": "label", "trials": 3, "cv": 2}
    results = tuneyard.search("auto", **flags, **QUIET, refit=True)
    said, export = " ".join(capsys.readouterr().out.split()), results_export(results)
    predicted = tuneyard.load(results.folder).predict(rows[1::2])["prediction"]
    accuracy = (predicted == rows["label"][1::2]).mean()
    assert (
        accuracy == pytest.approx((export.ensemble or export).test["accuracy"]) and accuracy > 0.72
    )
    assert [name for name, _ in export.fit["importance"]] == ["text", "noise"]
    size = sum(file.stat().st_size for file in (results.folder / "best").rglob("*.*"))
    assert export.costs.size == pytest.approx(size, rel=0.05)
    assert f"It takes {export.costs.size / 1e6:.1f} MB, and predicts 1,000 rows in" in said


def results_export(results):
    return SearchFolder(results.folder).read_state().export


def test_many_classes_get_a_sane_baseline_and_on_a_short_budget_the_quick_learners_first(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 10))
    y = (x @ random.normal(size=(10, 50)) + random.gumbel(size=(2000, 50))).argmax(axis=1)
    pd.DataFrame(x).add_prefix("x").assign(y=[f"k{n}" for n in y]).to_csv("rows.csv", index=False)
    flags = {"data": "rows.csv", "target": "y", "cv": 1, "trials": 1, "stop": 2, **QUIET}
    short, long = (tuneyard.search("auto", **flags, time_budget=one) for one in (9, 900))
    assert (short.best.config["family"], long.best.config["family"]) == ("linear", "lightgbm")
    baselines = results_export(long).baselines
    assert (
        baselines["gradient boosting"]["test"]["loss"] < 0.8 * baselines["trivial"]["test"]["loss"]
    )


def test_small_table_gets_folds_and_is_told(bands, capsys):
    assert run(["auto", *as_flags(bands), "--dry_run"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "600 rows in 5 folds" in said and "--cv 1 uses one split" in said


def test_extended_search_chooses_its_ensemble_again_within_bounded_disk(bands):
    flags = bands | TREES | QUIET | {"cv": 2, "ensemble": 2, "keep": 1}
    whole = tuneyard.search("auto", **flags | {"trials": 24}, output="whole")
    tuneyard.search("auto", **flags, output="s")
    tuneyard.search(resume="s", trials=24, debug=True)
    assert status("s")["ensemble"] == status("whole")["ensemble"]
    listed = json.loads(Path("s/spec.json").read_text())["portfolio"]
    assert len(list((whole.folder / "checkpoints").iterdir())) <= 2 * 2 + len(listed)


def test_damaged_member_is_trained_again(bands):
    flags = bands | TREES | QUIET | {"cv": 2, "trials": 4, "derived": "none"}
    before = status(tuneyard.search("auto", **flags, output="s").folder)
    member = next(m for m in before["ensemble"]["members"] if m["trial"] != before["best"]["trial"])
    for file in Path("s/checkpoints").glob(f"t{member['trial']}-*/*/trees.txt"):
        file.write_text("cut")
    shutil.rmtree("s/best")
    tuneyard.search(resume="s", debug=True)
    assert status("s")["ensemble"] == before["ensemble"]


@pytest.mark.parametrize(("space", "model"), [("auto", TREES), ("auto", FOREST), ("a", NETWORK)])
def test_refit_learns_from_the_validation_rows(space, model, shop_files):
    rows = pd.read_csv(shop_files["val"])
    rows.assign(rent=rows["rent"] + 3000).to_csv("dearer.csv", index=False)
    flags = {"data": shop_files["data"], "val": "dearer.csv", "test": "dearer.csv", "ensemble": 1}
    flags |= model | QUIET | {"target": "rent"}
    plain, refit = (tuneyard.search(space, **flags, refit=one) for one in (False, True))
    assert refit.best.metrics == plain.best.metrics
    assert refit.best.test["mae"] < 0.9 * plain.best.test["mae"]
    predicted = tuneyard.load(refit.folder).predict(rows)["prediction"]
    assert (predicted - rows["rent"] - 3000).abs().mean() == pytest.approx(
        refit.best.test["mae"], rel=1e-4
    )


@pytest.mark.parametrize(("space", "model"), [("auto", TREES), ("auto", FOREST), ("a", NETWORK)])
def test_rows_without_weight_teach_nothing(space, model, shop_files):
    rows = pd.read_csv(shop_files["data"]).assign(weight=1)
    lies = rows.assign(band=np.where(rows["band"] == "dear", "cheap", "dear"), weight=0)
    pd.concat([rows, lies, lies]).to_csv("mixed.csv", index=False)
    flags = shop_files | {"data": "mixed.csv", "target": "band", "task": "classification"}
    results = tuneyard.search(space, **flags, **model, **QUIET, sample_weight="weight")
    assert results.best.test["accuracy"] > 0.75


@pytest.mark.parametrize("threshold", [0.9, "best"])
def test_threshold_is_stored_with_the_model(bands, threshold):
    flags = {"threshold": threshold, "positive": "dear", "ensemble": 1}
    results = tuneyard.search("auto", **bands, **TREES, **QUIET, **flags)
    rows = tuneyard.load(results.folder).predict(pd.read_csv(bands["test"]), probabilities=True)
    cut = results.best.metrics.get("threshold", threshold)
    assert cut != 0.5 and ((rows["probability_dear"] > cut) == (rows["prediction"] == "dear")).all()
    assert (rows["prediction"] == rows["band"]).mean() == results.best.test["accuracy"]


def test_own_metric_ranks_the_trials_and_one_that_raises_is_refused(bands):
    def search(metric):
        space = tuneyard.SearchSpace(
            trainable=AutoTrainable,
            params={"num_leaves": tune.grid_search([2, 8])},
            metrics={"brier": metric},
        )
        return tuneyard.search(space, **bands, **QUIET, stop=3, metric="val_brier", mode="min")

    results = search(lambda truth, predicted: np.mean((predicted[:, 1] - truth) ** 2))
    assert results.best.metrics["val_brier"] == results.dataframe()["val_brier"].min()
    rows = tuneyard.load(results.folder).predict(pd.read_csv(bands["test"]), probabilities=True)
    brier = metrics.brier_score_loss(rows["band"] == "dear", rows["probability_dear"])
    assert results.best.test["brier"] == pytest.approx(brier)
    with pytest.raises(tuneyard.InputError, match='"brier" raised IndexError.* probabilities'):
        search(lambda truth, predicted: predicted[:, 2].mean())


def test_own_metric_gets_the_targets_exactly_as_they_were_read(shop_files):
    def whole(truth, predicted):
        return np.mean(truth == truth.round())

    space = tuneyard.SearchSpace(trainable=AutoTrainable, metrics={"whole": whole})
    results = tuneyard.search(space, **shop_files, **QUIET, target="rent", stop=1)
    assert results.best.metrics["val_whole"] == results.best.test["whole"] == 1


def test_restoring_weights_that_have_seen_the_validation_rows_is_warned_of(bands, capsys):
    flags = bands | NETWORK | QUIET | {"stop": 1, "task": "classification"}
    tuneyard.search("a", **flags, cv=2, output="s")
    with pytest.raises(tuneyard.InputError, match="blends several"):
        tuneyard.search("a", **flags, restore="s")
    tuneyard.search("a", **flags, restore=next(Path("s/checkpoints").iterdir()))
    assert "differ in --cv" in capsys.readouterr().out


def test_confirmed_winner_joins_the_ensemble_that_predicts(bands):
    tuneyard.search("auto", **bands, **TREES, **QUIET, cv=2, output="s")
    assert run(["confirm", "s", "--top", "2", "--seeds", "2", "--debug"]) == 0
    found = status("s")
    rows = tuneyard.load("s").predict(pd.read_csv(bands["test"]), probabilities=True)
    assert log_loss(rows) == pytest.approx((found["ensemble"] or found["best"])["test"]["loss"])


@pytest.mark.parametrize(
    ("space", "flags", "message"),
    [
        ("auto", {"family": "lightgbm", "lr": 0.1}, "--lr counts.* holds in no trial"),
        ("auto", {"family": "lightgbm", "backend": "jax"}, "--backend has no effect"),
        ("auto", {"family": "catboost"}, "lightgbm"),
        ("auto", {"metric": "loss"}, "Rank by a val_ metric"),
        ("table", {"data": (np.eye(20), np.arange(20) % 2)}, "Arrays need a KerasModel"),
        ("auto", {"data": (np.eye(20), np.arange(20) % 2)}, "Arrays need a KerasModel"),
        ("text", {"ensemble": 3}, "--ensemble is for models of tables"),
    ],
)
def test_setting_that_would_be_ignored_is_refused(space, flags, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.search(space, **flags)


def test_convolutional_example_trains_on_arrays_and_predicts_from_an_npz_file(monkeypatch):
    brief = {"filters": 16, "lr": 0.01, "stop": 4, "output": "s", "backend": "tensorflow", **QUIET}
    monkeypatch.setattr(tuneyard, "search", partial(tuneyard.search, **brief))
    script = runpy.run_path(str(ROOT / "examples/convolutional.py"), run_name="__main__")
    assert status("s")["best"]["test"]["accuracy"] > 0.85
    np.savez("new.npz", x=script["images"], y=script["digits"].target)
    tuneyard_run("predict", "s", "--data", "new.npz", "--output", "out.csv")
    rows = pd.read_csv("out.csv")
    assert (rows["prediction"] == rows["y"]).mean() > 0.85
    with pytest.raises(tuneyard.InputError, match=r"shape \(8, 8\), and the model takes \(8, 8, 1"):
        tuneyard.load("s").predict(script["digits"].images)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((20, 4)), "y": np.ones(19)}, "differ in length: x 20, y 19"),
        ({"x": np.ones((20, 4)), "y": np.eye(20)}, "y.argmax"),
        ({"x": np.full((20, 4), np.nan), "y": np.arange(20) % 2}, r"x\[0\] holds NaN"),
        ({"x": np.full((20, 4), "a"), "y": np.arange(20) % 2}, "must hold numbers"),
        ({"x": np.array([None] * 20), "y": np.arange(20) % 2}, "bad.npz"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.search(ROOT / "examples/convolutional.py", data="bad.npz")


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_every_kind_of_model_reports_its_size_and_time_and_a_limit_picks_the_winner(
    shop_files, backend
):
    flags = shop_files | QUIET | {"target": "rent", "stop": 3, "trials": 3, "backend": backend}
    flags |= {
        "log": "log",
        "cv": 1,
        "constraint": "parameters<=1000",
        "metric": "val_rmse,predict_ms",
    }
    space = ROOT / "tests" / "support" / "spaces" / "counted_auto.py"
    tuneyard_run(space, *as_flags(flags), "--output", "s")
    found = status("s")
    trees, network, forest = (trial["history"] for trial in found["trials"])
    assert trees[0]["parameters"] < trees[1]["parameters"] and forest[0]["parameters"] > 1000
    assert network[0]["parameters"] == network[-1]["parameters"] > 16
    assert all(row["predict_ms"] > 0 for row in trees + network + forest)
    assert found["best"]["metrics"]["parameters"] <= 1000 and not found["ensemble"]
    assert found["best"]["trial"] in found["pareto"] and 2 not in found["pareto"]
