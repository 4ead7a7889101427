"""`--dry_run`: the request that would be sent, made without AWS and without credentials."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.console.terminal import Terminal
from tuneyard.launch.sagemaker import settings
from tuneyard.launch.sagemaker.libraries import needed_libraries
from tuneyard.launch.sagemaker.record import JobRecord, Layout
from tuneyard.launch.sagemaker.request import build_request
from tuneyard.launch.sagemaker.submitting import prepare
from tuneyard.plan import hyperparameters
from tuneyard.plan.catalog import FoundSpace
from tuneyard.plan.new import find_backends, plan_new
from tuneyard.plan.request import sort_flags
from tuneyard.s3 import S3Path
from tuneyard.store.folder import SearchFolder

_UNKNOWN_ACCOUNT = "000000000000"


class _Unseen(SearchFolder):
    def exists(self) -> bool:
        return False


def rehearse(
    found: FoundSpace, flags: Mapping[str, Any], record: JobRecord, output: S3Path, scratch: Path
) -> None:
    """The request alone goes to standard output, so that a program can read it."""
    terminal, job = Terminal(stderr=True), record.flags
    role = str(job.role)
    arn = role if role.startswith("arn:") else f"arn:aws:iam::{_UNKNOWN_ACCOUNT}:role/{role}"
    flags = {**flags, "output": str(scratch / "search")}
    params = hyperparameters.declared(found.space, found.trainable)
    given = sort_flags(found.space.flags | flags, found.trainable, params)
    if "s3://" in str([given.data, given.search.get("restore")]).lower():
        terminal.warn("A dry run reads nothing from S3, so the data and the plan are not checked.")
        backends = find_backends(found, given.search.get("backend", "auto"), gpu=False)
        backend = backends[0] if backends else None
        libraries = needed_libraries(found.code.kind, found.file, bool(job.image), backend)
        count = settings.instance_count(job, given.run.get("num_nodes"))
        request = build_request(record, Layout(output), arn, count, libraries.framework)
    else:
        plan = replace(plan_new(found, flags, scratch), folder=_Unseen(output))
        request = prepare(plan, record, arn, scratch, terminal).request
    print(json.dumps(request, indent=2), flush=True)
    stand_in = "" if arn == role else f" {_UNKNOWN_ACCOUNT} stands for your account."
    terminal.say(
        f"Dry run: AWS was not called, so the role and the bucket were not looked up.{stand_in}"
    )
