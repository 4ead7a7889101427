"""The space `auto` as scikit-learn estimators."""

import copy
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast
from unittest.mock import patch

import lightgbm  # noqa: F401  # If a trial loaded it, it would keep that trial's one thread.
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from tuneyard.api import carry_out
from tuneyard.core.doubts import Doubts
from tuneyard.core.flags import ruled_out
from tuneyard.core.frames import as_table
from tuneyard.core.process import private_randomness
from tuneyard.core.scratch import passing_folder
from tuneyard.data.names import fold, name_key
from tuneyard.data.table.encoder import Unusable
from tuneyard.engine.plan import plan_search
from tuneyard.errors import InputError
from tuneyard.models.exported import load
from tuneyard.models.table.predictor import TablePredictor
from tuneyard.report.terminal import Terminal

_TRIALS = 18
"""The known good settings that come before the first network, which would load Keras."""
_REFUSED = {
    **dict.fromkeys(["data", "target", "task"], "fit(X, y) gives it"),
    **dict.fromkeys(["val", "test", "resume", "dry_run", "detach"], "tuneyard.search takes it"),
    "random_state": "give seed",
    "n_jobs": "give concurrency, or cpu for each trial's threads",
}
_FITTING = threading.Lock()
"""A search changes its process for a while, so threads fit one at a time."""


class InvalidInput(InputError, ValueError):
    """An `InputError` that is also what scikit-learn expects of bad input."""


class _Auto(BaseEstimator):
    def __init__(
        self,
        *,
        trials: int | None = None,
        time_budget: float | None = None,
        metric: str | None = None,
        seed: int = 0,
        output: str | os.PathLike[str] | None = None,
        verbose: bool = False,
        **flags: Any,
    ) -> None:
        self.trials, self.time_budget, self.metric = trials, time_budget, metric
        self.seed, self.output, self.verbose = seed, output, verbose
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        flags = vars(self).get("_flags", {})
        return flags[name] if name in flags else object.__getattribute__(self, name)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._flags | {n: one for n, one in vars(self).items() if "_" not in (n[0], n[-1])}

    def set_params(self, **params: Any) -> Self:
        """Takes any name. `fit` refuses those that are no flag or hyperparameter of `auto`."""
        self.__dict__.update(params)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def feature_importances_(self) -> np.ndarray:
        """`results_.importance()` in the order of X's columns, with 0 for those left out."""
        check_is_fitted(self)
        try:
            found = self.results_.importance().set_index("column")["importance"]
        except InputError as error:
            raise AttributeError(str(error)) from None
        return np.array([found.get(" ".join(name.split()), 0.0) for name in self._columns])

    def _rows(self, X: Any, reset: bool) -> pd.DataFrame:
        """X as a DataFrame with no index. A frame's columns keep their types."""
        if not isinstance(X, pd.DataFrame):
            fewest = 3 if reset else 1
            cells = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=fewest)
            validate_data(self, X, reset=reset, skip_check_array=True)
            names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(cells.shape[1])])
            return pd.DataFrame(cells, columns=names).infer_objects()
        validate_data(self, X, reset=reset, skip_check_array=True)
        return X.reset_index(drop=True)

    def _fit(self, X: Any, targets: np.ndarray, sample_weight: Any, **of_task: Any) -> Self:
        """Searches on the rows, with each column of `targets` beside them, and keeps the winner."""
        self.__dict__.pop("model_", None)
        rows = as_table(self._rows(X, reset=True))
        check_consistent_length(rows, targets, sample_weight)
        self._columns, self._levels = list(rows.columns), _levels_kept_apart(rows)
        if len({" ".join(name.split()) for name in rows}) < len(self._columns):
            raise InvalidInput("Two of X's columns have the same name, but for spaces. Rename one.")
        added = {_free_name(f"y{at or ''}", rows): cells for at, cells in enumerate(targets.T)}
        flags = self._search_flags() | of_task | {"target": list(added)}
        if sample_weight is not None:
            if "sample_weight" in flags:
                raise InvalidInput("sample_weight is given to fit and as a column. Give it once.")
            flags["sample_weight"] = name = _free_name("weight", rows)
            added[name] = column_or_1d(sample_weight, dtype=float)
        # Unless it is named, a column that counts up is taken for an ID.
        group = fold(str(flags.get("split")).removeprefix("group:"))
        flags.setdefault("features", [name for name in self._columns if fold(name) != group])
        flags["data"] = pd.concat([self._renamed(rows), pd.DataFrame(added)], axis=1)
        terminal = Terminal() if self.verbose else _Quiet()
        with passing_folder() as folder, _as_a_guest():
            flags.setdefault("output", folder)
            self.results_ = carry_out(partial(plan_search, "auto", flags), terminal)
            self.model_ = copy.copy(load(self.results_.folder))  # A copy has files of its own.
        return self

    def _renamed(self, rows: pd.DataFrame) -> pd.DataFrame:
        as_objects = rows.astype(dict.fromkeys(self._levels, object))
        return as_objects.replace(self._levels) if self._levels else rows

    def _search_flags(self) -> dict[str, Any]:
        """The arguments, over the defaults in which an estimator differs from the command."""
        given = {name: one for name, one in self.get_params().items() if one is not None}
        given = {n: one.item() if isinstance(one, np.generic) else one for n, one in given.items()}
        del given["verbose"]
        for name in given.keys() & _REFUSED:
            raise InvalidInput(f"{type(self).__name__} takes no {name}: {_REFUSED[name]}.", name)
        keras = sys.modules.get("keras")  # Its backend is fixed once it has been imported.
        is_unfit = keras and keras.backend.backend() != given.get("backend", "jax")
        trials = None if given.keys() & {"time_budget", "schedule", "sampler"} else _TRIALS
        needs_ray = ruled_out(given, "debug") or (is_unfit and _may_train_networks(given, trials))
        usual = {"trials": trials, "test_size": 0, "mlflow": "off", "dashboard": False}
        return usual | {"debug": not needs_ray} | given

    def _answers(self, X: Any, probabilities: bool = False) -> pd.DataFrame:
        """The prediction columns. Unseen values get a warning, even if a column has no others."""
        check_is_fitted(self)
        rows = as_table(self._rows(X, reset=False).set_axis(self._columns, axis=1))
        predictor, doubts = cast(TablePredictor, self.model_._predictor), Doubts()
        answers = predictor.answers(self._renamed(rows), doubts, probabilities, Unusable())
        for oddity in doubts.summary():
            warnings.warn(oddity, stacklevel=3)
        return answers


class AutoClassifier(ClassifierMixin, _Auto):
    """Searches trees, linear models and kernels for a table's classes, and blends the best.

    Args:
        trials: How many models to try. Default: 18, or with `time_budget` as many as fit.
        time_budget: The most seconds to search for. Default: 300.
        metric: What ranks the models, such as "val_auc". Default: "val_loss".
        seed: Seeds the folds and every trial.
        output: A new folder in which to keep the search and its report. Default: none is kept.
        verbose: Whether to print what the command prints.
        **flags: Any other flag or hyperparameter of `auto`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        labels = column_or_1d(y, warn=True)
        check_array(labels, dtype=None, ensure_2d=False, input_name="y", estimator=self)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InvalidInput("y has one class, so there is nothing to learn.")
        positive = getattr(self, "positive", None)
        if positive is not None and positive not in (classes := self.classes_.tolist()):
            raise InvalidInput(f"positive={positive!r} is not among y's classes.", "positive")
        of_task = {} if positive is None else {"positive": str(classes.index(positive))}
        # The search sees numbers for labels, or it would take "a" and "A" for one class.
        return self._fit(X, codes[:, None], sample_weight, task="classification", **of_task)

    def predict(self, X: Any) -> np.ndarray:
        codes = self._answers(X)["prediction"].to_numpy()
        return self.classes_[codes]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probabilities, in the order of `classes_`."""
        return self._answers(X, probabilities=True).filter(like="probability_").to_numpy(copy=True)


class AutoRegressor(RegressorMixin, _Auto):
    """Searches for a model of one number or several. Its arguments are `AutoClassifier`'s."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        values = validate_data(self, y=y, multi_output=True, y_numeric=True)
        self._shape = values.shape[1:]
        return self._fit(X, values.reshape(len(values), -1), sample_weight, task="regression")

    def predict(self, X: Any) -> np.ndarray:
        return self._answers(X).to_numpy(copy=True).reshape(-1, *self._shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _Quiet(Terminal):
    """Prints nothing, and turns what a search warns of into Python's warnings."""

    def __init__(self) -> None:
        super().__init__()
        self.console.quiet, self.interactive = True, False

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)

    alert = warn


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Around a search: it leaves variables and generators as they were, and raises `ValueError`."""
    with _FITTING, patch.dict(os.environ), private_randomness():
        try:
            yield
        except InputError as error:
            raise InvalidInput(str(error), error.flag) from None


def _may_train_networks(flags: dict[str, Any], trials: int | None) -> bool:
    if "family" in flags:
        return "mlp" in str(flags["family"]).lower()
    return (flags.get("trials", trials) or np.inf) > _TRIALS


def _levels_kept_apart(rows: pd.DataFrame) -> dict[str, dict[str, str]]:
    """By column, new names for the levels that a search would merge, such as AA, Aa and aa."""
    found = {}
    for name, cells in rows.select_dtypes(["object", "string", "category"]).items():
        levels = pd.Series(sorted({one for one in cells if isinstance(one, str)}), dtype=object)
        keys = levels.map(name_key)
        if len(alike := levels[keys.duplicated(keep=False) & (keys != "")]):
            found[name] = {level: f"{level} {at}" for at, level in alike.items()}
    return found


def _free_name(name: str, rows: pd.DataFrame) -> str:
    """The name, with as many underscores after it as make it differ from every column's."""
    return _free_name(f"{name}_", rows) if name in map(fold, rows.columns) else name
