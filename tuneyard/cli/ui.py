"""The `ui` command."""

import importlib.util
from typing import Any

from tuneyard.errors import InputError
from tuneyard.flags import Flags, checked, flag


class UiFlags(Flags):
    port: int | None = flag(
        None, "The app's port. Default: the first free one from 8501.", ge=0, lt=2**16
    )
    mlflow_port: int | None = flag(
        None, "The port of MLflow's UI. Default: the first free one from 5000.", ge=0, lt=2**16
    )
    mlflow: str | None = flag(
        None, "The tracking URI to show and to give new searches, or off. Default: as for a search."
    )


def ui(*words: str, **flags: Any) -> None:
    """Serve the web app and MLflow's UI on loopback, until Ctrl-C."""
    given = checked(UiFlags, flags)
    if words:
        raise InputError(f'"{words[0]}" was not expected. ui shows the searches of this folder.')
    if importlib.util.find_spec("streamlit") is None:
        raise InputError(
            "ui needs Streamlit. Install Tuneyard with the ui extra: pip install '.[ui]' in its "
            "clone."
        )

    from tuneyard.app.serving import serve

    serve(given.port, given.mlflow, given.mlflow_port)
