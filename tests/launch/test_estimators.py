"""`AutoClassifier` and `AutoRegressor`, as scikit-learn and its users call them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from support.running import FORKED_PYTHON, status

from tuneyard import AutoClassifier, AutoRegressor, InputError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_flushing")]

TINY = {"family": "linear", "trials": 1, "stop": 3, "val_size": 0.2}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows change the validation split",
}
AS_A_GUEST = """
import json, os, random, signal, sys
import numpy, threadpoolctl
from sklearn.datasets import load_diabetes
from tuneyard import AutoRegressor

def state():
    threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    generators = random.getstate(), numpy.random.get_state()[1].tolist()
    return dict(os.environ), os.getcwd(), signal.getsignal(2), threads, generators

before = state()
model = AutoRegressor(trials=2, stop=2).fit(*load_diabetes(return_X_y=True))
assert state() == before and not {"keras", "mlflow"} & sys.modules.keys()
"""


def elsewhere(code, *given):
    """The `answer` of the code, run in another process on a pickle of what is `given`."""
    start = "import pickle, sys; given = pickle.load(sys.stdin.buffer)"
    command = [*FORKED_PYTHON, "-c", f"{start}\n{code}\nprint(answer.tolist())"]
    done = subprocess.run(command, input=pickle.dumps(given), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return np.array(json.loads(done.stdout))


@pytest.fixture
def shops(shop_files):
    rows = pd.read_csv(shop_files["data"])
    return rows[["town", "area", "age"]], rows["rent"], rows["band"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [AutoClassifier(**TINY), AutoRegressor(**TINY)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_columns_must_keep_their_names():
    check_dataframe_column_names_consistency("AutoRegressor", AutoRegressor(**TINY))


def test_pipeline_scores_like_ridge_in_this_process_and_in_others():
    X, y = load_diabetes(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), AutoRegressor(**TINY))
    scores = cross_val_score(pipeline, X, y, cv=2)
    ridge = cross_val_score(make_pipeline(StandardScaler(), Ridge()), X, y, cv=2)
    assert scores == pytest.approx(ridge, abs=0.05)
    code = "from sklearn.model_selection import cross_val_score\n"
    code += "answer = cross_val_score(*given, cv=2, n_jobs=2)"
    assert elsewhere(code, pipeline, X, y) == pytest.approx(scores)


def test_grid_search_sets_flags_that_the_estimator_was_not_given():
    X, y = load_wine(return_X_y=True, as_frame=True)
    grid = {"features": [["ash"], ["flavanoids", "proline", "hue"]], "seed": np.arange(1)}
    found = GridSearchCV(AutoClassifier(**TINY), grid, cv=2, error_score="raise").fit(X, y)
    assert found.best_estimator_.features == grid["features"][1] and found.best_score_ > 0.8
    assert clone(found.best_estimator_).get_params() == found.best_estimator_.get_params()


def test_importance_agrees_with_scikit_learns(shops):
    X, y = shops[0].assign(y=np.random.default_rng(1).random(600), same=1), shops[1]
    model = AutoRegressor(**TINY).fit(X, y)
    theirs = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert list(model.results_.importance()["column"]) == ["area", "town", "age", "y"]
    assert model.feature_importances_ == pytest.approx(theirs, rel=0.3, abs=0.02)


@pytest.mark.parametrize("labels", [("a", "A"), ("?", ""), (True, False), (7.0, -1.0)])
def test_labels_come_back_as_they_were_given(shops, labels):
    y = np.where(shops[2] == "dear", *labels)
    model = AutoClassifier(**TINY, positive=labels[0], threshold=0.9).fit(shops[0], y)
    predicted = model.predict(shops[0])
    assert predicted.dtype == y.dtype and (predicted == y).mean() > 0.6
    chances = model.predict_proba(shops[0])[:, model.classes_.tolist().index(labels[0])]
    assert ((chances > 0.9) == (predicted == labels[0])).all()


def test_rows_whose_categories_are_all_new_get_a_warning_and_answers(shops):
    model = AutoRegressor(**TINY).fit(shops[0], shops[1])
    with pytest.warns(UserWarning, match='unseen categories in "town"'):
        assert np.isfinite(model.predict(shops[0].assign(town="west"))).all()


def test_leak_is_a_warning(shops):
    with pytest.warns(UserWarning, match='"copy" alone all but gives'):
        AutoRegressor(**TINY).fit(shops[0].assign(copy=shops[1]), shops[1])


def test_pickle_predicts_in_a_process_that_has_none_of_the_files(shops):
    model = AutoClassifier(trials=3, stop=3, output="kept").fit(shops[0], shops[2])
    assert status("kept")["data"] == {"train_rows": 600, "val_rows": 600, "test_rows": 0}
    Path("kept").rename("gone")
    pickled, expected = pickle.dumps(model), model.predict_proba(shops[0])
    del model
    code = "answer = pickle.loads(given[0]).predict_proba(given[1])"
    assert elsewhere(code, pickled, shops[0]) == pytest.approx(expected)


def test_fit_prints_nothing_and_leaves_nothing(tmp_path):
    for name in (folders := ("TMPDIR", "XDG_CACHE_HOME")):
        Path(name).mkdir()
    variables = os.environ | {name: str(tmp_path / name) for name in folders}
    done = subprocess.run([sys.executable, "-c", AS_A_GUEST], env=variables, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert {path.name for path in tmp_path.rglob("*")} == set(folders)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"random_state": 1}, "give seed"),
        ({"target": "age"}, r"fit\(X, y\) gives it"),
        ({"trails": 1}, "Did you mean --trials"),
    ],
)
def test_argument_that_means_nothing_is_refused(shops, flags, message):
    with pytest.raises(InputError, match=message):
        AutoRegressor(**flags).fit(shops[0], shops[1])


def test_counting_columns_and_levels_that_differ_in_case_are_learnt_from():
    genes = np.random.default_rng(0).choice(["AA", "Aa", "aa"], 200)
    X = pd.DataFrame({"day": np.arange(200), "gene": pd.Categorical(genes)})
    y = X["day"] / 100 + (genes == "Aa")
    assert AutoRegressor(**TINY | {"stop": 8}).fit(X, y).score(X, y) > 0.95


def test_forked_worker_leaves_the_models_files_as_it_exits(shops):
    model = AutoRegressor(**TINY).fit(*shops[:2])
    code = "import os\nif not os.fork(): sys.exit()\nos.wait()\n"
    code += "answer = pickle.loads(pickle.dumps(given[0])).predict(given[1])"
    np.testing.assert_allclose(elsewhere(code, model, shops[0]), model.predict(shops[0]))
