"""What a model has to beat: a constant guess, and untuned gradient boosting."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from tuneyard.core.family import Scores
from tuneyard.data.metrics import merge_sets
from tuneyard.data.table.encoder import Rows, TableData

Model = Callable[[Rows], np.ndarray]

_MOST_CODES = 254
"""scikit-learn's limit. Codes go by frequency, so it is the rarest levels that share one."""
_NEVER = 1e-12


def baselines(folder: Path) -> dict[str, dict[str, Scores]]:
    """Each baseline's `val` scores and, if there are test rows, `test` scores."""
    data = TableData(folder)
    models = {"trivial": _trivial(data), "gradient boosting": _boosting(data)}
    return {name: _scores(data, model) for name, model in models.items()}


def _scores(data: TableData, model: Model) -> dict[str, Scores]:
    def score(rows: Rows) -> Scores:
        return data.encoder.scores(rows, model(rows))

    scores = {"val": merge_sets({name: score(rows) for name, rows in data.val.items()})}
    return scores if data.test is None else scores | {"test": score(data.test)}


def _trivial(data: TableData) -> Model:
    """The training mean, or the share of each class."""
    targets = data.train.targets
    if data.encoder.task == "regression":
        output = targets.mean(axis=0, dtype=np.float64)
    else:
        output = np.log(np.bincount(targets, minlength=data.encoder.n_outputs).clip(_NEVER))
    return lambda rows: np.tile(output, (len(rows), 1))


def _boosting(data: TableData) -> Model:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    encoder, targets = data.encoder, data.train.targets
    is_code = [False] * encoder.n_numbers + [True] * len(encoder.cardinalities)
    settings = {"random_state": 0, "categorical_features": is_code}
    # On a small table, threads that wait for a busy core cost far more than they save.
    threads = 1 if len(targets) < 200_000 else None

    def inputs(rows: Rows) -> np.ndarray:
        codes = np.minimum(rows.categories, _MOST_CODES)
        return np.hstack([rows.numbers("standard"), codes], dtype=np.float32, casting="unsafe")

    with threadpool_limits(threads, "openmp"):
        if encoder.task == "regression":
            train = inputs(data.train)
            models = [HistGradientBoostingRegressor(**settings).fit(train, y) for y in targets.T]
        else:
            counts = np.bincount(targets)
            if np.count_nonzero(counts) < 2:
                return _trivial(data)
            # Its early stopping needs a stratified split, which a class of one row breaks.
            can_stop = 1 not in counts and np.count_nonzero(counts) < len(targets) / 10
            model = HistGradientBoostingClassifier(**settings, early_stopping=can_stop and "auto")
            model.fit(inputs(data.train), targets)

    def predict(rows: Rows) -> np.ndarray:
        with threadpool_limits(threads, "openmp"):
            if encoder.task == "regression":
                return np.column_stack([each.predict(inputs(rows)) for each in models])
            probabilities = np.zeros((len(rows), encoder.n_outputs))
            probabilities[:, model.classes_] = model.predict_proba(inputs(rows))
            return np.log(probabilities.clip(_NEVER))

    return predict
