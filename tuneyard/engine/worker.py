"""The worker: trains a trial in stretches of epochs, saves its checkpoints, exports the winner."""

import bdb
import faulthandler
import json
import logging
import reprlib
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from tuneyard.core.domains import flatten
from tuneyard.core.family import Evaluation, SavedTrial, TrialContext, family_of
from tuneyard.core.manifest import FORMAT, MANIFEST
from tuneyard.core.usercode import PICKLED, PICKLED_MODEL, Script, live_config
from tuneyard.engine import faults
from tuneyard.engine.adapters import (
    ClassAdapter,
    ModelAdapter,
    SelfSavingAdapter,
    TrainableAdapter,
    as_row,
    finite,
)
from tuneyard.engine.function_adapter import FunctionAdapter
from tuneyard.engine.job import Job, enter, set_variables, trial_code, worker_context
from tuneyard.engine.script_adapter import ScriptAdapter
from tuneyard.errors import UnfitNode, did_you_mean
from tuneyard.search.objective import UNSCORED, Objective, Standing
from tuneyard.search.records import (
    OWN_EPOCH,
    Blend,
    Checkpoint,
    Committed,
    Ending,
    Exported,
    Member,
    Part,
    Row,
)
from tuneyard.search.tasks import Rival, TaskResult, TrialTask
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.logs import logging_to
from tuneyard.store.storage import on_disk

_LOG = logging.getLogger(__name__)

SHORTEST_STRETCH = 2.0
"""Seconds of training between checkpoints, at least."""

TRAINING_PER_SAVE = 20
"""A stretch lasts at least this many times as long as a save, so saving costs under 5%."""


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

    def __init__(
        self, job: Job, task: TrialTask, logdir: str, beat: Callable[[Heartbeat], None]
    ) -> None:
        self._job, self._spec, self._task = job, job.spec, task
        self._logdir, self._beat = logdir, beat
        self._folder = SearchFolder(job.folder)
        self._objective = Objective(job.spec)
        self._epoch = task.checkpoint.epoch if task.checkpoint else 0
        self._best_epoch = task.best_epoch
        self._best_standing = self._standing_at(task.best_epoch, task.best_score)
        self._saved_epoch, self._seconds = self._epoch, task.seconds
        self._score: float | None = None
        self._kept: tuple[int, float] | None = None
        """The epoch and the score of the best weights that were saved."""
        if task.checkpoint and task.best_score is not None:
            self._kept = task.checkpoint.best or (task.best_epoch, task.best_score)
        self._standing, self._kept_standing = UNSCORED, self._standing_at(*self._kept or (0, None))
        self._stretch = SHORTEST_STRETCH
        self._open = ExitStack()
        self._started = False

    def _standing_at(self, epoch: int, score: float | None) -> Standing:
        excess = self._task.excess.get(epoch, 0)
        return UNSCORED if score is None else (excess, self._objective.cost(score))

    def step(self) -> TaskResult:
        with _logged_warnings() as logged:
            result = self._attempt()
            result.notices = list(dict.fromkeys(record.getMessage() for record in logged))
        if not result.epochs or result.epochs.ending:
            self.close()
        return result

    def close(self) -> None:
        try:
            self._open.close()
        except Exception:
            # The trial's results are complete, and the next trial is not to blame.
            traceback.print_exc()
        vars(self).pop("_adapter", None)  # Its model must not take memory from the next trial.

    def _attempt(self) -> TaskResult:
        task, stretch = self._task, Committed(trial=self._task.trial, rows=[])
        try:
            if not self._started:
                self._load_code()
                if task.task == "export":
                    return TaskResult(exported=self._export())
                self._restore()
                self._started = True
            self._advance(stretch)
        except DamagedCheckpoint as error:
            rivals = {rival.checkpoint.name: rival.checkpoint for rival in task.rivals}
            return TaskResult(damaged=rivals.get(str(error), task.checkpoint))
        except faults.TrialLost as error:
            return TaskResult(lost=str(error))
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:
            if faults.is_storage_fault(error):
                return TaskResult(fatal=faults.storage_failure(error))
            stretch.ending, stretch.error = "failed", faults.describe(error)
            if task.task == "export":
                return TaskResult(fatal=f"The winner could not be exported.\n{stretch.error}")
            if not self._started and (why := faults.not_the_trials_fault(error, task, self._job)):
                return TaskResult(fatal=why)
        return TaskResult(epochs=stretch)

    def _load_code(self) -> None:
        job, task, spec = self._job, self._task, self._spec
        set_variables(job)
        if not self._folder.exists():
            # From here, every checkpoint would seem to be missing.
            raise UnfitNode(f"It does not see {job.folder}. Mount that folder there.")
        self._open.enter_context(logging_to(self._folder, task.key, echo=job.debug))
        setup = enter(job)
        self._scratch = setup.scratch
        context = TrialContext(
            worker=setup.context,
            trial=task.key,
            seed=task.seed,
            epochs=spec.stop,
            enter=partial(worker_context, job),
            metric=spec.metric,
            space=spec.space,
            cpus=spec.cpu,
            pauses=spec.pbt is not None,
        )
        code, objects = trial_code(job)
        config, self._objects = live_config(task.config, objects), objects
        self._adapter = adapter_for(code)(code, config, context, self._logdir)
        self._open.callback(self._adapter.close)

    def _restore(self) -> None:
        self._best = Path(tempfile.mkdtemp(dir=self._scratch))
        """Holds the best epoch's weights between checkpoints."""
        self._open.callback(shutil.rmtree, self._best, ignore_errors=True)
        if (checkpoint := self._task.checkpoint) and self._task.inherits:
            with self._folder.checkpoints.open(checkpoint, "last") as saved:
                self._adapter.start_from(saved, self._epoch)
        elif checkpoint:
            with self._folder.checkpoints.open(checkpoint, "best") as saved:
                shutil.copytree(saved, self._best, dirs_exist_ok=True)
            with self._folder.checkpoints.open(checkpoint, "last") as saved:
                self._adapter.load(saved, self._epoch)
        elif self._spec.restore:
            with on_disk(self._folder.start) as weights:
                self._adapter.start_from(weights, 0)

    def _advance(self, stretch: Committed) -> None:
        """Trains until a rung, the trial's end or a checkpoint is due, and saves."""
        while not (stretch.ending or (stretch.rows and self._checkpoint_due(stretch.seconds))):
            began = time.monotonic()
            try:
                result = self._train_epoch()
            except Exception:
                # What a function saved before it failed is sound, and a retry goes on from there.
                retried = self._spec.tuner and self._spec.tuner.max_failures
                if retried and isinstance(self._adapter, SelfSavingAdapter):
                    stretch.checkpoint = self._save(None)
                raise
            stretch.seconds += time.monotonic() - began
            self._seconds += time.monotonic() - began
            if result is None:
                stretch.ending = "done"
            else:
                stretch.rows.append(self._row(result))
                if self._spec.tuner:
                    text = to_json(result, inf_nan_mode="null", fallback=_plain)
                    stretch.reported = json.loads(text)
                stretch.ending = self._judge(stretch.rows[-1], bool(result.get("done")))
            self._keep_if_best()
        if stretch.ending != "diverged":
            stretch.checkpoint = self._save(stretch.ending)

    def _train_epoch(self) -> Mapping[str, Any] | None:
        timeout = self._spec.epoch_timeout
        beat = Heartbeat(epoch=self._epoch + 1, started_at=time.time(), timed=bool(timeout))
        self._beat(beat)

        def progress(batch: int, batches: int) -> None:
            beat.batch, beat.batches = batch, batches
            self._beat(beat)

        if timeout:
            # Ends the process even if it hangs in native code. The driver reads the heartbeat.
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
        try:
            return self._adapter.train(self._epoch + 1, progress)
        finally:
            if timeout:
                faulthandler.cancel_dump_traceback_later()
                self._beat(beat.model_copy(update={"timed": False}))

    def _row(self, result: Mapping[str, Any]) -> Row:
        row = as_row(result, self._epoch + 1)
        for metric in (name for name in self._objective.metrics if name not in row):
            if metric in (reported := flatten(result)):
                raise faults.TrialFault(
                    f"Epoch {row['epoch']} reported {reprlib.repr(reported[metric])} for "
                    f'"{metric}", which is not a number. Report a score for every epoch.'
                )
            hint = did_you_mean(metric, set(row) - {"epoch"})
            hint += " For several objectives, give --mode for each." * ("," in metric)
            raise faults.TrialFault(f'The trial reported no number named "{metric}". {hint}')
        if self._spec.tuner and "epoch" in result:
            row |= finite({OWN_EPOCH: result["epoch"]})
        self._epoch += 1
        return row

    def _judge(self, row: Row, done: bool) -> Ending | None:
        """Whether the trial ends with this epoch."""
        spec, score = self._spec, self._objective.score(row)
        self._score = None if row.get("loss", 0) is None and not spec.tuner else score
        if self._score is None:
            return "diverged"
        self._standing = self._objective.standing(row)
        if self._standing < self._best_standing:
            self._best_epoch, self._best_standing = self._epoch, self._standing
        if done or self._reached_a_goal(row):
            return "done"
        if spec.patience and self._epoch - self._best_epoch >= spec.patience:
            return "patience"
        on_target = self._objective.meets_target(self._standing) and not self._task.repeat
        if on_target or self._epoch >= self._task.stop:
            return "stop"
        if self._task.deadline and time.time() >= self._task.deadline:
            return "time_budget"
        return None

    def _reached_a_goal(self, row: Row) -> bool:
        goals = self._spec.tuner.stop_at if self._spec.tuner else {}
        measures = row | {"time_total_s": self._seconds}
        for name in goals.keys() - measures.keys():
            _LOG.warning(f'The stop condition names "{name}", which a trial did not report.')
        return any((got := measures.get(n)) is not None and got >= goals[n] for n in goals)

    def _keep_if_best(self) -> None:
        """A function or a script may save only some epochs, so this may not be the best of all."""
        saved_now = self._adapter.checkpoint_epoch(self._epoch) == self._epoch
        if saved_now and self._score is not None and self._standing < self._kept_standing:
            self._kept, self._kept_standing = (self._epoch, self._score), self._standing
            with faults.saving(self._scratch):
                self._adapter.keep_best(self._best)

    def _checkpoint_due(self, seconds: float) -> bool:
        every = self._spec.checkpoint_freq
        due = self._epoch % every == 0 if every else seconds >= self._stretch
        return due or self._epoch in self._task.rungs

    def _save(self, ending: Ending | None) -> Checkpoint | None:
        """None if the code has saved nothing new."""
        epoch, began = self._adapter.checkpoint_epoch(self._epoch), time.monotonic()
        if not self._kept or epoch <= self._saved_epoch:
            return None
        writers: dict[Part, Callable[[Path], None]] = {}
        writers["best"] = partial(self._adapter.write_best, self._best)
        if not ending or (self._spec.checkpoint_at_end and not self._task.repeat):
            writers["last"] = self._adapter.save
        parts = {part: partial(_write_part, write) for part, write in writers.items()}
        about = self._manifest(epoch) | {"best_epoch": self._kept[0]}
        checkpoint = self._folder.checkpoints.write(self._task.key, epoch, parts, about)
        self._saved_epoch = epoch
        if isinstance(self._adapter, SelfSavingAdapter):
            checkpoint.best = self._kept
        self._stretch = max(SHORTEST_STRETCH, TRAINING_PER_SAVE * (time.monotonic() - began))
        return checkpoint

    def _manifest(self, epoch: int) -> dict[str, Any]:
        """What a checkpoint or an export says about itself."""
        spec, task = self._spec, self._task
        return {
            "format": FORMAT,
            "kind": spec.code.kind,
            "trial": task.trial,
            **({"repeat": task.repeat} if task.repeat else {}),
            "epoch": epoch,
            "config": task.config,
            "seed": spec.seed,
            "fingerprint": spec.fingerprint,
            **({"held_out": spec.held_out} if spec.held_out else {}),
        }

    def _export(self) -> Exported:
        """Writes `best/`, and scores the test rows, which no other trial ever sees."""
        task, code, found = self._task, self._spec.code, Evaluation()
        about = self._manifest(task.best_epoch)
        with self._folder.new_best() as best:
            if task.checkpoint:
                with ExitStack() as opened:
                    trials = [self._saved(task, opened)]
                    trials += [self._saved(rival, opened) for rival in task.rivals]
                    found = self._adapter.export(trials, best, task.deadline)
            elif any("{checkpoint}" in word for word in code.command or ()):
                _LOG.warning(
                    "best/ has no weights: the winner saved none in {checkpoint}, or had gone on "
                    "to later epochs before they could be copied."
                )
            if self._kept and (saved := self._kept[0]) != task.best_epoch:
                about["weights_epoch"] = saved
                _LOG.warning(
                    f"The winner saved no checkpoint at its best epoch, {task.best_epoch}. best/ "
                    f"holds epoch {saved}, the best that it saved."
                )
            if found.inputs is not None:
                about["inputs"] = found.inputs
            if code.file and (code.model or found.inputs is None):
                with on_disk(self._folder.code) as sources:
                    shutil.copytree(sources, best / "code", dirs_exist_ok=True)
                about["space_file"] = Path(code.file).name
            if code.model == PICKLED:
                (best / "code").mkdir(exist_ok=True)
                shutil.copyfile(self._scratch / PICKLED_MODEL, best / "code" / PICKLED_MODEL)
            test = None if found.test is None else finite(found.test)
            about |= {"model": code.model, "metric": self._spec.metric}
            about |= {"metrics": task.metrics, "test": test}
            blend = None
            if ensemble := found.ensemble:
                members = [Member(trial=n, weight=w) for n, w in ensemble.weights.items()]
                tested = None if ensemble.test is None else finite(ensemble.test)
                blend = Blend(members=members, metrics=finite(ensemble.val), test=tested)
                about["ensemble"] = blend.model_dump()
            (best / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
        baselines = {
            name: {split: finite(scores) for split, scores in splits.items()}
            for name, splits in found.baselines.items()
        }
        # `fit` holds validation rows, so it stays out of best/, which gets published.
        return Exported(
            trial=task.trial,
            epoch=task.best_epoch,
            test=test,
            fit=found.fit,
            baselines=baselines,
            rivals=[(rival.trial, rival.best_epoch) for rival in task.rivals] or None,
            ensemble=blend,
            refitted=found.refitted or None,
        )

    def _saved(self, one: TrialTask | Rival, opened: ExitStack) -> SavedTrial:
        assert one.checkpoint
        weights = opened.enter_context(self._folder.checkpoints.open(one.checkpoint, "best"))
        config = live_config(one.config, self._objects)
        return SavedTrial(one.trial, config, one.seed, one.best_epoch, weights)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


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
