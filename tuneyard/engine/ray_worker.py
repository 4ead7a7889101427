"""The Trainable that Ray runs: an actor in which one `Worker` after another does its task."""

import functools
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from tuneyard.core.process import importing

with importing():  # Where each trial gets a new process, these are most of a short trial's time.
    import psutil
    import ray
    from ray import tune

    from tuneyard.decisions.records import Key
    from tuneyard.decisions.tasks import TrialTask
    from tuneyard.engine import ray_compat
    from tuneyard.engine.function_adapter import still_running
    from tuneyard.engine.job import Job
    from tuneyard.engine.worker import Heartbeat, Worker

_NAMESPACE = "tuneyard"

_LEAK = 400 * 2**20
"""An actor that has grown by this much since its first trial, and by half, is replaced.

XLA keeps a few megabytes for every architecture that it compiles, and users' code leaks too.
"""
_FRAMEWORK = 300
"""A trial that imports this many modules has loaded a framework, and counts as a first trial."""


class Heartbeats:
    """One search's heartbeats, in the key-value store that every Ray process can reach."""

    def __init__(self, search_id: str) -> None:
        self._prefix = search_id

    def post(self, trial: Key, beat: Heartbeat) -> None:
        ray_compat.kv_put(f"{self._prefix}/{trial}", beat.model_dump_json(), namespace=_NAMESPACE)

    def read(self, trial: Key) -> Heartbeat | None:
        text = ray_compat.kv_get(f"{self._prefix}/{trial}", namespace=_NAMESPACE)
        return Heartbeat.model_validate_json(text) if text else None

    def clear(self, trial: Key) -> None:
        ray_compat.kv_delete(f"{self._prefix}/{trial}", namespace=_NAMESPACE)


def process_name(pid: int) -> str:
    """No other process has it, later or on another machine."""
    return f"{pid} {psutil.Process(pid).create_time()} {socket.gethostname()}"


@functools.cache
def exit_with(driver: str) -> None:
    """Ends this process as soon as that one ends, if both are on one machine.

    Ray takes some seconds to do so, and a resume may be using the trial's folder by then.
    """

    def watch(process: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
        os._exit(1)

    with suppress(psutil.Error):
        if process_name(pid := int(driver.split()[0])) == driver:
            threading.Thread(target=watch, args=[psutil.Process(pid)], daemon=True).start()


class RayWorker(tune.Trainable):
    """One Ray step is one stretch of epochs. The user's code first runs inside `step`."""

    _first_memory = _first_modules = 0
    _tainted = False

    def setup(self, config: dict[str, Any]) -> None:
        self.config: dict[str, Any] = {}  # Ray would send it back with every result.
        exit_with(config["driver"])
        self._job = Job.model_validate_json(config["job"])
        self._task = TrialTask.model_validate_json(config["task"])
        if self._task.deadline and (left := Heartbeats(self._job.spec.id).read(self._task.key)):
            self._task.deadline = max(self._task.deadline, left.deadline)
        self._worker = Worker(self._job, self._task, self._post)
        self._posted_at = -1.0

    def _post(self, beat: Heartbeat) -> None:
        # The driver tells a timeout by the last heartbeat, so none at an epoch's edge is skipped.
        urgent = self._job.spec.epoch_timeout and not (beat.timed and beat.batch)
        if urgent or time.monotonic() - self._posted_at >= 0.5:
            self._posted_at, beat.node = time.monotonic(), ray.get_runtime_context().get_node_id()
            Heartbeats(self._job.spec.id).post(self._task.key, beat)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        memory = psutil.Process().memory_info().rss
        if len(sys.modules) >= self._first_modules + _FRAMEWORK:
            self._first_memory, self._first_modules = memory, len(sys.modules)
        leaked = memory >= self._first_memory + max(_LEAK, self._first_memory // 2)
        if self._tainted or leaked or still_running():
            self._post(Heartbeat(retired=True))
            os._exit(0)  # After a plain refusal, Ray would drop the trial and tell nobody.
        return True

    def step(self) -> dict[str, Any]:
        result = self._worker.step()
        # A CUDA error lasts as long as its process, and would fail every later trial too.
        self._tainted = bool(self._job.gpus and result.epochs and result.epochs.ending == "failed")
        return {"outcome": result.model_dump_json()}

    def cleanup(self) -> None:
        self._worker.close()
