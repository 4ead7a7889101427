"""What MLflow imports to load a logged winner.

The signature says what the columns hold, but MLflow must not enforce it. It would refuse whole
numbers in a column that had decimals in training, and "?" for a gap, both of which the model reads
as `predict` does. MLflow has no option for that, so it is patched here; the model pins its version.
"""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from pandas.api.types import is_list_like

_enforced = mlflow.pyfunc._validate_prediction_input


def _unenforced(data: Any, params: Any, schema: Any, params_schema: Any, flavor: Any = None) -> Any:
    return _enforced(data, params, None if flavor == __name__ else schema, params_schema, flavor)


def _as_written(csv_input: Any, schema: Any = None) -> pd.DataFrame:
    return pd.read_csv(csv_input, dtype=str, keep_default_na=False)


class _Winner:
    def __init__(self, best: Path) -> None:
        self._predictor = pkgutil.resolve_name("tuneyard.models.exported:open_export")(best)

    def predict(self, rows: Any, params: Any = None) -> pd.DataFrame:
        if isinstance(rows, dict):  # Of columns, or of one row's cells.
            rows = {name: list(x) if is_list_like(x) else [x] for name, x in rows.items()}
        return self._predictor.predict(pd.DataFrame(rows))


def _load_pyfunc(best: str) -> _Winner:
    mlflow.pyfunc._validate_prediction_input = _unenforced
    # Only `mlflow models serve` and `predict` import it, and they load no other model.
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server:
        parse_json = server.infer_and_parse_data
        server.infer_and_parse_data = lambda data, schema=None: parse_json(data)
        server.parse_csv_input = _as_written
    return _Winner(Path(best))
