"""The commands other than a search, by name."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from tuneyard.cli import commands
from tuneyard.cli.confirm import ConfirmFlags, confirm
from tuneyard.cli.design import DesignFlags, design
from tuneyard.cli.options import PredictFlags, PushFlags, StatusFlags, SyncFlags
from tuneyard.cli.report import report
from tuneyard.cli.sagemaker import SageMakerFlags, sagemaker
from tuneyard.cli.ui import UiFlags, ui


@dataclass(frozen=True)
class Command:
    run: Callable[..., None]
    """Its docstring is its help."""
    usage: str
    flags: type[BaseModel] | None = None


COMMANDS = {
    command.run.__name__: command
    for command in (
        Command(commands.spaces, "spaces [SPACE]"),
        Command(commands.status, "status [DIR] [--json]", StatusFlags),
        Command(commands.predict, "predict DIR --data FILE --output FILE", PredictFlags),
        Command(confirm, "confirm DIR [--top 3] [--seeds 5]", ConfirmFlags),
        Command(report, "report DIR"),
        Command(commands.sync, "sync DIR", SyncFlags),
        Command(ui, "ui", UiFlags),
        Command(design, "design FILE", DesignFlags),
        Command(sagemaker, "sagemaker SPACE [flags]", SageMakerFlags),
        Command(commands.push, "push DIR --repo NAME", PushFlags),
    )
}
