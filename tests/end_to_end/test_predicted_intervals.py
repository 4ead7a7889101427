"""`predict --interval`, from a search to a file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tuneyard
from tuneyard.cli.main import run

pytestmark = pytest.mark.slow
RELEASES = Path(__file__).parents[1] / "releases"
QUICK = {"debug": True, "mlflow": "off"}


def sales(count, seed):
    """Online sales are ten times as noisy. Costs are never negative, and often zero."""
    rng = np.random.default_rng(seed)
    size, channel = rng.random(count), rng.choice(["shop", "online"], count)
    profit = 10 * size + rng.normal(size=count) * np.where(channel == "online", 5, 0.5)
    cost = np.maximum(0, 4 * size - 2 + rng.normal(size=count))
    rows = {"size": size, "channel": channel, "profit": profit, "cost": cost}
    return pd.DataFrame(rows | {"day": np.arange(count) // 5, "store": np.arange(count) % 97})


@pytest.mark.parametrize(
    "flags",
    [{}, {"split": "time:day", "refit": True}, {"split": "group:store", "cv": 1, "val_size": 0.4}],
    ids=["blend of folds", "refit by time", "by group"],
)
def test_intervals_cover_fresh_rows_and_follow_the_noise(flags):
    flags = flags | {"target": "profit,cost", "features": "size,channel", "family": ["lightgbm"]}
    folder = tuneyard.search("auto", data=sales(1500, 0), trials=2, stop=5, **flags, **QUICK).folder
    sales(4000, 1).to_csv("new.csv", index=False)
    assert (
        run(["predict", str(folder), "--data=new.csv", "--output=out.csv", "--interval=0.9"]) == 0
    )
    rows = pd.read_csv("out.csv")
    low, high = rows["prediction_profit_low"], rows["prediction_profit_high"]
    assert rows["profit"].between(low, high).mean() == pytest.approx(0.9, abs=0.04)
    widths = (high - low).groupby(rows["channel"]).mean()
    assert widths["online"] > 3 * widths["shop"]
    assert rows["prediction_cost_low"].min() == 0
    loaded = tuneyard.load(folder).predict(sales(4000, 1).set_axis(range(9, 4009)), interval=0.9)
    np.testing.assert_allclose(loaded["prediction_profit_high"], high, rtol=1e-6, atol=1e-6)


def test_intervals_by_time_widen_as_the_errors_of_trees_grow_along_a_trend():
    rng, day = np.random.default_rng(0), np.arange(1150)
    rows = pd.DataFrame({"day": day, "x": rng.normal(size=1150)})
    rows["y"] = 0.1 * day + rows["x"] + rng.normal(size=1150)
    flags = {"split": "time:day", "family": "lightgbm", "derived": "none", "trials": 1, "stop": 8}
    search = tuneyard.search("auto", data=rows[:1000], target="y", **flags, **QUICK)
    model = tuneyard.load(search.folder)
    found = model.predict(rows[1000:], interval=0.9)
    assert found["y"].between(found["prediction_low"], found["prediction_high"]).mean() > 0.7
    assert [one["column"] for one in model.evaluate(rows[1000:])["drift"]] == ["y"]


def test_a_text_model_has_intervals_as_far_as_its_rows_allow(reviews_csv, tiny_model):
    flags = {"first_sequence": "text", "label": "year", "model_name_or_path": tiny_model}
    search = tuneyard.search("text", data=reviews_csv, trials=1, stop=1, **flags, **QUICK)
    model, rows = tuneyard.load(search.folder), pd.read_csv(reviews_csv)
    found = model.predict(rows, interval=0.8)
    assert 0.6 < found["year"].between(found["prediction_low"], found["prediction_high"]).mean() < 1
    with pytest.raises(tuneyard.InputError, match="needs the errors of 199 validation rows"):
        model.predict(rows, interval=0.99)
    with pytest.raises(tuneyard.InputError, match="between 0 and 1"):
        model.predict(rows, interval=90)


@pytest.mark.parametrize(
    ("export", "message"),
    [("format2/text", "Only a model of numbers"), ("format1/table", "earlier release")],
)
def test_a_model_without_intervals_says_why(export, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.load(RELEASES / export).predict(pd.DataFrame(), interval=0.9)
