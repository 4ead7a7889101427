"""A snapshot of a search, and the figures that the terminal, the report and the app all read."""

import time
from dataclasses import dataclass
from functools import cached_property

from tuneyard.decisions.objective import Objective
from tuneyard.decisions.records import Committed, Ended, Exported, Issued, Record, Started, Waiting
from tuneyard.decisions.samplers import trial_limit
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.selection import begun_repeats
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import describe
from tuneyard.decisions.trial import Trial
from tuneyard.report.confirmation import Confirmation, read_confirmation
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import population, search_status, trial_status


def shown_status(state: SearchState, trial: Trial, running: bool) -> str:
    """A trial's state in a word. The journal counts one that PBT replaced as pruned."""
    return "replaced" if trial.replaced_by else trial_status(state, trial, running)


def has_metric(spec: SearchSpec) -> bool:
    """Whether the search names a metric. If not, trials rank by length, and none really wins."""
    return spec.metric != "epoch"


def workload(state: SearchState) -> tuple[list[Trial], int | None]:
    """The trials, or in a confirmation the repeats, that have begun; and how many are planned."""
    if state.confirming and state.shortlist:
        return begun_repeats(state, state.shortlist), len(state.shortlist.repeats)
    return population(state), trial_limit(state)


def failures(state: SearchState) -> list[Trial]:
    return [trial for trial in state.trials.values() if trial.ending == "failed"]


def first_failure(state: SearchState) -> Trial | None:
    """The first trial, or else repeat, that failed. Its log is the one to read."""
    trials = (*state.trials.values(), *state.repeats.values())
    return next((trial for trial in trials if trial.ending == "failed"), None)


def notices(state: SearchState) -> list[str]:
    """What the latest run warned of as it began."""
    return state.runs[-1].notices if state.runs else []


def steered(state: SearchState) -> list[str]:
    """A line for each request that took effect."""
    return [
        f"{time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(line.at))}: {describe(line, state.spec)}"
        for line in state.steering
    ]


def lineage(state: SearchState) -> list[tuple[Trial, range]]:
    """The trials that trained the winner's weights, each with the epochs that it added."""
    if (winner := state.winner) is None:
        return []
    line = state.ancestry(winner)
    ends = [*(child.inherited for child in line[1:]), winner.best_epoch]
    added = (range(trial.inherited + 1, end + 1) for trial, end in zip(line, ends, strict=True))
    return [(trial, epochs) for trial, epochs in zip(line, added, strict=True) if epochs]


@dataclass
class Timeline:
    """Timings that need the journal's order, which `SearchState` does not keep."""

    clock: dict[float, float]
    """The search's running seconds at each line's time."""
    occupied: float = 0
    """Seconds that trials held a worker, summed, plus the seconds in which no trial ran."""
    exporting: float = 0
    most_at_once: int = 0
    extended: bool = False
    """Whether trials were trained after the search had once finished."""


@dataclass(frozen=True)
class Review:
    """A search as its folder held it at one moment."""

    folder: SearchFolder
    stored: SearchSpec
    records: list[Record]
    running: bool = False
    on_sagemaker: bool = False

    @classmethod
    def read(cls, folder: SearchFolder) -> "Review":
        # The spec last: if the search is extended meanwhile, it still covers every trial.
        running, records = folder.is_running(), folder.journal_reader().read()
        return cls(folder, folder.read_spec(), records, running, folder.on_sagemaker())

    @property
    def spec(self) -> SearchSpec:
        """With all steering."""
        return self.state.spec

    @cached_property
    def state(self) -> SearchState:
        return SearchState(self.stored, self.records)

    @property
    def objective(self) -> Objective:
        return self.state.objective

    @property
    def status(self) -> str:
        return search_status(self.state, self.running)

    @cached_property
    def ranked(self) -> list[Trial]:
        return self.state.ranked()

    @cached_property
    def best_trial(self) -> Trial | None:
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
        finished, scheduler = False, scheduler_of(state)
        for record in self.records:
            before = state.seconds
            state.apply(record)
            timeline.clock[record.at] = state.seconds
            if not (since or isinstance(record, Exported)):
                timeline.occupied += state.seconds - before
            match record:
                case Started():
                    since.clear()
                case Issued(repeat=None):
                    since.setdefault(record.trial, state.seconds)
                    timeline.most_at_once = max(timeline.most_at_once, len(since))
                    timeline.extended |= finished
                case Committed(repeat=None):
                    timeline.occupied += state.seconds - since.pop(record.trial, state.seconds)
                    if not (record.ending or scheduler.is_paused(state.trials[record.trial])):
                        since[record.trial] = state.seconds
                case Waiting():
                    since = {key: at for key, at in since.items() if key not in record.trials}
                case Exported():
                    timeline.exporting += state.seconds - before
                case Ended(error=None):
                    finished = True
        return timeline
