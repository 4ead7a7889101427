"""A search folder as the holder of its lock writes to it."""

import time
from contextlib import suppress

from tuneyard.core.manifest import MANIFEST
from tuneyard.decisions.records import Committed, Record
from tuneyard.decisions.state import SearchState
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.listing import Entry, entry_of
from tuneyard.store.logs import append_text

_SUMMARY_SECONDS = 2


class FolderStore:
    """The controller's `Store`, for one run. The caller holds the folder's lock."""

    def __init__(self, folder: SearchFolder) -> None:
        folder.ledger.begin()
        folder.trials.begin()
        self._folder, self._journal = folder, folder.journal_writer()
        self.has, self.remove = folder.checkpoints.has, folder.checkpoints.remove
        self.keep_only, self.requests = folder.checkpoints.sweep, folder.requests.take
        self._state: SearchState | None = None
        self._summarised_at, self._has_news = 0.0, True

    def append(self, record: Record) -> None:
        self._journal.append(record)
        self._has_news = True
        if isinstance(record, Committed) and record.error:
            append_text(self._folder.log(record.key), record.error)

    def has_export(self) -> bool:
        return (self._folder.best / MANIFEST).exists()

    def summarise(self, state: SearchState) -> None:
        self._state = state
        if self._has_news and time.monotonic() - self._summarised_at >= _SUMMARY_SECONDS:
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
