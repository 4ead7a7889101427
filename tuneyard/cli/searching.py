"""The commands that run searches, or list what can be searched."""

from contextlib import nullcontext
from typing import Any

from tuneyard.cli.command import COMMANDS, at_most_one, named_folder, register
from tuneyard.core.domains import show, show_condition
from tuneyard.core.flags import Flags, checked, flag
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.design.options import DesignFlags
from tuneyard.launch.sagemaker.settings import SageMakerFlags, split_flags
from tuneyard.report.terminal import Terminal
from tuneyard.spec.space import find_space, space_names
from tuneyard.tracking.process import start_early


def _space(words: tuple[str, ...], model: Any) -> str | None:
    if model is True or (model and words):
        raise InputError(
            "--model names the space, once. A pretrained model is --model_name_or_path."
        )
    return model or at_most_one(words)


def search(*words: str, model: Any = None, **flags: Any) -> None:
    known = [*space_names(), *COMMANDS]
    if words and words[0] not in known and not words[0].endswith(".py"):
        raise InputError(
            f'There is no space or command "{words[0]}". {did_you_mean(words[0], known)}'
        )
    space = _space(words, model)
    # A space file may turn MLflow off, and importing it takes as long as importing MLflow.
    tracked = space in space_names() and flags.get("mlflow") != "off" and not flags.get("dry_run")
    with start_early() if tracked else nullcontext():
        from tuneyard import api

        api.search(space, **flags)


@register('script "COMMAND" [flags]')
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


@register("spaces [SPACE]")
def spaces(*words: str, **flags: Any) -> None:
    """List the spaces with their hyperparameters."""
    if flags:
        raise InputError("spaces takes no flags.")
    from tuneyard.spec import hyperparameters

    terminal, only = Terminal(), at_most_one(words)
    for name in [only] if only else space_names():
        found = find_space(name)
        family = found.family
        terminal.say(f"{found.name}: {found.title}", "bold")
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


@register("confirm DIR [--top 3] [--seeds 5]", ConfirmFlags)
def confirm(*words: str, **flags: Any) -> None:
    """Retrain the best trials and the default point on fresh seeds, and say which really wins.

    The setting with the best mean on the validation rows becomes best/. After a kill, or with a
    larger --top or --seeds, run it again: only the missing repeats are trained.
    """
    given, folder = checked(ConfirmFlags, flags), named_folder(words)

    from tuneyard import api

    others = given.model_dump(exclude={"top", "seeds"}, exclude_unset=True)
    api.confirm(folder, given.top, given.seeds, others)


@register("design FILE", DesignFlags)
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


@register("sagemaker SPACE [flags]", SageMakerFlags)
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
    from tuneyard.launch.sagemaker.launcher import launch

    launch("script" if words[:1] == ("script",) else _space(words, model), search_flags, job)
