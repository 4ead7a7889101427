"""The commands that use an exported model."""

from pathlib import Path
from typing import Any

from tuneyard.cli.arguments import Command
from tuneyard.cli.outputs import check_predictions_output
from tuneyard.core.declaring import checked, fields, flag
from tuneyard.core.family import publisher
from tuneyard.core.flags import ReadFlags
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.registry import families, family_named
from tuneyard.core.s3 import is_s3, place
from tuneyard.errors import InputError
from tuneyard.report.terminal import Terminal


@Command("predict DIR --data FILE --output FILE", fields(ReadFlags))
def predict(
    folder: str = "",
    *,
    data: str | None = flag(None, "The rows to predict."),
    output: str | None = flag(None, "The file to write. Its ending sets the format."),
    probabilities: bool = flag(False, "Add a column probability_<class> for each class."),
    **flags: Any,
) -> None:
    """Predict with the winner. DIR is a search or its best/."""
    reading = checked(ReadFlags, flags)
    if not (folder and data and output):
        raise InputError("predict needs all three: predict DIR --data FILE --output FILE.")
    source, target = (
        place(name) if is_s3(name) else Path(name).expanduser() for name in (data, output)
    )
    if not source.exists() and not data.startswith("sample:"):
        raise InputError(f"--data {data} does not exist.")
    check_predictions_output(target, source, place(folder))

    from tuneyard.models.exported import find_export, open_export, predict_file

    best = find_export(place(folder))
    for family in families():
        family.use_backend(None)  # It quietens TensorFlow.
    rows, warnings = predict_file(open_export(best), source, target, reading, probabilities)
    terminal = Terminal()
    for warning in warnings:
        terminal.warn(warning)
    terminal.say(f"Wrote {rows:,} rows to {output}")


@Command("push DIR --repo NAME")
def push(
    folder: str = "",
    *,
    repo: str | None = flag(None, "The repository: NAME or OWNER/NAME."),
    public: bool = flag(False, "Let anyone see it. Default: private."),
) -> None:
    """Upload a transformer search's winner to the Hugging Face Hub, with a model card."""
    from tuneyard.models.exported import find_export

    if not (folder and repo):
        raise InputError("push needs both: push DIR --repo NAME.")
    best = find_export(place(folder))
    family = family_named(read_manifest(best / MANIFEST, "Resume its search.")["kind"])
    url = publisher(family).push(best, repo, private=not public)
    Terminal().say(f"Pushed the winner to {url}")
