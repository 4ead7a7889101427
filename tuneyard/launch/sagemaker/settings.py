"""Settles and checks a job's flags. Nothing here calls AWS or looks for credentials."""

import os
import re
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError, did_you_mean
from tuneyard.flags import RunFlags, checked
from tuneyard.launch.sagemaker import limits, machines
from tuneyard.launch.sagemaker.flags import SageMakerFlags
from tuneyard.s3 import S3Path, is_s3, place
from tuneyard.s3.connection import whereabouts

_NAME_LENGTH = 63
_ECR_IMAGE = r"\d{12}\.dkr\.ecr(-fips)?\.[a-z0-9-]+\.[a-z.]+/[a-z0-9][\w./:@-]*"
_NO_USE_IN_A_JOB = {
    "address": "The job forms its own cluster, of --instance_count machines.",
    "keep_alive": "The job's dashboard cannot be reached, and the job ends with its search.",
}


def check(job: SageMakerFlags, search_flags: Mapping[str, Any] | None = None) -> None:
    """Refuses whatever is wrong on its face."""
    search_flags = search_flags or {}
    limits.require_boto3()
    for name, reason in _NO_USE_IN_A_JOB.items():
        if search_flags.get(name):
            raise InputError(f"Leave out --{name}. {reason}")
    _check_role(job.role)
    search_folder(job, search_flags.get("output"), "job")
    if job.instance_type not in (known := limits.instance_types()):
        raise InputError(
            f'SageMaker trains on no "{job.instance_type}". '
            + did_you_mean(job.instance_type, dict.fromkeys([*machines.OFFERED, *known]))
        )
    instance_count(job, search_flags.get("num_nodes"))
    if job.job_name is not None and not limits.allows("TrainingJobName", job.job_name):
        raise InputError(
            f'--job_name cannot be "{job.job_name}". It takes up to {_NAME_LENGTH} letters, digits '
            "and hyphens, and neither starts nor ends with a hyphen."
        )
    if job.max_hours > limits.MOST_HOURS:
        raise InputError(f"--max_hours can be {limits.MOST_HOURS} at most: SageMaker's 28 days.")
    where = region(job.region)
    if job.image is None:
        machines.check_stock_images_fit(job.instance_type, where)
    elif not re.fullmatch(_ECR_IMAGE, job.image, re.ASCII):
        raise InputError(
            f'--image cannot be "{job.image}". SageMaker takes images from ECR: '
            f"ACCOUNT.dkr.ecr.{where}.amazonaws.com/NAME:TAG."
        )


def _check_role(role: str | None) -> None:
    if not role:
        raise InputError("Give --role: the name or ARN of the IAM role that the job runs as.")
    if not (limits.allows("RoleArn", role) or re.fullmatch(r"[\w+=,.@-]{1,64}", role, re.ASCII)):
        raise InputError(
            f'--role cannot be "{role}". Give a role\'s name, or its ARN: '
            "arn:aws:iam::123456789012:role/NAME."
        )


def region(given: str | None) -> str:
    found = given or whereabouts().get("AWS_DEFAULT_REGION") or _region_of_profile()
    if not found:
        raise InputError("Give --region, such as us-east-1, or set AWS_REGION.")
    if not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-[0-9]+", found):
        raise InputError(f'"{found}" is not an AWS region. Give --region, such as us-east-1.')
    return found


def _region_of_profile() -> str | None:
    from botocore.configloader import load_config
    from botocore.exceptions import BotoCoreError

    with suppress(BotoCoreError, KeyError):
        profiles = load_config(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")["profiles"]
        return profiles[os.environ.get("AWS_PROFILE") or "default"]["region"]
    return None


def instance_count(job: SageMakerFlags, num_nodes: Any) -> int:
    needed = checked(RunFlags, {"num_nodes": num_nodes}).num_nodes or 1
    if (job.instance_count or needed) < needed:
        raise InputError(
            f"--num_nodes {needed} needs as many instances, but --instance_count is "
            f"{job.instance_count}. Raise it."
        )
    return job.instance_count or needed


def search_folder(job: SageMakerFlags, output: Any, job_name: str) -> S3Path:
    within = job.bucket and _on_s3(job.bucket if is_s3(job.bucket) else f"s3://{job.bucket}")
    if not output:
        if not within:
            raise InputError("Give --bucket, or --output s3://BUCKET/NAME, to hold the search.")
        return within / "tuneyard" / job_name
    if not is_s3(output):
        raise InputError(
            f"{output} is on this machine, where the job cannot write. Name s3://BUCKET/NAME, or "
            "give --bucket alone."
        )
    folder = _on_s3(str(output))
    if not folder.parents:
        raise InputError(f"{folder} is a whole bucket. Name a folder in it: {folder}/NAME.")
    if within and within.bucket != folder.bucket:
        raise InputError(f"{folder} is not in --bucket {within.bucket}. Give one of the two.")
    return folder


def _on_s3(address: str) -> S3Path:
    path = place(address)
    assert isinstance(path, S3Path)
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", path.bucket) or ".." in path.bucket:
        raise InputError(
            f'"{path.bucket}" cannot be a bucket. Its name has 3 to 63 lower-case letters, digits, '
            "dots and hyphens."
        )
    return path


def unique_name(subject: str) -> str:
    """A job's name from a model's id or folder, a space's name, or any other text."""
    ending = time.strftime("-%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:6]
    words = re.sub(r"[^A-Za-z0-9]+", "-", Path(subject).name).strip("-") or "tuneyard"
    return words[: _NAME_LENGTH - len(ending)].rstrip("-") + ending
