"""Turns a checked search into a `CreateTrainingJob` request, and sends or prints it.

The search's settings travel in its folder, not in the request.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuneyard.core.family import publisher
from tuneyard.core.s3 import S3Path
from tuneyard.decisions.samplers import planned_trials
from tuneyard.engine.plan import Plan, plan_new
from tuneyard.engine.resources import TrialResources
from tuneyard.errors import InputError, SearchFailed
from tuneyard.launch.sagemaker import packing, settings
from tuneyard.launch.sagemaker.aws import MOST_HOURS, Account, AwsError, check_request
from tuneyard.launch.sagemaker.jobs import JobMonitor, JobRecord, job_files, latest_job
from tuneyard.launch.sagemaker.packing import needed_libraries
from tuneyard.report.plan import print_plan
from tuneyard.report.terminal import Terminal, counted
from tuneyard.service.inputs import Inputs, local_inputs
from tuneyard.spec.new import find_backends
from tuneyard.spec.resolve import resolve
from tuneyard.spec.space import FoundSpace
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder, remember

_CHANNEL = "tuneyard"
_UNKNOWN_ACCOUNT = "000000000000"
_VOLUME_GB = 100
"""It may not exceed an instance's own disk, of which ml.g4dn.xlarge has 125 GB."""


def _channel(folder: SearchFolder, record: JobRecord) -> S3Path:
    """SageMaker copies this folder to every host."""
    return job_files(folder) / record.name / "input"


def build_request(
    record: JobRecord, folder: SearchFolder, role_arn: str, instances: int, framework: str
) -> dict[str, Any]:
    job = record.flags
    seconds = math.ceil(job.max_hours * 3600)
    stopping = {"MaxRuntimeInSeconds": seconds}
    if job.spot:  # It may wait for capacity as long as it may run.
        stopping["MaxWaitTimeInSeconds"] = min(2 * seconds, MOST_HOURS * 3600)
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": f"{_channel(folder, record)}/",
        "S3DataDistributionType": "FullyReplicated",
    }
    image = job.image or settings.stock_image(framework, job.instance_type, record.region)
    request = {
        "TrainingJobName": record.name,
        "RoleArn": role_arn,
        "AlgorithmSpecification": {
            "TrainingImage": image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ["python3", f"/opt/ml/input/data/{_CHANNEL}/bootstrap.py"],
        },
        "InputDataConfig": [{"ChannelName": _CHANNEL, "DataSource": {"S3DataSource": source}}],
        "OutputDataConfig": {"S3OutputPath": str(job_files(folder))},
        "ResourceConfig": {
            "InstanceType": job.instance_type,
            "InstanceCount": instances,
            "VolumeSizeInGB": _VOLUME_GB,
        },
        "StoppingCondition": stopping,
        "EnableManagedSpotTraining": job.spot,
        "Environment": {"AWS_DEFAULT_REGION": record.region},
    }
    check_request(request)
    return request


@dataclass(frozen=True)
class Submission:
    plan: Plan
    """Its spec is the one that the job reads."""
    record: JobRecord
    request: dict[str, Any]
    inputs: Inputs
    requirements: list[str]
    gpus: float
    """For each trial, on each of its hosts."""

    def send(self, earlier: JobRecord | None, scratch: Path, terminal: Terminal) -> None:
        """Uploads all that the job reads, and creates it. No other launcher can do so meanwhile."""
        folder, channel = self.plan.folder, _channel(self.plan.folder, self.record)
        about = {"search": str(folder), "invitation": str(channel.parent / "head.json")}
        own = packing.channel_files(self.requirements, about | {"gpus": self.gpus}, scratch)
        files = self.inputs.files | {channel / file.name: file for file in own}
        monitor = JobMonitor(folder, self.record)
        with folder.lock(terminal.say):
            if folder.exists() and (self.plan.earlier is None or latest_job(folder) != earlier):
                raise folder.busy()
            size = sum(file.stat().st_size for file in files.values()) / 1e6
            terminal.say(f"Uploading {counted(len(files), 'file')}, {size:,.1f} MB.")
            storage.copy_files(files)
            folder.job_file.write_bytes(f"{self.record.model_dump_json(indent=2)}\n".encode())
            self.plan.write()
            remember(folder)
            try:
                with monitor.leaving_it_running():
                    Account(self.record.region).create(self.request)
            except AwsError as error:
                raise SearchFailed(
                    f"{error}\n\nThe search is uploaded. Try again, with other job flags if need "
                    f"be:\n  {monitor.command('--resume')}"
                ) from None


def prepare(
    plan: Plan, record: JobRecord, role_arn: str, scratch: Path, terminal: Terminal
) -> Submission:
    """Makes the last checks and prints the plan. It writes nothing."""
    spec, job, folder = plan.spec, record.flags, plan.folder
    if spec.code.pickled:
        raise InputError(f"A job cannot import {spec.space}. Define it in a space file.")
    if plan.frame_files:
        raise InputError("A job reads files. Save the DataFrame with to_parquet(), and name that.")
    if plan.command.push:
        publisher(plan.family).check_push(plan.command.push)
    count = settings.instance_count(job, spec.num_nodes)
    resources = settings.trial_resources(spec, job.instance_type, count)
    if not spec.restore:
        packing.check_public(spec.data)
    libraries = needed_libraries(
        plan.family, plan.space_file, bool(job.image), spec.chosen_backend, resources.gpus
    )
    request = build_request(record, folder, role_arn, count, libraries.framework)
    inputs = local_inputs(spec.data, job_files(folder) / "inputs")

    warnings = plan.warnings + _idle(planned_trials(spec), resources, job.instance_type, count)
    if (spec.time_budget or 0) >= job.max_hours * 3600:
        warnings.append(
            f"The job is stopped after --max_hours {job.max_hours:g}, within the budget."
        )
    print_plan(terminal, replace(plan, warnings=warnings), resources, scratch)
    terminal.say("Job", "bold")
    terminal.say(f"  {record.name} in {record.region}, as {role_arn}")
    pricing = "spot" if job.spot else "on demand"
    terminal.say(f"  {count} x {job.instance_type}, {pricing}, for at most {job.max_hours:g} h")
    if libraries.for_user:
        terminal.say(f"  For your code it installs {', '.join(libraries.for_user)}")

    # A job cannot reach the user's MLflow store or cluster, nor the user the job's dashboard.
    for_job = spec.changed(mlflow="off", dashboard=False, address=None)
    plan = replace(plan, spec=inputs.named_in(for_job))
    known = {"uploaded": record.uploaded | inputs.folders, "mlflow": spec.mlflow or "off"}
    record = record.model_copy(update=known)
    return Submission(plan, record, request, inputs, libraries.requirements, resources.gpus)


def _idle(trials: int, resources: TrialResources, instance_type: str, count: int) -> list[str]:
    """Warns of what is rented and could never be used."""
    places = min(trials, resources.concurrency) * resources.nodes
    if places < count:
        return [
            f"At most {places} of the {count} instances can work, and all are billed. Lower "
            "--instance_count."
        ]
    used, rented = places * math.ceil(resources.gpus), count * settings.machine(instance_type).gpus
    if used < rented:
        return [
            f"The trials use {used} of the job's {counted(int(rented), 'GPU')}, and all are "
            "billed. Raise --gpu, or choose another --instance_type."
        ]
    return []


def rehearse(
    found: FoundSpace, flags: Mapping[str, Any], record: JobRecord, output: S3Path, scratch: Path
) -> None:
    """`--dry_run`. Only the request goes to standard output, so that a program can read it."""
    terminal, job = Terminal(stderr=True), record.flags
    role = str(job.role)
    arn = role if role.startswith("arn:") else f"arn:aws:iam::{_UNKNOWN_ACCOUNT}:role/{role}"
    flags = {**flags, "output": str(scratch / "search")}
    spec = resolve(found, flags).spec
    if "s3://" in str([spec.data, spec.restore, spec.warm_start]).lower():
        terminal.warn("A dry run reads nothing from S3, so the data and the plan are not checked.")
        backends = find_backends(found, spec.backend, gpu=False)
        backend = backends[0] if backends else None
        framework = needed_libraries(found.family, found.file, bool(job.image), backend).framework
        count = settings.instance_count(job, spec.num_nodes)
        request = build_request(record, SearchFolder(output), arn, count, framework)
    else:
        plan = replace(plan_new(found, flags, scratch), folder=SearchFolder(output))
        request = prepare(plan, record, arn, scratch, terminal).request
    print(json.dumps(request, indent=2), flush=True)
    stand_in = "" if arn == role else f" {_UNKNOWN_ACCOUNT} stands for your account."
    terminal.say(
        f"Dry run: AWS was not called, so the role and the bucket were not looked up.{stand_in}"
    )
