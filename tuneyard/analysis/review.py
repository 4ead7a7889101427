"""A search at one moment, read once for everything that is said and drawn about it."""

from dataclasses import dataclass
from functools import cached_property

from tuneyard.analysis.confirmation import Confirmation, read_confirmation
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.leaderboard import search_status
from tuneyard.store.records import Committed, Ended, Exported, Issued, Record, Started
from tuneyard.store.state import SearchState, Trial


@dataclass
class Timeline:
    """What the order of the journal's lines tells, and its sum does not."""

    clock: dict[float, float]
    """The search's running seconds at each line's time."""
    held: float = 0
    """Seconds that the search's trials spent on workers, summed, and those with no trial out."""
    exporting: float = 0
    most_at_once: int = 0
    extended: bool = False
    """Whether trials were trained after the search had once finished."""


@dataclass(frozen=True)
class Review:
    folder: SearchFolder
    spec: SearchSpec
    records: list[Record]
    running: bool = False
    on_sagemaker: bool = False

    @classmethod
    def read(cls, folder: SearchFolder) -> "Review":
        # The spec last: if the search is extended meanwhile, it still covers every trial.
        running, records = folder.is_running(), folder.journal_reader().read()
        return cls(folder, folder.read_spec(), records, running, folder.on_sagemaker())

    @cached_property
    def state(self) -> SearchState:
        return SearchState(self.spec, self.records)

    @property
    def status(self) -> str:
        return search_status(self.state, self.running)

    @cached_property
    def ranked(self) -> list[Trial]:
        return self.state.ranked()

    @cached_property
    def champion(self) -> Trial | None:
        """The search's trial with the winning settings. `state.winner` may be a repeat of it."""
        winner = self.state.winner
        return self.state.trials[winner.number] if winner else None

    @cached_property
    def confirmation(self) -> Confirmation | None:
        return read_confirmation(self.state)

    @cached_property
    def timeline(self) -> Timeline:
        timeline, state = Timeline({}), SearchState(self.spec)
        since: dict[int, float] = {}
        finished = False
        for record in self.records:
            before = state.seconds
            state.apply(record)
            timeline.clock[record.at] = state.seconds
            if not (since or isinstance(record, Exported)):
                timeline.held += state.seconds - before
            match record:
                case Started():
                    since.clear()
                case Issued(repeat=None):
                    since.setdefault(record.trial, record.at)
                    timeline.most_at_once = max(timeline.most_at_once, len(since))
                    timeline.extended |= finished
                case Committed(repeat=None):
                    timeline.held += max(0, record.at - since.pop(record.trial, record.at))
                    if not record.ending:
                        since[record.trial] = record.at
                case Exported():
                    timeline.exporting += state.seconds - before
                case Ended(error=None):
                    finished = True
        return timeline
