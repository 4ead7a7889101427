"""Sorts the flags of a design: its own, those that every row's search gets, and SageMaker's.

The command line imports this module, so it must not import pandas or Ray.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuneyard.core.declaring import Flags, checked, flag, unknown_flag
from tuneyard.core.flags import COMMON_FLAGS, TextFlags
from tuneyard.core.s3 import S3Path
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags, s3_address, split_flags
from tuneyard.models.transformer.family import SETTINGS
from tuneyard.spec.request import ALIASES, sort_flags
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import find_space


class DesignFlags(Flags):
    output: str | None = flag(
        None, "The design's folder, or s3://... Default: results/<the table's name>."
    )
    stage_only: bool = flag(False, "Stage the data, and run no row.")
    dry_run: bool = flag(False, "Check every row and print the plan.")
    seed: int = flag(324, "Seeds the choice of rows, the split and training.", ge=0, lt=2**32)


HYPERPARAMETERS = ("lr", "warmup", "weight_decay")
_SET_BY_COLUMN = {
    "data": "dataset_name",
    "dataset_name": "dataset_name",
    "model_name_or_path": "automodel_name",
    "dataset_size": "dataset_size",
    "num_nodes": "num_nodes",
    "distributed": "num_nodes",
    "instance_count": "num_nodes",
    "stop": "epochs",
    "batch_size": "per_device_train_batch_size",
}
_RUNNING = (
    *("cpu", "gpu", "address", "mlflow", "dashboard"),
    *("epoch_timeout", "checkpoint_freq", "checkpoint_at_end"),
)
_JOB_FLAGS = tuple(name for name in SageMakerFlags.model_fields if name != "job_name")
_TEXT = tuple(name for name in TextFlags.model_fields if name != "val")
_TAKEN = {*DesignFlags.model_fields, "metric", *HYPERPARAMETERS, *_RUNNING, *_JOB_FLAGS, *_TEXT}
_TAKEN -= _SET_BY_COLUMN.keys()

FLAG_NAMES = frozenset({*_TAKEN, *_SET_BY_COLUMN, *COMMON_FLAGS})


@dataclass(frozen=True)
class Options:
    own: DesignFlags
    reading: dict[str, Any]
    """The data flags that choose and split rows."""
    training: dict[str, Any]
    """The other flags that decide a row's numbers."""
    hyperparameters: dict[str, float]
    """For the rows that leave them out."""
    running: dict[str, Any]
    job: SageMakerFlags | None
    bucket: S3Path | None
    """For the rows that name none."""

    def bare_spec(self) -> SearchSpec:
        """A spec with only the run flags, to check the hardware before any row has its own."""
        code = find_space("text").code
        return SearchSpec(id="design", space="text", code=code, params={}, **self.running)


def sort_options(typed: Mapping[str, Any]) -> Options:
    from tuneyard.data.text.staged import SETTLED_FLAGS

    flags = dict(typed)
    for name in flags:
        _check_taken(name)
    own = checked(DesignFlags, {n: flags.pop(n) for n in DesignFlags.model_fields if n in flags})
    for_jobs = [name for name in flags if name in _JOB_FLAGS]
    flags, job = split_flags(flags)
    if for_jobs and not job.role:
        raise InputError(f"--{for_jobs[0]} is for rows that run on SageMaker. Add --role.")
    if job.role and "address" in flags:
        raise InputError("Rows run on a cluster or on SageMaker. Give --address or --role.")
    request = sort_flags(flags, find_space("text").trainable, ())
    given = request.flags
    running = {name: given.pop(name) for name in _RUNNING if name in given}
    return Options(
        own=own,
        reading={name: given[name] for name in given if name in SETTLED_FLAGS},
        training={name: given[name] for name in given if name not in SETTLED_FLAGS},
        hyperparameters={name: _one_number(name, value) for name, value in request.params.items()},
        # Making do with fewer GPUs would change the batch per device, and the times.
        running=running | {"strict_resources": True},
        job=job.model_copy(update={"bucket": None}) if job.role else None,
        bucket=s3_address(job.bucket) if job.bucket else None,
    )


def _check_taken(given: str) -> None:
    name = ALIASES.get(given, given)
    if name in _SET_BY_COLUMN:
        raise InputError(f'The column "{_SET_BY_COLUMN[name]}" sets that. Leave out --{given}.')
    if name in _TAKEN:
        return
    reasons = {
        "val": "Each size validates on a tenth of its own rows.",
        "resume": "A design goes on when the same command is run again.",
        "debug": "To debug a row, give its folder to --resume, with --debug.",
        "eval_every": "Every row is scored once an epoch, so that their times can be compared.",
        "job_name": "Each row's job gets a name of its own.",
    }
    if name in reasons or name in COMMON_FLAGS:
        reason = reasons.get(name, "Each row of a design is one trial, run to its last epoch.")
        raise InputError(f"{reason} Leave out --{given}.")
    raise unknown_flag(given, _TAKEN)


def _one_number(name: str, value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        raise InputError(
            f'--{name} takes one number here, not "{value}". To compare values, add a column.'
        ) from None
    return SETTINGS.check(name, number)
