"""What MLflow imports to load a logged winner."""

import pkgutil
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.types.schema import AnyType, ColSpec, Schema
from pandas.api.types import is_list_like

from tuneyard.core.doubts import Doubts
from tuneyard.core.flags import ReadFlags
from tuneyard.errors import InputError

WARNINGS = "warnings"
"""The column that an answer gains if there is a doubt about any of its rows."""

_SERVER = "mlflow.pyfunc.scoring_server"


@dataclass(frozen=True)
class _Request:
    """A request to MLflow's server, which the model reads for itself."""

    body: Any
    is_csv: bool = False

    def __str__(self) -> str:
        """MLflow quotes it before an error."""
        return "request"


class _Winner:
    def __init__(self, best: Path) -> None:
        self._predictor = pkgutil.resolve_name("tuneyard.models.exported:open_export")(best)

    def predict(self, rows: pd.DataFrame | _Request, params: Any = None) -> pd.DataFrame:
        doubts = Doubts(strict=True)
        try:
            if isinstance(rows, _Request) and rows.is_csv:
                answers = self._predict_csv(rows.body, doubts)
                index = answers.index
            else:
                frame = _frame(rows.body) if isinstance(rows, _Request) else self._unfolded(rows)
                answers = self._predictor.predict(frame.reset_index(drop=True), doubts)
                index = frame.index
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if doubts.summary():
            answers[WARNINGS] = doubts.of_rows(answers.index)
        return answers.set_axis(index)

    def _predict_csv(self, csv: Any, doubts: Doubts) -> pd.DataFrame:
        """`csv` is a path or a stream."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(csv) if isinstance(csv, str) else Path(folder, "request.csv")
            if not isinstance(csv, str):
                file.write_text(csv.read(), encoding="utf-8")
            chunks = self._predictor.predict_chunks(file, ReadFlags(), doubts)
            return pd.concat(answers for _, answers in chunks)

    def _unfolded(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Undoes what MLflow makes of a dict: a row of lists, or a row for each chat message."""
        if frame.size and frame.shape[1] == 1 and isinstance(frame.iloc[0, 0], dict):
            return _frame(frame.to_dict("list"))
        if len(frame) != 1 or self._predictor.takes_words or self._predictor.array:
            return frame
        cells = {name: column.iloc[0] for name, column in frame.items()}
        return _frame(cells) if any(map(_is_column, cells.values())) else frame


def _is_column(cells: Any) -> bool:
    """A list of messages is not: it is one cell, which holds a chat."""
    return is_list_like(cells) and not isinstance(next(iter(cells), None), dict)


def _frame(rows: Any) -> pd.DataFrame:
    """From records, from a dict of columns, or from a dict of one row's cells."""
    if isinstance(rows, dict) and not any(map(_is_column, rows.values())):
        rows = [rows]
    try:
        return pd.DataFrame(rows)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"The request is not a table: {error}. Send records, or columns of one length."
        ) from None


def _load_pyfunc(best: str) -> _Winner:
    if _is_loaded_by_server():
        _read_own_requests(sys.modules[_SERVER])
    _untype_inputs()
    return _Winner(Path(best))


def _untype_inputs() -> None:
    """Lets the model that is being loaded take any type, if an earlier release logged it with some.

    MLflow hands a loader no signature, so this finds the one that `load_model` has just read.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    of_pyfunc = (one for one in frames if one.f_globals.get("__name__") == "mlflow.pyfunc")
    loading = next(of_pyfunc, None)
    signature = getattr(loading and loading.f_locals.get("model_meta"), "signature", None)
    if signature and signature.inputs and signature.inputs.has_input_names():
        columns = signature.inputs.inputs
        signature.inputs = Schema([ColSpec(AnyType(), one.name, one.required) for one in columns])


def _is_loaded_by_server() -> bool:
    """Whether `mlflow models serve` or `predict` asked for this model, and so runs for it alone."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    between = (__name__, "mlflow.pyfunc", "mlflow.tracing.provider")
    return next((name for name in callers if name not in between), None) == _SERVER


def _read_own_requests(server: Any) -> None:
    """Has the server pass on each request as it came. MLflow has no option for that.

    Its readers would drop empty lines, take the code 007 for 7 and the text NA for a gap, and shift
    cells between `instances` that lack a key. The logged model pins MLflow's version.
    """
    parse, enforce = server.infer_and_parse_data, mlflow.pyfunc._validate_prediction_input

    def read_json(request: dict[str, Any], schema: Any = None) -> _Request:
        raw = len(request) == 1 and (request.get("inputs") or request.get("instances"))
        return _Request(raw or parse(request))

    def enforce_on_others(data: Any, params: Any, *schemas: Any) -> Any:
        return (data, params) if isinstance(data, _Request) else enforce(data, params, *schemas)

    server.infer_and_parse_data = read_json
    server.parse_csv_input = lambda csv_input, schema=None: _Request(csv_input, is_csv=True)
    mlflow.pyfunc._validate_prediction_input = enforce_on_others
