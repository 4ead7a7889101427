"""The `report` command."""

from typing import Any

from tuneyard.cli.words import named_folder
from tuneyard.console.terminal import Terminal
from tuneyard.errors import InputError


def report(*words: str, **flags: Any) -> None:
    """Write a search's report.html again, also while it runs. Without DIR: the latest search."""
    from tuneyard.analysis.report import write_report

    if flags:
        raise InputError("report takes no flags.")
    folder = named_folder(words)
    shown = f"{folder}/{folder.report.name}"
    try:
        write_report(folder)
    except OSError as error:
        raise InputError(
            f"{shown} cannot be written: {error.strerror or error}. Make room or allow "
            "writing there, or copy the search elsewhere."
        ) from None
    Terminal().say(f"Wrote {shown}")
