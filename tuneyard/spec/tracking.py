"""Which MLflow store a search is mirrored to."""

import os
import re
from pathlib import Path

from tuneyard.errors import InputError

SQLITE = "sqlite:///"
_SCHEMES = ("sqlite", "http", "https", "postgresql", "mysql", "mssql", "databricks")


def tracking_uri(given: str | None) -> str | None:
    """The flag, else MLflow's variable, else a file in the working folder. None for `off`."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}mlflow.db"
    if uri == "off":
        return None
    source = "--mlflow" if given else "MLFLOW_TRACKING_URI"
    if re.split("[:+]", uri)[0] not in _SCHEMES:
        raise InputError(
            f'{source} cannot be "{without_password(uri)}". Give off, a file such as '
            "sqlite:///mlflow.db, or a server such as http://127.0.0.1:5000."
        )
    if file := sqlite_file(uri):
        if not file.parent.is_dir():
            raise InputError(f"{source}: the folder {file.parent} does not exist. Create it.")
        return f"{SQLITE}{file}"
    return uri


def resumed_uri(given: str | None, stored: str | None) -> str | None:
    """A resumed search stays with its store, unless the folder has moved away from it."""
    variable = os.environ.get("MLFLOW_TRACKING_URI", "")
    file = sqlite_file(stored or "")
    if given or without_password(variable) == stored or (file and not file.parent.is_dir()):
        return tracking_uri(given)
    return tracking_uri(stored)


def sqlite_file(uri: str) -> Path | None:
    return (
        Path(uri.removeprefix(SQLITE)).expanduser().absolute() if uri.startswith(SQLITE) else None
    )


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", uri)
