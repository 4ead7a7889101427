"""The Trainable that Ray runs. It does the work of one ticket after another."""

import faulthandler
import json
import logging
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import tune

from tuneyard.core.family import FORMAT, MANIFEST, TrialContext
from tuneyard.core.usercode import PICKLED, PICKLED_MODEL, live_config
from tuneyard.engine.adapters import Subject, finite
from tuneyard.engine.faults import (
    TrialFault,
    describe,
    is_storage_fault,
    not_the_trials_fault,
    storage_failure,
)
from tuneyard.engine.job import (
    Entered,
    Heartbeat,
    Heartbeats,
    Job,
    Report,
    TrialTask,
    enter,
    workplace_of,
)
from tuneyard.errors import UnfitNode, did_you_mean
from tuneyard.search.records import Checkpoint, Committed, Ending, Exported, Part, Row
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.storage import on_disk

SHORTEST_STRETCH = 2.0
"""Seconds of training between checkpoints, at least."""

TRAINING_PER_SAVE = 20
"""A stretch lasts at least this many times as long as a save, so saving costs under 5%."""


class TrialRun:
    def __init__(
        self,
        subject: Subject,
        ticket: TrialTask,
        spec: SearchSpec,
        folder: SearchFolder,
        best: Path,
    ) -> None:
        """`best` is an empty local folder, for the best epoch's weights between checkpoints."""
        self._subject, self._ticket, self._spec, self._folder = subject, ticket, spec, folder
        self._board = Heartbeats(spec.id)
        self._node = ray.get_runtime_context().get_node_id()
        self._rungs = [] if ticket.repeat else spec.rungs
        self._epoch = ticket.checkpoint.epoch if ticket.checkpoint else 0
        self._best_epoch, self._best_score = ticket.best_epoch, ticket.best_score
        self._best = best
        self._snapshot: Any = None
        self._stretch = SHORTEST_STRETCH
        if ticket.checkpoint:
            with folder.checkpoints.open(ticket.checkpoint, "best") as saved:
                shutil.copytree(saved, best, dirs_exist_ok=True)
            with folder.checkpoints.open(ticket.checkpoint, "last") as saved:
                subject.load(saved, self._epoch)
        elif spec.restore:
            with on_disk(folder.start) as weights:
                subject.start_from(weights)

    def advance(self) -> Committed:
        """Trains until a rung, the trial's end or a checkpoint is due, and saves."""
        stretch = Committed(trial=self._ticket.trial, rows=[])
        began = time.monotonic()
        try:
            while True:
                epoch_began = time.monotonic()
                row, done = self._train_epoch()
                stretch.seconds += time.monotonic() - epoch_began
                stretch.rows.append(row)
                stretch.ending = self._judge(row, done)
                if stretch.ending or self._checkpoint_due(time.monotonic() - began):
                    break
            if stretch.ending != "diverged" and self._subject.can_save:
                stretch.checkpoint = self._save(stretch.ending)
        except (Exception, SystemExit) as error:
            if is_storage_fault(error):
                raise
            stretch.ending, stretch.error = "failed", describe(error)
        return stretch

    def _train_epoch(self) -> tuple[Row, bool]:
        trial, timeout = self._ticket.key, self._spec.epoch_timeout
        bulletin = Heartbeat(epoch=self._epoch + 1, started_at=time.time(), node=self._node)
        self._board.post(trial, bulletin, urgent=timeout is not None or self._epoch == 0)

        def progress(batch: int, batches: int) -> None:
            bulletin.batch, bulletin.batches = batch, batches
            self._board.post(trial, bulletin)

        if timeout:
            # Ends the process even if it hangs in native code. The driver reads the bulletin.
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
        try:
            row, done = self._subject.train(self._epoch + 1, progress)
        finally:
            if timeout:
                faulthandler.cancel_dump_traceback_later()
                self._board.clear(trial)
        metric = self._spec.metric
        if metric not in row:
            hint = did_you_mean(metric, set(row) - {"epoch"})
            raise TrialFault(f'step() reported no number named "{metric}" to rank by. {hint}')
        self._epoch += 1
        return row, done

    def _judge(self, row: Row, done: bool) -> Ending | None:
        """Keeps the epoch's weights if it is the best so far, and says if the trial ends here."""
        spec, score = self._spec, row[self._spec.metric]
        if score is None or row.get("loss", 0) is None:
            return "diverged"
        if self._best_score is None or spec.cost(score) < spec.cost(self._best_score):
            self._best_epoch, self._best_score = self._epoch, score
            if self._subject.built_in:
                self._snapshot = self._subject.snapshot()
            elif self._subject.can_save:
                self._subject.save(self._emptied_best())
        if done:
            return "done"
        if spec.patience and self._epoch - self._best_epoch >= spec.patience:
            return "patience"
        if self._epoch >= self._ticket.stop:
            return "stop"
        if self._ticket.deadline and time.time() >= self._ticket.deadline:
            return "time_budget"
        return None

    def _checkpoint_due(self, seconds: float) -> bool:
        every = self._spec.checkpoint_freq
        due = self._epoch % every == 0 if every else seconds >= self._stretch
        return due or self._epoch in self._rungs

    def _emptied_best(self) -> Path:
        shutil.rmtree(self._best)
        self._best.mkdir()
        return self._best

    def _save(self, ending: Ending | None) -> Checkpoint:
        began = time.monotonic()
        parts: dict[Part, Callable[[Path], Any]] = {"best": self._write_best}
        if not ending or (self._spec.checkpoint_at_end and not self._ticket.repeat):
            parts["last"] = self._subject.save
        about = manifest(self._spec, self._ticket, self._epoch) | {"best_epoch": self._best_epoch}
        checkpoint = self._folder.checkpoints.write(self._ticket.key, self._epoch, parts, about)
        self._stretch = max(SHORTEST_STRETCH, TRAINING_PER_SAVE * (time.monotonic() - began))
        return checkpoint

    def _write_best(self, target: Path) -> None:
        if self._snapshot is None:
            shutil.copytree(self._best, target, dirs_exist_ok=True)
        else:
            self._subject.write_snapshot(self._snapshot, target)


def manifest(spec: SearchSpec, ticket: TrialTask, epoch: int) -> dict[str, Any]:
    """What a checkpoint or an export says about itself."""
    return {
        "format": FORMAT,
        "kind": spec.code.kind,
        "trial": ticket.trial,
        **({"repeat": ticket.repeat} if ticket.repeat else {}),
        "epoch": epoch,
        "config": ticket.config,
        "seed": spec.seed,
        "fingerprint": spec.fingerprint,
    }


def export(
    subject: Subject, ticket: TrialTask, spec: SearchSpec, folder: SearchFolder, scratch: Path
) -> Exported:
    """Scores the test rows, which no other trial ever sees."""
    record = Exported(trial=ticket.trial, epoch=ticket.best_epoch)
    about = manifest(spec, ticket, ticket.best_epoch)
    with folder.new_best() as best:
        if ticket.checkpoint:
            with folder.checkpoints.open(ticket.checkpoint, "best") as weights:
                if subject.built_in:
                    subject.start_from(weights)
                else:
                    shutil.copytree(weights, best, dirs_exist_ok=True)
        if subject.built_in:
            test = subject.export(best)
            about["inputs"] = subject.inputs(best)
            record.test = None if test is None else finite(test)
            record.fit = subject.val_fit()  # Not for best/, which gets published.
            record.baselines = {
                name: {split: finite(scores) for split, scores in splits.items()}
                for name, splits in subject.baselines().items()
            }
        code = spec.code
        if code.file and (code.model or not subject.built_in):
            with on_disk(folder.code) as sources:
                shutil.copytree(sources, best / "code", dirs_exist_ok=True)
            about["space_file"] = Path(code.file).name
        if code.model == PICKLED:
            (best / "code").mkdir(exist_ok=True)
            shutil.copyfile(scratch / PICKLED_MODEL, best / "code" / PICKLED_MODEL)
        about |= {"model": code.model, "metric": spec.metric}
        about |= {"metrics": ticket.metrics, "test": record.test}
        (best / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    return record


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
        self._ticket = TrialTask.model_validate_json(config["ticket"])
        self._run: TrialRun | None = None
        self._open = ExitStack()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        memory = psutil.Process().memory_info().rss
        self._first_memory = self._first_memory or memory
        if self._tainted or memory >= self._first_memory + max(_LEAK, self._first_memory // 2):
            Heartbeats(self._job.spec.id).post(
                self._ticket.key, Heartbeat(retired=True), urgent=True
            )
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
