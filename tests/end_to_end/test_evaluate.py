"""`evaluate`, against a search's own test scores and against scikit-learn on `predict`'s output."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support.running import status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.s3 import place, upload

pytestmark = pytest.mark.slow
RELEASES = Path(__file__).parents[1] / "releases"
QUICK = {"debug": True, "mlflow": "off"}
TREES = QUICK | {"family": ["lightgbm"], "trials": 2, "stop": 3}


@pytest.fixture
def evaluate(capsys):
    def scores(folder, data, *flags):
        capsys.readouterr()
        assert run(["evaluate", str(folder), "--data", str(data), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return scores


def filled(scores):
    return {name: score for name, score in scores.items() if score is not None}


def assert_as_tested(found, folder, tolerance=1e-5):
    known = status(folder)
    tested = (known["ensemble"] or known["best"])["test"]
    assert found["rows"] == known["data"]["test_rows"]
    assert found["metrics"] == pytest.approx(tested, rel=tolerance, abs=1e-6)
    assert found["baselines"].keys() == known["baselines"].keys()
    for name, scores in known["baselines"].items():
        assert filled(found["baselines"][name]) == pytest.approx(
            filled(scores["test"]), rel=tolerance, abs=1e-6
        )


def dear_mistakes(truth, predicted):
    return np.mean((truth == 1) * predicted[:, 0])


@pytest.fixture(scope="module")
def rents(shop_files, tmp_path_factory):
    files = {"data": shop_files["data"], "test": shop_files["test"]}
    output = tmp_path_factory.mktemp("rents") / "s"
    return tuneyard.search(
        "auto", **files, target="rent", drop="band", output=output, **TREES
    ).folder


@pytest.fixture(scope="module")
def bands(shop_files, tmp_path_factory):
    """A network, with weights, a threshold of its own, and a metric that has no file."""
    space = tuneyard.SearchSpace(
        tuneyard.KerasTrainable, {"lr": 0.01}, metrics={"cost": lambda *a: dear_mistakes(*a)}
    )
    flags = {"target": "band", "sample_weight": "rent", "threshold": 0.3, "positive": "cheap"}
    flags |= {"backend": "tensorflow"}  # That of the other tests in this process.
    output = tmp_path_factory.mktemp("bands") / "s"
    return tuneyard.search(space, **shop_files, **flags, stop=3, output=output, **QUICK).folder


def test_a_blend_of_folds_and_its_baselines_score_as_in_the_search(rents, shop_files, evaluate):
    found, known = evaluate(rents, shop_files["test"]), status(rents)
    assert_as_tested(found, rents)
    intervals = known["intervals"]["ensemble" if known["ensemble"] else "winner"]
    assert found["intervals"]["rmse"] == pytest.approx(intervals["rmse"])
    assert found["drift"] == found["warnings"] == []
    assert evaluate(rents / "best", shop_files["test"]) == found


def test_weights_a_threshold_and_own_metrics_count_as_in_the_search(bands, shop_files, evaluate):
    assert_as_tested(found := evaluate(bands, shop_files["test"]), bands)
    rows = tuneyard.load(bands).predict(pd.read_csv(shop_files["test"]), probabilities=True)
    cheap, weights = rows["band"] == "cheap", {"sample_weight": rows["rent"]}
    theirs = {
        "accuracy": metrics.accuracy_score(rows["band"], rows["prediction"], **weights),
        "f1": metrics.f1_score(rows["band"], rows["prediction"], average="macro", **weights),
        "loss": metrics.log_loss(cheap, rows["probability_cheap"], **weights),
        "average_precision": metrics.average_precision_score(
            cheap, rows["probability_cheap"], **weights
        ),
        "cost": np.mean(~cheap * rows["probability_cheap"]),
    }
    assert {name: found["metrics"][name] for name in theirs} == pytest.approx(theirs, rel=1e-5)


def test_rows_without_a_label_are_left_out_and_counted(rents, shop_files):
    rows, model = pd.read_csv(shop_files["val"]), tuneyard.load(rents)
    rows.loc[:9, "rent"] = np.nan
    found, kept = model.evaluate(rows), model.predict(rows[10:])
    assert found["rows"] == 140 and "and 9 more: dropped, no target" in found["warnings"][0]
    assert found["metrics"]["r2"] == pytest.approx(
        metrics.r2_score(kept["rent"], kept["prediction"])
    )


def test_shifted_inputs_and_targets_are_named_with_their_size(rents, shop_files, capsys):
    rows = pd.read_csv(shop_files["val"]).assign(town="west")
    rows.assign(rent=rows["rent"] + 5000).to_csv("later.csv", index=False)
    assert run(["evaluate", str(rents), "--data", "later.csv"]) == 0
    said = capsys.readouterr().out
    assert "Drifted from the training rows: 2 columns" in said
    assert '"town": 100.0% of the rows have a new or rare value, against 0.0% in training' in said
    assert f"to {round(rows['rent'].mean() + 5000):,}." in said


def test_training_rows_are_recognised(rents, shop_files):
    mixed = pd.concat([pd.read_csv(shop_files["data"])[:40], pd.read_csv(shop_files["val"])])
    [warning] = tuneyard.load(rents).evaluate(mixed)["warnings"]
    assert warning.startswith("40 of the 190 rows are among those that trained")


def test_an_export_alone_keeps_its_trivial_baseline_and_its_drift(bands, shop_files, evaluate):
    found = evaluate(shutil.copytree(bands / "best", "alone"), shop_files["test"])
    trivial = status(bands)["baselines"]["trivial"]["test"]
    del trivial["cost"]
    assert found["baselines"] == {"trivial": pytest.approx(trivial)}
    assert found["drift"] == [] and "apart from its search" in found["warnings"][0]


def test_an_exported_trial_finds_its_search_and_no_other(rents, bands, shop_files, evaluate):
    trial = tuneyard.export(shutil.copytree(rents, "s"), 1, "trial", debug=True)
    found = evaluate("trial", shop_files["test"])
    assert found["metrics"] == pytest.approx(trial.test, rel=1e-5)
    assert found["baselines"] == evaluate(rents, shop_files["test"])["baselines"]
    shutil.rmtree("s")
    shutil.copytree(bands, "s")  # Another search of the same file.
    assert [*evaluate("trial", shop_files["test"])["baselines"]] == ["trivial"]


def test_a_search_and_rows_on_s3(rents, shop_files, bucket, evaluate):
    upload(rents, place(f"{bucket}/s"), "spec.json")
    place(f"{bucket}/test.csv").write_bytes(shop_files["test"].read_bytes())
    assert_as_tested(evaluate(f"{bucket}/s/best", f"{bucket}/test.csv"), rents)


def test_the_searchs_columns_serve_where_a_file_has_no_header(shop_files, evaluate):
    rows = pd.read_csv(shop_files["test"])
    rows.to_csv("rows.csv", header=False, index=False)
    rows[rows.columns[::-1]].assign(note="x").to_csv("named.csv", index=False)
    flags = {"data": "rows.csv", "columns": [*rows], "target": "rent", "cv": 1}
    folder = tuneyard.search("auto", **flags, **TREES).folder
    assert evaluate(folder, "rows.csv") == evaluate(folder, "named.csv")
    Path("rows.csv").write_text(shop_files["val"].read_text())
    found = evaluate(folder, "named.csv")
    assert [*found["baselines"]] == ["trivial"] and "It has changed since" in found["warnings"][0]


def test_one_row_of_one_class_has_scores_and_no_intervals(bands, shop_files, evaluate, capsys):
    pd.read_csv(shop_files["test"])[:1].to_csv("one.csv", index=False)
    found = evaluate(bands, "one.csv")
    assert (found["rows"], found["intervals"], found["drift"]) == (1, {}, [])
    assert found["metrics"]["auc"] is None and found["metrics"]["accuracy"] in (0, 1)
    assert run(["evaluate", str(bands), "--data", "one.csv"]) == 0
    assert "too few for intervals" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="band"), 'has no column "band"'),
        (lambda rows: rows.drop(columns="area"), 'has no column "area"'),
        (lambda rows: rows.assign(area="large"), "cannot be read as a number"),
        (lambda rows: rows.assign(band=None), "has a value for the target"),
        (lambda rows: rows.assign(band="free"), '"free" is not among the training labels'),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(bands, shop_files, change, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.load(bands).evaluate(change(pd.read_csv(shop_files["test"])))


def test_an_export_of_format_2_is_scored_and_says_what_it_lacks(evaluate):
    folder = shutil.copytree(RELEASES / "format2/text/best", "old")
    found = evaluate(folder, rows := RELEASES / "format2/topics.jsonl")
    rows = tuneyard.load(folder).predict(pd.read_json(rows, lines=True))
    right = [set(a) == set(b) for a, b in zip(rows["labels"], rows["prediction"], strict=True)]
    assert found["metrics"]["accuracy"] == pytest.approx(np.mean(right))
    assert found["drift"] is None and "earlier release" in found["warnings"][0]


@pytest.mark.parametrize(
    ("space", "file", "flags"),
    [
        ("text", "reviews_csv", {"first_sequence": "text", "label": "label", "threshold": "best"}),
        ("text", "reviews_csv", {"first_sequence": "text", "label": "year"}),
        ("text", "topics_jsonl", {}),
        ("tokens", "names_conll", {}),
        ("generate", "chats_jsonl", {}),
    ],
)
def test_text_models_and_their_baselines_score_as_in_the_search(
    space, file, flags, request, evaluate
):
    data = request.getfixturevalue(file)
    gap = "\n\n" if space == "tokens" else "\n"
    Path(test := f"test{data.suffix}").write_text(gap.join(data.read_text().split(gap)[:40]))
    model = request.getfixturevalue("tiny_writers" if space == "generate" else "tiny_model")
    flags = flags | {"model_name_or_path": model["chat"] if space == "generate" else model}
    flags |= {"trials": 1, "stop": 1, "lr": 3e-3, "precision": "fp32"}
    folder = tuneyard.search(space, data=data, test=test, **flags, **QUICK).folder
    assert_as_tested(found := evaluate(folder, test), folder, tolerance=1e-3)
    assert found["drift"] == [] and "among those that trained" in found["warnings"][-1]
    alone = evaluate(shutil.copytree(folder / "best", "alone"), test)["baselines"]
    assert alone.get("trivial", {}) == pytest.approx(found["baselines"].get("trivial", {}))
