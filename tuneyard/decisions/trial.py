"""One trial: its epochs, the score that they give it, and the rule by which it ends.

Under `--eval_every`, an epoch here is one evaluation. `SearchSpec.true_epoch` converts for users.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tuneyard.core.domains import agrees, flatten
from tuneyard.decisions.objective import UNSCORED, Objective, Standing
from tuneyard.decisions.records import Checkpoint, Committed, Ending, Key, Names, Report, Row, key
from tuneyard.spec.policy import Retention
from tuneyard.spec.search_spec import SearchSpec


@dataclass(eq=False)
class Trial:
    number: int
    config: dict[str, Any]
    seed: int
    started_at: float
    repeat: int | None = None
    """Set, from 1, if this is a confirmation's repeat of trial `number` on a fresh seed."""
    names: Names | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    """What the space's function noted of it, with Optuna's `set_user_attr`."""
    history: list[Row] = field(default_factory=list)
    reports: dict[int, Report] = field(default_factory=dict)
    """By epoch, what its row cannot hold."""
    returned: Row | None = None
    """The numbers that the code returned. Empty if it ended by itself without any."""
    times: list[float] = field(default_factory=list)
    """When each epoch was committed."""
    seconds: float = 0
    best_epoch: int = 0
    """The evaluation that it is ranked by: its best, or under `--rank last` its latest."""
    best_score: float | None = None
    excess: float = 0
    """How far that epoch is outside the limits. An epoch within them beats any other."""
    peak: tuple[Standing, int] = (UNSCORED, 0)
    """Its best standing, and the epoch that first had it."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Those that it can go on from, the newest last: two while the trial runs, then one."""
    retained: list[Checkpoint] = field(default_factory=list)
    """Those that the policy keeps for the user, the most valued last."""
    retained_epochs: list[int] = field(default_factory=list)
    """The epoch of each one that has ever been among those."""
    abandoned: list[Checkpoint] = field(default_factory=list)
    """Those of the failed tries before it started afresh. They stay on disk."""
    ending: Ending | None = None
    error: str | None = None
    failures: int = 0
    """How often it has failed since a resume last took it up. `max_failures` bounds this."""
    raised_after: list[int] = field(default_factory=list)
    """For each exception that the journal holds, the epoch of the last checkpoint before it.

    Each changes the trial's seed, or a failure by chance would come again in every retry.
    """
    disqualified: bool = False
    """Whether the way in which it ended keeps it from winning."""
    run: int = 0
    """The run of the search that last issued it."""
    rewound_from: int = 0
    """The epoch that it had reached before a rewind. Up to there, it is not pruned again."""
    earlier_ending: Ending | None = None
    """How it had ended before a rewind. It ends the same way when it gets there again."""
    extended: bool = False
    """Whether it had finished once, before its limit was raised."""
    attempt: int = 0
    """How often a resume has taken it up again after it failed."""
    restarts: int = 0
    """How many of those times it started afresh."""
    parent: int | None = None
    """Under PBT, the trial whose checkpoint it went on from."""
    inherited: int = 0
    """How many epochs of its history are its parent's. They do not count for its best score."""
    replaced_by: int | None = None
    added: bool = False
    """Whether a user gave its settings, with `steer --add`."""
    stopped: bool = False
    """Whether a user stopped it. It then ends as a pruned trial does."""
    exchanged: float = 0
    """Under asynchronous PBT, the time on the scheduler's clock at which it was last compared."""

    @property
    def key(self) -> Key:
        return key(self.number, self.repeat)

    @property
    def name(self) -> str:
        return f"trial {self.number}" + (f" repeat {self.repeat}" if self.repeat else "")

    @property
    def named(self) -> Names:
        usual = f"trial_{self.key}"
        return self.names or Names(id=usual, name=usual, folder=f"trials/{usual}")

    @property
    def suffix(self) -> str:
        """Ends the names of its folder and its checkpoints, so that a restart overwrites none."""
        return f"-{self.restarts + 1}" if self.restarts else ""

    @property
    def folder(self) -> str:
        return self.named.folder + self.suffix

    @property
    def epoch(self) -> int:
        """How many evaluations it has had."""
        return len(self.history)

    @property
    def best_metrics(self) -> dict[str, float | None]:
        row = self.history[self.best_epoch - 1] if self.best_epoch else {}
        final = self.returned if self.ending and self.returned else {}
        return {name: value for name, value in (row | final).items() if name != "epoch"}

    @property
    def can_win(self) -> bool:
        return self.best_score is not None and not self.disqualified

    def result(self, epoch: int) -> dict[str, Any]:
        """All that is known of an epoch, by flat names."""
        return self.history[epoch - 1] | flatten(self.reports.get(epoch, {}))

    def best_saved_epoch(self, saved: Checkpoint) -> int:
        """The epoch whose weights are in the `best` part of one of its checkpoints."""
        return saved.best[0] if saved.best else self.best_epoch

    def for_worker(self) -> "Trial":
        """A copy to send, without the earlier reports and other things that no worker reads."""
        latest = {at: self.reports[at] for at in [self.epoch] if at in self.reports}
        return replace(self, history=[*self.history], reports=latest, times=[], retained=[])

    def after(self, objective: Objective, commit: Committed) -> "Trial":
        """A copy that has trained those epochs too."""
        later = replace(self, history=[*self.history], reports=dict(self.reports))
        later.add(objective, commit)
        return later

    def add(self, objective: Objective, commit: Committed) -> None:
        self.history += commit.rows
        self.reports |= commit.reports or {}
        self.seconds += commit.seconds
        self.returned = self.returned if commit.returned is None else commit.returned
        self._score(objective, commit.rows)

    def rescore(self, objective: Objective) -> None:
        self.best_epoch, self.best_score, self.peak = 0, None, (UNSCORED, 0)
        self._score(objective, self.history[self.inherited :])
        if self.ending:
            self.count_returned(objective)

    def _score(self, objective: Objective, rows: Iterable[Row]) -> None:
        for row in rows:
            epoch = int(row["epoch"] or 0)
            self.peak = min(self.peak, (objective.standing(row), epoch))
            held = self.history[self.best_epoch - 1] if self.best_epoch else {}
            if objective.displaces(row, held):
                self._rank_by(objective, epoch, row)

    def count_returned(self, objective: Objective) -> None:
        """A returned score is the trial's. Unless it repeats the best epoch's, it is the last's."""
        if self.epoch > self.inherited and self.returned and objective.metric in self.returned:
            repeated = agrees(objective.score(self.returned), self.best_score)
            epoch = self.best_epoch if repeated else self.epoch
            self._rank_by(objective, epoch, self.history[epoch - 1] | self.returned)

    def returns_another_measure(self, objective: Objective) -> bool:
        """Whether it has returned a score that is neither its best epoch's nor its last's."""
        score = objective.score(self.returned or {})
        if score is None or not self.best_epoch:
            return False
        rows = self.history[self.peak[1] - 1], self.history[-1]
        return not any(agrees(score, objective.score(row)) for row in rows)

    def _rank_by(self, objective: Objective, epoch: int, row: Row) -> None:
        self.best_score, self.excess = objective.score(row), objective.excess(row)
        self.best_epoch = 0 if self.best_score is None else epoch

    def retain(self, checkpoint: Checkpoint, retention: Retention) -> None:
        """Adds its latest checkpoint, and lets go of those that are then too many."""

        def worth(saved: Checkpoint) -> float:
            score = self.result(saved.epoch).get(retention.metric or "epoch")
            sign = -1 if retention.metric and retention.mode == "min" else 1
            is_number = isinstance(score, int | float) and score == score
            return sign * score if score is not None and is_number else -float("inf")

        self.retained_epochs.append(checkpoint.epoch)
        insort(self.retained, checkpoint, key=worth)
        if count := retention.count:
            spared = [saved for saved in self.retained[:-count] if saved is checkpoint]
            self.retained = spared + self.retained[-count:]


def needs_last(trial: Trial, spec: SearchSpec, saved: Checkpoint | None = None) -> bool:
    """Whether a trial that has ended keeps its last state, besides its best weights."""
    is_only_part = saved is not None and "best" not in saved.checksums
    family, may_go_on = spec.code.family, trial.ending in (None, "stop", "time_budget")
    has_use = may_go_on or not family or family.restores
    wanted = spec.checkpoint_at_end and has_use and not trial.repeat
    return bool(is_only_part or wanted or trial.returned or spec.policy.retention)


def ending_of(
    trial: Trial,
    spec: SearchSpec,
    objective: Objective,
    told: Ending | None,
    *,
    pruned: bool = False,
    target_met: bool = False,
    out_of_time: bool = False,
    stopped: bool = False,
) -> Ending | None:
    """How the trial ends with its latest epoch. None if it goes on.

    A worker asks after each epoch. The controller asks again as it commits, and adds what only
    it can know.

    Args:
        told: How the code itself ended it, if it did.
        pruned: The scheduler would end it.
        target_met: Another trial has met the target.
        stopped: The user's stopper would end it.
    """
    if told == "failed" or not trial.history:
        return told
    policy, row = spec.policy, trial.history[-1]
    final = row | (trial.returned or {}) if told else row
    if policy.nan_ends and None in (objective.score(final), row.get("loss", 0)):
        return "diverged"
    if told:
        return told
    if any((got := row.get(name)) is not None and got >= at for name, at in policy.stop_at.items()):
        return "done"
    if spec.patience and trial.epoch - trial.peak[1] >= spec.evaluations_in(spec.patience):
        return "patience"
    if trial.earlier_ending:
        return trial.earlier_ending if trial.epoch >= trial.rewound_from else None
    on_target = objective.meets_target(objective.standing(row)) and not trial.repeat
    if on_target or policy.epochs(row) >= spec.last_evaluation:
        return "stop"
    if pruned and trial.epoch > trial.rewound_from:
        return "pruned"
    if target_met:
        return "stop"
    return "time_budget" if out_of_time else "done" if stopped else None
