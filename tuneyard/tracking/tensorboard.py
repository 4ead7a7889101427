"""Writes TensorBoard's event files from the journal, one for each trial."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tuneyard.core.domains import show
from tuneyard.core.process import command, importing
from tuneyard.decisions.records import Key, Rewound
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder

with importing(without=["torch"]):  # It would spend seconds on torch, for one annotation.
    from tensorboardX import summary
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

_PAUSE = 3.0
EVENT_FILE = "events.out.tfevents.0.tuneyard"


class EventFiles:
    """A run begins by writing each file anew, so no epoch is in it twice."""

    def __init__(self, folder: SearchFolder) -> None:
        self._folder, self._journal = folder, folder.journal_reader()
        self._state = SearchState(folder.read_spec())
        self._written: dict[Key, tuple[int, int]] = {}
        """By trial: its attempt, and how many of its epochs are in the file."""

    def update(self) -> None:
        state = self._state
        for record in self._journal.read():
            state.apply(record)
            if isinstance(record, Rewound):
                self._written.pop(record.key, None)
        for trial in [*state.trials.values(), *state.repeats.values()]:
            attempt, epochs = self._written.pop(trial.key, (-1, 0))
            if (attempt, epochs) != (trial.attempt, trial.epoch):
                self._write(trial, epochs if attempt == trial.attempt else None)
            self._written[trial.key] = trial.attempt, trial.epoch

    def _write(self, trial: Trial, after: int | None) -> None:
        """On a disk it appends, since TensorBoard goes on reading the file that it has open."""
        file = self._folder.tensorboard / trial.name.replace(" ", "_") / EVENT_FILE
        storage.make_folder(file.parent)
        after = after if isinstance(file, Path) else None
        with storage.staging(file) as staged:
            write_events(staged, trial, after, evaluations=self._state.spec.evaluations)
            if isinstance(file, Path) and after is not None:
                with file.open("ab") as events:
                    events.write(staged.read_bytes())
            else:
                file.write_bytes(staged.read_bytes())


def write_events(
    file: Path, trial: Trial, after: int | None = None, prefix: str = "", evaluations: int = 1
) -> None:
    """The epochs after `after`; or with None, a whole file. `prefix` begins each metric's tag.

    Steps count evaluations. If an epoch has several, the true epoch is one more metric.
    """
    events = []
    if after is None:
        events.append(Event(wall_time=trial.started_at, file_version="brain.Event:2"))
        settings = {
            name: value if isinstance(value, str | int | float) else show(value)
            for name, value in trial.config.items()
        }
        # Without the other two summaries, TensorBoard takes its columns from all of the trials.
        events.append(Event(wall_time=trial.started_at, summary=summary.hparams(settings, {})[1]))
    for at in range(after or 0, trial.epoch):
        event = Event(wall_time=trial.times[at], step=at + 1)
        for name, value in trial.history[at].items():
            if name != "epoch" and value is not None:
                event.summary.value.add(tag=prefix + name, simple_value=value)
        if evaluations > 1:
            event.summary.value.add(tag="epoch", simple_value=(at + 1) / evaluations)
        events.append(event)
    with closing(RecordWriter(str(file))) as writer:
        for event in events:
            writer.write(event.SerializeToString())


@contextmanager
def following(folder: SearchFolder, warn: Callable[[str], None]) -> Iterator[None]:
    """Keeps the files up to date while the caller holds the folder. No fault ends the search."""
    files, done = EventFiles(folder), threading.Event()

    def follow() -> None:
        while not done.wait(_PAUSE):
            with suppress(Exception):
                files.update()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        try:
            files.update()
        except Exception as error:
            again = command("--resume", folder)
            warn(f"TensorBoard's files could not be written ({error}). To try again: {again}")
