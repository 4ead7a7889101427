"""What a model has to beat: a constant guess, and untuned gradient boosting."""

import importlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from tuneyard.data.scoring import Outputs
from tuneyard.data.table.folds import Folds, Model
from tuneyard.data.table.rows import Rows, TableData

_MOST_CODES = 254
"""scikit-learn's limit. Codes go by frequency, so it is the rarest levels that share one."""
_NEVER = 1e-12


def start_baselines(folds: Folds) -> Future[dict[str, Outputs]]:
    """In a thread, since the other workers are idle while the winner is exported."""
    _thread_pools()
    return ThreadPoolExecutor(1).submit(baselines, folds)


@cache
def _thread_pools() -> ThreadpoolController:
    """Listing them can deadlock with an import in another thread, so it is done once, before."""
    importlib.import_module("sklearn.ensemble")
    return ThreadpoolController()


def baselines(folds: Folds) -> dict[str, Outputs]:
    """Each is trained as a trial is. Boosting makes nothing of images or sequences."""
    kinds = {"trivial": trivial}
    kinds |= {} if folds.splits[0].encoder.array else {"gradient boosting": _boosting}
    return {name: outputs(folds, fit) for name, fit in kinds.items()}


def outputs(folds: Folds, fit: Callable[[TableData], Model]) -> Outputs:
    models = [*map(fit, folds.splits)]
    return folds.val_outputs(models), folds.test_outputs(models)


def trivial(data: TableData) -> Model:
    """The training mean, or the share of each class."""
    output = data.encoder.target.constant(data.train.targets, data.weights())
    return lambda rows: np.tile(output, (len(rows), 1))


def _boosting(data: TableData) -> Model:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.multioutput import MultiOutputRegressor

    encoder, targets, weights = data.encoder, data.train.targets, data.weights()
    is_code = [False] * encoder.n_numbers + [True] * len(encoder.cardinalities)
    settings = {"random_state": 0, "categorical_features": is_code}
    # On a small table, threads that wait for a busy core cost far more than they save.
    threads = 1 if len(targets) < 200_000 else None

    def inputs(rows: Rows) -> np.ndarray:
        codes = np.minimum(rows.categories, _MOST_CODES)
        return np.hstack([rows.numbers("standard"), codes], dtype=np.float32, casting="unsafe")

    if encoder.task == "regression":
        model = MultiOutputRegressor(HistGradientBoostingRegressor(**settings))
    else:
        counts = np.bincount(targets)
        if np.count_nonzero(counts) < 2:
            return trivial(data)
        # Its early stopping needs a stratified split, which a class of one row breaks.
        can_stop = 1 not in counts and np.count_nonzero(counts) < len(targets) / 10
        model = HistGradientBoostingClassifier(**settings, early_stopping=can_stop and "auto")
    with _thread_pools().limit(limits=threads, user_api="openmp"):
        model.fit(inputs(data.train), targets, weights)

    def predict(rows: Rows) -> np.ndarray:
        with _thread_pools().limit(limits=threads, user_api="openmp"):
            if encoder.task == "regression":
                return np.ascontiguousarray(model.predict(inputs(rows)))
            probabilities = np.zeros((len(rows), encoder.n_outputs))
            probabilities[:, model.classes_] = model.predict_proba(inputs(rows))
            return np.log(probabilities.clip(_NEVER))

    return predict
