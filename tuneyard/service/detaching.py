"""Hands a checked search to a supervisor, on this machine or in a Ray job.

The plan is written to the folder here. The supervisor's driver then resumes it.
"""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import ray
from pydantic import BaseModel

from tuneyard.core.credentials import holds_credential
from tuneyard.core.process import Interrupted, calling, command, user_name
from tuneyard.core.s3 import Place, local_copy
from tuneyard.decisions.records import Shortlist, Started
from tuneyard.decisions.sources import Retry
from tuneyard.engine.cluster import is_jobs_address
from tuneyard.engine.plan import Plan
from tuneyard.errors import InputError, SearchFailed
from tuneyard.report.commands import needs_python
from tuneyard.report.terminal import Terminal, counted, size
from tuneyard.service import launches, supervisor
from tuneyard.service.following import follow_log
from tuneyard.service.inputs import local_inputs
from tuneyard.service.jobs import RayJob
from tuneyard.spec.new import find_backends
from tuneyard.spec.resume import SCRIPT_COPY
from tuneyard.spec.tracking import sqlite_file
from tuneyard.store import storage
from tuneyard.store.folder import remember
from tuneyard.store.removal import in_words, remove_search
from tuneyard.store.trial_files import listing

_EARLIER_CODE = "earlier_code"


class _Handover(BaseModel):
    """What a plan has that its folder does not."""

    shortlist: Shortlist | None = None
    retry: Retry | None = None
    notices: list[str] = []
    warnings: list[str] = []
    backend: str | None = None
    """For a new search, `--backend` as it was given. The choice is made where the GPUs are."""


def handed_over(plan: Plan) -> Plan | None:
    """In a supervisor's driver: the plan as its launcher had it. Elsewhere None."""
    if not (text := os.environ.pop(supervisor.HANDOVER, None)):
        return None
    given = _Handover.model_validate_json(text)
    backends = find_backends(plan.found, given.backend, gpu=True) if given.backend else []
    planned = {name: getattr(given, name) for name in given.model_fields_set - {"backend"}}
    return replace(plan, gpu_backends=backends, **planned)


def jobs_address(plan: Plan) -> str | None:
    """Where the search is to be submitted, if it is to be a Ray job."""
    address = plan.spec.address or (not ray.is_initialized() and os.environ.get("RAY_ADDRESS"))
    return address if address and is_jobs_address(address) and not plan.runs_here else None


def hand_over(plan: Plan, scratch: Path, terminal: Terminal) -> None:
    """With `--detach` it returns once the search has begun, and otherwise once it has ended."""
    folder, given, told = plan.folder, plan.command, Terminal(stderr=True)
    is_live = plan.spec.code.stored and not plan.earlier  # A Tuner, say, is to return its results.
    if (
        is_live
        or plan.spec.code.pickled
        or (needs_python(plan.spec, folder) and not plan.space_file)
    ):
        raise InputError(f"No other process can load {plan.spec.space}. Put it in a space file.")
    if given.keep_alive:
        raise InputError(
            "--keep_alive waits for Ctrl-C in the search's own terminal. Leave it out."
        )
    job, files = RayJob(address) if (address := jobs_address(plan)) else None, dict[Place, Path]()
    if job:
        plan, files = _for_a_job(plan, job.address)
    if given.dry_run:
        terminal.say("Dry run: nothing was started or created, and the nodes were not checked.")
        return
    with folder.lock(told.say):
        plan.check_unchanged()
        if plan.code and folder.code.is_dir():
            shutil.copytree(local_copy(folder.code), scratch / _EARLIER_CODE)
        if files:
            total = size(sum(file.stat().st_size for file in files.values()))
            names = in_words([file.name for file in files.values()])
            told.say(f"Copying {counted(len(files), 'file')}, {total}, into {folder}: {names}")
            storage.copy_files(files)
        plan.write()
    remember(folder)
    commands = f"\n  {command('logs', folder, '--follow')}\n  {command('stop', folder)}"
    try:
        name, most = _begin(plan, job, scratch, told), supervisor.RESTARTS
        told.say(
            f"It runs as {name}. If its driver dies, it is resumed up to {most} times.{commands}"
        )
        if given.detach:
            terminal.say(str(folder))
            return
        follow_log(folder, None, terminal, from_start=False)
    except Interrupted as interrupt:
        told.say(f"\nInterrupted. A search that has been handed over goes on:{commands}")
        interrupt.explained = True
        raise
    if not (ended := folder.read_state().ended) or ended.error:
        raise SearchFailed(f"{folder} has not finished.")


def _for_a_job(plan: Plan, address: str) -> tuple[Plan, dict[Place, Path]]:
    """The plan with nothing that only this machine has, and the files to copy for that."""
    spec, copies, warnings = plan.spec, plan.folder.inputs, [*plan.warnings]
    if not (plan.earlier or plan.command.output):
        fix = "Give --output a folder that every node and this machine mount, or s3://BUCKET/NAME."
        raise InputError(f"A job cannot write to this machine. {fix}", "output")
    if sqlite_file(plan.tracking_uri or ""):
        fix = "Give --mlflow a server; or give --mlflow off, and run `sync` afterwards."
        if "mlflow" in plan.given.flags or spec.register_as:
            raise InputError(f"A job cannot write to MLflow's file here. {fix}", "mlflow")
        spec = spec.changed(mlflow="off")
        warnings.append(f"MLflow is off, since a job cannot write to its file here. {fix}")
    elif plan.tracking_uri not in (None, spec.mlflow):
        warnings.append("MLflow's password is not sent. The head needs it in MLFLOW_TRACKING_URI.")
    inputs = local_inputs(spec.data, copies)
    if (script := spec.code.script) and script.folder != copies / SCRIPT_COPY:
        for file in script.files():
            if script.is_inside(file):
                _refuse_credentials(file)
                inputs.files[copies / SCRIPT_COPY / str(file.relative_to(script.folder))] = file
            elif file != script.folder / script.words[0]:
                warnings.append(f"{file} is outside this folder, so it must be on every node.")
    spec = inputs.named_in(spec).changed(address=address)
    return replace(plan, spec=spec, warnings=warnings), inputs.files


def _refuse_credentials(file: Path) -> None:
    if holds_credential(file):
        raise InputError(
            f"{file.name} seems to hold a credential, and a job's files are copied to where the "
            "team can read them. Put it on each node, and name it by that absolute path."
        )


def _begin(plan: Plan, job: RayJob | None, scratch: Path, told: Terminal) -> str:
    """Starts the supervisor and waits for its checks. If they fail, the plan is undone."""
    folder, journal = plan.folder, plan.folder.journal_reader()
    journal.read()
    asked = plan.spec.backend if "backend" in plan.spec.typed_flags else "auto"
    planned = {name: getattr(plan, name) for name in _Handover.model_fields.keys() - {"backend"}}
    handover = _Handover(**planned, backend=None if plan.earlier else asked).model_dump_json()
    arguments = ["--resume", str(folder.path)]
    arguments += ["--tuneyard_push", plan.command.push] if plan.command.push else []
    try:
        if job:
            job.submit(folder, user_name(), arguments, handover, scratch)
            process: RayJob | launches.Launch = job
        else:
            variables = {
                supervisor.HANDOVER: handover,
                "MLFLOW_TRACKING_URI": plan.tracking_uri or "",
            }
            program = calling(supervisor.__name__, "main")
            process = launches.start(folder, program, arguments, os.environ | variables)
    except InputError:
        _undo(plan, scratch)
        raise
    while True:
        is_alive = process.is_alive()
        if any(isinstance(record, Started) for record in journal.read()):
            told.say(process.output().rstrip())
            return f"the Ray job {job.id} at {job.address}" if job else "a process of this machine"
        if not is_alive:
            _undo(plan, scratch)
            raise InputError(launches.error_in(said := process.output()) or _unexplained(said, job))
        time.sleep(0.3)


def _unexplained(output: str, job: RayJob | None) -> str:
    fix = "\nOn the head, start Ray where `python` has Tuneyard's libraries." if job else ""
    return f"The search did not begin:\n{output.strip()[-2000:]}{fix}"


def _undo(plan: Plan, scratch: Path) -> None:
    if plan.earlier is None:
        remove_search(plan.folder)
    else:
        with plan.folder.lock():
            plan.folder.write_spec(plan.earlier)
            # By its old code, the next resume sees that earlier scores came from other code.
            if (code := scratch / _EARLIER_CODE).is_dir():
                ours = plan.folder.ledger.read()
                files = {Path(n): code / n for n in listing(code) if f"code/{n}" in ours}
                plan.folder.keep_files(plan.folder.code, files)
