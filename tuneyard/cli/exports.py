"""The commands that use an exported model."""

import json
from pathlib import Path
from typing import Any

from tuneyard.cli.arguments import Command
from tuneyard.cli.outputs import check_predictions_output
from tuneyard.core.declaring import checked, fields, flag
from tuneyard.core.family import Predictor, publisher
from tuneyard.core.flags import ReadFlags
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.registry import families, family_named
from tuneyard.core.s3 import Place, is_s3, place
from tuneyard.errors import InputError
from tuneyard.report.evaluation import print_evaluation
from tuneyard.report.terminal import Terminal


@Command("predict DIR --data FILE --output FILE", fields(ReadFlags))
def predict(
    folder: str = "",
    *,
    data: str | None = flag(None, "The rows to predict."),
    output: str | None = flag(None, "The file to write. Its ending sets the format."),
    probabilities: bool = flag(False, "Add a column probability_<class> for each class."),
    interval: float | None = flag(
        None, "For numbers: add the ends of an interval at this level, such as 0.9.", gt=0, lt=1
    ),
    **flags: Any,
) -> None:
    """Predict with the winner. DIR is a search or its best/."""
    reading = checked(ReadFlags, flags)
    if not (folder and data and output):
        raise InputError("predict needs all three: predict DIR --data FILE --output FILE.")
    source, target = _data_file(data), _file(output)
    check_predictions_output(target, source, place(folder))

    from tuneyard.models.exported import predict_file

    rows, warnings = predict_file(_opened(folder), source, target, reading, probabilities, interval)
    terminal = Terminal()
    for warning in warnings:
        terminal.warn(warning)
    terminal.say(f"Wrote {rows:,} rows to {output}")


@Command("evaluate DIR --data FILE [--json]", fields(ReadFlags))
def evaluate(
    folder: str = "",
    *,
    data: str | None = flag(None, "The rows to score, with their labels."),
    as_json: bool = flag(False, "Print the scores as JSON.", alias="json"),
    **flags: Any,
) -> None:
    """Score a model and its baselines on labelled rows, and name the columns that have drifted.

    DIR is a search, its best/, or a folder that export wrote.
    """
    reading = checked(ReadFlags, flags)
    if not (folder and data):
        raise InputError("evaluate needs both: evaluate DIR --data FILE.")
    source, aside = _data_file(data), Terminal(stderr=True)

    from tuneyard import evaluation

    found = evaluation.evaluate(_opened(folder), place(folder), source, reading, aside.say)
    if as_json:
        print(json.dumps(found, allow_nan=False))
    else:
        print_evaluation(Terminal(), found)


def _file(name: str) -> Place:
    return place(name) if is_s3(name) else Path(name).expanduser()


def _data_file(name: str) -> Place:
    if not _file(name).exists() and not name.startswith("sample:"):
        raise InputError(f"--data {name} does not exist.")
    return _file(name)


def _opened(folder: str) -> Predictor:
    from tuneyard.models.exported import find_export, open_export

    best = find_export(place(folder))
    for family in families():
        family.use_backend(None)  # It quietens TensorFlow.
    return open_export(best)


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
