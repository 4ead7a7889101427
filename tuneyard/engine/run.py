"""One run of a search, from a folder that holds its spec to a folder that holds its winner."""

import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from threading import Thread
from typing import Protocol

from tuneyard.engine.bulletin import Board, Bulletin
from tuneyard.engine.cluster import Cluster
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.ledger import Ledger
from tuneyard.engine.messages import Job
from tuneyard.engine.signals import Interrupted, Signals
from tuneyard.engine.tuner import run_tuner
from tuneyard.errors import SearchFailed
from tuneyard.store.records import Key
from tuneyard.store.state import SearchState

_REFRESH = 0.5
_PATIENCE = 60
"""Seconds without word from any worker, after which the wait is explained."""


class Watcher(Protocol):
    def say(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...
    def show(self, state: SearchState, working: Mapping[Key, Bulletin | None]) -> None: ...


class _Unwind(Exception):
    """Leaves Ray's loop through its clean-up, which it runs for an `Exception` only."""


def run_search(
    ledger: Ledger,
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
    ledger: Ledger, job: Job, cluster: Cluster, watcher: Watcher, signals: Signals, spare: Thread
) -> None:
    board = Board(job.spec.id)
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


def _announce_dashboard(ledger: Ledger, cluster: Cluster, watcher: Watcher) -> str | None:
    if address := cluster.dashboard():
        ledger.folder.announce(address)
        watcher.say(f"Ray dashboard: http://{address} (to log in, {cluster.login()})")
    elif address == "" and cluster.local and ledger.spec.dashboard:
        watcher.warn("Ray's dashboard did not start. dashboard.log in Ray's logs folder says why.")
    return address
