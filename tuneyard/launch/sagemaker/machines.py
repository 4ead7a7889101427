"""What an instance type holds, and which of AWS's images runs on it."""

import re

from tuneyard.engine.resources import Node
from tuneyard.errors import InputError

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
    """Read from the name, to refuse a trial that would not fit. The job counts for itself."""
    _, family, size = instance_type.split(".", 2)
    multiple = re.fullmatch(r"(\d*)xlarge", size)
    cpus = 4 * int(multiple[1] or 1) if multiple else 2
    if family.startswith("g"):
        return Node(cpus, (_G7_GPUS if family.startswith("g7") else _G_SERIES_GPUS).get(size, 1))
    if family.startswith("p"):
        return Node(cpus, 1 if cpus <= 16 else 8)
    return Node(cpus, 0)


def check_stock_images_fit(instance_type: str, region: str) -> None:
    for families, reason in _UNFIT_FAMILIES.items():
        if re.fullmatch(families, instance_type.split(".")[1]):
            raise InputError(
                f"{instance_type} {reason}. Choose an ml.g4dn, ml.g5, ml.g6 or ml.p4d type, or "
                "give --image."
            )
    if region not in _REGISTRY_REGIONS:
        raise InputError(
            f"Tuneyard does not know where AWS keeps its images in {region}. Give --image, or "
            f"one of these as --region: {', '.join(_REGISTRY_REGIONS)}."
        )


def stock_image(framework: str, instance_type: str, region: str) -> str:
    torch = _TORCH_GPU if machine(instance_type).gpus else _TORCH_CPU
    name = _TENSORFLOW if framework == "tensorflow" else torch
    return f"{_REGISTRY.format(region=region)}/{name}"
