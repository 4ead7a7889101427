"""A search folder as the holder of its lock writes to it."""

import math
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from tuneyard.core.manifest import FORMAT, MANIFEST
from tuneyard.core.s3 import S3Path
from tuneyard.decisions.records import Committed, Record, Steered
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import answer
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.listing import Entry, entry_of
from tuneyard.store.logs import append_text

_PAUSE = 2
"""Seconds between two summaries, and on S3 between two looks for requests."""


class FolderStore:
    """The controller's `Store`, for one run. The caller holds the folder's lock."""

    def __init__(self, folder: SearchFolder) -> None:
        folder.ledger.begin()
        folder.trials.begin()
        self._folder, self._journal = folder, folder.journal_writer()
        self.has, self.remove = folder.checkpoints.has, folder.checkpoints.remove
        self.keep_only = folder.checkpoints.sweep
        self._asked_at = -math.inf
        self._state: SearchState | None = None
        self._summarised_at, self._has_news = -math.inf, True

    def append(self, record: Record) -> None:
        self._journal.append(record)
        self._has_news = True
        if isinstance(record, Committed) and record.error:
            append_text(self._folder.log(record.key), record.error)

    def has_export(self) -> bool:
        return (self._folder.best / MANIFEST).exists()

    def requests(self) -> Iterable[Steered]:
        if isinstance(self._folder.path, S3Path) and time.monotonic() - self._asked_at < _PAUSE:
            return ()
        self._asked_at = time.monotonic()
        return self._folder.requests.take()

    def summarise(self, state: SearchState) -> None:
        self._state = state
        if self._has_news and time.monotonic() - self._summarised_at >= _PAUSE:
            self._summarised_at, self._has_news = time.monotonic(), False
            entry = entry_of(self._folder, state, running=True)
            self._write(
                entry.model_copy(update={"state": "waiting" if state.waiting else "running"})
            )

    def _write(self, entry: Entry) -> None:
        with suppress(OSError):  # A listing can do without it.
            self._folder.check_lock()
            storage.write_file(self._folder.summary, entry.model_dump_json(exclude={"folder"}))

    def close(self) -> None:
        self._journal.close()
        if self._state:
            self._write(entry_of(self._folder, self._state, running=False))


def answer_requests(folder: SearchFolder) -> None:
    """Answers for a search that is not running, so that no old request stops its next run.

    The caller holds the lock. While a supervisor restarts the driver, the search is running.
    """
    if not folder.requests.files() or folder.supervision.is_held():
        return
    with closing(FolderStore(folder)) as store:
        if (spec := folder.read_spec()).format < FORMAT:
            folder.write_spec(spec.changed(format=FORMAT))
        state = folder.read_state()
        for request in store.requests():
            if request.request not in state.requests:
                store.append(line := answer(state, request, running=False))
                state.apply(line)
        store.summarise(state)
