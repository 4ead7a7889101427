"""Runs a training function in a thread, from one `tune.report` to the next."""

import importlib.util
import inspect
import logging
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import numpy as np
from ray import tune

from tuneyard.core.family import Config, Progress, TrialContext
from tuneyard.core.usercode import name_of
from tuneyard.engine import faults, ray_compat
from tuneyard.engine.adapters import SelfSavingAdapter, finite, seed_globals

_GRACE_SECONDS = 10
"""For a stopped function's `finally` blocks."""

_stopped: WeakSet[threading.Thread] = WeakSet()
"""A function that catches being stopped must not report into the next trial."""


class FunctionAdapter(SelfSavingAdapter):
    """Also the session that `tune.report`, `get_checkpoint` and `get_context` talk to."""

    world_rank = None  # Tells Ray that this is Tune, and not Train.

    def __init__(self, code: Any, config: Config, context: TrialContext, logdir: str) -> None:
        super().__init__(code, config, context, logdir)
        self.trial_id = self.trial_name = f"trial_{context.trial}"
        self.trial_dir, self.experiment_name = logdir, context.space
        bundle = {"CPU": context.cpus, "GPU": context.worker.gpus}
        self.trial_resources = tune.PlacementGroupFactory([bundle])
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._reports: SimpleQueue[Mapping[str, Any] | BaseException | None] = SimpleQueue()
        self._go_on: SimpleQueue[None] = SimpleQueue()
        self._reported = self._asked_for_checkpoint = False
        self._repeats = 0

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any] | None:
        self._epoch = epoch
        if self._thread.ident:
            self._go_on.put(None)
        else:
            self._open.enter_context(ray_compat.tune_session(self))
            self._open.callback(self._stop)
            self._thread.start()
        if isinstance(report := self._reports.get(), BaseException):
            raise report
        if report is None and epoch == 1:
            raise faults.TrialFault(
                f"{name_of(self._code)} ended without a score. Return it, or call "
                f'tune.report({{"{self._context.metric}": ...}}).'
            )
        return report

    def _run(self) -> None:
        try:
            for name in ("torch", "keras"):  # What the function imports must be seeded too.
                if name in _names_in(self._code) and importlib.util.find_spec(name):
                    importlib.import_module(name)
            seed_globals(self._context.seed, 0)
            returned = self._code(self._config)
            if inspect.isgenerator(returned):
                for yielded in returned:
                    self.report(self._as_result(yielded))
                returned = None
            self._reports.put(None if returned is None else self._as_result(returned, done=True))
        except BaseException as error:
            self._reports.put(None if isinstance(error, SystemExit) and not error.code else error)

    def _as_result(self, value: Any, **more: Any) -> dict[str, Any]:
        if not (isinstance(value, Mapping) or finite({"score": value})):
            raise faults.TrialFault(
                f"{name_of(self._code)} returned a {type(value).__name__}. Return a score, a dict "
                "of metrics, or nothing."
            )
        # A `Tuner` with no metric ranks by "epoch". Ray then calls a bare score "_metric".
        name = "_metric" if self._context.metric == "epoch" else self._context.metric
        return {**(value if isinstance(value, Mapping) else {name: value}), **more}

    def _stop(self) -> None:
        _stopped.add(self._thread)
        self._go_on.put(None)
        self._thread.join(_GRACE_SECONDS)

    def report(self, metrics: Mapping[str, Any], checkpoint: tune.Checkpoint | None = None) -> None:
        _exit_if_stopped()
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
                self._keep(copy, self._epoch, _random_state())
        self._reports.put(metrics)
        self._go_on.get()
        _exit_if_stopped()

    def _start_over(self) -> None:
        """The function has ignored its checkpoint, so its first reports are ones already had."""
        problem = f"{name_of(self._code)} does not load tune.get_checkpoint()"
        if self._context.pauses or not self._latest_epoch:
            raise faults.TrialFault(f"{problem}, so it cannot start from other weights.")
        logging.getLogger(__name__).warning(f"{problem}, so a resumed trial starts again.")
        self._repeats = self._latest_epoch

    @property
    def loaded_checkpoint(self) -> tune.Checkpoint | None:
        self._asked_for_checkpoint = True
        if not self._latest.exists():
            return None
        if self._reported or not self._notes:
            return tune.Checkpoint(str(self._latest))
        _set_random_state(self._notes)
        return _Resumed(str(self._latest), self._notes)


class _Resumed(tune.Checkpoint):
    """Sets the generators again once it is read, as building a model before that draws on them."""

    def __init__(self, path: str, random_state: dict[str, Any]) -> None:
        super().__init__(path)
        self._restore = partial(_set_random_state, random_state)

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


def _names_in(function: Any) -> set[str]:
    """Those in its code, and in the code of the function that it wraps."""
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    codes = [getattr(one, "__code__", None) for one in (function, *cells)]
    return {name.partition(".")[0] for code in codes if code for name in code.co_names}


def _random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    state["numpy"] = np.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        state["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return state


def _set_random_state(state: dict[str, Any]) -> None:
    """`state` has been through JSON."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.ByteTensor(state["torch"]))
        for device, words in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.ByteTensor(words), device)
