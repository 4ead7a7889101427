"""The commands about this machine: its check, and its web app."""

import json

from tuneyard.cli.arguments import Command
from tuneyard.core.declaring import flag
from tuneyard.core.extras import require
from tuneyard.errors import TuneyardError
from tuneyard.report.terminal import Terminal, counted


@Command("doctor [--json]")
def doctor(
    *, as_json: bool = flag(False, "Print all that a bug report needs, as JSON.", alias="json")
) -> None:
    """Check this machine's frameworks and cards, and the fast paths against the plain ones.

    It takes under a minute, and its exit status is 1 if something is wrong.
    """
    from tuneyard.cli.doctor import examine, print_findings

    found = examine()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_findings(Terminal(), found)
    if problems := found["problems"]:
        raise TuneyardError(f"doctor found {counted(len(problems), 'problem')}.")


@Command("ui")
def ui(
    *,
    port: int | None = flag(
        None, "The app's port. Default: the first free one from 8501.", ge=0, lt=2**16
    ),
    mlflow_port: int | None = flag(
        None, "The port of MLflow's UI. Default: the first free one from 5000.", ge=0, lt=2**16
    ),
    mlflow: str | None = flag(
        None, "The tracking URI to show and to give new searches, or off. Default: as for a search."
    ),
) -> None:
    """Serve the web app and MLflow's UI on loopback, until Ctrl-C."""
    require("ui", "The web app")
    from tuneyard.app.serving import serve

    serve(port, mlflow, mlflow_port)
