"""What the journal adds up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tuneyard.spec import SearchSpec
from tuneyard.store.records import (
    Checkpoint,
    Committed,
    Ended,
    Ending,
    Exported,
    Issued,
    Record,
    Rewound,
    Row,
    Started,
)


@dataclass
class Trial:
    number: int
    config: dict[str, Any]
    seed: int
    started_at: float
    history: list[Row] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """When each epoch was committed."""
    seconds: float = 0
    best_epoch: int = 0
    best_score: float | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """The newest last: two while the trial runs, then one."""
    ending: Ending | None = None
    error: str | None = None
    run: int = 0
    """The run of the search that last issued it."""
    judged: int = 0
    """After a rewind, how far it had come. What was decided up to there stands."""
    verdict: Ending | None = None
    """After a rewind, how it had ended."""
    extended: bool = False
    """Whether it had finished once, before its limit was raised."""
    attempt: int = 0
    """How often it has started afresh after failing."""

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def can_win(self) -> bool:
        return self.best_score is not None and self.ending not in ("diverged", "failed")


class SearchState:
    """A pure function of the spec and the records applied so far."""

    def __init__(self, spec: SearchSpec, records: Iterable[Record] = ()) -> None:
        self.spec = spec
        self.trials: dict[int, Trial] = {}
        self.runs: list[Started] = []
        self.exported: Exported | None = None
        self.ended: Ended | None = None
        self.seconds = 0.0
        """Running time, summed over runs."""
        self.last_at = 0.0
        for record in records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        if not isinstance(record, Started):
            self.seconds += max(0.0, record.at - self.last_at)
        self.last_at = record.at
        match record:
            case Started():
                self.runs.append(record)
                self.ended = None
                for number in record.reopened:
                    self._reopen(self.trials[number], record.at)
            case Issued():
                new = Trial(record.trial, record.config, record.seed, record.at)
                self.trials.setdefault(record.trial, new).run = len(self.runs)
            case Committed():
                self._commit(self.trials[record.trial], record)
            case Rewound():
                self._rewind(self.trials[record.trial], record.epoch)
            case Exported():
                self.exported = record
            case Ended():
                self.ended = record

    def _reopen(self, trial: Trial, at: float) -> None:
        if trial.ending == "failed":
            # Its epochs came from code that has since been mended.
            fresh = Trial(trial.number, trial.config, trial.seed, at, attempt=trial.attempt + 1)
            self.trials[trial.number] = fresh
        else:
            trial.ending, trial.verdict, trial.extended = None, None, True

    def _commit(self, trial: Trial, record: Committed) -> None:
        trial.history += record.rows
        trial.times += [record.at] * len(record.rows)
        trial.seconds += record.seconds
        trial.ending, trial.error = record.ending, record.error
        self._note_best(trial, record.rows)
        if record.checkpoint:
            trial.checkpoints = [*trial.checkpoints[-1:], record.checkpoint]
        if record.ending:
            trial.checkpoints = trial.checkpoints[-1:] if trial.can_win else []

    def _rewind(self, trial: Trial, epoch: int) -> None:
        trial.judged = max(trial.judged, trial.epoch)
        trial.verdict, trial.ending = trial.ending or trial.verdict, None
        del trial.history[epoch:], trial.times[epoch:]
        trial.checkpoints = [saved for saved in trial.checkpoints if saved.epoch <= epoch]
        trial.best_epoch, trial.best_score = 0, None
        self._note_best(trial, trial.history)
        if self.exported and self.exported.trial == trial.number:
            self.exported = None

    def _note_best(self, trial: Trial, rows: list[Row]) -> None:
        cost = self.spec.cost
        for row in rows:
            score = row.get(self.spec.metric)
            if score is not None and (
                trial.best_score is None or cost(score) < cost(trial.best_score)
            ):
                trial.best_epoch, trial.best_score = int(row["epoch"] or 0), score

    def ranked(self, trials: Iterable[Trial] | None = None) -> list[Trial]:
        """Those that can win, best first, each by its best epoch. A tie goes to the earlier."""
        among = self.trials.values() if trials is None else trials
        return sorted(
            (trial for trial in among if trial.can_win),
            key=lambda trial: (self.spec.cost(trial.best_score or 0), trial.number),
        )

    @property
    def winner(self) -> Trial | None:
        return next(iter(self.ranked()), None)

    @property
    def export(self) -> Exported | None:
        """The record of `best/`, unless a better trial or epoch has come since."""
        winner, exported = self.winner, self.exported
        current = (
            winner
            and exported
            and ((exported.trial, exported.epoch) == (winner.number, winner.best_epoch))
        )
        return exported if current else None

    def kept(self, trials: Iterable[Trial] | None = None) -> list[Trial]:
        """Those whose checkpoints stay on disk: the unfinished and the `keep` best of the rest."""
        among = list(self.trials.values() if trials is None else trials)
        best = self.ranked(trial for trial in among if trial.ending)[: self.spec.keep]
        return [trial for trial in among if not trial.ending] + best
