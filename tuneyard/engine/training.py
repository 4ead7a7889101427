"""Trains a trial in stretches of epochs, and saves and restores its checkpoints."""

import json
import math
import shutil
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from tuneyard.core.family import Progress
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.records import RETURNED, Checkpoint, Committed, Ending, Part, Row
from tuneyard.decisions.trial import ending_of, needs_last
from tuneyard.engine import faults
from tuneyard.engine.adapters import ModelAdapter, SelfSavingAdapter
from tuneyard.engine.results import ResultReader
from tuneyard.engine.workspace import Workspace
from tuneyard.store.logs import copying_output
from tuneyard.store.storage import on_disk, set_aside
from tuneyard.store.trial_files import TrialFiles

TRAINING_PER_SAVE = 20
"""A stretch lasts at least this many times as long as a save, so saving costs under 5%."""

_NOTES = "notes.json"


class Training:
    """One trial's code, loaded and put back as it was at the trial's last checkpoint."""

    def __init__(
        self, workspace: Workspace, watching: Callable[[int], AbstractContextManager[Progress]]
    ) -> None:
        """`watching` is entered around each epoch, with its number."""
        task, spec = workspace.task, workspace.job.spec
        self._workspace, self._folder, self._watching = workspace, workspace.folder, watching
        self._task, self._trial, self._spec, self._policy = task, task.trial, spec, spec.policy
        self._objective, self._reader = Objective(spec), ResultReader(spec, task.trial)
        self._rungs = task.rungs.model_copy()
        for row in task.trial.history:
            self._rungs.take(spec.time_of(row))
        self._saved_epoch = self._savable_epoch = task.trial.epoch
        self._stretch_seconds = spec.policy.shortest_stretch
        self._deadline = task.deadline or math.inf
        self._scratch = workspace.open()
        self._best_weights = self._scratch / "best"
        """Holds the weights of the epoch `_best_row` between checkpoints."""
        self._best_weights.mkdir()
        self._best_row: Row = {}
        self._open_files()
        self._adapter = workspace.load_code(self._files.path)
        self._saves_itself = isinstance(self._adapter, SelfSavingAdapter)
        self._restore()

    @property
    def loads_checkpoints(self) -> bool:
        return self._adapter.loads_checkpoints()

    def _open_files(self) -> None:
        """The trial finds its folder as it was at its checkpoint, or as a failure left it."""
        trial, checkpoint = self._trial, self._task.checkpoint
        users_files = set[str]() if self._task.is_new else self._folder.trials.reopen(trial.folder)
        if afresh := not (checkpoint or trial.failures or self._task.is_new):
            for name in users_files:
                if (self._folder.path / trial.folder / name).exists():
                    set_aside(self._folder.path, f"{trial.folder}/{name}")
        self._files = TrialFiles(self._folder.path / trial.folder, self._scratch)
        if not trial.names:  # An observer that names a trial may add to its folder later.
            self._workspace.callback(self._folder.trials.note, trial.folder, self._files.path)
        if self._spec.code.family:
            self._workspace.callback(self._files.remove_if_empty)
        self._workspace.callback(self._files.send)
        if afresh:
            self._files.set_aside(self._folder.interrupted)
        elif checkpoint and "files" in checkpoint.checksums and not trial.failures:
            with self._folder.checkpoints.open(checkpoint, "files") as saved:
                self._files.roll_back(saved, self._folder.interrupted, users_files)
        if names := self._policy.output_files:
            outputs = (self._files.path / name for name in names)
            self._workspace.enter_context(copying_output(*outputs))

    def _restore(self) -> None:
        trial, opened = self._trial, self._folder.checkpoints.open
        if not (checkpoint := self._task.checkpoint):
            if self._spec.restore:
                with on_disk(self._folder.start) as weights:
                    self._adapter.start_from(weights, 0)
        elif trial.epoch == trial.inherited:
            with opened(checkpoint, "last") as saved:
                self._adapter.start_from(saved, trial.epoch)
        else:
            if "best" in checkpoint.checksums:
                self._best_row = trial.history[trial.best_saved_epoch(checkpoint) - 1]
                with opened(checkpoint, "best") as saved:
                    shutil.copytree(saved, self._best_weights, dirs_exist_ok=True)
            if "notes" in checkpoint.checksums:
                with opened(checkpoint, "notes") as saved:
                    self._adapter.notes = json.loads((saved / _NOTES).read_bytes())
            with opened(checkpoint, "last") as saved:
                self._adapter.load(saved, trial.epoch)

    def advance(self, stretch: Committed) -> None:
        """Trains until a rung, the trial's end or a checkpoint is due, and saves."""
        at_rung = retained = False
        try:
            while not (stretch.ending or at_rung or retained or self._save_is_due(stretch)):
                epoch = self._trial.epoch
                told, asked = self._run_epoch(stretch)
                stretch.ending = self._ending(told)
                if self._trial.epoch > epoch:
                    at_rung = self._rungs.take(self._spec.time_of(stretch.rows[-1]))
                retained = self._note_checkpoint(asked or (at_rung and bool(self._spec.pbt)))
        except (Exception, SystemExit):
            if self._saves_itself:  # What it had saved is sound.
                stretch.checkpoint = self._save(None, retained=False)
            raise
        if stretch.ending == "stop" and self._trial.epoch >= self._spec.last_evaluation:
            self._await_score(stretch)
        if stretch.ending != "diverged":
            stretch.checkpoint = self._save(stretch.ending, retained)
        self._files.send()

    def _ending(self, told: Ending | None) -> Ending | None:
        return ending_of(self._trial, self._spec, self._objective, told)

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

    def _save_is_due(self, stretch: Committed) -> bool:
        spec = self._spec
        every = spec.evaluations_in(spec.checkpoint_freq or 0) or int(spec.evaluations > 1)
        due = self._trial.epoch % every == 0 if every else stretch.seconds >= self._stretch_seconds
        if late := bool(stretch.rows) and time.time() >= self._deadline:
            self._deadline = math.inf  # If the controller lets it go on, the budget has grown.
        return late or (due and bool(stretch.rows))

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
        epoch = self._trial.epoch + 1
        with self._watching(epoch) as progress:
            return self._adapter.train(epoch, progress)

    def _note_checkpoint(self, asked: bool) -> bool:
        """Takes in a new state of the code's. Returns whether that is to be kept for the user.

        A function or a script may save only some epochs, so the best one may not be among them.
        """
        epoch, retention = self._trial.epoch, self._policy.retention
        if not self._savable_epoch < epoch == self._adapter.checkpoint_epoch(epoch):
            return False
        self._savable_epoch, row = epoch, self._trial.history[-1]
        # Under --rank last, a user's code needs no second copy of its last state.
        wanted = self._spec.rank == "best" or isinstance(self._adapter, ModelAdapter)
        scored = self._objective.score(row) is not None
        with faults.saving(self._scratch):
            if wanted and scored and self._objective.displaces(row, self._best_row):
                self._best_row = row
                self._adapter.keep_best(self._best_weights)
            if self._saves_itself:
                self._files.take_snapshot()
        if retention is None:
            return False
        return self._saves_itself or asked or bool(retention.every and epoch % retention.every == 0)

    def _save(self, ending: Ending | None, retained: bool) -> Checkpoint | None:
        """Writes a checkpoint. None if the code has no state newer than the last one."""
        trial, adapter, began = self._trial, self._adapter, time.monotonic()
        if (epoch := self._savable_epoch) <= self._saved_epoch:
            return None
        writers: dict[Part, Callable[[Path], None]] = {}
        if self._best_row:
            writers["best"] = partial(adapter.write_best, self._best_weights)
        if not (ending and self._best_row) or needs_last(trial, self._spec):
            writers["last"] = adapter.save_as_asked if retained else adapter.save
            if adapter.notes:
                writers["notes"] = partial(_write_notes, adapter.notes)
            if not self._saves_itself:
                self._files.take_snapshot()
            if self._files.copied:
                writers["files"] = self._files.write_snapshot
        parts = {part: partial(_write_part, write) for part, write in writers.items()}
        best = self._spec.shown_row(self._best_row)["epoch"] if self._best_row else None
        about = self._workspace.manifest(epoch) | {"best_epoch": best}
        owner = f"{trial.key}{trial.suffix}"
        checkpoint = self._folder.checkpoints.write(owner, epoch, parts, about)
        checkpoint.retained = retained if self._policy.retention else None
        if self._best_row and self._saves_itself:
            score = self._objective.score(self._best_row) or 0.0
            checkpoint.best = int(self._best_row["epoch"] or 0), score
        self._saved_epoch, spent = epoch, time.monotonic() - began
        wanted = TRAINING_PER_SAVE * spent
        if self._task.deadline and self._spec.ensemble > 1:
            # The controller brings the deadline forward as trials grow, but only at a commit.
            wanted = min(wanted, (self._task.deadline - time.time()) / 4)
        self._stretch_seconds = max(self._policy.shortest_stretch, wanted)
        return checkpoint


def _write_notes(notes: Mapping[str, Any], folder: Path) -> None:
    (folder / _NOTES).write_text(json.dumps(notes, default=lambda one: one.tolist()))


def _write_part(write: Callable[[Path], None], folder: Path) -> None:
    with faults.saving(folder):
        write(folder)
