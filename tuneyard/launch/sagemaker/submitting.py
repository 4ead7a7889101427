"""Turns a checked search into a job: first what would be sent, then the sending."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuneyard.console.outline import print_plan
from tuneyard.console.tables import counted
from tuneyard.console.terminal import Terminal
from tuneyard.engine.resources import Allotment, Node, allot
from tuneyard.engine.sampling import planned_trials
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker import machines, settings, uploads
from tuneyard.launch.sagemaker.libraries import Libraries, needed_libraries
from tuneyard.launch.sagemaker.record import JobRecord, Layout
from tuneyard.launch.sagemaker.request import build_request
from tuneyard.models.transformer import hub
from tuneyard.plan.plan import Plan
from tuneyard.store import recent
from tuneyard.usercode import PICKLED

_IN_A_JOB = {"mlflow": "off", "dashboard": False, "address": None}
"""None of these could be reached from the job, or the job's from here."""


@dataclass(frozen=True)
class Submission:
    plan: Plan
    """Its spec is the one that the job reads."""
    record: JobRecord
    request: dict[str, Any]
    inputs: uploads.Inputs
    libraries: Libraries

    @contextmanager
    def uploaded(
        self, earlier: JobRecord | None, scratch: Path, terminal: Terminal
    ) -> Iterator[None]:
        """Inside, all that the job reads is on S3, and no other launcher can start a job."""
        folder, name = self.plan.folder, self.record.name
        layout = Layout(folder.path)
        files = self.inputs.files | uploads.channel_files(
            layout.channel(name), str(folder), name, self.libraries.requirements, scratch
        )
        with folder.lock(terminal.say):
            if folder.exists() and (self.plan.earlier is None or layout.read() != earlier):
                raise folder.busy()
            size = sum(file.stat().st_size for file in files.values()) / 1e6
            terminal.say(f"Uploading {counted(len(files), 'file')}, {size:,.1f} MB.")
            uploads.send(files)
            layout.write(self.record)
            self.plan.write()
            recent.remember(folder)
            yield


def prepare(
    plan: Plan, record: JobRecord, role_arn: str, scratch: Path, terminal: Terminal
) -> Submission:
    """Makes the last checks and prints the plan. It writes nothing."""
    spec, job, layout = plan.spec, record.flags, Layout(plan.folder.path)
    if PICKLED in (spec.code.trainable, spec.code.model):
        raise InputError(f"A job cannot import {spec.space}. Define it in a space file.")
    if plan.command.push:
        hub.check_push(plan.command.push, spec.code.kind)
    count, machine = (
        settings.instance_count(job, spec.num_nodes),
        machines.machine(job.instance_type),
    )
    try:
        allotment = allot(spec, [machine] * count, local=False)
    except InputError as error:
        raise InputError(f"With --instance_type {job.instance_type}: {error}") from None
    if spec.code.kind == "transformer" and not spec.restore:
        uploads.check_public(spec.data)
    libraries = needed_libraries(
        spec.code.kind, plan.space_file, bool(job.image), spec.chosen_backend, allotment.gpus
    )
    request = build_request(record, layout, role_arn, count, libraries.framework)
    inputs = uploads.local_inputs(spec.data, layout.inputs)

    warnings = plan.warnings + _idle(planned_trials(spec), allotment, machine, count)
    if plan.prepared and (allotment.gpus > 1 or allotment.nodes > 1):
        warnings += filter(None, [plan.trainable._too_small(scratch / "data", spec.params)])
    if (spec.time_budget or 0) >= job.max_hours * 3600:
        warnings.append(
            f"The job is stopped after --max_hours {job.max_hours:g}, within the budget."
        )
    print_plan(terminal, spec, plan.folder, plan.prepared, warnings, allotment)
    terminal.say("Job", "bold")
    terminal.say(f"  {record.name} in {record.region}, as {role_arn}")
    terminal.say(
        f"  {count} x {job.instance_type}, {'spot' if job.spot else 'on demand'}, for at most "
        f"{job.max_hours:g} h"
    )
    if libraries.for_user:
        terminal.say(f"  For your code it installs {', '.join(libraries.for_user)}")

    # As typed flags, the copies hold against a space file that names the originals.
    typed = list(dict.fromkeys([*spec.typed, *inputs.folders]))
    for_job = spec.model_copy(update={**_IN_A_JOB, "data": inputs.flags, "typed": typed})
    known = {"uploaded": record.uploaded | inputs.folders, "mlflow": spec.mlflow or "off"}
    record = record.model_copy(update=known)
    return Submission(replace(plan, spec=for_job), record, request, inputs, libraries)


def _idle(trials: int, allotment: Allotment, machine: Node, count: int) -> list[str]:
    """Warns of what is rented and could never be used."""
    places = min(trials, allotment.concurrency) * allotment.nodes
    if places < count:
        return [
            f"At most {places} of the {count} instances can work, and all are billed. Lower "
            "--instance_count."
        ]
    if (used := places * math.ceil(allotment.gpus)) < (rented := count * machine.gpus):
        return [
            f"The trials use {used} of the job's {counted(int(rented), 'GPU')}, and all are "
            "billed. Raise --gpu, or choose another --instance_type."
        ]
    return []
