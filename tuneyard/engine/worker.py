"""The Trainable that Ray runs. It does the work of one ticket after another."""

import math
import os
import random
import shutil
import tempfile
import traceback
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from ray import tune

from tuneyard.engine.bulletin import Board, Bulletin
from tuneyard.engine.export import export
from tuneyard.engine.faults import describe, is_storage_fault, not_the_trials_fault, storage_failure
from tuneyard.engine.messages import Job, Report, Ticket
from tuneyard.engine.subject import Subject
from tuneyard.engine.trial import TrialRun
from tuneyard.hooks import TrialContext, Workplace
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Committed
from tuneyard.usercode import (
    PICKLED_MODEL,
    PICKLED_TRAINABLE,
    import_space_file,
    live_config,
    load_class,
)

_LEAK = 400 * 2**20
"""A worker that has grown by this much since its first trial, and by half, is replaced.

XLA keeps a few megabytes for every architecture that it compiles, and users' code leaks too.
"""


class Worker(tune.Trainable):
    """One Ray step is one stretch of epochs. Checkpoints go straight to the search folder.

    The user's code first runs inside `step`, where its exceptions fail the trial and leave the
    actor alive for the next one.
    """

    _loaded: tuple[type, Workplace] | None = None
    _first_memory = 0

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
        if memory >= self._first_memory + max(_LEAK, self._first_memory // 2):
            Board(self._job.spec.id).post(self._ticket.trial, Bulletin(retired=True), urgent=True)
            os._exit(0)  # After a plain refusal, Ray would drop the trial and tell nobody.
        return True

    def step(self) -> dict[str, Any]:
        report = self._report()
        if not report.epochs or report.epochs.ending:
            self.cleanup()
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
        folder = SearchFolder(job.folder)
        try:
            if ticket.task == "export":
                return Report(
                    exported=export(self._subject(), ticket, job.spec, folder, job.scratch)
                )
            if self._run is None:
                best = Path(tempfile.mkdtemp(dir=job.scratch))
                self._open.callback(shutil.rmtree, best, ignore_errors=True)
                self._run = TrialRun(self._subject(), ticket, job.spec, folder, best)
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

    def _subject(self) -> Subject:
        ticket = self._ticket
        self._loaded = trainable, workplace = self._loaded or _load(self._job)
        context = TrialContext(workplace, ticket.trial, ticket.seed, self._job.spec.stop)
        subject = Subject(trainable, live_config(ticket.config), context, self.logdir)
        self._open.callback(subject.close)
        return subject


def _load(job: Job) -> tuple[type, Workplace]:
    """Readies this process for the job, and imports its classes."""
    threads = math.ceil(job.spec.cpu)
    os.environ |= {"OMP_NUM_THREADS": str(threads)} | ({"HOME": job.home} if job.home else {})
    if not job.gpus:
        # Ray leaves every GPU visible to an actor that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if job.space_file:
        # What the file draws or reads as it is imported must be the same in every worker.
        random.seed(job.spec.seed)
        np.random.seed(job.spec.seed)
        with chdir(job.launched_in if job.launched_in.is_dir() else "."):
            import_space_file(job.space_file)
    code = job.spec.code
    model = load_class(code.model, job.scratch / PICKLED_MODEL) if code.model else None
    workplace = Workplace(job.scratch / "data", model, threads, job.gpus)
    return load_class(code.trainable, job.scratch / PICKLED_TRAINABLE), workplace
