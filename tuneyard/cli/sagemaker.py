"""The `sagemaker` command."""

from typing import Any

from tuneyard.cli.words import at_most_one
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.flags import SageMakerFlags, split_flags

__all__ = ["SageMakerFlags", "sagemaker"]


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

    launch(model or at_most_one(words), search_flags, job)
