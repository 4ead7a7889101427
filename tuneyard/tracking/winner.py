"""Logs `best/` as an MLflow model that takes raw rows."""

import json
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import mlflow
import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema
from mlflow.utils import environment

from tuneyard.hooks import MANIFEST
from tuneyard.startup import patched

_PACKAGE = Path(__file__).parents[1]
_ALWAYS_NEEDED = ("numpy", "pandas", "pyarrow", "pydantic", "cloudpickle", "charset-normalizer")
_NEEDED = {"keras": ("tensorflow", "keras"), "transformer": ("torch", "transformers")}


def log_winner(client: mlflow.MlflowClient, run_id: str, best: Path) -> str | None:
    """Returns the model's URI. A plain Trainable cannot predict, so only its files are logged."""
    manifest = json.loads((best / MANIFEST).read_bytes())
    if manifest["kind"] not in _NEEDED:
        client.log_artifacts(run_id, str(best), "best")
        return None
    needed: tuple[str, ...] = _ALWAYS_NEEDED + _NEEDED[manifest["kind"]]
    if "space_file" in manifest:
        needed += ("ray",)  # The user's space file is imported whole, and it imports ray.tune.
    # Any type, or MLflow would refuse whole numbers in a column that had decimals in training.
    inputs = Schema([ColSpec(AnyType(), name) for name in manifest["inputs"]])
    # The pins are this environment's versions, which MLflow would search every package to confirm.
    unchecked = patched(environment, "warn_dependency_requirement_mismatches", lambda pins: None)
    with tempfile.TemporaryDirectory() as folder, mlflow.start_run(run_id), unchecked:
        # Tuneyard is on no package index, so the model carries the code that it imports.
        code = Path(folder) / "tuneyard"
        shutil.copytree(_PACKAGE, code, ignore=shutil.ignore_patterns("__pycache__", "*.gz"))
        return mlflow.pyfunc.log_model(
            name="model",
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"best": str(best)},
            code_paths=[str(code)],
            signature=ModelSignature(inputs=inputs),
            pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in needed],
        ).model_uri
