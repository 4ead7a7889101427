"""What MLflow imports to load a logged winner.

The signature says what the columns hold, but MLflow must not enforce it. It would refuse whole
numbers in a column that had decimals in training, and "?" for a gap, both of which the model reads
as `predict` does. MLflow has no option for that, so it is patched here; the model pins its version.
"""

import pkgutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.exceptions import MlflowException
from pandas.api.types import is_list_like

from tuneyard.core.flags import ReadFlags
from tuneyard.errors import InputError

_enforced = mlflow.pyfunc._validate_prediction_input


def _unenforced(data: Any, params: Any, schema: Any, params_schema: Any, flavor: Any = None) -> Any:
    return _enforced(data, params, None if flavor == __name__ else schema, params_schema, flavor)


class _Winner:
    def __init__(self, best: Path) -> None:
        self._predictor = pkgutil.resolve_name("tuneyard.models.exported:open_export")(best)

    def read_csv(self, csv_input: Any, schema: Any = None) -> pd.DataFrame:
        """A path or a stream, through the reader of `predict`."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(csv_input) if isinstance(csv_input, str) else Path(folder, "request.csv")
            if not isinstance(csv_input, str):
                file.write_text(csv_input.read(), encoding="utf-8")
            try:
                return pd.concat(self._predictor.read(file, ReadFlags()), ignore_index=True)
            except InputError as error:
                raise MlflowException.invalid_parameter_value(str(error)) from None

    def predict(self, rows: Any, params: Any = None) -> pd.DataFrame:
        if isinstance(rows, dict):  # Of columns, or of one row's cells.
            rows = {name: list(x) if is_list_like(x) else [x] for name, x in rows.items()}
        return self._predictor.predict(pd.DataFrame(rows))


def _read_json(parse: Any, request: dict[str, Any], schema: Any = None) -> Any:
    """MLflow would make arrays of `inputs` and `instances`, which lists of words do not fit."""
    return request.get("inputs") or request.get("instances") or parse(request)


def _load_pyfunc(best: str) -> _Winner:
    winner = _Winner(Path(best))
    mlflow.pyfunc._validate_prediction_input = _unenforced
    # Only `mlflow models serve` and `predict` import it, and they load no other model.
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server:
        server.infer_and_parse_data = partial(_read_json, server.infer_and_parse_data)
        server.parse_csv_input = winner.read_csv
    return winner
