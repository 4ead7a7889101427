"""The commands that run searches, or list what can be searched."""

from functools import partial
from typing import Any

import tuneyard
from tuneyard.cli.arguments import COMMANDS, Command, expect_at_most
from tuneyard.cli.folders import named_folder
from tuneyard.core.declaring import fields, flag
from tuneyard.core.domains import show, show_condition
from tuneyard.core.flags import COMMON_GROUPS, EXPORT_FLAGS, SourceFlags
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.design.options import DesignFlags
from tuneyard.launch.sagemaker.settings import SageMakerFlags, split_flags
from tuneyard.report.terminal import Terminal
from tuneyard.spec.space import find_space, space_names


def _space(words: tuple[str, ...], model: Any) -> str | None:
    if model is True or (model and words):
        raise InputError(
            "--model names the space, once. A pretrained model is --model_name_or_path."
        )
    expect_at_most(1, words)
    return words[0] if words else model


def search(*words: str, model: Any = None, **flags: Any) -> None:
    known = [*space_names(), *COMMANDS]
    if words and words[0] not in known and not words[0].endswith(".py"):
        raise InputError(
            f'There is no space or command "{words[0]}". {did_you_mean(words[0], known)}'
        )
    tuneyard.search(_space(words, model), **flags)


@Command('script "COMMAND" [flags]', open_ended=True)
def script(command: str = "", /, **flags: Any) -> None:
    """Tune any program. Each {name} in the command is a hyperparameter, given by --name.

    The program reports by printing NAME=VALUE, NAME: VALUE or a dict, and --metric names the score.
    {--name} is the option with its value: the bare switch for true, and nothing for false or None.
    {checkpoint} is a folder that survives a kill, and {trial_dir} one that is kept with the search.
    {trial} is the trial's number, {seed} its seed, and {config} a JSON file of its settings.
    It takes a search's flags too:

      script "python train.py --lr {lr}" --lr 'loguniform(1e-4,1e-1)' --metric val_loss
    """
    tuneyard.search("script", **flags | {"command": command})


@Command("spaces [SPACE]")
def spaces(only: str = "") -> None:
    """List the spaces with their hyperparameters."""
    from tuneyard.spec import hyperparameters

    terminal = Terminal()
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
            if family and param not in params:
                shown = "a range that suits the model" if param in family.suited else show(value)
                terminal.say(f"  --{param} {shown}")
        model = fields(family.data_flags).get("model_name_or_path") if family else None
        flags = ({"model_name_or_path": model.default} if model else {}) | found.space.flags
        presets = " ".join(f"--{flag} {value}" for flag, value in flags.items())
        terminal.say(f"  {presets}\n", "dim")


_SEARCH_FLAGS = fields(*COMMON_GROUPS, SourceFlags)
_RESUMING = (*EXPORT_FLAGS, "concurrency", "mlflow", "dashboard", "detach")


@Command("confirm DIR [--top 3] [--seeds 5]", {name: _SEARCH_FLAGS[name] for name in _RESUMING})
def confirm(
    named: str = "",
    /,
    *,
    top: int | None = flag(None, f"How many to retrain. Default: as last time, else {TOP}.", gt=0),
    seeds: int | None = flag(None, f"Seeds for each. Default: as last time, else {SEEDS}.", ge=2),
    **flags: Any,
) -> None:
    """Retrain the best trials and the default point on fresh seeds, and say which really wins.

    The setting with the best mean on the validation rows becomes best/. After a kill, or with a
    larger --top or --seeds, run it again: only the missing repeats are trained.
    The other flags default to the search's own. Name a data file only if it has moved.
    """
    from tuneyard.api import carry_out
    from tuneyard.engine.plan import plan_confirm

    carry_out(partial(plan_confirm, named_folder(named), top, seeds, flags))


@Command("export DIR --trial N --output OUT", {name: _SEARCH_FLAGS[name] for name in EXPORT_FLAGS})
def export(
    named: str = "",
    /,
    *,
    trial: str | None = flag(None, "The trial's number. 3r2 is its second repeat under confirm."),
    output: str | None = flag(None, "A new folder for the model."),
    **flags: Any,
) -> None:
    """Write any trial as a model, also while its search runs.

    If its checkpoint is gone, it is trained again from its own seed. After a kill, run it again.
    The other flags default to the search's own. Name a data file only if it has moved.
    """
    if not (named and trial and output):
        raise InputError("export needs all three: export DIR --trial N --output OUT.")
    tuneyard.export(named, trial, output, **flags)


@Command("design FILE", fields(DesignFlags), open_ended=True)
def design(file: str = "", /, **flags: Any) -> None:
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
    if not file:
        raise InputError("design needs a table: design FILE. examples/design.csv is one.")

    from tuneyard.launch.design.run import run_design

    run_design(file, flags)


@Command("sagemaker SPACE [flags]", fields(SageMakerFlags), open_ended=True)
def sagemaker(*words: str, **flags: Any) -> None:
    """Run the search as a SageMaker training job, and follow it.

    It takes a search's flags too. --dry_run prints the request and calls nothing.
    Ctrl-C leaves the job running. DIR is the search's folder on S3:

      sagemaker follow DIR      follow its job again
      sagemaker stop DIR        stop its job
      sagemaker --resume DIR    continue or extend it in a new job
    """
    from tuneyard.launch.sagemaker import launcher

    verb, model = words[0] if words else None, flags.pop("model", None)
    search_flags, job = split_flags(flags)
    if verb not in ("follow", "stop"):
        launcher.launch(verb if verb == "script" else _space(words, model), search_flags, job)
    elif len(words) != 2 or model or flags.keys() - {"region"}:
        raise InputError(
            f"sagemaker {verb} takes the search's folder, s3://BUCKET/NAME, and no flag but "
            "--region."
        )
    else:
        (launcher.follow_job if verb == "follow" else launcher.stop_job)(words[1], job.region)
