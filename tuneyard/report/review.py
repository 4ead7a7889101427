"""A snapshot of a search for the report and the app: its state, timeline and confirmation."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tuneyard.core.family import LEVEL
from tuneyard.decisions import selection
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.records import (
    Committed,
    Ended,
    Exported,
    Finalist,
    Gain,
    Issued,
    Record,
    Shortlist,
    Started,
)
from tuneyard.decisions.samplers import planned_trials
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report.terminal import counted, number
from tuneyard.spec.search_spec import NO_LIMIT, SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status, trial_status


def shown_status(state: SearchState, trial: Trial, running: bool) -> str:
    """The journal counts a trial that PBT replaced as pruned."""
    return "replaced" if trial.replaced_by else trial_status(state, trial, running)


def population(state: SearchState) -> list[Trial]:
    """The trials that count towards `trials`. Under PBT, a copy takes another's place."""
    return [trial for trial in state.trials.values() if not trial.replaced_by]


def trial_limit(spec: SearchSpec) -> int | None:
    """How many trials are planned. None for a `Tuner` that goes on until it is stopped."""
    return planned if (planned := planned_trials(spec)) < NO_LIMIT else None


def has_metric(spec: SearchSpec) -> bool:
    """A `Tuner` may name none. Its trials are then ranked by their length, and none really wins."""
    return spec.metric != "epoch"


def lineage(state: SearchState) -> list[tuple[Trial, range]]:
    """The trials that trained the winner's weights, each with the epochs that it added."""
    if (winner := state.winner) is None:
        return []
    line = state.ancestry(winner)
    ends = [*(child.inherited for child in line[1:]), winner.best_epoch]
    return [
        (trial, range(trial.inherited + 1, end + 1))
        for trial, end in zip(line, ends, strict=True)
        if end > trial.inherited
    ]


@dataclass(frozen=True)
class Confirmation:
    """A search's latest confirmation. `SearchState.winner` says what `best/` holds."""

    metric: str
    top: int
    seeds: int
    finalists: list[Finalist]
    """Best first. Until it is complete they have no intervals, and none is tied."""
    gain: Gain | None
    """None without a default point, or if that leads or gave no score."""
    complete: bool
    first: int
    """The trial that topped the leaderboard when it began."""
    outdated: str | None
    """A sentence on why it must be run again, if the search has been extended since."""
    losses: str = "diverged or failed"
    """The ways in which a repeat may have been lost."""
    counts_rows: bool = False
    """Whether its intervals count the luck of the validation rows, beside that of the seeds."""

    @property
    def done(self) -> int:
        """How many of the `planned` repeats have ended."""
        return sum(len(finalist.scores) + finalist.lost for finalist in self.finalists)

    @property
    def planned(self) -> int:
        return self.seeds * len(self.finalists)

    @property
    def leader(self) -> Finalist | None:
        """None until it is complete, and if no repeat gave a score."""
        return self.finalists[0] if self.complete and self.finalists[0].scores else None

    @property
    def tied(self) -> list[Finalist]:
        """The rivals that cannot be told from the leader."""
        return [finalist for finalist in self.finalists if finalist.tied]

    @property
    def default(self) -> Finalist | None:
        return next((finalist for finalist in self.finalists if finalist.is_default), None)

    def verdict(self) -> list[str]:
        """Plain sentences. The first is the verdict, and the others qualify it."""
        if not self.complete:
            said = [f"The confirmation has run {self.done} of its {self.planned} repeats."]
        elif (leader := self.leader) is None:
            said = [f"Every repeat {self.losses}, so the winner's score was luck."]
        else:
            said = [self._standing(leader), *self._gain(leader), *self._remarks(leader)]
        return [*said, self.outdated] if self.outdated else said

    def _standing(self, leader: Finalist) -> str:
        seeds = counted(len(leader.scores), "fresh seed")
        score = f"a mean {self.metric} of {number(leader.mean)} over {seeds}"
        level = f"at the {LEVEL:.0%} level"
        if tied := [rival.trial for rival in self.tied]:
            rivalry = f"is tied with {trials_named(tied)} {level}"
            return f"Trial {leader.trial} leads with {score}, but {rivalry}."
        if behind := [rival.trial for rival in self.finalists[1:] if rival.lost == leader.lost]:
            rivalry = f"is really ahead of {trials_named(behind)} {level}"
            return f"Trial {leader.trial} {rivalry}, with {score}."
        return f"Trial {leader.trial} has {score}, and no rival to compare it with."

    def _gain(self, leader: Finalist) -> list[str]:
        if leader.is_default:
            return ["Tuning gained nothing: the leader is the default point."]
        if self.default is None:
            return ["The search has no result for a default point, so the gain is unknown."]
        if self.gain is None:
            return []  # The remark on its lost repeats says why.
        if self.gain.mean < 0:
            ahead = number(-self.gain.mean)
            return [f"Where it gave a score, the default point was ahead of the leader by {ahead}."]
        gain = f"{number(self.gain.mean)} in {self.metric} over the default point"
        if self.gain.interval is None:
            return [f"Tuning gained {gain}, on too few scores for an interval."]
        low, high = self.gain.interval
        doubt = "" if low > 0 else ", which may be no gain at all"
        within = f"{LEVEL:.0%} interval {number(low)} to {number(high)}"
        return [f"Tuning gained {gain} ({within}){doubt}."]

    def _remarks(self, leader: Finalist) -> list[str]:
        said = []
        if leader.trial != self.first and not self.outdated:
            said.append(
                f"Trial {self.first} topped the leaderboard on one seed; trial {leader.trial} "
                "takes its place as the winner."
            )
        for finalist in (finalist for finalist in self.finalists if finalist.lost):
            fate = ", which ranks it behind the leader" if finalist.lost > leader.lost else ""
            said.append(
                f"{finalist.lost} of trial {finalist.trial}'s {self.seeds} repeats "
                f"{self.losses}{fate}."
            )
        if all(len(set(finalist.scores)) == 1 and not finalist.lost for finalist in self.finalists):
            said.append(
                "No score changed with the seed, so the intervals are the luck of the rows alone."
                if self.counts_rows
                else "No score changed with the seed. Training may ignore it, or the validation "
                "rows may be too few to show a change."
            )
        return said


def read_confirmation(state: SearchState) -> Confirmation | None:
    """None if the search was never confirmed."""
    if (listed := state.shortlist) is None:
        return None
    return Confirmation(
        metric=state.spec.metric,
        top=listed.top,
        seeds=listed.seeds,
        finalists=selection.finalists(state),
        gain=state.concluded.gain if state.concluded else None,
        complete=state.concluded is not None,
        first=listed.trials[0],
        counts_rows=bool(selection.row_luck(state, listed)),
        outdated=_outdated(state, listed),
        losses="diverged, failed or broke a limit"
        if state.spec.constraint
        else Confirmation.losses,
    )


def _outdated(state: SearchState, listed: Shortlist) -> str | None:
    now = selection.shortlist(state, listed.top, listed.seeds).trials
    new = [number for number in now if number not in listed.trials]
    if any(map(state.cut_short, selection.begun_repeats(state, listed))):
        change = f"--stop has since been raised to {state.spec.stop}"
    elif new:
        numbers = trials_named(new)
        change = f"The search has since been extended, and its finalists now include {numbers}"
    else:
        return None
    if (winner := state.winner) is None:
        return f"{change}."
    stays = state.confirmed and winner.number == state.confirmed.trial
    fate = "stays the winner" if stays else "tops the leaderboard, and is the winner"
    return f"{change}. Trial {winner.number} {fate} until you confirm again."


def trials_named(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"trials {', '.join(others)} and {last}" if others else f"trial {last}"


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
                    since.setdefault(record.trial, record.at)
                    timeline.most_at_once = max(timeline.most_at_once, len(since))
                    timeline.extended |= finished
                case Committed(repeat=None):
                    timeline.occupied += max(0, record.at - since.pop(record.trial, record.at))
                    if not (record.ending or scheduler.is_paused(state.trials[record.trial])):
                        since[record.trial] = record.at
                case Exported():
                    timeline.exporting += state.seconds - before
                case Ended(error=None):
                    finished = True
        return timeline
