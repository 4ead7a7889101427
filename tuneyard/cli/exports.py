"""The commands that use an exported model."""

from pathlib import Path
from typing import Any

from tuneyard.cli.command import at_most_one, register
from tuneyard.cli.outputs import check_predictions_output
from tuneyard.core.family import publisher
from tuneyard.core.flags import Flags, ReadFlags, checked, flag
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.process import UNUSED_BY_KERAS, importing
from tuneyard.core.registry import families, family_named
from tuneyard.core.s3 import is_s3, place
from tuneyard.errors import InputError
from tuneyard.report.terminal import Terminal


class PredictFlags(ReadFlags):
    data: str | None = flag(None, "The rows to predict.")
    output: str | None = flag(None, "The file to write. Its ending sets the format.")
    probabilities: bool = flag(False, "Add a column probability_<class> for each class.")


@register("predict DIR --data FILE --output FILE", PredictFlags)
def predict(*words: str, **flags: Any) -> None:
    """Predict with the winner. DIR is a search or its best/."""
    given = checked(PredictFlags, flags)
    folder = at_most_one(words)
    if not (folder and given.data and given.output):
        raise InputError("predict needs all three: predict DIR --data FILE --output FILE.")
    data, output = (
        place(name) if is_s3(name) else Path(name).expanduser()
        for name in (given.data, given.output)
    )
    if not data.exists() and not given.data.startswith("sample:"):
        raise InputError(f"--data {given.data} does not exist.")
    check_predictions_output(output, data, place(folder))

    from tuneyard.models.exported import find_export, open_export, predict_file

    best = find_export(place(folder))
    for family in families():
        family.use_backend(None)  # It quietens TensorFlow.
    with importing(without=() if (best / "code").exists() else UNUSED_BY_KERAS):
        predictor = open_export(best)
    rows, warnings = predict_file(predictor, data, output, given, given.probabilities)
    terminal = Terminal()
    for warning in warnings:
        terminal.warn(warning)
    terminal.say(f"Wrote {rows:,} rows to {given.output}")


class PushFlags(Flags):
    repo: str | None = flag(None, "The repository: NAME or OWNER/NAME.")
    public: bool = flag(False, "Let anyone see it. Default: private.")


@register("push DIR --repo NAME", PushFlags)
def push(*words: str, **flags: Any) -> None:
    """Upload a text search's winner to the Hugging Face Hub, with a model card."""
    from tuneyard.models.exported import find_export

    given, folder = checked(PushFlags, flags), at_most_one(words)
    if not (folder and given.repo):
        raise InputError("push needs both: push DIR --repo NAME.")
    best = find_export(place(folder))
    family = family_named(read_manifest(best / MANIFEST, "Resume its search.")["kind"])
    url = publisher(family).push(best, given.repo, private=not given.public)
    Terminal().say(f"Pushed the winner to {url}")
