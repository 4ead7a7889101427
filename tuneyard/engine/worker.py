"""The worker: trains a trial in stretches of epochs, and saves its checkpoints."""

import bdb
import faulthandler
import json
import logging
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tuneyard.core.family import TrialContext, family_of
from tuneyard.core.scratch import passing_folder
from tuneyard.core.script import Script
from tuneyard.core.usercode import live_config
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.records import RETURNED, Checkpoint, Committed, Ending, Exported, Part, Row
from tuneyard.decisions.tasks import TaskResult, TrialTask
from tuneyard.decisions.trial import ending_of, needs_last
from tuneyard.engine import faults, ray_compat
from tuneyard.engine.adapters import ClassAdapter, ModelAdapter, SelfSavingAdapter, TrainableAdapter
from tuneyard.engine.export import export, manifest
from tuneyard.engine.function_adapter import FunctionAdapter
from tuneyard.engine.job import Job, enter, set_variables, trial_code, worker_context
from tuneyard.engine.results import ResultReader
from tuneyard.engine.script_adapter import ScriptAdapter
from tuneyard.errors import CodeChanged, UnfitNode
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.logs import copying_output, logging_to
from tuneyard.store.storage import on_disk, set_aside
from tuneyard.store.trial_files import TrialFiles

TRAINING_PER_SAVE = 20
"""A stretch lasts at least this many times as long as a save, so saving costs under 5%."""

_NOTES = "notes.json"


class Heartbeat(BaseModel):
    """Where a worker is, between two commits."""

    epoch: int = 0
    started_at: float = 0
    batch: int = 0
    batches: int = 0
    timed: bool = False
    """Whether `--epoch_timeout` is running for this epoch."""
    node: str = ""
    retired: bool = False
    """The worker declined the trial, so that a new process takes its place."""


def adapter_for(code: object) -> type[TrainableAdapter]:
    if isinstance(code, type):
        return ModelAdapter if family_of(code) else ClassAdapter
    return ScriptAdapter if isinstance(code, Script) else FunctionAdapter


class Worker:
    """Does one task, step by step. An exception in the user's code fails only that trial."""

    def __init__(self, job: Job, task: TrialTask, beat: Callable[[Heartbeat], None]) -> None:
        self._job, self._spec, self._task, self._beat = job, job.spec, task, beat
        self._trial, self._policy = task.trial, job.spec.policy
        self._folder = SearchFolder(job.folder)
        self._objective, self._reader = Objective(job.spec), ResultReader(job.spec, task.trial)
        self._rungs = task.rungs.model_copy()
        for row in task.trial.history:
            self._rungs.take(job.spec.time_of(row))
        self._saved_epoch = self._noted_epoch = task.trial.epoch
        self._kept: Row = {}
        """The epoch whose weights are held as the best."""
        self._stretch = self._policy.shortest_stretch
        self._open = ExitStack()
        self._started = False
        self._cwd: Path | None = None

    def step(self) -> TaskResult:
        """It may leave the process in another working folder."""
        with _logged_warnings() as logged:
            self._return_to_trial()
            result = self._attempt()
            with suppress(FileNotFoundError):
                self._cwd = self._cwd and Path.cwd()
            result.notices = list(dict.fromkeys(record.getMessage() for record in logged))
        if not result.epochs or result.epochs.ending:
            self.close()
        return result

    def _return_to_trial(self) -> None:
        if self._cwd:
            with suppress(FileNotFoundError):
                os.chdir(self._cwd)

    def close(self) -> None:
        self._return_to_trial()
        try:
            self._open.close()
        except Exception:
            # The trial's results are complete, and the next trial is not to blame.
            traceback.print_exc()
        self._cwd = None
        vars(self).pop("_adapter", None)  # Its model must not take memory from the next trial.

    def _attempt(self) -> TaskResult:
        task, stretch = self._task, Committed(trial=self._trial.number, rows=[])
        try:
            if task.task == "export":
                return TaskResult(exported=self._export())
            if not self._started:
                self._start()
                self._started = True
            self._advance(stretch)
            self._files.send()
        except DamagedCheckpoint as error:
            rivals = {rival.checkpoint.name: rival.checkpoint for rival in task.rivals}
            return TaskResult(damaged=rivals.get(str(error), task.checkpoint))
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
            stretch.raised = self._reader.read_error(error)
            if task.task == "export":
                return TaskResult(fatal=f"The winner could not be exported.\n{stretch.error}")
            if not self._started and (why := faults.not_the_trials_fault(error, task, self._job)):
                return TaskResult(fatal=why)
        return TaskResult(epochs=stretch)

    def _export(self) -> Exported:
        """A user's own code has no part in it, and is not loaded."""
        if not self._spec.code.family:
            return export(self._job, self._task, None)
        self._set_up()
        self._load_code(self._work)
        assert isinstance(self._adapter, ModelAdapter)
        return export(self._job, self._task, self._adapter)

    def _set_up(self) -> None:
        set_variables(self._job)
        if not self._folder.exists():
            # From here, every checkpoint would seem to be missing.
            raise UnfitNode(f"It does not see {self._job.folder}. Mount that folder there.")
        self._open.enter_context(logging_to(self._folder.log(self._trial.key), self._job.debug))
        self._work = Path(self._open.enter_context(passing_folder()))

    def _start(self) -> None:
        self._set_up()
        self._open_files()
        self._load_code(self._files.path)
        self._restore()

    def _open_files(self) -> None:
        """The trial finds its folder as it was at its checkpoint, or as a failure left it."""
        trial, checkpoint = self._trial, self._task.checkpoint
        theirs = set[str]() if self._task.is_new else self._folder.trials.reopen(trial.folder)
        if afresh := not (checkpoint or trial.failures or self._task.is_new):
            for name in theirs:
                if (self._folder.path / trial.folder / name).exists():
                    set_aside(self._folder.path, f"{trial.folder}/{name}")
        self._files = TrialFiles(self._folder.path / trial.folder, self._work)
        if not trial.names:  # A Tuner adds its logs later.
            self._open.callback(self._folder.trials.note, trial.folder, self._files.path)
        if self._spec.code.family:
            self._open.callback(self._files.remove_if_empty)
        self._open.callback(self._files.send)
        if afresh:
            self._files.set_aside(self._folder.interrupted)
        elif checkpoint and "files" in checkpoint.checksums and not trial.failures:
            with self._folder.checkpoints.open(checkpoint, "files") as saved:
                self._files.roll_back(saved, self._folder.interrupted, theirs)
        if names := self._policy.output_files:
            self._open.enter_context(copying_output(*(self._files.path / one for one in names)))

    def _load_code(self, folder: Path) -> None:
        job, trial, spec = self._job, self._trial, self._spec
        context = TrialContext(
            worker=enter(job).context,
            trial=trial.key,
            seed=trial.seed + len(trial.raised_after),
            draws_anew=trial.raised_after[-1:] == [trial.epoch],
            epochs=spec.stop,
            enter=partial(worker_context, job),
            metric=spec.metric,
            space=self._policy.experiment or spec.space,
            trial_id=trial.named.id,
            trial_name=trial.named.name,
            bundles=job.all_bundles,
            storage=ray_compat.storage_context(self._folder.path, trial.folder),
            pauses=spec.pbt is not None,
            reads_prose=self._policy.reads_prose,
            seeds_epochs=self._policy.seeds_epochs,
            is_retry=trial.failures > 0,
        )
        code, objects = trial_code(job)
        # Ray sets the first variable, and reads the second.
        origin = os.environ.get("TUNE_ORIG_WORKING_DIR") or Path.cwd()
        enters = self._policy.enters_folder and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        self._cwd = folder if enters else Path(origin)
        os.chdir(self._cwd)
        self._open.callback(os.chdir, origin)
        config = live_config(trial.config, objects)
        self._adapter = adapter_for(code)(code, config, context, str(folder))
        self._open.callback(self._adapter.close)

    def _restore(self) -> None:
        trial, opened = self._trial, self._folder.checkpoints.open
        self._best = self._work / "best"
        """Holds the best epoch's weights between checkpoints."""
        self._best.mkdir()
        if not (checkpoint := self._task.checkpoint):
            if self._spec.restore:
                with on_disk(self._folder.start) as weights:
                    self._adapter.start_from(weights, 0)
        elif trial.epoch == trial.inherited:
            with opened(checkpoint, "last") as saved:
                self._adapter.start_from(saved, trial.epoch)
        else:
            if "best" in checkpoint.checksums:
                self._kept = trial.history[(checkpoint.best or [trial.best_epoch])[0] - 1]
                with opened(checkpoint, "best") as saved:
                    shutil.copytree(saved, self._best, dirs_exist_ok=True)
            if "notes" in checkpoint.checksums:
                with opened(checkpoint, "notes") as saved:
                    self._adapter.notes = json.loads((saved / _NOTES).read_bytes())
            with opened(checkpoint, "last") as saved:
                self._adapter.load(saved, trial.epoch)

    def _advance(self, stretch: Committed) -> None:
        """Trains until a rung, the trial's end or a checkpoint is due, and saves."""
        at_rung = retained = False
        try:
            while not (stretch.ending or at_rung or retained or self._is_due(stretch)):
                epoch = self._trial.epoch
                told, asked = self._run_epoch(stretch)
                stretch.ending = self._ending(told)
                if self._trial.epoch > epoch:
                    at_rung = self._rungs.take(self._spec.time_of(stretch.rows[-1]))
                retained = self._note_checkpoint(asked or (at_rung and bool(self._spec.pbt)))
        except (Exception, SystemExit):
            if isinstance(self._adapter, SelfSavingAdapter):  # What it had saved is sound.
                stretch.checkpoint = self._save(None, retained=False)
            raise
        if stretch.ending == "stop" and self._trial.epoch >= self._spec.stop:
            self._await_score(stretch)
        if stretch.ending != "diverged":
            stretch.checkpoint = self._save(stretch.ending, retained)

    def _ending(self, told: Ending | None) -> Ending | None:
        late = time.time() >= (self._task.deadline or float("inf"))
        return ending_of(self._trial, self._spec, self._objective, told, out_of_time=late)

    def _await_score(self, stretch: Committed) -> None:
        """At `--stop`, code may be just about to return its score. Ray would not wait for that."""
        if self._policy.whole_results or not self._adapter.wind_up():
            return
        try:
            self._train()
        except Exception:
            traceback.print_exc()  # The trial is complete without what came after its last epoch.
        if self._adapter.returned:
            self._add(stretch, None, 0)
            stretch.ending = self._ending("done")

    def _is_due(self, stretch: Committed) -> bool:
        every = self._spec.checkpoint_freq
        due = self._trial.epoch % every == 0 if every else stretch.seconds >= self._stretch
        return due and bool(stretch.rows)

    def _run_epoch(self, stretch: Committed) -> tuple[Ending | None, bool]:
        """Returns how the code has ended the trial, if it has, and whether it asks to be saved."""
        began = time.monotonic()
        try:
            result = self._train()
        except Exception as error:
            if faults.is_pruning(error):
                return "pruned", False
            raise
        self._add(stretch, result, time.monotonic() - began)
        if result is None:
            return "done", False
        return "done" if result.get("done") else None, bool(result.get("should_checkpoint"))

    def _add(self, stretch: Committed, result: Mapping[str, Any] | None, seconds: float) -> None:
        """Adds a result to the trial and to the stretch. With None, the code has ended."""
        trial = self._trial
        step = Committed(trial=trial.number, rows=[], seconds=seconds)
        if result is None:
            result, step.returned = self._adapter.returned, {}
        if result is not None:
            row, report = self._reader.read(result, seconds)
            if step.returned is None or not trial.epoch:  # A lone returned score is an epoch.
                self._reader.check(result, row)
                step.rows.append(row)
            else:
                step.returned = {name: one for name, one in row.items() if name != "epoch"}
            step.reports = {trial.epoch + 1 if step.rows else RETURNED: report} if report else {}
        elif not trial.epoch and self._policy.required is None:
            raise self._adapter.no_score()
        trial.add(self._objective, step)
        stretch.rows += step.rows
        stretch.seconds += seconds
        stretch.reports = (stretch.reports or {}) | (step.reports or {}) or None
        stretch.returned = step.returned

    def _train(self) -> Mapping[str, Any] | None:
        timeout, epoch = self._spec.epoch_timeout, self._trial.epoch + 1
        beat = Heartbeat(epoch=epoch, started_at=time.time(), timed=bool(timeout))
        self._beat(beat)

        def progress(batch: int, batches: int) -> None:
            beat.batch, beat.batches = batch, batches
            self._beat(beat)

        if timeout:
            # Ends the process even if it hangs in native code. The driver reads the heartbeat.
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
        try:
            return self._adapter.train(epoch, progress)
        finally:
            if timeout:
                faulthandler.cancel_dump_traceback_later()
                self._beat(beat.model_copy(update={"timed": False}))

    def _note_checkpoint(self, asked: bool) -> bool:
        """Takes in a new state of the code's. Returns whether that is to be kept for the user.

        A function or a script may save only some epochs, so the best one may not be among them.
        """
        epoch, retention = self._trial.epoch, self._policy.retention
        if not self._noted_epoch < epoch == self._adapter.checkpoint_epoch(epoch):
            return False
        self._noted_epoch, row = epoch, self._trial.history[-1]
        by_itself = isinstance(self._adapter, SelfSavingAdapter)
        # Under --rank last, a user's code needs no second copy of its last state.
        wanted = self._spec.rank == "best" or isinstance(self._adapter, ModelAdapter)
        scored = self._objective.score(row) is not None
        with faults.saving(self._work):
            if wanted and scored and self._objective.displaces(row, self._kept):
                self._kept = row
                self._adapter.keep_best(self._best)
            if by_itself:
                self._files.take_snapshot()
        if retention is None:
            return False
        return by_itself or asked or bool(retention.every and epoch % retention.every == 0)

    def _save(self, ending: Ending | None, retained: bool) -> Checkpoint | None:
        """None if the code has saved nothing new."""
        trial, adapter, began = self._trial, self._adapter, time.monotonic()
        if (epoch := self._noted_epoch) <= self._saved_epoch:
            return None
        writers: dict[Part, Callable[[Path], None]] = {}
        if self._kept:
            writers["best"] = partial(adapter.write_best, self._best)
        if not (ending and self._kept) or needs_last(trial, self._spec):
            writers["last"] = adapter.save_as_asked if retained else adapter.save
            if adapter.notes:
                writers["notes"] = partial(_write_notes, adapter)
            if not isinstance(adapter, SelfSavingAdapter):
                self._files.take_snapshot()
            if self._files.has_snapshot:
                writers["files"] = self._files.write_snapshot
        parts = {part: partial(_write_part, write) for part, write in writers.items()}
        about = manifest(self._spec, trial, epoch) | {"best_epoch": self._kept.get("epoch")}
        checkpoint = self._folder.checkpoints.write(
            f"{trial.key}{trial.suffix}", epoch, parts, about
        )
        checkpoint.retained = retained if self._policy.retention else None
        if self._kept and isinstance(adapter, SelfSavingAdapter):
            checkpoint.best = (
                int(self._kept["epoch"] or 0),
                self._objective.score(self._kept) or 0.0,
            )
        self._saved_epoch, spent = epoch, time.monotonic() - began
        self._stretch = max(self._policy.shortest_stretch, TRAINING_PER_SAVE * spent)
        return checkpoint


def _write_notes(adapter: TrainableAdapter, folder: Path) -> None:
    (folder / _NOTES).write_text(json.dumps(adapter.notes, default=lambda one: one.tolist()))


def _write_part(write: Callable[[Path], None], folder: Path) -> None:
    with faults.saving(folder):
        write(folder)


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
