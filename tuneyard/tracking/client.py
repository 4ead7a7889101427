"""Opens an MLflow store. Only the mirror's own process imports this."""

import os
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from tuneyard.tracking.address import SQLITE, sqlite_file


def connect(uri: str) -> mlflow.MlflowClient:
    if (file := sqlite_file(uri)) and not file.exists():
        _create_store(file)
    mlflow.set_tracking_uri(uri)
    return mlflow.MlflowClient(uri)


def _artifacts(file: Path) -> str:
    return (file.parent / "mlartifacts").as_uri()


def _create_store(file: Path) -> None:
    """Built aside and moved in whole: a kill or a second search would leave it half migrated."""
    with tempfile.TemporaryDirectory(prefix=f"{file.name}.", dir=file.parent) as folder:
        staged = Path(folder) / "new.db"
        SqlAlchemyStore(f"{SQLITE}{staged}", _artifacts(file)).engine.dispose()
        try:
            file.hardlink_to(staged)
        except OSError:
            if not file.exists():
                staged.rename(file)  # This file system has no hard links.


def experiment_id(client: mlflow.MlflowClient, uri: str) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tuneyard"
    if client.get_experiment_by_name(name) is None:
        file = sqlite_file(uri)
        # Another search may be creating it too.
        with suppress(MlflowException):
            tags = {"mlflow.experimentKind": "custom_model_development"}
            client.create_experiment(name, _artifacts(file) if file else None, tags)
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        raise MlflowException(f'The experiment "{name}" could not be created.')
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def legal_name(name: str) -> str:
    """MLflow allows few signs in a name. Names that had to change get a suffix, to stay apart."""
    parts = [re.sub(r"[^\w .:-]|^\.+", "_", part) or "_" for part in name[:230].split("/")]
    legal = "/".join(parts)
    return legal if legal == name else f"{legal}_{zlib.crc32(name.encode()):08x}"
