"""The flags that describe a job, beside those of its search."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from tuneyard.flags import Flags, checked, flag, unknown_flag


class SageMakerFlags(Flags):
    role: str | None = flag(None, "The IAM role that the job runs as: its name or ARN.")
    region: str | None = flag(None, "The AWS region. Default: that of your AWS settings.")
    bucket: str | None = flag(None, "The S3 bucket for the search, unless --output is s3://...")
    instance_type: str = flag("ml.g4dn.xlarge", "The machines to rent.")
    instance_count: int | None = flag(None, "How many. Default: --num_nodes, else 1.", gt=0)
    spot: bool = flag(False, "Use spot instances. The search resumes after an interruption.")
    job_name: str | None = flag(None, "Default: made from the model's or the space's name.")
    image: str | None = flag(None, "An ECR image. Default: AWS's for PyTorch or TensorFlow.")
    max_hours: float = flag(24, "SageMaker stops the job after running this long.", gt=0)


def split_flags(flags: Mapping[str, Any]) -> tuple[dict[str, Any], SageMakerFlags]:
    """The search's flags, and the job's."""
    own = {name: flags[name] for name in flags if name in SageMakerFlags.model_fields}
    return {name: flags[name] for name in flags if name not in own}, checked(SageMakerFlags, own)


def refuse_misspelt(search_flags: Collection[str], hyperparameters: Collection[str]) -> None:
    """The search would refuse these too, but knows no job flag to suggest."""
    own = SageMakerFlags.model_fields
    for name in search_flags:
        if name not in hyperparameters and difflib.get_close_matches(name, own, cutoff=0.8):
            raise unknown_flag(name, own)
