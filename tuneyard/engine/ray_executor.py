"""One run of a search, from a folder that holds its spec to a folder that holds its winner."""

import logging
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from threading import Thread
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tuneyard.core.process import Interrupted, Signals, environment
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import Cluster, live_nodes
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.job import Heartbeat, Heartbeats, Job, Report
from tuneyard.engine.resources import Node
from tuneyard.engine.worker import Worker
from tuneyard.errors import SearchFailed
from tuneyard.search.controller import Controller
from tuneyard.search.records import Key
from tuneyard.search.state import SearchState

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

_KEPT_DYING = (
    "Its worker kept dying. The usual causes are too little memory and, for a trial on several "
    "devices, a failed connection between them. The worker's log in Ray's logs folder may say."
)


class _Bridge:
    """What Ray's searcher, scheduler and callback share."""

    def __init__(
        self, ledger: Controller, job: Job, cluster: Cluster, tick: Callable[[], None]
    ) -> None:
        self._ledger, self._cluster, self._tick = ledger, cluster, tick
        self._job = job.model_dump_json()
        self._board = Heartbeats(job.spec.id)
        self._keys: dict[str, Key] = {}
        self._nodes_at_issue: dict[Key, list[Node]] = {}
        self._error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The Tuner pickles its parts for a restore that never happens here."""
        return {}

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Ray would blame a trial for our error, or swallow it. `tick` raises it instead."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def suggest(self, ray_id: str) -> Any:
        if self._error:
            return Searcher.FINISHED
        if len(self._ledger.out) >= self._cluster.concurrency:
            return None
        with self._guard():
            if ticket := self._ledger.next_ticket():
                self._keys[ray_id] = ticket.key
                self._nodes_at_issue[ticket.key] = self._cluster.nodes
                name = f"trial_{ticket.key}" if ticket.task == "train" else "export"
                return {"name": name, "job": self._job, "ticket": ticket.model_dump_json()}
        return None if self._ledger.out and not self._error else Searcher.FINISHED

    def receive(self, ray_id: str, result: dict[str, Any]) -> bool:
        report = Report.model_validate_json(result["report"])
        if self._error:
            return False
        with self._guard():
            if self._ledger.receive(self._keys[ray_id], report):
                return True
        self._board.clear(self._keys.pop(ray_id))
        return False

    def lose(self, ray_id: str, ray_error: str) -> None:
        if ray_id not in self._keys or self._error:
            return
        key, timeout = self._keys.pop(ray_id), self._ledger.spec.epoch_timeout
        last = self._board.read(key)
        self._board.clear(key)
        with self._guard():
            if last and last.retired:
                del self._ledger.out[key]
            elif timeout and last and _outran(last, timeout):
                reason = f"Epoch {last.epoch} ran longer than --epoch_timeout {timeout:g} seconds."
                self._ledger.lose(key, reason, retry=False)
            else:
                if not self._cluster.local and set(self._nodes_at_issue[key]) - set(live_nodes()):
                    self._ledger.forgive(key)
                self._ledger.lose(key, f"{_KEPT_DYING}\n{ray_error}", retry=True)

    def tick(self) -> None:
        if self._error:
            raise self._error
        self._tick()


def _outran(last: Heartbeat, timeout: float) -> bool:
    """Ray may take longer than the timeout to notice a dead node. That is not the epoch's fault."""
    overdue = time.time() - last.started_at >= timeout
    return overdue and any(node.id == last.node for node in live_nodes())


class _Searcher(Searcher):
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def suggest(self, trial_id: str) -> Any:
        return self._bridge.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the ledger already."""


class _Scheduler(FIFOScheduler):
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self._bridge.receive(trial.trial_id, result) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._bridge.lose(trial.trial_id, str(trial.get_pickled_error() or trial.get_error() or ""))

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Ray starts pending trials anyway. The inherited choice scans every trial, every step."""


class _Ticker(tune.Callback):
    def __init__(self, bridge: _Bridge) -> None:
        self._bridge = bridge

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._bridge.tick()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        # Ray keeps each trial's last result, and a copy of its config, until the search ends.
        result.pop("report", None)
        result.pop("config", None)


def run_tuner(ledger: Controller, job: Job, cluster: Cluster, tick: Callable[[], None]) -> None:
    """Returns when the ledger has no work left. `tick` is called several times a second."""
    bridge = _Bridge(ledger, job, cluster, tick)
    worker = tune.with_resources(Worker, _placement(job))
    # Ray's dashboard lists actors by class name.
    name = job.spec.code.trainable.rpartition(":")[2]
    worker.__name__ = worker.__qualname__ = name if name.isidentifier() else "Trainable"
    with environment(**_TUNE_SETTINGS), _quiet(), ray_compat.without_usage_tags():
        tune.Tuner(
            worker,
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(bridge),
                scheduler=_Scheduler(bridge),
                num_samples=-1,
                max_concurrent_trials=_NO_LIMIT,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: f"{trial.config['name']}_{trial.trial_id}",
            ),
            run_config=tune.RunConfig(
                name="tuneyard",
                storage_path=str(job.scratch / "ray"),
                callbacks=[_Ticker(bridge)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
    bridge.tick()


def _placement(job: Job) -> tune.PlacementGroupFactory:
    """One bundle on each node. The worker takes the first, and its Trainable fills the others."""
    bundles = [{"CPU": job.spec.cpu, "GPU": job.gpus} for _ in range(job.nodes)]
    return tune.PlacementGroupFactory(bundles, "STRICT_SPREAD" if job.nodes > 1 else "PACK")


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray logs each lost worker at length. The ledger says what matters about it."""
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.air")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


_REFRESH = 0.5
_PATIENCE = 60
"""Seconds without word from any worker, after which the wait is explained."""


class Watcher(Protocol):
    def say(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...
    def show(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> None: ...


class _Unwind(Exception):
    """Leaves Ray's loop through its clean-up, which it runs for an `Exception` only."""


def run_search(
    ledger: Controller,
    cluster: Cluster,
    job: Job,
    watcher: Watcher,
    signals: Signals,
    during_export: Callable[[], None],
) -> SearchState:
    """Does the work that the ledger hands out. The caller holds the folder's lock.

    `during_export` runs in a thread once the last trial has ended, when cores fall idle.
    """
    with closing(ledger):
        try:
            ledger.begin(cluster.allotment.notices)
            if ledger.has_work():
                cluster.start(signals)
                _work(ledger, job, cluster, watcher, signals, Thread(target=during_export))
            ledger.finish()
        except (SearchFailed, OSError) as error:
            message = str(error) if isinstance(error, SearchFailed) else storage_failure(error)
            # On a full disk even this line may not fit. The search then reads as interrupted.
            with suppress(OSError):
                ledger.fail(message)
            raise SearchFailed(message) from None
        return ledger.state


def _work(
    ledger: Controller,
    job: Job,
    cluster: Cluster,
    watcher: Watcher,
    signals: Signals,
    spare: Thread,
) -> None:
    board = Heartbeats(job.spec.id)
    shown_at, explained = 0.0, 0.0
    dashboard: str | None = None

    def tick() -> None:
        nonlocal shown_at, explained, dashboard
        signals.install()
        if signals.received and cluster.borrowed:
            raise _Unwind
        signals.check()
        if not spare.ident and any(ticket.task == "export" for ticket in ledger.out.values()):
            spare.start()
        if time.monotonic() - shown_at >= _REFRESH:
            shown_at = time.monotonic()
            if dashboard is None:
                dashboard = _announce_dashboard(ledger, cluster, watcher)
            working = {key: board.read(key) for key in ledger.out}
            watcher.show(ledger.state, working)
            cluster.recount(watcher.warn)
            since = ledger.state.last_at
            stalled = not any(working.values()) and since < time.time() - _PATIENCE
            if explained < since and (stalled or not cluster.has_room()):
                explained = since
                watcher.warn(f"No trial is training. {cluster.explain_wait()}")

    with signals.held(), suppress(_Unwind):
        run_tuner(ledger, job, cluster, tick)
    signals.check()
    if ledger.out or ledger.has_work():
        raise Interrupted(signal.SIGINT)  # Ray's own handler took it, before the first tick.


def _announce_dashboard(ledger: Controller, cluster: Cluster, watcher: Watcher) -> str | None:
    if address := cluster.dashboard():
        ledger.folder.announce(address)
        watcher.say(f"Ray dashboard: http://{address} (to log in, {cluster.login()})")
    elif address == "" and cluster.local and ledger.spec.dashboard:
        watcher.warn("Ray's dashboard did not start. dashboard.log in Ray's logs folder says why.")
    return address
