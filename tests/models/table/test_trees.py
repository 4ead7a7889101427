"""Boosted trees, forests, and the choice of an ensemble."""

from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from tuneyard.core.family import SavedTrial, WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.encoder import TableEncoder, Unusable
from tuneyard.data.table.features import NATIVE
from tuneyard.data.table.folds import Folds
from tuneyard.data.table.prepare import prepare_table
from tuneyard.models.table.ensemble import ensemble_weights
from tuneyard.models.table.predictor import TablePredictor
from tuneyard.models.table.trainer import TableTrainer

TARGETS = ["rent", "rent,age", "band", "town"]


@pytest.fixture
def worker(shop_files, tmp_path):
    def worker(target, data=shop_files["data"], ensemble=1, **flags):
        flags = TableFlags(
            data=str(data), val={"v": str(shop_files["val"])}, target=target, **flags
        )
        prepare_table(flags, 0, tmp_path, auto=True)
        return WorkerContext(tmp_path, ensemble=ensemble)

    return worker


def trained(worker, epochs=3, **config):
    trainer = TableTrainer(worker)
    trainer.start({"eta": 0.25, **config}, 0, epochs)
    return trainer, [trainer.train_epoch(epoch + 1) for epoch in range(epochs)]


@pytest.mark.parametrize("target", TARGETS)
def test_steps_make_the_model_that_lightgbm_trains_in_one_go(worker, target, tmp_path):
    trainer, _ = trained(worker(target), num_leaves=4)
    trainer.export(tmp_path / "best")
    data = trainer.learners[0].data
    params = {"eta": 0.25, "num_leaves": 4, "verbosity": -1, "num_threads": 1}
    params |= {"band": {"objective": "binary"}}.get(target, {})
    params |= {"objective": "multiclass", "num_class": 3} if target == "town" else {}
    names = [data.encoder.inputs[at].name for at in data.encoder.owners(NATIVE)]
    rows = lightgbm.Dataset(
        data.train.numbers(NATIVE),
        data.train.targets.reshape(len(data.train), -1)[:, 0].copy(),
        categorical_feature=[at for at, name in enumerate(names) if name in ("town", "band")],
    )
    whole, val = lightgbm.train(params, rows, 12), data.val["v"].numbers(NATIVE)
    ours = lightgbm.Booster(model_file=tmp_path / "best/trees.txt")
    np.testing.assert_allclose(ours.predict(val), whole.predict(val), atol=1e-5)


@pytest.mark.parametrize("target", ["y", "y,z", "band"])
def test_exported_forest_predicts_rows_with_gaps_as_scikit_learn_does(
    target, tmp_path, monkeypatch
):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(300, 4)), columns=list("abyz"))
    rows = rows.assign(a=rows["a"].mask(rows["y"] > 1), band=np.where(rows["y"] > 0, "hi", "lo"))
    rows.to_csv("rows.csv", index=False)
    prepare_table(TableFlags(data="rows.csv", target=target, cv=1), 0, tmp_path, auto=True)
    kind = ExtraTreesClassifier if target == "band" else ExtraTreesRegressor
    grown, fit = [], kind.fit
    monkeypatch.setattr(kind, "fit", lambda *a: grown.append(fit(*a)) or a[0])
    trainer, scores = trained(WorkerContext(tmp_path), 5, family="forest", max_leaf_nodes=16)
    assert ["done" in one for one in scores] == [False] * 4 + [True]
    trainer.export(tmp_path / "best")

    encoder, rows = trainer.learners[0].data.encoder, rows.assign(b=rows["b"].mask(rows["z"] > 0))
    inputs = encoder.numbers(encoder.read(rows, Unusable())[0], NATIVE)
    predict = getattr(kind, "predict_proba", kind.predict)
    mean = np.mean([predict(one, inputs) for one in grown], axis=0).reshape(len(rows), -1)
    predictor = TablePredictor(tmp_path / "best")
    if target == "band":
        ours = predictor.predict(rows, probabilities=True).filter(like="probability")
        shares = np.bincount(trainer.learners[0].data.train.targets)
        plain = np.log((100 * mean + shares / shares.sum()) / 101)
        calibrated = TableEncoder.load(tmp_path / "best").target.natural(plain)
        np.testing.assert_allclose(ours, calibrated, atol=1e-5)
    else:
        np.testing.assert_allclose(predictor.predict(rows), encoder.target.natural(mean), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lightgbm", "forest", "linear", "kernel"])
@pytest.mark.parametrize("target", TARGETS)
def test_loaded_and_continued_equals_never_stopping(worker, target, family, tmp_path):
    context, config = worker(target), {"eta": 0.25, "bagging_fraction": 0.5, "extra_trees": True}
    config |= {"family": family, "max_leaf_nodes": 8, "derived": "linear+pairs+arithmetic"}
    trained(context, 2, **config)[0].save(tmp_path / "saved")
    resumed, _ = trained(context, 0, **config)
    resumed.load(tmp_path / "saved")
    assert resumed.train_epoch(3) == trained(context, 3, **config)[1][-1]


def test_forest_trains_on_numbers_too_large_for_float32(tmp_path):
    size = np.random.default_rng(0).normal(size=200)
    pd.DataFrame({"size": np.where(size > 1, 1e300, size), "y": size}).to_csv(
        "rows.csv", index=False
    )
    prepare_table(TableFlags(data="rows.csv", target="y", cv=1), 0, tmp_path, auto=True)
    assert trained(WorkerContext(tmp_path), 1, family="forest")[1][0]["val_r2"] > 0.8


def test_gaps_and_categories_are_learnt_as_they_are(tmp_path):
    random = np.random.default_rng(0)
    shop, size = random.integers(40, size=4000), random.normal(size=4000)
    gap = random.random(4000) < 0.3
    rows = pd.DataFrame({"shop": [f"s{one}" for one in shop], "size": np.where(gap, np.nan, size)})
    rows.assign(y=shop % 2 + 2 * gap).to_csv("rows.csv", index=False)
    flags = TableFlags(data="rows.csv", target="y", task="regression", cv=1)
    prepare_table(flags, 0, tmp_path, auto=True)
    # Four trees of four leaves could not part twenty shops from twenty by their order.
    trainer, _ = trained(WorkerContext(tmp_path), 4, eta=1, num_leaves=4)
    trainer.export(tmp_path / "best")
    predicted = TablePredictor(tmp_path / "best").predict(rows)["prediction"]
    assert np.abs(predicted - shop % 2 - 2 * gap).mean() < 0.05


@pytest.mark.parametrize("metric", ["val_loss", "val_mae"])
def test_ensemble_takes_the_models_whose_errors_cancel_and_no_more_than_allowed(worker, metric):
    context = replace(worker("rent", ensemble=2), metric=metric)
    folds = Folds(context)
    noise, other = np.random.default_rng(0).normal(size=(2, *folds.truth.shape))
    outputs = [folds.truth + error for error in (noise, 1.1 * noise, 2 * other, -2 * noise)]
    assert ensemble_weights(folds, outputs, context) == pytest.approx(
        {0: 2 / 3, 3: 1 / 3}, abs=0.01
    )
    assert ensemble_weights(folds, outputs[:2], context) == {0: 1}


def test_trial_that_would_grow_without_bound_ends(worker):
    config = {"num_leaves": 256, "min_data_in_leaf": 1, "eta": 0.1}
    _, scores = trained(worker("rent"), 12, **config)
    assert "done" not in scores[0] and scores[-1]["done"]


def test_blend_that_leaves_out_the_winner_is_exported_and_both_are_tested(shop_files, tmp_path):
    flags = TableFlags(data=str(shop_files["data"]), target="rent", cv=1)
    prepare_table(flags, 0, tmp_path, auto=True)
    context, saved = WorkerContext(tmp_path, ensemble=2), []
    truth = Folds(context).truth
    noise, other = np.random.default_rng(0).normal(size=(2, *truth.shape))
    for number, error in enumerate([other / 2, noise, -noise]):
        trainer, _ = trained(context, number + 1)
        trainer.save(folder := tmp_path / f"trial{number}")
        np.save(folder / "val.npy", truth + error)
        saved.append(SavedTrial(number, {}, 0, number + 1, folder))
    found = trainer.finish(saved, tmp_path / "best", None)
    assert {member.trial for member in found.ensemble.members} == {1, 2}
    assert found.ensemble.test["loss"] < found.test["loss"]  # They have trained for longer.
