"""Runs a training function in a thread, from one `tune.report` to the next."""

import dis
import inspect
import itertools
import logging
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from types import CodeType
from typing import Any
from weakref import WeakSet

from ray import tune
from ray.util.queue import Queue

from tuneyard.core.family import Config, Progress, TrialContext
from tuneyard.core.usercode import name_of
from tuneyard.engine import adapters, faults, ray_compat
from tuneyard.engine.results import finite

RESUME_STATE = "tuneyard_resume"
"""A folder in a checkpoint, for what only a resume needs. The best weights are kept without it."""
_GRACE_SECONDS = 10
"""For a stopped function's `finally` blocks."""
_POLL_SECONDS = 0.05

_stopped: WeakSet[threading.Thread] = WeakSet()
"""A function that catches being stopped must not report into the next trial."""
_own = threading.local()


def trial_context() -> TrialContext:
    """That of the trial whose function calls this."""
    return _own.context


def still_running() -> bool:
    """Whether a stopped function is still at work here, as one in a trainer's `fit` is."""
    return any(thread.is_alive() for thread in _stopped)


class FunctionAdapter(adapters.SelfSavingAdapter):
    """Also the session that `tune.report`, `get_checkpoint` and `get_context` talk to."""

    # They tell Ray that this is Tune, and not Train.
    world_rank = world_size = local_rank = local_world_size = node_rank = None

    def __init__(self, code: Any, config: Config, context: TrialContext, logdir: str) -> None:
        super().__init__(code, config, context, logdir)
        self.trial_id, self.trial_name = context.trial_id, context.trial_name
        self.trial_dir, self.experiment_name, self.storage = logdir, context.space, context.storage
        self.trial_resources = tune.PlacementGroupFactory(context.bundles)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._reports: SimpleQueue[Mapping[str, Any] | BaseException | None] = SimpleQueue()
        self._go_on: SimpleQueue[None] = SimpleQueue()
        self._trainer_reports: Queue | None = None
        self._reported = self._asked_for_checkpoint = self._waits = self._winding_up = False
        self._repeats = 0

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any] | None:
        self._epoch = epoch
        if self._waits:
            self._waits = False
            self._go_on.put(None)
        elif not self._thread.ident:
            self._open.callback(self._stop)
            self._thread.start()
        if isinstance(report := self._next_report(), BaseException):
            raise report
        return report

    def _next_report(self) -> Mapping[str, Any] | BaseException | None:
        """The function's own, or one from a Ray Train trainer that it runs."""
        while True:
            has_ended = not self._thread.is_alive()  # Then the trainer's last is in its queue.
            if self._trainer_reports is not None:
                with suppress(Empty):
                    return self._trainer_reports.get_nowait()
            with suppress(Empty):
                report = self._reports.get(timeout=_POLL_SECONDS)
                self._waits = isinstance(report, Mapping)
                if self._waits or has_ended or self._trainer_reports is None:
                    return report
                # The function has just ended. That is told after the trainer's last reports.
                self._thread.join()
                self._reports.put(report)

    def _get_or_create_inter_actor_queue(self) -> Queue:
        """Ray Train's `TuneReportCallback` asks its session for this."""
        if self._trainer_reports is None:
            self._trainer_reports = Queue(1, actor_options={"num_cpus": 0})
            self._open.callback(self._trainer_reports.shutdown, force=True)
        return self._trainer_reports

    def wind_up(self) -> bool:
        """Its next report ends it. That may cost an epoch, so its code must return something."""
        self._winding_up = any(map(_returns_a_value, adapters.own_code(self._code)))
        return self._winding_up

    def loads_checkpoints(self) -> bool:
        return self._asked_for_checkpoint

    def keep_best(self, kept: Path) -> None:
        shutil.rmtree(kept)
        shutil.copytree(self._latest, kept, ignore=shutil.ignore_patterns(RESUME_STATE))

    def no_score(self) -> faults.TrialFault:
        fix = f'Return it, or call tune.report({{"{self._context.worker.metric}": ...}}).'
        return faults.TrialFault(f"{name_of(self._code)} ended without a score. {fix}")

    def _run(self) -> None:
        _own.context = self._context
        try:
            adapters.import_frameworks(self._code)
            adapters.seed_globals(self._context.seed, 0)
            # A stopped function keeps its session, so that its next report ends it.
            with ray_compat.tune_session(self):
                self._call()
            self._reports.put(None)
        except BaseException as error:
            self._reports.put(None if isinstance(error, SystemExit) and not error.code else error)

    def _call(self) -> None:
        returned = self._code(self._config)
        if inspect.isgenerator(returned):
            with closing(returned):
                for yielded in returned:
                    if yielded is not None:
                        self.report(self._as_result(yielded))
        elif returned is not None and not (isinstance(returned, Mapping) and not returned):
            self.returned = self._as_result(returned)

    def _as_result(self, value: Any) -> Mapping[str, Any]:
        if not (isinstance(value, Mapping) or finite({"score": value})):
            raise faults.TrialFault(
                f"{name_of(self._code)} returned a {type(value).__name__}. Return a score, a dict "
                "of metrics, or nothing."
            )
        # A search with no metric ranks by "epoch". Ray then calls a bare score "_metric".
        metric = self._context.worker.metric
        name = "_metric" if metric == "epoch" else metric
        return value if isinstance(value, Mapping) else {name: value}

    def _stop(self) -> None:
        _stopped.add(self._thread)
        self._go_on.put(None)
        self._thread.join(_GRACE_SECONDS if self._trainer_reports is None else 0)

    def report(self, metrics: Mapping[str, Any], checkpoint: tune.Checkpoint | None = None) -> None:
        _exit_if_stopped()
        if self._winding_up:
            sys.exit()
        if not isinstance(metrics, Mapping):
            raise TypeError(f"tune.report takes a dict of metrics, not {type(metrics).__name__}.")
        if not self._reported and self._latest.exists() and not self._asked_for_checkpoint:
            self._start_over()
        self._reported = True
        if self._repeats:
            self._repeats -= 1
            return
        if checkpoint:
            with faults.saving(self._work):
                copy = Path(checkpoint.to_directory(str(self._work / "new")))
                self._keep(copy, self._epoch, adapters.random_state())
        self._reports.put(metrics)
        self._go_on.get()
        _exit_if_stopped()

    def _start_over(self) -> None:
        """The function has ignored its checkpoint, so its first reports are ones already had."""
        problem = f"{name_of(self._code)} does not load tune.get_checkpoint()"
        if self._context.pauses or not self._latest_epoch:
            raise faults.TrialFault(f"{problem}, so it cannot start from other weights.")
        logging.getLogger(__name__).warning(f"{problem}, so a resumed trial starts again.")
        counts_on = self._context.is_retry or self._context.draws_anew  # As Ray does.
        self._repeats = 0 if counts_on else self._latest_epoch

    @property
    def loaded_checkpoint(self) -> tune.Checkpoint | None:
        self._asked_for_checkpoint = True
        if not self._latest.exists():
            return None
        if self._reported or not self.notes or self._context.draws_anew:
            return tune.Checkpoint(str(self._latest))
        adapters.set_random_state(self.notes)
        return _Resumed(str(self._latest), self.notes)


class _Resumed(tune.Checkpoint):
    """Sets the generators again once it is read, as building a model before that draws on them."""

    def __init__(self, path: str, state: Mapping[str, Any]) -> None:
        super().__init__(path)
        self._restore = partial(adapters.set_random_state, state)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        yield self.path
        self._restore()

    def to_directory(self, path: str | None = None) -> str:
        self._restore()
        return super().to_directory(path)


def _exit_if_stopped() -> None:
    if threading.current_thread() in _stopped:
        sys.exit()  # As in Ray.


def _returns_a_value(code: CodeType) -> bool:
    steps = itertools.pairwise(dis.get_instructions(code))
    returned = (before for before, step in steps if step.opname == "RETURN_VALUE")
    return any((one.opname, one.argval) != ("LOAD_CONST", None) for one in returned)
