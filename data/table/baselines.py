"""What a model has to beat: a constant guess, and untuned gradient boosting."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tuneyard.core.family import Config
from tuneyard.data.scoring import Outputs
from tuneyard.data.table.folds import Folds, Model
from tuneyard.data.table.regression import as_logits
from tuneyard.data.table.rows import Rows, TableData

_ROUNDS, _FEWEST_ROUNDS, _MOST_TREES = 100, 10, 500
"""A round grows a tree for each class. Many classes get fewer rounds, with longer steps."""


def start_baselines(folds: Folds) -> Future[dict[str, Outputs]]:
    """In a thread, since the other workers are idle while the winner is exported."""
    return ThreadPoolExecutor(1).submit(baselines, folds)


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
    """LightGBM with its defaults."""
    import lightgbm

    encoder, targets = data.encoder, data.train.targets
    classes = encoder.n_outputs if encoder.task == "classification" else 0
    rounds = int(np.clip(_MOST_TREES // max(classes, 1), _FEWEST_ROUNDS, _ROUNDS))
    # On a small table, threads that wait for a busy core cost far more than they save.
    threads = 1 if len(targets) < 200_000 else 0
    params: Config = {"objective": "binary" if classes else "regression", "num_threads": threads}
    params |= {"eta": min(0.1 * _ROUNDS / rounds, 0.3), "deterministic": True}
    params |= {"force_col_wise": True, "verbosity": -1}
    if classes > 2:  # Without a penalty, the leaves of a rare class take huge values.
        params |= {"objective": "multiclass", "num_class": classes, "lambda_l2": 1}

    def inputs(rows: Rows) -> np.ndarray:
        return np.hstack(
            [rows.categories, rows.numbers("standard")], dtype=np.float32, casting="unsafe"
        )

    given = {"weight": data.weights(), "categorical_feature": [*range(len(encoder.cardinalities))]}
    boosters = [
        lightgbm.train(params, lightgbm.Dataset(inputs(data.train), one.copy(), **given), rounds)
        for one in targets.reshape(len(targets), -1).T
    ]

    def predict(rows: Rows) -> np.ndarray:
        raw = [one.predict(inputs(rows), raw_score=True, num_threads=threads) for one in boosters]
        return as_logits(np.column_stack(raw)) if classes else np.column_stack(raw)

    return predict
