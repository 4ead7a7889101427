"""Under default settings, new rows bear out a search's scores and probabilities."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support.running import status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.report.review import Review
from tuneyard.report.verdict import verdict
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

TREES = {"family": "lightgbm", "stop": 8, "trials": 2, "mlflow": "off", "debug": True}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def numbers(random, rows):
    return pd.DataFrame(random.normal(size=(rows, 3)).round(4)).add_prefix("x")


def search(rows, folder="search", **flags):
    rows.to_csv("rows.csv", index=False)
    tuneyard.search("auto", data="rows.csv", target="y", output=folder, **TREES | flags)
    return tuneyard.load(folder)


def said(folder="search"):
    return verdict(Review.read(SearchFolder.find(folder)))


@pytest.mark.filterwarnings("ignore:Rows with")
def test_a_trend_is_tested_on_later_days_and_the_export_learns_from_them(random, capsys):
    days = pd.date_range("2020", periods=630)
    rows = numbers(random, 630).assign(day=days, y=np.arange(630) / 10 + random.normal(size=630))
    model = search(rows[:600])
    assert model.predict(rows[600:]).prediction.min() > 56  # The test rows begin at 54.
    found = status("search")
    assert found["best"]["test"]["r2"] < 0 and 'split by time in "day"' in found["warnings"][0]
    capsys.readouterr()
    run(["status", "search"])
    assert found["warnings"][0] in capsys.readouterr().out
    assert found["warnings"][0] in html.unescape(Path("search/report.html").read_text())
    tuneyard.search(resume="search", trials=3, debug=True)
    assert status("search")["warnings"] == found["warnings"]


def test_a_feature_that_names_shops_gets_a_score_on_known_and_on_new_ones(random):
    shop = random.integers(100, size=2000)
    rows = numbers(random, 2000).assign(shop=[f"s{one}" for one in shop])
    search(rows.assign(y=rows.x0 + 3 * random.normal(size=100)[shop]))
    found = status("search")
    assert found["best"]["test"]["r2"] > 0.8 > 0.3 > found["new_entities"]["r2"]
    assert 'for a known "shop"' in said().remarks[0] and 'For a new "shop"' in said().remarks[1]


def test_noise_is_called_guessing_first_and_confirm_counts_the_rows_luck(random, capsys):
    noise = numbers(random, 200).assign(y=random.choice(["a", "b"], 200))
    search(noise, trials=1, feature_fraction=1)
    printed = capsys.readouterr().out
    assert printed.index("No better than guessing") < printed.index("Winner")
    low, high = status("search")["intervals"]["winner"]["accuracy"]
    assert low < 0.5 < high and high - low > 0.35
    run(["confirm", "search", "--seeds", "2", "--debug"])
    (finalist,) = status("search")["confirmation"]["finalists"]
    assert len(set(finalist["scores"])) == 1  # These trees ignore the seed.
    assert finalist["interval"][0] < np.log(2) < finalist["interval"][1]
    assert said().sentence.startswith("No better than guessing")


def test_class_weights_move_the_decision_and_the_rarer_class_is_the_positive(random, capsys):
    rows = numbers(random, 12_000)
    rows["y"] = np.where(random.logistic(size=12_000) < 1.5 * rows.x0 - 3, "fraud", "ok")
    new, is_fraud = rows[2000:], rows.y[2000:] == "fraud"
    answers = search(rows[:2000], class_weight="balanced").predict(new, probabilities=True)
    assert "fraud is positive" in capsys.readouterr().out and "guessing" not in said().sentence
    assert answers.probability_fraud.mean() == pytest.approx(is_fraud.mean(), abs=0.02)
    assert metrics.recall_score(is_fraud, answers.prediction == "fraud") > 0.65
    precision = metrics.average_precision_score(is_fraud, answers.probability_fraud)
    assert status("search")["best"]["metrics"]["val_average_precision"] == pytest.approx(
        precision, abs=0.1
    )
    answers = search(rows[:2000], "cut", threshold=0.2).predict(new, probabilities=True)
    assert ((answers.prediction == "fraud") == (answers.probability_fraud > 0.2)).all()


def test_rows_of_little_weight_do_not_choose_the_model(random):
    """They say the opposite of the others, so unweighted validation would prefer no learning."""
    rows = numbers(random, 900).assign(w=random.choice([0, 0.001, 1], 900))
    model = search(rows.assign(y=np.where(rows.w < 1, -3, 3) * rows.x0), sample_weight="w")
    predicted = model.predict(pd.DataFrame({"x0": [-1, 1], "x1": 0, "x2": 0})).prediction
    assert list(predicted) == pytest.approx([-3, 3], abs=0.5)
    assert status("search")["best"]["test"]["r2"] > 0.9
    run(["confirm", "search", "--seeds", "2", "--top", "1", "--debug"])
    assert "fresh seeds" in said().sentence and "gradient boosting baseline" in said().sentence


def test_a_target_that_was_never_negative_is_not_predicted_negative(random):
    rows = numbers(random, 600)
    model = search(rows.assign(y=(rows.x0 + rows.x1 - 1).clip(0)))
    assert model.predict(numbers(random, 600)).prediction.min() == 0


def test_class_that_appears_late_is_not_predicted_for_every_row(random):
    rows = numbers(random, 300).assign(day=pd.date_range("2020-01-01", periods=300))
    rows["y"] = np.where(rows.index > 250, "new", np.where(rows["x0"] > 0, "up", "down"))
    model = search(rows)
    assert (model.predict(rows)["prediction"] == rows["y"]).mean() > 0.9
