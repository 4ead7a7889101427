"""The commands. Each imports what it needs, so that the quick ones stay quick."""

import json
from pathlib import Path
from typing import Any

from tuneyard.cli.options import PredictFlags, PushFlags, StatusFlags, SyncFlags
from tuneyard.cli.words import at_most_one, named_folder
from tuneyard.console.terminal import Terminal
from tuneyard.errors import InputError, SearchFailed, did_you_mean
from tuneyard.flags import checked
from tuneyard.s3 import Place, is_s3, place


def search(*words: str, model: Any = None, **flags: Any) -> None:
    from tuneyard import api
    from tuneyard.cli.registry import COMMANDS
    from tuneyard.plan.catalog import space_names

    known = [*space_names(), *COMMANDS]
    if words and words[0] not in known and not words[0].endswith(".py"):
        raise InputError(
            f'There is no space or command "{words[0]}". {did_you_mean(words[0], known)}'
        )
    if model is True or (model and words):
        raise InputError(
            "--model names the space, once. A pretrained model is --model_name_or_path."
        )
    api.search(model or at_most_one(words), **flags)


def spaces(*words: str, **flags: Any) -> None:
    """List the spaces with their hyperparameters."""
    from tuneyard.cli.spaces import print_spaces

    if flags:
        raise InputError("spaces takes no flags.")
    print_spaces(at_most_one(words))


def status(*words: str, **flags: Any) -> None:
    """Show a search's leaderboard, also while it runs. Without DIR: the latest search."""
    from tuneyard.console.summary import print_summary
    from tuneyard.store.leaderboard import status_json

    as_json, folder = checked(StatusFlags, flags).as_json, named_folder(words)
    if as_json:
        print(json.dumps(status_json(folder), allow_nan=False))
    else:
        running = folder.is_running()
        print_summary(Terminal(), folder.read_state(), folder, running, rows=30)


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
    if _same_file(data, output):
        raise InputError("--output is the input file. Name a new one.")

    from tuneyard.models.exported import open_export, predict_file

    predictor = open_export(place(folder))
    rows = predict_file(predictor, data, output, given)
    terminal = Terminal()
    for warning in predictor.warnings():
        terminal.warn(warning)
    terminal.say(f"Wrote {rows:,} rows to {given.output}")


def _same_file(first: Place, second: Place) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and second.exists() and first.samefile(second)
    return first == second


def sync(*words: str, **flags: Any) -> None:
    """Bring MLflow up to date from a search's folder."""
    from tuneyard.tracking.address import resumed_uri, without_password
    from tuneyard.tracking.process import MirrorProcess

    given, folder = checked(SyncFlags, flags), named_folder(words)
    stored = folder.read_spec().mlflow
    uri = resumed_uri(given.mlflow, None if stored == "off" else stored)
    if uri is None:
        raise InputError("sync needs a store. Give its URI with --mlflow.")
    if folder.is_running() and stored != "off":
        raise InputError(f"{folder} is running, and keeps MLflow up to date itself.")
    if problem := MirrorProcess(folder, uri).finish(None):
        raise SearchFailed(problem)
    Terminal().say(f"MLflow at {without_password(uri)} is up to date with {folder}.")


def push(*words: str, **flags: Any) -> None:
    """Upload a text search's winner to the Hugging Face Hub, with a model card."""
    from tuneyard.models.exported import find_export
    from tuneyard.models.transformer import hub

    given, folder = checked(PushFlags, flags), at_most_one(words)
    if not (folder and given.repo):
        raise InputError("push needs both: push DIR --repo NAME.")
    best = find_export(place(folder))
    Terminal().say(f"Pushed the winner to {hub.push(best, given.repo, private=not given.public)}")
