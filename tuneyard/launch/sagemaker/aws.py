"""The calls to AWS, through boto3, with their errors explained for the user."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tuneyard.core.extras import require
from tuneyard.core.s3 import avoid_instance_metadata
from tuneyard.errors import InputError

MOST_HOURS = 28 * 24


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
    """The service model's limits that `value` breaks. boto3 checks only types and minimums."""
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


_DENIED = ("AccessDenied", "AccessDeniedException", "403")
_BAD_KEYS = ("Token", "Signature", "UnrecognizedClient")


class AwsError(InputError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        """AWS's error code. Empty if there was no answer."""


@dataclass(frozen=True)
class Status:
    state: str
    stage: str
    message: str
    failure: str | None

    @property
    def over(self) -> bool:
        return self.state not in ("InProgress", "Stopping")


class Account:
    def __init__(self, region: str | None = None) -> None:
        require("sagemaker", "SageMaker")
        self._region = region
        self._client = functools.cache(self._connect)

    def _connect(self, service: str) -> Any:
        import boto3
        import botocore.session
        from botocore.config import Config

        avoid_instance_metadata()
        patience = Config(connect_timeout=10, retries={"mode": "standard"})
        core = botocore.session.Session()
        core.register_component("data_loader", model_loader())
        session = boto3.Session(botocore_session=core, region_name=self._region)
        return session.client(service, config=patience)

    def role_arn(self, role: str) -> str:
        """Checks that the role exists. Without the right to look, an ARN is taken on trust."""
        name, is_arn = role.rpartition("/")[2], role.startswith("arn:")
        try:
            with _asking(f"look up the role {name}"):
                found = self._client("iam").get_role(RoleName=name)["Role"]
        except AwsError as error:
            if error.code == "NoSuchEntity":
                raise InputError(f'Your account has no role "{name}". Check --role.') from None
            if error.code not in _DENIED:
                raise
            if not is_arn:
                raise InputError(
                    f'You may not look up the role "{name}" (iam:GetRole). Give --role its ARN.'
                ) from None
            return role
        if is_arn and found["Arn"] != role:
            raise InputError(f"Your account has no role {role}. Did you mean {found['Arn']}?")
        if _shuts_out_sagemaker(found.get("AssumeRolePolicyDocument")):
            raise InputError(
                f'SageMaker may not assume the role "{name}". Add sagemaker.amazonaws.com to its '
                "trust policy, or give another --role."
            )
        return found["Arn"]

    def bucket_region(self, bucket: str) -> str | None:
        """Checks that the bucket exists. None for a user whose rights cover only one prefix."""
        try:
            with _asking(f"look up the bucket {bucket}"):
                return self._client("s3").head_bucket(Bucket=bucket).get("BucketRegion")
        except AwsError as error:
            if error.code in ("404", "NoSuchBucket"):
                raise InputError(
                    f"There is no bucket s3://{bucket}. Create it, or check its name."
                ) from None
            if error.code in _DENIED:
                return None
            raise

    def status(self, name: str) -> Status | None:
        """None if there is no such job."""
        try:
            with _asking(f"ask about the job {name}"):
                job = self._client("sagemaker").describe_training_job(TrainingJobName=name)
        except AwsError as error:
            if error.code in ("ValidationException", "ResourceNotFound"):
                return None
            raise
        latest = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage", "")
        state = job["TrainingJobStatus"]
        return Status(state, job.get("SecondaryStatus", state), latest, job.get("FailureReason"))

    def create(self, request: dict[str, Any]) -> None:
        with _asking("create the job"):
            self._client("sagemaker").create_training_job(**request)

    def stop(self, name: str) -> None:
        with _asking(f"stop the job {name}"):
            self._client("sagemaker").stop_training_job(TrainingJobName=name)


def _shuts_out_sagemaker(policy: Any) -> bool:
    statements = policy.get("Statement") if isinstance(policy, dict) else None
    trusted = json.dumps(statements)
    return bool(statements) and "sagemaker.amazonaws.com" not in trusted and '"*"' not in trusted


@contextmanager
def _asking(purpose: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        said = error.response.get("Error", {})
        code = str(said.get("Code", "Error"))
        if any(sign in code for sign in _BAD_KEYS):
            # AWS's own message may quote the signed request, and with it the session token.
            reason = f"AWS does not accept your credentials ({code}). Check or renew them."
        else:
            reason = f"{said.get('Message', '')} ({code})"
        raise AwsError(f"Cannot {purpose}: {reason}", code) from None
    except exceptions.NoCredentialsError:
        raise AwsError(
            "No AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or run `aws configure`."
        ) from None
    except exceptions.BotoCoreError as error:
        # A key with a line break in it causes a bad header, and that error would quote the key.
        unsafe = type(error) is exceptions.HTTPClientError
        reason = "the request could not be sent. Check your AWS keys." if unsafe else str(error)
        raise AwsError(f"Cannot {purpose}: {reason}") from None
