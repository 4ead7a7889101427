"""Which MLflow store a search is mirrored to."""

import os
import re
from pathlib import Path

from tuneyard.errors import InputError

SQLITE = "sqlite:///"
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
_SCHEMES = ("sqlite", "http", "https", "databricks", *_DATABASE_SERVERS)
_DRIVER_PACKAGES = {
    "psycopg": "'psycopg[binary]'",
    "psycopg2": "psycopg2-binary",
    "mysqldb": "mysqlclient",
    "mysqlconnector": "mysql-connector-python",
}
"""The packages whose name is not that of their SQLAlchemy driver."""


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
    if uri.startswith(_DATABASE_SERVERS):
        _check_driver(uri, source)
    return uri


def _check_driver(uri: str, source: str) -> None:
    import sqlalchemy

    try:
        dialect = sqlalchemy.make_url(uri).get_dialect()
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError(
            f"{source} is not a database address with a known driver. Write it as "
            "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or mysql+pymysql://... to name one."
        ) from None
    try:
        dialect.import_dbapi()
    except ImportError as error:
        package = _DRIVER_PACKAGES.get(dialect.driver, dialect.driver)
        raise InputError(
            f"{source}: the driver for {dialect.name} cannot be imported ({error}). Install it "
            f"with `pip install {package}`, or pass --mlflow off."
        ) from None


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


def artifact_folder(uri: str) -> Path | None:
    """Where a database's new experiments keep their models. None if a tracking server decides."""
    if file := sqlite_file(uri):
        return file.parent / "mlartifacts"
    return Path.cwd() / "mlartifacts" if uri.startswith(_DATABASE_SERVERS) else None


def without_password(uri: str) -> str:
    return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", uri)
