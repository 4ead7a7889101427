"""The worker: does one task, and tells the controller what came of it, whatever went wrong."""

import bdb
import faulthandler
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from pydantic import BaseModel

from tuneyard.core.family import Progress
from tuneyard.decisions.records import Committed
from tuneyard.decisions.tasks import TaskResult, TrialTask
from tuneyard.engine import faults
from tuneyard.engine.export import export
from tuneyard.engine.job import Job
from tuneyard.engine.results import stored_error
from tuneyard.engine.training import Training
from tuneyard.engine.workspace import Workspace
from tuneyard.errors import CodeChanged
from tuneyard.store.checkpoints import DamagedCheckpoint


class Heartbeat(BaseModel):
    """Where a worker is, between two commits."""

    epoch: int = 0
    """The evaluation that it trains for."""
    started_at: float = 0
    batch: int = 0
    batches: int = 0
    timed: bool = False
    """Whether `--epoch_timeout` is running for this epoch."""
    spent: float = 0
    """The seconds that earlier evaluations of this epoch took."""
    node: str = ""
    retired: bool = False
    """The worker declined the trial, so that a new process takes its place."""
    deadline: float = 0
    """The driver leaves this for a worker to come, since waiting for room spends no budget."""


class Worker:
    """Does one task, step by step. An exception in the user's code fails only that trial."""

    def __init__(self, job: Job, task: TrialTask, beat: Callable[[Heartbeat], None]) -> None:
        self._job, self._task, self._beat = job, task, beat
        self._workspace = Workspace(job, task)
        self._training: Training | None = None
        self._epoch_seconds = 0.0

    def step(self) -> TaskResult:
        """Trains one stretch of epochs, or exports. It may leave the process in another folder."""
        with _logged_warnings() as logged, self._workspace.in_working_folder():
            result = self._attempt()
            result.notices = list(dict.fromkeys(record.getMessage() for record in logged))
        if not result.epochs or result.epochs.ending:
            self.close()
        return result

    def close(self) -> None:
        try:
            self._workspace.close()
        except Exception:
            # The trial's results are complete, and the next trial is not to blame.
            traceback.print_exc()
        self._training = None  # Its model must not take memory from the next trial.

    def _attempt(self) -> TaskResult:
        task, stretch = self._task, Committed(trial=self._task.trial.number, rows=[])
        try:
            if task.task == "export":
                self._beat(Heartbeat(started_at=time.time()))  # Or it would seem to be waiting.
                return TaskResult(exported=export(self._workspace))
            self._training = self._training or Training(self._workspace, self._watching)
            self._training.advance(stretch)
        except DamagedCheckpoint as error:
            others = {saved.name: saved for one in task.candidates for saved in one.checkpoints}
            return TaskResult(damaged=others.get(str(error), task.checkpoint))
        except faults.TrialLost as error:
            return TaskResult(lost=str(error))
        except CodeChanged as error:
            return TaskResult(halt=str(error))
        except faults.SearchFault as error:
            return TaskResult(fatal=str(error))
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:
            if faults.is_storage_fault(error):
                return TaskResult(fatal=faults.storage_failure(error))
            stretch.ending, stretch.error = "failed", faults.describe(error)
            stretch.raised = stored_error(error) if self._job.spec.policy.whole_results else None
            if task.task == "export":
                return TaskResult(fatal=f"The winner could not be exported.\n{stretch.error}")
            if not self._training and (why := faults.not_the_trials_fault(error, task, self._job)):
                return TaskResult(fatal=why)
        loads = self._training is not None and self._training.loads_checkpoints
        return TaskResult(epochs=stretch, can_pause=loads and stretch.checkpoint is not None)

    @contextmanager
    def _watching(self, epoch: int) -> Iterator[Progress]:
        """Around one evaluation: sends its heartbeats, and enforces `--epoch_timeout`."""
        spec, began = self._job.spec, time.monotonic()
        spent = self._epoch_seconds if (epoch - 1) % spec.evaluations else 0
        timeout = spec.epoch_timeout and max(spec.epoch_timeout - spent, 1e-3)
        beat = Heartbeat(epoch=epoch, started_at=time.time(), timed=bool(timeout), spent=spent)
        self._beat(beat)

        def progress(batch: int, batches: int) -> None:
            beat.batch, beat.batches = batch, batches
            self._beat(beat)

        if timeout:
            # Ends the process even if it hangs in native code. The driver reads the heartbeat.
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
        try:
            yield progress
        finally:
            self._epoch_seconds = spent + time.monotonic() - began
            if timeout:
                faulthandler.cancel_dump_traceback_later()
                self._beat(beat.model_copy(update={"timed": False}))


@contextmanager
def _logged_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects Tuneyard's warnings, which nobody would see in the worker's own output."""
    logger, handler = logging.getLogger("tuneyard"), BufferingHandler(capacity=10**6)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
