"""The Trainable that Ray runs. It does the work of one ticket after another."""

import logging
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import psutil
from ray import tune

from tuneyard.engine.bulletin import Board, Bulletin
from tuneyard.engine.entry import Entered, enter, workplace_of
from tuneyard.engine.export import export
from tuneyard.engine.faults import describe, is_storage_fault, not_the_trials_fault, storage_failure
from tuneyard.engine.messages import Job, Report, Ticket
from tuneyard.engine.subject import Subject
from tuneyard.engine.trial import TrialRun
from tuneyard.errors import UnfitNode
from tuneyard.hooks import TrialContext
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Committed
from tuneyard.usercode import live_config

_LEAK = 400 * 2**20
"""A worker that has grown by this much since its first trial, and by half, is replaced.

XLA keeps a few megabytes for every architecture that it compiles, and users' code leaks too.
"""


class Worker(tune.Trainable):
    """One Ray step is one stretch of epochs. Checkpoints go straight to the search folder.

    The user's code first runs inside `step`, where its exceptions fail the trial and leave the
    actor alive for the next one.
    """

    _first_memory = 0
    _tainted = False

    def setup(self, config: dict[str, Any]) -> None:
        self._job = Job.model_validate_json(config["job"])
        self._ticket = Ticket.model_validate_json(config["ticket"])
        self._run: TrialRun | None = None
        self._open = ExitStack()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        memory = psutil.Process().memory_info().rss
        self._first_memory = self._first_memory or memory
        if self._tainted or memory >= self._first_memory + max(_LEAK, self._first_memory // 2):
            Board(self._job.spec.id).post(self._ticket.key, Bulletin(retired=True), urgent=True)
            os._exit(0)  # After a plain refusal, Ray would drop the trial and tell nobody.
        return True

    def step(self) -> dict[str, Any]:
        with _logged_warnings() as logged:
            report = self._report()
            report.notices = [record.getMessage() for record in logged]
        if not report.epochs or report.epochs.ending:
            self.cleanup()
        # A CUDA error lasts as long as its process, and would fail every later trial too.
        self._tainted = bool(self._job.gpus and report.epochs and report.epochs.ending == "failed")
        return {"report": report.model_dump_json()}

    def cleanup(self) -> None:
        self._run = None
        try:
            self._open.close()
        except Exception:
            # The trial's results are complete, and the next trial is not to blame.
            traceback.print_exc()

    def _report(self) -> Report:
        job, ticket = self._job, self._ticket
        try:
            if self._run is None:
                folder, entered = SearchFolder(job.folder), enter(job)
                if not folder.exists():
                    # From here, every checkpoint would seem to be missing.
                    raise UnfitNode(f"It does not see {job.folder}. Mount that folder there.")
                subject = self._subject(entered)
                if ticket.task == "export":
                    return Report(
                        exported=export(subject, ticket, job.spec, folder, entered.scratch)
                    )
                best = Path(tempfile.mkdtemp(dir=entered.scratch))
                self._open.callback(shutil.rmtree, best, ignore_errors=True)
                self._run = TrialRun(subject, ticket, job.spec, folder, best)
            return Report(epochs=self._run.advance())
        except DamagedCheckpoint:
            return Report(damaged=ticket.checkpoint)
        except (Exception, SystemExit) as error:
            if is_storage_fault(error):
                return Report(fatal=storage_failure(error))
            if ticket.task == "export":
                return Report(fatal=f"The winner could not be exported.\n{describe(error)}")
            if reason := not_the_trials_fault(error, ticket, job):
                return Report(fatal=reason)
            failure = Committed(trial=ticket.trial, rows=[], ending="failed", error=describe(error))
            return Report(epochs=failure)

    def _subject(self, entered: Entered) -> Subject:
        job, ticket = self._job, self._ticket
        context = TrialContext(
            entered.workplace, ticket.key, ticket.seed, job.spec.stop, partial(workplace_of, job)
        )
        subject = Subject(entered.trainable, live_config(ticket.config), context, self.logdir)
        self._open.callback(subject.close)
        return subject


@contextmanager
def _logged_warnings() -> Iterator[list[logging.LogRecord]]:
    """A worker's own output goes to Ray's logs, where nobody would see them."""
    logger, handler = logging.getLogger("tuneyard"), BufferingHandler(capacity=10**6)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
