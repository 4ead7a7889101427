"""A job's flags, instance type and image. Nothing here calls AWS or looks for credentials."""

import difflib
import os
import re
import time
import uuid
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from tuneyard.core.declaring import Flags, checked, flag, unknown_flag
from tuneyard.core.extras import require
from tuneyard.core.process import environment
from tuneyard.core.s3 import S3Path, endpoint_variables, is_s3, place
from tuneyard.engine.resources import Node, TrialResources, allot
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.sagemaker import aws
from tuneyard.spec.search_spec import SearchSpec


class SageMakerFlags(Flags):
    role: str | None = flag(None, "The IAM role that the job runs as: its name or ARN.")
    region: str | None = flag(None, "The AWS region.", unset="the bucket's")
    bucket: str | None = flag(None, "The S3 bucket for the search, unless --output is s3://...")
    instance_type: str = flag("ml.g4dn.xlarge", "The machines to rent.")
    instance_count: int | None = flag(None, "How many. Default: --num_nodes, else 1.", gt=0)
    spot: bool = flag(False, "Use spot instances. The search resumes after an interruption.")
    job_name: str | None = flag(None, "Its name.", unset="made from the model's or space's name")
    image: str | None = flag(None, "An ECR image. Default: AWS's for PyTorch or TensorFlow.")
    max_hours: float = flag(24, "SageMaker stops the job after running this long.", gt=0)


def split_flags(flags: Mapping[str, Any]) -> tuple[dict[str, Any], SageMakerFlags]:
    """The search's flags, and the job's."""
    own = {name: flags[name] for name in flags if name in SageMakerFlags.model_fields}
    return {name: flags[name] for name in flags if name not in own}, checked(SageMakerFlags, own)


def refuse_misspelt(search_flags: Collection[str], hyperparameters: Collection[str]) -> None:
    """The search would refuse these flags too, but could not suggest a job flag in their place."""
    own = SageMakerFlags.model_fields
    for name in search_flags:
        if name not in hyperparameters and difflib.get_close_matches(name, own, cutoff=0.8):
            raise unknown_flag(name, own)


OFFERED = (
    *("ml.g4dn.xlarge", "ml.g4dn.12xlarge", "ml.g5.xlarge", "ml.g5.12xlarge", "ml.g5.48xlarge"),
    *("ml.g6.xlarge", "ml.g6.12xlarge", "ml.p4d.24xlarge", "ml.c6i.2xlarge", "ml.m5.xlarge"),
)
"""A short list to choose from. Any other type that SageMaker trains on is accepted too."""

_REGISTRY = "763104351884.dkr.ecr.{region}.amazonaws.com"
_REGISTRY_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3", "ap-south-1"),
    *("ap-northeast-1", "ap-northeast-2", "ap-southeast-1", "ap-southeast-2"),
)
_TORCH_GPU = "pytorch:2.13-cu133-amzn2023-sagemaker"
_TORCH_CPU = "pytorch:2.13-cpu-amzn2023-sagemaker"
_TENSORFLOW = "tensorflow-training:2.21.0-gpu-py312-cu129-amzn2023-sagemaker"

_UNFIT_FAMILIES = {
    r"p2|p3|p3dn": "has GPUs that current CUDA no longer supports",
    r"trn.*": "has Trainium chips, which Tuneyard does not use",
    r"p6e-gb.*": "has ARM processors",
}
_G_SERIES_GPUS = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_G7_GPUS = {"12xlarge": 2, "24xlarge": 4, "48xlarge": 8}


def machine(instance_type: str) -> Node:
    """The CPUs and GPUs that the type's name implies. The running job counts the real ones."""
    _, family, size = instance_type.split(".", 2)
    multiple = re.fullmatch(r"(\d*)xlarge", size)
    cpus = 4 * int(multiple[1] or 1) if multiple else 2
    if family.startswith("g"):
        return Node(cpus, (_G7_GPUS if family.startswith("g7") else _G_SERIES_GPUS).get(size, 1))
    if family.startswith("p"):
        return Node(cpus, 1 if cpus <= 16 else 8)
    return Node(cpus, 0)


def trial_resources(spec: SearchSpec, instance_type: str, count: int = 1) -> TrialResources:
    try:
        return allot(spec, [machine(instance_type)] * count, local=False)
    except InputError as error:
        raise InputError(f"With --instance_type {instance_type}: {error}") from None


def stock_image(framework: str, instance_type: str, region: str) -> str:
    torch = _TORCH_GPU if machine(instance_type).gpus else _TORCH_CPU
    name = _TENSORFLOW if framework == "tensorflow" else torch
    return f"{_REGISTRY.format(region=region)}/{name}"


_NAME_LENGTH = 63
_ROLE_NAME = r"[\w+=,.@-]{1,64}"
_ECR_IMAGE = r"\d{12}\.dkr\.ecr(-fips)?\.[a-z0-9-]+\.[a-z.]+/[a-z0-9][\w./:@-]*"
_NO_USE_IN_A_JOB = {
    "address": "The job forms its own cluster, of --instance_count machines.",
    "detach": "A job goes on by itself. Ctrl-C only stops following it.",
    "keep_alive": "The job's dashboard cannot be reached, and the job ends with its search.",
    "debug": "A debugger cannot be attached to a job. Debug on this machine, without `sagemaker`.",
}


def check(job: SageMakerFlags, search_flags: Mapping[str, Any]) -> None:
    """Refuses every mistake that can be found without asking AWS. The flags are resolved ones."""
    require("sagemaker", "SageMaker")
    for name, reason in _NO_USE_IN_A_JOB.items():
        if search_flags.get(name):
            raise InputError(f"Leave out --{name}. {reason}")
    if not job.role:
        raise InputError("Give --role: the name or ARN of the IAM role that the job runs as.")
    if not (aws.allows("RoleArn", job.role) or re.fullmatch(_ROLE_NAME, job.role, re.ASCII)):
        raise InputError(
            f'--role cannot be "{job.role}". Give a role\'s name, or its ARN: '
            "arn:aws:iam::123456789012:role/NAME."
        )
    search_folder(job, search_flags.get("output"), "job")
    if job.instance_type not in (known := aws.instance_types()):
        fix = did_you_mean(job.instance_type, dict.fromkeys([*OFFERED, *known]))
        raise InputError(f'SageMaker trains on no "{job.instance_type}". {fix}')
    instance_count(job, search_flags.get("num_nodes"))
    if job.job_name is not None and not aws.allows("TrainingJobName", job.job_name):
        raise InputError(
            f'--job_name cannot be "{job.job_name}". It takes up to {_NAME_LENGTH} letters, digits '
            "and hyphens, and neither starts nor ends with a hyphen."
        )
    if job.max_hours > aws.MOST_HOURS:
        raise InputError(f"--max_hours can be {aws.MOST_HOURS} at most: SageMaker's 28 days.")
    if job.image is not None and not re.fullmatch(_ECR_IMAGE, job.image, re.ASCII):
        raise InputError(
            f'--image cannot be "{job.image}". SageMaker takes images from ECR: '
            "ACCOUNT.dkr.ecr.REGION.amazonaws.com/NAME:TAG."
        )


def job_region(job: SageMakerFlags, of_bucket: str | None = None) -> str:
    """`--region`, else the bucket's, else the shell's. There must be an image for the job there."""
    region = _region(job.region or of_bucket)
    if job.image is not None:
        return region
    for families, reason in _UNFIT_FAMILIES.items():
        if re.fullmatch(families, job.instance_type.split(".")[1]):
            raise InputError(
                f"{job.instance_type} {reason}. Choose an ml.g4dn, ml.g5, ml.g6 or ml.p4d type, or "
                "give --image."
            )
    if region not in _REGISTRY_REGIONS:
        raise InputError(
            f"Tuneyard does not know where AWS keeps its images in {region}. Give --image, or "
            f"one of these as --region: {', '.join(_REGISTRY_REGIONS)}."
        )
    return region


def _region(given: str | None) -> str:
    found = given or endpoint_variables().get("AWS_DEFAULT_REGION") or _region_of_profile()
    if not found:
        raise InputError("Give --region, such as us-east-1, or set AWS_REGION.")
    if not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-[0-9]+", found):
        raise InputError(f'"{found}" is not an AWS region. Give --region, such as us-east-1.')
    return found


def in_region(given: str | None) -> AbstractContextManager[None]:
    """Inside, S3 is reached in the region that `--region` names, if it was given."""
    return environment(**{"AWS_REGION": _region(given)} if given else {})


def _region_of_profile() -> str | None:
    from botocore.configloader import load_config
    from botocore.exceptions import BotoCoreError

    with suppress(BotoCoreError, KeyError):
        profiles = load_config(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")["profiles"]
        return profiles[os.environ.get("AWS_PROFILE") or "default"]["region"]
    return None


def instance_count(job: SageMakerFlags, num_nodes: int | None) -> int:
    needed = num_nodes or 1
    if (job.instance_count or needed) < needed:
        raise InputError(
            f"--num_nodes {needed} needs as many instances, but --instance_count is "
            f"{job.instance_count}. Raise it."
        )
    return job.instance_count or needed


def search_folder(job: SageMakerFlags, output: Any, job_name: str) -> S3Path:
    within = job.bucket and s3_address(job.bucket)
    if not output:
        if not within:
            raise InputError("Give --bucket, or --output s3://BUCKET/NAME, to hold the search.")
        return within / "tuneyard" / job_name
    if not is_s3(output):
        raise InputError(
            f"{output} is on this machine, where the job cannot write. Name s3://BUCKET/NAME, or "
            "give --bucket alone."
        )
    folder = s3_address(str(output))
    if not folder.parents:
        raise InputError(f"{folder} is a whole bucket. Name a folder in it: {folder}/NAME.")
    if within and within.bucket != folder.bucket:
        raise InputError(f"{folder} is not in --bucket {within.bucket}. Give one of the two.")
    return folder


def s3_address(given: str) -> S3Path:
    """From a bucket's name, or from s3://BUCKET/PREFIX."""
    path = place(given if "://" in given else f"s3://{given}")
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
