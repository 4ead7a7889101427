"""SageMaker's limits, from botocore's description of the service. boto3 enforces few of them."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from tuneyard.errors import InputError

MOST_HOURS = 28 * 24


def require_boto3() -> None:
    try:
        import boto3  # noqa: F401
    except ImportError:
        raise InputError(
            "SageMaker needs boto3: pip install boto3, or install Tuneyard with the sagemaker "
            "extra."
        ) from None


@functools.cache
def model_loader() -> Any:
    """Shared, since SageMaker's description is megabytes of JSON."""
    from botocore.loaders import create_loader

    return create_loader()


@functools.cache
def _service() -> Any:
    """Loaded without a session, which would read the user's AWS files."""
    from botocore.model import ServiceModel

    return ServiceModel(model_loader().load_service_model("sagemaker", "service-2"))


def instance_types() -> list[str]:
    return _service().shape_for("TrainingInstanceType").enum


def allows(shape: str, value: str) -> bool:
    return not any(_breaches(_service().shape_for(shape), value, shape))


def check_request(request: dict[str, Any]) -> None:
    shape = _service().operation_model("CreateTrainingJob").input_shape
    if breach := next(_breaches(shape, request, "request"), None):
        raise InputError(f"SageMaker would refuse this job: its {breach}.")


def _breaches(shape: Any, value: Any, name: str) -> Iterator[str]:
    rules, sized = shape.metadata, not isinstance(value, int)
    size, has = (len(value), "has length") if sized else (value, "is")
    if size > rules.get("max", size):
        yield f"{name} {has} {size}, and at most {rules['max']} is allowed"
    elif size < rules.get("min", size):
        yield f"{name} {has} {size}, and at least {rules['min']} is needed"
    elif "pattern" in rules and not re.fullmatch(rules["pattern"], value, re.ASCII):
        yield f'{name} "{value}" does not match {rules["pattern"]}'
    elif "enum" in rules and value not in rules["enum"]:
        yield f'{name} cannot be "{value}"'
    elif shape.type_name == "structure":
        for member, item in value.items():
            yield from _breaches(shape.members[member], item, member)
    elif shape.type_name == "list":
        for item in value:
            yield from _breaches(shape.member, item, name)
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _breaches(shape.key, key, name)
            yield from _breaches(shape.value, item, key)
