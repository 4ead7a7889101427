"""A search's latest job: its record in the search folder, and following it to its end."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydantic import BaseModel

from tuneyard.core.process import Interrupted, command
from tuneyard.core.s3 import S3Error, S3Path
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError, SearchFailed
from tuneyard.launch.sagemaker.aws import Account, AwsError, Status
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.report.progress import Progress
from tuneyard.report.terminal import Terminal
from tuneyard.spec.tracking import resumed_uri
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status, trial_status
from tuneyard.tracking.process import MirrorProcess

PAUSE = 5.0
_MISSES = 12
"""How many polls in a row may fail. A laptop's network comes and goes."""

_LIMITS = {
    "MaxRuntimeExceeded": "reached --max_hours",
    "MaxWaitTimeExceeded": "ran out of time while it waited for spot instances",
}


class JobRecord(BaseModel):
    """It is written before the job is created, so SageMaker may have no job of this name."""

    name: str
    subject: str
    """What the next job's name is made from."""
    region: str
    flags: SageMakerFlags
    mlflow: str = "off"
    """The store that the machine following the job mirrors to. The job itself mirrors nothing."""
    uploaded: dict[str, str] = {}
    """By flag, the local folders that were uploaded. The spec names their copies."""
    runs_before: int = 0
    """How many runs the journal held when the job was requested."""


def job_files(folder: SearchFolder) -> S3Path:
    """The part of a search folder that holds its jobs' inputs and outputs."""
    if not isinstance(folder.job_file, S3Path):
        raise InputError(
            f"{folder} is on this machine, and a job's search is on S3. Name s3://BUCKET/NAME."
        )
    return folder.job_file.parent


def latest_job(folder: SearchFolder) -> JobRecord | None:
    job_files(folder)  # Refuses a local folder.
    try:
        return JobRecord.model_validate_json(folder.job_file.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(
            f"{folder.job_file} is damaged, or from a newer Tuneyard. Upgrade; or see that its "
            "job is not running, and delete it."
        ) from None


def is_finished(state: SearchState, latest: JobRecord | None) -> bool:
    """The journal of an extended search still says "finished" until the new job starts a run."""
    begun = len(state.runs) > (latest.runs_before if latest else 0)
    return begun and search_status(state, running=False) == "finished"


class LostTouch(SearchFailed):
    """AWS is out of reach from here. The job may well go on."""


class JobMonitor:
    """Polls SageMaker for the job's status, and the journal for its trials."""

    def __init__(self, folder: SearchFolder, record: JobRecord) -> None:
        self._folder, self._record, self._terminal = folder, record, Terminal()
        self._account = Account(record.region)
        self._alerted: set[str] = set()

    def command(self, verb: str) -> str:
        region = ["--region", self._record.region] if self._record.flags.region else []
        return command("sagemaker", verb, self._folder, *region)

    def follow(self, tracking_uri: str | None = None) -> None:
        """Returns if the search is finished. `tracking_uri` may hold a password."""
        record, terminal = self._record, self._terminal
        terminal.say(
            f"Following the job {record.name}. Ctrl-C leaves it running. Its log:\n"
            f"  aws logs tail /aws/sagemaker/TrainingJobs --log-stream-name-prefix {record.name}/ "
            f"--region {record.region} --follow"
        )
        uri = tracking_uri or resumed_uri(None, record.mlflow)
        mirror = MirrorProcess(self._folder, uri) if uri else None
        status = None
        try:
            status = self.wait()
        finally:
            wait = mirror.grace if mirror and status else 3
            if mirror and (problem := mirror.finish(wait, leave_running=status is not None)):
                # The spec says `mlflow: off`, so `sync` alone would fill the default store.
                sync = command("sync", self._folder, "--mlflow", record.mlflow)
                terminal.warn(f"{problem} To fill any gaps: {sync}")
        if not is_finished(self._folder.read_state(), record):
            raise SearchFailed(
                f"The job {record.name} {_ending(status)}\n\nCommitted work is kept. To go on in a "
                f"new job:\n  {self.command('--resume')}"
            )
        if status.state != "Completed":
            terminal.warn(f"The search is finished, but its job {_ending(status)}")

    def wait(self) -> Status:
        state, journal = SearchState(self._folder.read_spec()), self._folder.journal_reader()
        told, misses, progress = "", 0, None
        with ExitStack() as showing:
            while True:
                try:
                    status = self._status()
                    searching = status.stage == "Training" and self._folder.is_running()
                    for entry in journal.read() if searching else ():
                        state.apply(entry)
                except (AwsError, S3Error) as error:
                    if (misses := misses + 1) >= _MISSES:
                        raise LostTouch(f"{error}\n\n{self._still_running()}") from None
                else:
                    misses, news = 0, f"{status.stage}: {status.message}".removesuffix(": ")
                    if news != told:
                        self._terminal.say(told := news)
                    if status.over:
                        return status
                    if searching and len(state.runs) > self._record.runs_before:
                        self._alert(state.runs[-1].notices)
                        progress = progress or showing.enter_context(Progress(self._terminal, 1))
                        progress.show(state, dict.fromkeys(_running_trials(state)))
                time.sleep(PAUSE)

    def _alert(self, notices: list[str]) -> None:
        """Shown at once and not with the summary, since the job is being billed."""
        for notice in notices:
            if notice not in self._alerted:
                self._alerted.add(notice)
                self._terminal.alert(f"{notice}\nTo stop the job: {self.command('stop')}")

    def _status(self) -> Status:
        if status := self._account.status(self._record.name):
            return status
        raise SearchFailed(
            f"SageMaker has no job {self._record.name} in {self._record.region}. To start one:\n"
            f"  {self.command('--resume')}"
        )

    @contextmanager
    def leaving_it_running(self, repo: str | None = None) -> Iterator[None]:
        """Ctrl-C inside does not stop the job, and the user is told so."""
        try:
            yield
        except Interrupted as interrupt:
            self._terminal.say(f"\nNo longer following. {self._still_running(repo)}")
            interrupt.explained = True
            raise

    def _still_running(self, repo: str | None = None) -> str:
        push = command("push", self._folder, "--repo", repo)
        return (
            f"The job {self._record.name} goes on, and is billed until it ends.\n"
            f"  # follow it\n  {self.command('follow')}\n  # stop it\n  {self.command('stop')}"
            + (f"\n  # push the winner, once it is finished\n  {push}" if repo else "")
        )


def _running_trials(state: SearchState) -> list[int]:
    trials = state.trials.items()
    return [number for number, trial in trials if trial_status(state, trial, True) == "running"]


def _ending(status: Status) -> str:
    if status.state == "Failed":
        return f"failed:\n{status.failure or 'SageMaker gives no reason.'}"
    if status.state == "Completed":
        return "completed, but its search is not finished. Its log may say why."
    return f"{_LIMITS.get(status.stage, 'was stopped')}."
