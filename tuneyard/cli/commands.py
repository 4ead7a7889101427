"""The commands. Each imports what it needs, so that the quick ones stay quick."""

import importlib.util
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tuneyard.cli.outputs import check_output, check_predictions_output
from tuneyard.core.domains import show, show_condition
from tuneyard.core.flags import Flags, ReadFlags, checked, flag
from tuneyard.core.process import UNUSED_BY_KERAS, importing
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3, place
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.errors import InputError, SearchFailed, TuneyardError, did_you_mean
from tuneyard.launch.design.options import DesignFlags
from tuneyard.launch.sagemaker.settings import SageMakerFlags, split_flags
from tuneyard.report.terminal import Terminal, counted, readable, size
from tuneyard.spec.space import find_space, space_names
from tuneyard.store.folder import SearchFolder, latest
from tuneyard.tracking.process import MirrorProcess, start_early


def at_most_one(words: tuple[str, ...]) -> str | None:
    if len(words) > 1:
        raise InputError(
            f'"{words[1]}" was not expected. Flags start with --, and a value with spaces needs '
            "quotes."
        )
    return words[0] if words else None


def named_folder(words: tuple[str, ...]) -> SearchFolder:
    """The search that was named, or else the latest."""
    given = at_most_one(words)
    return SearchFolder.find(given) if given else latest()


class PredictFlags(ReadFlags):
    data: str | None = flag(None, "The rows to predict.")
    output: str | None = flag(None, "The file to write. Its ending sets the format.")
    probabilities: bool = flag(False, "Add a column probability_<class> for each class.")


class StatusFlags(Flags):
    as_json: bool = flag(False, "Print every trial's history as JSON.", alias="json")


class SyncFlags(Flags):
    mlflow: str | None = flag(None, "The tracking URI. Default: the search's own.")


class PushFlags(Flags):
    repo: str | None = flag(None, "The repository: NAME or OWNER/NAME.")
    public: bool = flag(False, "Let anyone see it. Default: private.")


def search(*words: str, model: Any = None, **flags: Any) -> None:
    known = [*space_names(), *COMMANDS]
    if words and words[0] not in known and not words[0].endswith(".py"):
        raise InputError(
            f'There is no space or command "{words[0]}". {did_you_mean(words[0], known)}'
        )
    if model is True or (model and words):
        raise InputError(
            "--model names the space, once. A pretrained model is --model_name_or_path."
        )
    space = model or at_most_one(words)
    # A space file may turn MLflow off, and importing it takes as long as importing MLflow.
    tracked = space in space_names() and flags.get("mlflow") != "off" and not flags.get("dry_run")
    with start_early() if tracked else nullcontext():
        from tuneyard import api

        api.search(space, **flags)


def script(*words: str, **flags: Any) -> None:
    """Tune any program. Each {name} in the command is a hyperparameter, given by --name.

    The program reports by printing NAME=VALUE, NAME: VALUE or a dict, and --metric names the score.
    {--name} is the option with its value: the bare switch for true, and nothing for false or None.
    {checkpoint} is a folder that survives a kill, and {trial_dir} one that is kept with the search.
    {trial} is the trial's number, {seed} its seed, and {config} a JSON file of its settings.
    It takes a search's flags too:

      script "python train.py --lr {lr}" --lr 'loguniform(1e-4,1e-1)' --metric val_loss
    """
    from tuneyard import api

    api.search("script", **flags | {"command": at_most_one(words)})


class LogsFlags(Flags):
    trial: str | None = flag(None, "The trial's number. 3r2 is its second repeat under confirm.")


def logs(*words: str, **flags: Any) -> None:
    """Print what a trial printed, up to 1 MB. Without DIR: the latest search."""
    from tuneyard.store.logs import read_log

    trial, folder = checked(LogsFlags, flags).trial, named_folder(words)
    state = folder.read_state()
    if trial not in (known := [*map(str, state.trials), *map(str, state.repeats)]):
        problem = f'There is no trial "{trial}".' if trial else "logs needs --trial N."
        raise InputError(f"{problem} {did_you_mean('', known)}")
    if log := read_log(folder.log(str(trial))):
        Terminal().say(readable(log))
    else:
        Terminal(stderr=True).say(f"Trial {trial} has printed nothing.")


def spaces(*words: str, **flags: Any) -> None:
    """List the spaces with their hyperparameters."""
    if flags:
        raise InputError("spaces takes no flags.")
    print_spaces(at_most_one(words))


def status(*words: str, **flags: Any) -> None:
    """Show a search's leaderboard, also while it runs. Without DIR: the latest search."""
    from tuneyard.report.summary import print_summary
    from tuneyard.store.results import status_json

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


def sync(*words: str, **flags: Any) -> None:
    """Bring MLflow up to date from a search's folder."""
    from tuneyard.spec.tracking import resumed_uri, without_password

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


def print_spaces(only: str | None) -> None:
    from tuneyard.spec import hyperparameters

    terminal = Terminal()
    for name in [only] if only else space_names():
        found = find_space(name)
        family, title = found.family, (found.description or "").partition("\n")[0]
        terminal.say(f"{found.name}: {title}", "bold")
        params = hyperparameters.declared(found.space, family)
        usual = hyperparameters.defaults(found.space, family, params)
        only_if = hyperparameters.conditions(found.space, family)
        for param, domain in params.items():
            default = f" (first: {show(usual[param])})" if param in usual else ""
            terminal.say(f"  --{param} {domain}{default}{show_condition(only_if.get(param))}")
        for param, value in family.defaults.items() if family else ():
            if param not in params:
                suited = family and param in family.suited
                terminal.say(
                    f"  --{param} {'a range that suits the model' if suited else show(value)}"
                )
        terminal.say(
            "  " + " ".join(f"--{k} {v}" for k, v in found.space.flags.items()) + "\n", "dim"
        )


class ConfirmFlags(Flags):
    top: int | None = flag(
        None, f"How many of the best trials to retrain. Default: as last time, else {TOP}.", gt=0
    )
    seeds: int | None = flag(
        None, f"Fresh seeds for each. Default: as last time, else {SEEDS}.", ge=2
    )
    # The rest mean what they mean for --resume, which checks them.
    cpu: str | None = flag(None, "CPUs per repeat. This and the rest default to the search's own.")
    gpu: str | None = flag(None, "GPUs per repeat.")
    concurrency: str | None = flag(None, "Repeats at once.")
    address: str | None = flag(None, "An existing Ray cluster.")
    mlflow: str | None = flag(None, "A tracking URI, or off.")
    dashboard: bool = flag(False, "Serve Ray's dashboard.")
    debug: bool = flag(False, "Run the repeats one at a time in this process.")
    data: str | None = flag(None, "Where the training file is now, if it has moved.")
    val: str | None = flag(None, "The same for the validation files.")
    test: str | None = flag(None, "The same for the test file.")


def confirm(*words: str, **flags: Any) -> None:
    """Retrain the best trials and the default point on fresh seeds, and say which really wins.

    The setting with the best mean on the validation rows becomes best/. After a kill, or with a
    larger --top or --seeds, run it again: only the missing repeats are trained.
    """
    given, folder = checked(ConfirmFlags, flags), named_folder(words)

    from tuneyard import api

    others = given.model_dump(exclude={"top", "seeds"}, exclude_unset=True)
    api.confirm(folder, given.top, given.seeds, others)


def report(*words: str, **flags: Any) -> None:
    """Write a search's report.html again, also while it runs. Without DIR: the latest search."""
    from tuneyard.report.page import write_report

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


class CompareFlags(Flags):
    as_json: bool = flag(False, "Print the comparison as JSON.", alias="json")
    output: str | None = flag(
        None, "The page with the plot. Default: comparison.html, or none with --json."
    )


def compare(*words: str, **flags: Any) -> None:
    """Set searches side by side: winners, scores, baselines, time, and what differed."""
    from tuneyard.report.comparison import Comparison
    from tuneyard.report.review import Review
    from tuneyard.report.summary import drawn
    from tuneyard.store.storage import write_file

    given = checked(CompareFlags, flags)
    folders = {folder.path: folder for folder in map(SearchFolder.find, words)}
    if len(folders) < 2:
        raise InputError("compare needs two different searches or more: compare DIR DIR.")
    comparison, terminal = Comparison([*map(Review.read, folders.values())]), Terminal()
    if page := given.output or ("" if given.as_json else "comparison.html"):
        if not page.lower().endswith(".html"):
            raise InputError(f"--output {page} would be a web page. Give a name ending in .html.")
        check_output(place(page))
        try:
            write_file(place(page), comparison.page())
        except OSError as error:
            reason = error.strerror or error
            raise InputError(
                f"{page} cannot be written: {reason}. Name another --output."
            ) from None
    if given.as_json:
        print(json.dumps(comparison.as_json(), allow_nan=False))
        return
    for title, table in comparison.tables().items():
        terminal.say(f"\n{title}\n", "bold")
        terminal.draw(drawn(table))
    terminal.say(f"\n{comparison.verdict}", "bold yellow" if comparison.obstacles else "bold")
    terminal.say(f"For best score against time, open {page}")


class RemoveFlags(Flags):
    yes: bool = flag(False, "Do not ask.")


def remove(*words: str, **flags: Any) -> None:
    """Delete a search's folder, after showing what that frees and asking."""
    from tuneyard.report.summary import what_stays
    from tuneyard.store import removal

    given, named, terminal = checked(RemoveFlags, flags), at_most_one(words), Terminal()
    if not named:
        raise InputError("remove needs the search's folder: remove DIR.")
    theirs = removal.foreign(folder := removal.removable(named))
    sizes = removal.sizes(folder, without=theirs)
    terminal.say(f"Removing {folder} frees {size(sizes.total())}:", "bold")
    for name, count in sizes.most_common():
        if not name.startswith(".tuneyard."):
            terminal.say(f"  {size(count):>9}  {name}")
    terminal.say(what_stays(folder.read_spec(), folder))
    try:
        agreed = given.yes or input("Remove it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise InputError("There was no answer, so nothing was removed. Add --yes.") from None
    if agreed:
        theirs = removal.remove_search(folder)
    stay = f" Your own files stay in {folder}: {removal.in_words(theirs)}." if theirs else ""
    terminal.say(f"Removed.{stay}" if agreed else "Nothing was removed.")


class DoctorFlags(Flags):
    as_json: bool = flag(False, "Print all that a bug report needs, as JSON.", alias="json")


def doctor(*words: str, **flags: Any) -> None:
    """Check this machine's frameworks and cards, and the fast paths against the plain ones.

    It takes under a minute, and its exit status is 1 if something is wrong.
    """
    from tuneyard.cli.doctor import examine, print_findings

    given = checked(DoctorFlags, flags)
    if words:
        raise InputError(f'"{words[0]}" was not expected. doctor checks this machine.')
    found = examine()
    if given.as_json:
        print(json.dumps(found, indent=2))
    else:
        print_findings(Terminal(), found)
    if problems := found["problems"]:
        raise TuneyardError(f"doctor found {counted(len(problems), 'problem')}.")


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


def design(*words: str, **flags: Any) -> None:
    """Stage the data for an experimental-design table, and run its rows.

    Each row fine-tunes one transformer. The columns are dataset_name, automodel_name,
    dataset_size, num_nodes, epochs and per_device_train_batch_size; optionally s3_bucket, lr,
    warmup and weight_decay. Others are carried into the results. Run the same command again to go
    on: only what is missing is done.

    These flags of a search apply to every row:
      data      --first_sequence, --second_sequence, --label, --test and the other text flags
      training  --metric, and --lr, --warmup and --weight_decay for rows that leave them out
      on Ray    --address, --cpu, --gpu, --mlflow, --dashboard
      as jobs   --role, --region, --bucket, --instance_type, --spot, --image, --max_hours
    """
    if not (file := at_most_one(words)):
        raise InputError("design needs a table: design FILE. examples/design.csv is one.")

    from tuneyard.launch.design.run import run_design

    run_design(file, flags)


def sagemaker(*words: str, model: Any = None, **flags: Any) -> None:
    """Run the search as a SageMaker training job, and follow it.

    It takes a search's flags too. --dry_run prints the request and calls nothing.
    Ctrl-C leaves the job running. DIR is the search's folder on S3:

      sagemaker follow DIR      follow its job again
      sagemaker stop DIR        stop its job
      sagemaker --resume DIR    continue or extend it in a new job
    """
    search_flags, job = split_flags(flags)
    if words and words[0] in ("follow", "stop"):
        verb, search = words[0], at_most_one(words[1:])
        if not search or model or flags.keys() - {"region"}:
            raise InputError(
                f"sagemaker {verb} takes the search's folder, s3://BUCKET/NAME, and no flag but "
                "--region."
            )
        from tuneyard.launch.sagemaker.launcher import follow_job, stop_job

        (follow_job if verb == "follow" else stop_job)(search, job.region)
        return
    if model is True or (model and words):
        raise InputError(
            "--model names the space, once. A pretrained model is --model_name_or_path."
        )
    from tuneyard.launch.sagemaker.launcher import launch

    launch("script" if words[:1] == ("script",) else model or at_most_one(words), search_flags, job)


@dataclass(frozen=True)
class Command:
    run: Callable[..., None]
    """Its docstring is its help."""
    usage: str
    flags: type[BaseModel] | None = None


COMMANDS = {
    command.run.__name__: command
    for command in (
        Command(script, 'script "COMMAND" [flags]'),
        Command(spaces, "spaces [SPACE]"),
        Command(status, "status [DIR] [--json]", StatusFlags),
        Command(logs, "logs DIR --trial N", LogsFlags),
        Command(predict, "predict DIR --data FILE --output FILE", PredictFlags),
        Command(confirm, "confirm DIR [--top 3] [--seeds 5]", ConfirmFlags),
        Command(report, "report DIR"),
        Command(compare, "compare DIR DIR... [--json]", CompareFlags),
        Command(remove, "remove DIR [--yes]", RemoveFlags),
        Command(sync, "sync DIR", SyncFlags),
        Command(doctor, "doctor [--json]", DoctorFlags),
        Command(ui, "ui", UiFlags),
        Command(design, "design FILE", DesignFlags),
        Command(sagemaker, "sagemaker SPACE [flags]", SageMakerFlags),
        Command(push, "push DIR --repo NAME", PushFlags),
    )
}
