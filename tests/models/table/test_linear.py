"""The linear and the kernel learner, and what derived columns do for the trees."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1
from sklearn.linear_model import LogisticRegression, Ridge

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.table.regression import fit_linear
from tuneyard.models.table.predictor import TablePredictor
from tuneyard.models.table.trainer import TableTrainer

pytestmark = pytest.mark.slow

EVERYTHING = "linear+means+pairs+arithmetic"
CONFIGS = {
    "linear": {"family": "linear", "knots": 4},
    "kernel": {"family": "kernel"},
    "lightgbm": {"eta": 0.3, "num_leaves": 8, "derived": EVERYTHING},
    "forest": {"family": "forest", "max_leaf_nodes": 32, "derived": EVERYTHING},
}


def best_of(rows, config, epochs=8, **flags):
    """The trainer at its last epoch, and the scores of its best."""
    rows.to_csv("rows.csv", index=False)
    (folder := Path(f"data{len(list(Path().iterdir()))}")).mkdir()
    flags = {"data": "rows.csv", "target": "y", "cv": 2, "split": "random"} | flags
    prepare_table(TableFlags(**flags), 0, folder, auto=True)
    trainer = TableTrainer(WorkerContext(folder))
    trainer.start(config, 0, epochs)
    scores = [trainer.train_epoch(epoch + 1) for epoch in range(epochs)]
    return trainer, min(scores, key=lambda one: one["val_loss"])


def reviews(count, seed=0):
    random = np.random.default_rng(seed)
    filler, good = np.array([f"w{n}x" for n in range(200)]), random.random(count) < 0.5
    stems = np.where(good, "splendid", "dreadful")
    told = np.char.add(stems, random.choice(["", "ly", "ness"], count))
    notes = [" ".join([*random.choice(filler, 5), word]) for word in told]
    rows = {"note": notes, "shop": [f"s{n}" for n in random.integers(count // 4, size=count)]}
    rows |= {name: random.normal(size=count).round(3) for name in "ab"}
    return pd.DataFrame(rows).assign(y=np.where(good, "good", "bad"))


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_solver_finds_scikit_learns_coefficients(classes):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(300, 5)) * [1, 1, 10, 0.1, 1], random.uniform(0, 2, 300)
    y = x[:, :3] / [1, 1, 10] + random.normal(size=(300, 3))
    y = y[:, :classes].argmax(axis=1) if classes else y
    theirs = LogisticRegression(C=0.5, tol=1e-8) if classes else Ridge(2)
    theirs.set_params(fit_intercept=False).fit(x, y, weights)
    ours = fit_linear(x, y, weights, 2, np.zeros(theirs.coef_.T.shape))
    np.testing.assert_allclose(ours, theirs.coef_.T, atol=0.02)


@pytest.mark.parametrize("name", ["linear", "lightgbm", "forest"])
def test_export_reads_prose_even_in_unseen_words_and_holds_none_of_it(name):
    trainer, scores = best_of(reviews(400), CONFIGS[name], 4)
    trainer.export(Path("best"))
    new = reviews(100, seed=1)
    new["note"] = new["note"].str.upper().str.replace("NESS", "ISH")
    predicted = TablePredictor(Path("best")).predict(new)["prediction"]
    assert scores["val_accuracy"] > 0.95 and (predicted == new["y"]).mean() > 0.95
    files = [file for file in Path("best").rglob("*") if file.is_file()]
    assert not any(b"splendid" in file.read_bytes() for file in files)
    for file in Path("best").rglob("*.npz"):
        dict(np.load(file, allow_pickle=False))


@pytest.mark.parametrize("name", CONFIGS)
def test_shuffled_targets_score_at_chance(name):
    rows = reviews(1000)
    rows = rows.assign(y=np.random.default_rng(1).permutation(rows["y"]))
    rows["code"] = [f"c{n}" for n in range(1000)]
    rows["remark"] = rows["code"] + " is the case " + rows["code"]
    assert best_of(rows, CONFIGS[name], 3)[1]["val_auc"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("column", ["note", "shop", "a"])
def test_table_of_any_one_column_is_learnt_and_predicted(name, column):
    rows = reviews(120)
    trainer, scores = best_of(rows, CONFIGS[name], 1, features=[column])
    trainer.export(Path("best"))
    gaps = rows[:3].assign(**{column: None})
    predicted = pd.concat(map(TablePredictor(Path("best")).predict, [rows[:1], gaps, rows[:0]]))
    assert np.isfinite([scores["val_loss"], *predicted["confidence"]]).all() and len(predicted) == 4


@pytest.mark.parametrize("config", [{"family": "linear"}, {"eta": 0.3, "derived": "linear+means"}])
def test_levels_of_four_rows_each_are_learnt(config):
    random = np.random.default_rng(0)
    shop = random.integers(3000, size=12_000)
    y = random.normal(size=3000)[shop] + random.normal(0, 0.3, 12_000)
    rows = pd.DataFrame({"shop": [f"s{n}" for n in shop], "y": y})
    assert best_of(rows, config, cv=1)[1]["val_r2"] > 0.7


def test_kernel_beats_trees_on_a_smooth_table_and_holds_no_training_row():
    x, y = make_friedman1(1000, noise=0.3, random_state=0)
    rows = pd.DataFrame(x).add_prefix("x").assign(y=y)
    trainer, kernel = best_of(rows, {"family": "kernel", "bandwidth": 3}, 10)
    assert kernel["val_rmse"] < 0.7 * best_of(rows, {"num_leaves": 4}, 30)[1]["val_rmse"]
    arrays, train = trainer.learners[0].arrays, trainer.learners[0].data.train
    points = train.numbers("standard")[:, arrays["columns"]] * arrays["scales"]
    assert np.linalg.norm(points[:, None] - arrays["centres"], axis=2).min() > 1e-3


def test_new_names_of_a_category_are_read_by_their_words_in_any_container():
    rows = reviews(400).assign(
        note=lambda rows: rows["y"] + " job " + (rows.index % 30).astype(str)
    )
    best_of(rows, {"family": "linear"}, features=["note"])[0].export(Path("best"))
    predict = TablePredictor(Path("best")).predict
    new = rows.assign(note=rows["note"].str.replace("job", "post"))
    assert (predict(new)["prediction"] == rows["y"]).all()
    listed = new.assign(note=new["note"].str.split().map(np.array))
    pd.testing.assert_frame_equal(predict(listed), predict(new))


def test_codes_of_rare_levels_say_nothing_of_a_file_that_is_sorted_by_its_target():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": [f"s{n}" for n in random.integers(1500, size=1000)]})
    train = best_of(rows.assign(y=np.arange(1000)), {}, 1)[0].learners[0].data.train
    assert abs(np.corrcoef(train.numbers("native")[:, 0], train.targets[:, 0])[0, 1]) < 0.15
