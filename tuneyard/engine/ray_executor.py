"""The executor of every real search: Ray Tune places the workers, and the controller decides."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Thread
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.tune.tuner import Tuner  # A script may have replaced the name in `ray.tune`.

from tuneyard.core.family import Config
from tuneyard.core.process import Interrupted, Signals, environment
from tuneyard.decisions.controller import Controller
from tuneyard.decisions.records import Key
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import TaskResult, TrialTask
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import Cluster, live_nodes
from tuneyard.engine.executor import Executor, Watcher
from tuneyard.engine.faults import describe_death, memory_kills
from tuneyard.engine.job import Job
from tuneyard.engine.plan import Plan
from tuneyard.engine.preflight import check_gpus, make_job
from tuneyard.engine.ray_worker import Heartbeats, RayWorker, process_name
from tuneyard.engine.resources import Node, trials_that_fit
from tuneyard.engine.sharing import Room
from tuneyard.engine.worker import Heartbeat, Worker

_REFRESH = 0.5
_PATIENCE = 60
"""Seconds without word from any worker, after which the wait is explained."""
_PATIENCE_FOR_ROOM = 4

_TUNE_SETTINGS = {
    # The journal is the record. Ray's log files and snapshots would only repeat it, slowly.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
    # Buffered steps would run on past a rung before ASHA has judged it.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
_NO_LIMIT = 10**6
"""The bridge limits the trials, as nodes come and go. Given no number, Ray starts one at a time."""


class _Unwind(Exception):
    """Leaves Ray's loop through its clean-up, which it runs for an `Exception` only."""


@dataclass(eq=False)
class RayExecutor(Executor):
    signals: Signals
    warn: Callable[[str], None]
    during_export: Callable[[SearchState], None]
    """Runs in a thread once the last trial has ended, when cores fall idle."""
    _stack: ExitStack = field(default_factory=ExitStack, init=False)

    def prepare(self, plan: Plan, scratch: Path) -> Job:
        self.plan, spec, dry_run = plan, plan.spec, plan.command.dry_run
        self.cluster = Cluster(spec, scratch, self._stack, self.signals, self.warn)
        job = make_job(self.cluster, plan.folder, plan.space_file, dry_run)
        if job.gpus and spec.code.family and not dry_run:  # A dry run takes no GPU.
            job = check_gpus(self.cluster, job, plan.gpu_backends or [spec.backend])
        if asked := plan.placement(None):
            self.cluster.check_room(asked.required_resources)
        self.resources = self.cluster.resources
        return job

    def start(self) -> None:
        self.cluster.start()

    def run(self, controller: Controller, job: Job, watcher: Watcher) -> None:
        cluster, signals = self.cluster, self.signals
        if address := cluster.dashboard:
            self.plan.folder.announce(address)
            watcher.say(f"Ray dashboard: http://{address} (to log in, {cluster.login()})")
        elif cluster.local and job.spec.dashboard:
            watcher.warn("Ray's dashboard did not start. dashboard.log in Ray's logs says why.")
        quick = ray_compat.without_runtime_env() if cluster.local else nullcontext()
        room = Room(controller, cluster, job)
        with signals.held(), suppress(_Unwind), quick, closing(room):
            _tune(_Bridge(self, controller, job, watcher, room), job)
        signals.check()
        if controller.running or controller.has_work():
            raise Interrupted(signal.SIGINT)  # Ray's own handler took it, before the first tick.

    def linger(self, say: Callable[[str], None]) -> None:
        if address := self.cluster.dashboard:
            with suppress(KeyboardInterrupt):
                say(f"\nThe dashboard stays at http://{address} until Ctrl-C.")
                time.sleep(10**9)

    def close(self) -> None:
        self._stack.close()


class _Bridge(Searcher):
    """Joins Tune's loop to the controller. As Tune's searcher, it suggests tasks as configs."""

    def __init__(
        self, executor: RayExecutor, controller: Controller, job: Job, watcher: Watcher, room: Room
    ) -> None:
        super().__init__()
        self._controller, self._job, self._watcher, self._room = controller, job, watcher, room
        self.workers: ray_compat.Workers | None = None
        self._plan, self._cluster, self._signals = executor.plan, executor.cluster, executor.signals
        self._during_export = Thread(target=executor.during_export, args=[controller.state])
        self._shown_at = self._explained_at = 0.0
        self._heartbeats = Heartbeats(job.spec.id)
        self._keys: dict[str, Key] = {}
        """The trial that each of Ray's trials works on, by Ray's id."""
        self._nodes_at_issue: dict[Key, list[Node]] = {}
        self._error: Exception | None = None
        self._memory_kills = memory_kills()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its parts for a restore that never happens here."""
        return {}

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Ray would blame a trial for our error, or swallow it. `tick` raises it instead."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def suggest(self, trial_id: str) -> Any:
        if self._error or self._signals.received:
            return Searcher.FINISHED
        # One trial may wait for a card, and take over a worker. More would outlast the time budget.
        waiting = self._waiting_for_cards()
        if waiting > 1 or len(self._controller.running) - waiting >= self._room.limit:
            return None
        with self._guard():
            while task := self._controller.next_task(self._uses_gpu if waiting else None):
                if task.task == "export" and not self._job.spec.code.family:
                    # It only copies files, which is not worth a worker's start.
                    copied = Worker(self._job, task, lambda beat: None).step()
                    self._controller.receive(task.key, copied)
                    continue
                self._keys[trial_id] = task.key
                self._nodes_at_issue[task.key] = self._cluster.nodes
                name = f"trial_{task.key}" if task.task == "train" else "export"
                job = self._room.issued[task.key] = self._job_for(task).steered(
                    self._controller.spec
                )
                self._room.has_more = True
                given = {"job": job.model_dump_json(), "task": task.model_dump_json()}
                return given | {"name": name, "driver": process_name(os.getpid())}
        self._room.has_more = False
        return None if self._controller.running and not self._error else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the controller already."""

    def _job_for(self, task: TrialTask) -> Job:
        """The job, with the resources that the code asks for, or no GPU if no model needs one."""
        if asked := self._plan.placement(task.trial.config):
            self._cluster.check_room(asked.required_resources)
            given = {"bundles": asked.bundles, "strategy": asked.strategy}
            return self._job.model_copy(update=given | {"gpus": asked.bundles[0].get("GPU", 0)})
        on_gpu = any(self._uses_gpu(trial.config) for trial in (task.trial, *task.candidates))
        return self._job if on_gpu else self._job.model_copy(update={"gpus": 0})

    def _uses_gpu(self, config: Config) -> bool:
        return not (family := self._job.spec.code.family) or family.uses_gpu(config)

    def _waiting_for_cards(self) -> int:
        """Where only some trials use a GPU, more of those may be issued than the cards can hold."""
        if not (given := self._cluster.resources).some_on_cpu:
            return 0
        on_cards = replace(given, some_on_cpu=False)
        issued = sum(self._uses_gpu(one.trial.config) for one in self._controller.running.values())
        return max(0, issued - trials_that_fit(self._job.spec, on_cards, self._cluster.nodes))

    def receive(self, ray_id: str, result: dict[str, Any]) -> bool:
        outcome = TaskResult.model_validate_json(result["outcome"])
        if self._error or ray_id not in self._keys:
            return False
        with self._guard():
            if self._controller.receive(self._keys[ray_id], outcome):
                return True
        self._heartbeats.clear(self._keys.pop(ray_id))
        return False

    def lose(self, ray_id: str, ray_error: BaseException | None) -> None:
        # A signal to the whole process group ends the workers too, through no fault of theirs.
        if ray_id not in self._keys or self._error or self._signals.received:
            return
        key, timeout = self._keys.pop(ray_id), self._controller.spec.epoch_timeout
        last = self._heartbeats.read(key)
        self._heartbeats.clear(key)
        with self._guard():
            if last and last.retired:
                del self._controller.running[key]
            elif timeout and last and last.timed and _outran(last, timeout):
                epoch = math.ceil(last.epoch / self._controller.spec.evaluations)
                reason = f"Epoch {epoch} ran longer than --epoch_timeout {timeout:g} seconds."
                self._controller.lose(key, reason, retry=False)
            else:
                gone = not self._cluster.local and set(self._nodes_at_issue[key]) - {*live_nodes()}
                before, self._memory_kills = self._memory_kills, memory_kills()
                reason = describe_death(ray_error, self._memory_kills > before)
                self._controller.lose(key, reason, retry=True, with_node=bool(gone))

    def tick(self) -> None:
        """Called several times a second. It raises when Tune's loop is to end."""
        if self._error:
            raise self._error
        controller, signals = self._controller, self._signals
        signals.install()
        if controller.state.stopped:
            signals.received = signals.received or signal.SIGINT
        if signals.received and self._cluster.borrowed:
            raise _Unwind
        signals.check()
        if not (controller.running or controller.has_work()):
            raise _Unwind  # Left to end by itself, Ray would save a snapshot of every trial.
        exporting = any(task.task == "export" for task in controller.running.values())
        if exporting and not self._during_export.ident:
            self._during_export.start()
        if time.monotonic() - self._shown_at >= _REFRESH:
            self._shown_at = time.monotonic()
            self._refresh()
        if not controller.running:
            time.sleep(0.05)  # With nothing to wait for, Tune's loop would spin.

    def _refresh(self) -> None:
        """Answers requests, follows the cluster and the other searches, and shows the progress."""
        controller, cluster, watcher = self._controller, self._cluster, self._watcher
        controller.poll()
        cluster.recount(watcher.warn)
        if self.workers:
            placed = {self._keys[one] for one in self.workers.placed() & self._keys.keys()}
            self._room.update(placed, self.workers.held())
            for ray_id, key in [*self._keys.items()]:
                if key not in controller.running:
                    self.workers.drop(ray_id)
                    self._heartbeats.clear(self._keys.pop(ray_id))
            if math.isfinite(controller.share):
                self.workers.release_idle()
        state = controller.state
        for key in controller.running.keys() & state.waiting_trials:
            if deadline := controller.deadline_of(state.find(key)):
                self._heartbeats.post(key, Heartbeat(deadline=deadline))
        begun = (key for key in controller.running if key not in state.waiting_trials)
        watcher.show(state, working := {key: self._heartbeats.read(key) for key in begun})
        patience = _PATIENCE_FOR_ROOM if state.waiting else _PATIENCE
        stalled = not any(working.values()) and state.last_at < time.time() - patience
        if self._explained_at < state.last_at and stalled:
            self._explained_at = state.last_at
            watcher.warn(f"No trial is training. {cluster.explain_wait()}")


def _outran(last: Heartbeat, timeout: float) -> bool:
    """Whether the epoch ran too long. On a dead node, it may be Ray that was slow to notice."""
    overdue = time.time() - last.started_at + last.spent >= timeout
    return overdue and any(node.id == last.node for node in live_nodes())


class _Scheduler(FIFOScheduler):
    """Passes results and errors to the bridge. For a callback, Tune would import MLflow."""

    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if self._bridge.receive(trial.trial_id, result):
            return self.CONTINUE
        ray_compat.clean_up_soon(trial)  # A pruned script would go on running.
        return self.STOP

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Frees the task and its outcome, which Ray would hold until the search ends."""
        trial.config.update(job="", task="")
        trial.last_result.pop("outcome", None)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._bridge.lose(trial.trial_id, trial.get_pickled_error() or trial.get_error())

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune asks at each step of its loop. It starts pending trials even if none is chosen."""
        self._bridge.workers = self._bridge.workers or ray_compat.Workers(tune_controller)
        self._bridge.tick()


def _tune(bridge: _Bridge, job: Job) -> None:
    """Runs Tune until the controller has no work left."""
    worker = tune.with_resources(RayWorker, _placement)
    # Ray's dashboard lists actors by class name.
    name = job.spec.code.trainable.rpartition(":")[2] or job.spec.space
    worker.__name__ = worker.__qualname__ = name if name.isidentifier() else "Trainable"
    with environment(**_TUNE_SETTINGS), ray_compat.quiet():
        Tuner(
            worker,
            tune_config=tune.TuneConfig(
                search_alg=bridge,
                scheduler=_Scheduler(bridge),
                num_samples=-1,
                max_concurrent_trials=_NO_LIMIT,
                reuse_actors=job.spec.policy.reuses_workers,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: f"{trial.config['name']}_{trial.trial_id}",
            ),
            run_config=tune.RunConfig(
                name="tuneyard",
                storage_path=str(job.scratch / "ray"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
                progress_reporter=tune.CLIReporter(),  # Ray's own would clear a notebook's cell.
            ),
        ).fit()
    bridge.tick()


def _placement(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    job = Job.model_validate_json(config["job"])
    strategy = job.strategy or ("STRICT_SPREAD" if job.nodes > 1 else "PACK")
    return tune.PlacementGroupFactory(job.all_bundles, strategy)
