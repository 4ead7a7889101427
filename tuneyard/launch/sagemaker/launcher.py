"""The `sagemaker` command: starts, resumes, follows or stops a search's job."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.api import push_winner
from tuneyard.core.family import publisher
from tuneyard.core.process import catching_signals, command
from tuneyard.core.s3 import place
from tuneyard.core.scratch import scratch_folder
from tuneyard.engine.plan import Plan, extends, plan_new, plan_resume
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker import settings
from tuneyard.launch.sagemaker.aws import Account
from tuneyard.launch.sagemaker.jobs import JobMonitor, JobRecord, is_finished, job_files, latest_job
from tuneyard.launch.sagemaker.request import prepare, rehearse
from tuneyard.launch.sagemaker.settings import SageMakerFlags, in_region
from tuneyard.report.summary import print_summary
from tuneyard.report.terminal import Terminal
from tuneyard.spec.request import FLAG_PREFIX, locate, sort_flags
from tuneyard.spec.resolve import resolve
from tuneyard.spec.space import FoundSpace, SpaceRef, find_space
from tuneyard.spec.tracking import resumed_uri, without_password
from tuneyard.store.folder import SearchFolder, latest

_NO_SCRIPTS = (
    "A job cannot run a script search: the program's files and libraries are not sent. Call the "
    "program from a function in a space file, or use a Ray cluster that has it (--address)."
)
_NO_TUNERS = (
    "A job cannot go on with a Tuner's search: its code is pickled for this Python, and needs the "
    "modules beside its script. Leave out `sagemaker`, or put the function in a space file."
)


def launch(space: SpaceRef | None, flags: Mapping[str, Any], job: SageMakerFlags) -> SearchFolder:
    """Returns the search's folder once it is finished, or under `dry_run` the one it would have."""
    flags = dict(flags)
    resume = flags.pop("resume", None)
    if space == "script":
        raise InputError(_NO_SCRIPTS)
    with catching_signals(), scratch_folder() as scratch, in_region(job.region):
        found = find_space(space) if space is not None else None
        if not resume:
            if found is None:
                example = command("sagemaker", "text", "--role", "ROLE", "--bucket", "BUCKET")
                raise InputError(f"Name a space, as in `{example}`, or a search to --resume.")
            return _begin(found, flags, job, scratch)
        if _given("dry_run", flags):
            raise InputError("--dry_run reads nothing from S3, so it cannot go with --resume.")
        named = _given("output", flags) if resume is True else resume
        folder = SearchFolder.find(named) if named else latest(found.name if found else None)
        _resume(folder, found, flags, job, scratch)
        return folder


def follow_job(search: str, region: str | None = None) -> None:
    """Waits for the search's latest job. It never starts one."""
    with catching_signals(), in_region(region):
        _follow(*_job_of(search), repo=None)


def stop_job(search: str, region: str | None = None) -> None:
    with in_region(region):
        folder, record = _job_of(search)
    account, terminal = Account(record.region), Terminal()
    status = account.status(record.name)
    if status is None or status.state != "InProgress":
        state = status.state if status else "never created"
        terminal.say(f"There is nothing to stop: the job {record.name} is {state.lower()}.")
        return
    account.stop(record.name)
    terminal.say(
        f"SageMaker is stopping the job {record.name}. Committed work is kept. To go on in a new "
        f"job:\n  {JobMonitor(folder, record).command('--resume')}"
    )


def check_account(job: SageMakerFlags, search_flags: Mapping[str, Any]) -> tuple[str, str]:
    """Checks the flags, the bucket and the role. Gives the job's region and the role's ARN."""
    settings.check(job, search_flags)
    bucket = settings.search_folder(job, search_flags.get("output"), "").bucket
    of_bucket = Account(job.region).bucket_region(bucket)
    region = settings.job_region(job, of_bucket)
    if of_bucket not in (None, region):
        raise InputError(
            f"The bucket {bucket} is in {of_bucket}, and a job in {region} cannot start from it. "
            f"Give --region {of_bucket}, or another bucket."
        )
    return region, Account(region).role_arn(str(job.role))


def _begin(found: FoundSpace, flags: dict, job: SageMakerFlags, scratch: Path) -> SearchFolder:
    settings.refuse_misspelt(flags, found.space.params)
    resolved = resolve(found, flags)
    spec, dry_run = resolved.spec, resolved.command.dry_run
    settled = dict(spec) | dict(resolved.command)
    settings.check(job, settled)
    region, role_arn = (settings.job_region(job), "") if dry_run else check_account(job, settled)
    record = _new_record(job, spec.data.get("model_name_or_path") or found.name, region)
    output = settings.search_folder(job, resolved.command.output, record.name)
    if dry_run:
        rehearse(found, flags, record, output, scratch)
        return SearchFolder(output)
    SearchFolder(output).check_unused()
    record = _with_free_name(record, None)
    plan = plan_new(found, {**flags, "output": str(output)}, scratch)
    _run(plan, record, None, role_arn, scratch)
    return plan.folder


def _resume(
    folder: SearchFolder, found: FoundSpace | None, flags: dict, job: SageMakerFlags, scratch: Path
) -> None:
    spec = folder.read_spec()
    if spec.code.stored or spec.code.command:
        raise InputError(_NO_TUNERS if spec.code.stored else _NO_SCRIPTS)
    earlier, repo = latest_job(folder), _given("push", flags, spec.params)
    if repo:
        publisher(spec.code.family).check_push(repo)
    if earlier and (status := Account(earlier.region).status(earlier.name)) and not status.over:
        if status.state == "InProgress":
            Terminal().say(f"{folder} has a job already, which goes on with its own settings.")
            _follow(folder, earlier, repo)
            return
        JobMonitor(folder, earlier).wait()
    plan, state = _plan_rest(folder, found, flags, earlier, scratch), folder.read_state()
    has_more = extends(plan.spec, state.spec) or state.steered_since_run
    if not has_more and is_finished(state, earlier):
        _conclude(folder, repo)
        return
    job = _inherited(job, earlier) if earlier else job
    given = sort_flags(flags, plan.found.trainable, spec.params).flags
    region, role_arn = check_account(job, given | {"output": str(folder)})
    record = _new_record(job, earlier.subject if earlier else state.spec.space, region)
    record.uploaded, record.runs_before = earlier.uploaded if earlier else {}, len(state.runs)
    _run(plan, _with_free_name(record, earlier), earlier, role_arn, scratch)


def _run(plan: Plan, record: JobRecord, earlier: JobRecord | None, arn: str, scratch: Path) -> None:
    terminal = Terminal()
    submission = prepare(plan, record, arn, scratch, terminal)
    submission.send(earlier, scratch, terminal)
    _follow(plan.folder, submission.record, plan.command.push, plan.tracking_uri)


def _follow(
    folder: SearchFolder, record: JobRecord, repo: str | None, tracking_uri: str | None = None
) -> None:
    monitor = JobMonitor(folder, record)
    with monitor.leaving_it_running(repo):
        monitor.follow(tracking_uri)
    _conclude(folder, repo)


def _conclude(folder: SearchFolder, repo: str | None) -> None:
    terminal = Terminal()
    print_summary(terminal, folder.read_state(), folder)
    if repo:
        push_winner(folder, repo, terminal)


def _job_of(search: str) -> tuple[SearchFolder, JobRecord]:
    job_files(SearchFolder(place(search)))  # Refuses a local folder, even one that is missing.
    folder = SearchFolder.find(search)
    if (record := latest_job(folder)) is None:
        raise InputError(f"{folder} has had no SageMaker job.")
    return folder, record


def _given(name: str, flags: Mapping[str, Any], params: Collection[str] = ()) -> Any:
    """One common flag's value. A resume needs a few before it has the space to `resolve` with."""
    spellings = {typed: flags.get(typed) for typed in (name, FLAG_PREFIX + name)}
    return sort_flags(spellings, None, params).flags.get(name)


def _new_record(job: SageMakerFlags, subject: str, region: str) -> JobRecord:
    name = job.job_name or settings.unique_name(subject)
    return JobRecord(name=name, subject=job.job_name or subject, region=region, flags=job)


def _inherited(job: SageMakerFlags, earlier: JobRecord) -> SageMakerFlags:
    """The flags given now, and for the rest those of the last job."""
    kept = earlier.flags.model_dump(exclude={"job_name", "bucket"}) | {"region": earlier.region}
    given = job.model_dump(exclude_unset=True, exclude_none=True)
    return SageMakerFlags.model_validate(kept | given)


def _with_free_name(record: JobRecord, earlier: JobRecord | None) -> JobRecord:
    """SageMaker takes a name only once, so a resume with the same --job_name gets a suffix."""
    if not record.flags.job_name or Account(record.region).status(record.name) is None:
        return record
    if earlier and record.subject == earlier.subject:
        return record.model_copy(update={"name": settings.unique_name(record.subject)})
    raise InputError(
        f"Your account has had a job named {record.name}, and a name can be used once. Give "
        "another --job_name, or none."
    )


def _plan_rest(
    folder: SearchFolder,
    found: FoundSpace | None,
    flags: Mapping[str, Any],
    earlier: JobRecord | None,
    scratch: Path,
) -> Plan:
    # The spec names the uploaded copy of a local folder. Naming the original again is no conflict.
    flags = dict(flags)
    for name, original in earlier.uploaded.items() if earlier else ():
        for typed in flags.keys() & {name, FLAG_PREFIX + name}:
            if locate(str(flags[typed])) == original:
                del flags[typed]
    plan = plan_resume(folder, found, flags, scratch)
    if earlier is None or _given("mlflow", flags, plan.spec.params):
        return plan
    uri = resumed_uri(None, earlier.mlflow)
    spec = plan.spec.changed(mlflow=without_password(uri) if uri else "off")
    return replace(plan, spec=spec, tracking_uri=uri)
