"""Trains one trial on a worker, in stretches of epochs that each end with a checkpoint."""

import faulthandler
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from tuneyard.engine.bulletin import Board, Bulletin
from tuneyard.engine.export import manifest
from tuneyard.engine.faults import TrialFault, describe, is_storage_fault
from tuneyard.engine.messages import Ticket
from tuneyard.engine.subject import Subject
from tuneyard.errors import did_you_mean
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Checkpoint, Committed, Ending, Part, Row
from tuneyard.store.storage import on_disk

SHORTEST_STRETCH = 2.0
"""Seconds of training between checkpoints, at least."""

TRAINING_PER_SAVE = 20
"""A stretch lasts at least this many times as long as a save, so saving costs under 5%."""


class TrialRun:
    def __init__(
        self, subject: Subject, ticket: Ticket, spec: SearchSpec, folder: SearchFolder, best: Path
    ) -> None:
        """`best` is an empty local folder, for the best epoch's weights between checkpoints."""
        self._subject, self._ticket, self._spec, self._folder = subject, ticket, spec, folder
        self._board = Board(spec.id)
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
        bulletin = Bulletin(epoch=self._epoch + 1, started_at=time.time(), node=self._node)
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
