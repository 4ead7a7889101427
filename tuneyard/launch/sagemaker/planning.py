"""What a search's next job takes over from its last."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError
from tuneyard.launch.sagemaker import settings
from tuneyard.launch.sagemaker.aws import Account
from tuneyard.launch.sagemaker.flags import SageMakerFlags
from tuneyard.launch.sagemaker.record import JobRecord, is_finished
from tuneyard.plan.catalog import FoundSpace
from tuneyard.plan.plan import Plan
from tuneyard.plan.request import locate
from tuneyard.plan.resume import plan_resume
from tuneyard.store.folder import SearchFolder
from tuneyard.store.state import SearchState
from tuneyard.tracking.address import resumed_uri, without_password

_EXTENDING = {"trials", "stop", "params", "time_budget"}


def first_record(job: SageMakerFlags, subject: str) -> JobRecord:
    return JobRecord(
        name=job.job_name or settings.unique_name(subject),
        subject=job.job_name or subject,
        region=settings.region(job.region),
        flags=job,
    )


def next_record(job: SageMakerFlags, earlier: JobRecord | None, state: SearchState) -> JobRecord:
    record = first_record(job, earlier.subject if earlier else state.spec.space)
    uploaded = earlier.uploaded if earlier else {}
    return record.model_copy(update={"uploaded": uploaded, "runs_before": len(state.runs)})


def inherited(job: SageMakerFlags, earlier: JobRecord | None) -> SageMakerFlags:
    """The last job's flags, under those given now."""
    if earlier is None:
        return job
    kept = earlier.flags.model_dump(exclude={"job_name", "bucket"}) | {"region": earlier.region}
    return SageMakerFlags.model_validate(
        kept | job.model_dump(exclude_unset=True, exclude_none=True)
    )


def with_free_name(record: JobRecord, earlier: JobRecord | None) -> JobRecord:
    """SageMaker never takes a name twice. A search that goes on under its own gets an ending."""
    if not record.flags.job_name or Account(record.region).status(record.name) is None:
        return record
    if earlier and record.subject == earlier.subject:
        return record.model_copy(update={"name": settings.unique_name(record.subject)})
    raise InputError(
        f"Your account has had a job named {record.name}, and a name can be used once. Give "
        "another --job_name, or none."
    )


def plan_rest(
    folder: SearchFolder,
    found: FoundSpace | None,
    flags: Mapping[str, Any],
    earlier: JobRecord | None,
    scratch: Path,
) -> Plan:
    """The spec names copies of the user's folders. The originals, given again, are no conflict."""
    uploaded = earlier.uploaded if earlier else {}
    flags = {
        name: value
        for name, value in flags.items()
        if name not in uploaded or locate(str(value)) != uploaded[name]
    }
    plan = plan_resume(folder, found, flags, scratch)
    if earlier is None or flags.get("mlflow"):
        return plan
    uri = resumed_uri(None, earlier.mlflow)
    spec = plan.spec.model_copy(update={"mlflow": without_password(uri) if uri else "off"})
    return replace(plan, spec=spec, tracking_uri=uri)


def has_work(plan: Plan, state: SearchState, earlier: JobRecord | None) -> bool:
    assert plan.earlier is not None
    limits = [spec.model_dump(include=_EXTENDING) for spec in (plan.spec, plan.earlier)]
    return limits[0] != limits[1] or not is_finished(state, earlier)
