"""Starts a search's job, or takes up the one that it has, and sees it to its end."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.api import push_winner
from tuneyard.core.family import publisher
from tuneyard.core.flags import CommandFlags, checked
from tuneyard.core.process import Interrupted, catching_signals, command, environment
from tuneyard.core.s3 import place
from tuneyard.core.scratch import scratch_folder
from tuneyard.engine.plan import Plan, plan_new, plan_resume
from tuneyard.errors import InputError, SearchFailed
from tuneyard.launch.sagemaker import settings
from tuneyard.launch.sagemaker.aws import Account, AwsError
from tuneyard.launch.sagemaker.following import RankWorker
from tuneyard.launch.sagemaker.record import JobRecord, Layout, is_finished
from tuneyard.launch.sagemaker.request import prepare, rehearse
from tuneyard.launch.sagemaker.settings import SageMakerFlags, check, refuse_misspelt
from tuneyard.report.summary import print_summary
from tuneyard.report.terminal import Terminal
from tuneyard.search.state import SearchState
from tuneyard.spec.request import locate
from tuneyard.spec.space import FoundSpace, SpaceRef, find_space
from tuneyard.spec.tracking import resumed_uri, without_password
from tuneyard.store.folder import SearchFolder, latest


def check_account(job: SageMakerFlags, search_flags: Mapping[str, Any] | None = None) -> str:
    """`check`, and then whether the role and the bucket are there. Gives the role's ARN."""
    check(job, search_flags)
    account = Account(settings.region(job.region))
    arn = account.role_arn(str(job.role))
    account.check_bucket(settings.search_folder(job, (search_flags or {}).get("output"), "").bucket)
    return arn


def run_job(space: SpaceRef, search_flags: Mapping[str, Any], job: SageMakerFlags) -> SearchFolder:
    """`launch`, for a caller that repeats itself: what was begun in `output` is taken up."""
    check(job, search_flags)
    if search_flags.get("output") and not _command_flags(search_flags).dry_run:
        folder = SearchFolder(place(search_flags["output"]))
        with _in_region(job.region):
            if folder.exists() and is_finished(folder.read_state(), Layout(folder.path).read()):
                return folder
            search_flags = {**search_flags, "resume": folder.exists() or None}
    return launch(space, search_flags, job)


def launch(space: SpaceRef | None, flags: Mapping[str, Any], job: SageMakerFlags) -> SearchFolder:
    """Returns the search's folder once it is finished, or under `dry_run` the one it would have."""
    flags = dict(flags)
    resume = flags.pop("resume", None)
    with catching_signals(), scratch_folder() as scratch, _in_region(job.region):
        found = find_space(space) if space is not None else None
        if not resume:
            if found is None:
                example = command("sagemaker", "text", "--role", "ROLE", "--bucket", "BUCKET")
                raise InputError(f"Name a space, as in `{example}`, or a search to --resume.")
            return _begin(found, flags, job, scratch)
        if _command_flags(flags).dry_run:
            raise InputError("--dry_run reads nothing from S3, so it cannot go with --resume.")
        named = flags.get("output") if resume is True else resume
        folder = SearchFolder.find(named) if named else latest(found.name if found else None)
        _resume(folder, found, flags, job, scratch)
        return folder


def follow_job(search: str, region: str | None = None) -> SearchFolder:
    """Waits for the search's latest job. It never starts one."""
    with catching_signals(), _in_region(region):
        folder, record = _job_of(search)
        _see_through(folder, record, None, None)
        return folder


def stop_job(search: str, region: str | None = None) -> None:
    with _in_region(region):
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
        f"job:\n  {RankWorker(folder, record, terminal).command('--resume')}"
    )


def _begin(found: FoundSpace, flags: dict, job: SageMakerFlags, scratch: Path) -> SearchFolder:
    merged = found.space.flags | {name: value for name, value in flags.items() if value is not None}
    refuse_misspelt(flags, found.space.params)
    check(job, merged)
    record = first_record(job, str(merged.get("model_name_or_path") or found.name))
    output = settings.search_folder(job, merged.get("output"), record.name)
    if _command_flags(merged).dry_run:
        rehearse(found, flags, record, output, scratch)
        return SearchFolder(output)
    role_arn = check_account(job, merged)
    SearchFolder(output).check_unused()
    record = with_free_name(record, None)
    plan = plan_new(found, {**flags, "output": str(output)}, scratch)
    _run(plan, record, None, role_arn, scratch)
    return plan.folder


def _resume(
    folder: SearchFolder, found: FoundSpace | None, flags: dict, job: SageMakerFlags, scratch: Path
) -> None:
    terminal, earlier, repo = Terminal(), Layout(folder.path).read(), _command_flags(flags).push
    if repo:
        publisher(folder.read_spec().code.family).check_push(repo)
    if earlier and (status := Account(earlier.region).status(earlier.name)) and not status.over:
        if status.state == "InProgress":
            terminal.say(f"{folder} has a job already, which goes on with its own settings.")
            _see_through(folder, earlier, None, repo)
            return
        RankWorker(folder, earlier, terminal).wait()
    plan = plan_rest(folder, found, flags, earlier, scratch)
    state = folder.read_state()
    if not has_work(plan, state, earlier):
        _conclude(folder, repo)
        return
    job = inherited(job, earlier)
    role_arn = check_account(job, {**flags, "output": str(folder)})
    record = with_free_name(next_record(job, earlier, state), earlier)
    _run(plan, record, earlier, role_arn, scratch)


def _run(plan: Plan, record: JobRecord, earlier: JobRecord | None, arn: str, scratch: Path) -> None:
    terminal, folder = Terminal(), plan.folder
    submission = prepare(plan, record, arn, scratch, terminal)
    follower = RankWorker(folder, submission.record, terminal)
    with submission.uploaded(earlier, scratch, terminal), _leaving_it_running(follower):
        try:
            Account(record.region).create(submission.request)
        except AwsError as error:
            raise SearchFailed(
                f"{error}\n\nThe search is uploaded. Try again, with other job flags if need be:\n"
                f"  {follower.command('--resume')}"
            ) from None
    _see_through(folder, submission.record, plan.tracking_uri, plan.command.push)


def _see_through(
    folder: SearchFolder, record: JobRecord, tracking_uri: str | None, repo: str | None
) -> None:
    follower = RankWorker(folder, record, Terminal())
    with _leaving_it_running(follower, repo):
        follower.follow(tracking_uri)
    _conclude(folder, repo)


def _conclude(folder: SearchFolder, repo: str | None) -> None:
    terminal = Terminal()
    print_summary(terminal, folder.read_state(), folder)
    if repo:
        push_winner(folder, repo, terminal)


@contextmanager
def _leaving_it_running(follower: RankWorker, repo: str | None = None) -> Iterator[None]:
    try:
        yield
    except Interrupted as interrupt:
        Terminal().say(f"\nNo longer following. {follower.still_running(repo)}")
        interrupt.explained = True
        raise


def _job_of(search: str) -> tuple[SearchFolder, JobRecord]:
    Layout(place(search))
    folder = SearchFolder.find(search)
    if (record := Layout(folder.path).read()) is None:
        raise InputError(f"{folder} has had no SageMaker job.")
    return folder, record


def _command_flags(flags: Mapping[str, Any]) -> CommandFlags:
    return checked(CommandFlags, {n: flags[n] for n in ("dry_run", "push") if flags.get(n)})


def _in_region(region: str | None) -> AbstractContextManager[None]:
    """The bucket is in the job's region, and the search folder is reached by this variable."""
    return environment(**{"AWS_REGION": settings.region(region)} if region else {})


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
