"""Logs a search's winner as an MLflow model, and registers it."""

import json
import tempfile
from importlib import metadata
from pathlib import Path

import mlflow
import mlflow.models.utils
import mlflow.pyfunc
from mlflow.models import ModelSignature, infer_signature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

from tuneyard.core.manifest import MANIFEST
from tuneyard.core.package import copy_package
from tuneyard.core.process import patched
from tuneyard.core.registry import family_named
from tuneyard.tracking.served import WARNINGS

_ALWAYS_NEEDED = ("numpy", "pandas", "pyarrow", "pydantic", "cloudpickle", "chardet")


def log_winner(
    client: mlflow.MlflowClient, run_id: str, best: Path, backend: str | None
) -> str | None:
    """Returns the model's URI. A plain Trainable cannot predict, so only its files are logged."""
    manifest = json.loads((best / MANIFEST).read_bytes())
    if (family := family_named(manifest["kind"])) is None:
        client.log_artifacts(run_id, str(best), "best")
        return None
    needed = _ALWAYS_NEEDED + family.libraries(backend)
    if "space_file" in manifest:
        needed += ("ray",)  # The user's space file is imported whole, and it imports ray.tune.
    example = family.example(best)
    # A type would have MLflow refuse whole numbers among decimals, and "?" for a gap.
    inputs, outputs = Schema([ColSpec(AnyType(), name) for name in manifest["inputs"]]), None
    if example:
        doubts = ColSpec(Array(DataType.string), WARNINGS, required=False)
        outputs = Schema([*infer_signature(example[1]).inputs, doubts])
    # To try the example, MLflow would spend seconds on loading the model and its framework.
    untried = patched(mlflow.models.utils, "_validate_serving_input", lambda *given, **named: None)
    with tempfile.TemporaryDirectory() as folder, mlflow.start_run(run_id), untried:
        # Tuneyard is on no package index, so the model carries the code that it imports.
        code = copy_package(Path(folder) / "tuneyard", samples=False)
        return mlflow.pyfunc.log_model(
            name="model",
            loader_module="tuneyard.tracking.served",
            data_path=str(best),
            code_paths=[str(code)],
            signature=ModelSignature(inputs, outputs),
            input_example=example[0] if example else None,
            pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in needed],
        ).model_uri


def register(client: mlflow.MlflowClient, name: str, uri: str) -> None:
    """Unless the logged model is a version of that name already."""
    if all(version.source != uri for version in client.search_model_versions(f"name = '{name}'")):
        mlflow.register_model(uri, name)
