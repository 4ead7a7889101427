"""The ledger of a confirmation: the same workers train the finalists again, on fresh seeds."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from tuneyard.core.family import MANIFEST
from tuneyard.engine.job import Report, TrialTask
from tuneyard.errors import SearchFailed
from tuneyard.search.records import (
    Checkpoint,
    Committed,
    Confirmed,
    Ended,
    Issued,
    Key,
    Record,
    Rewound,
    Shortlist,
    Started,
    key,
)
from tuneyard.search.samplers import Sampler, repeat_seed, trial_seed
from tuneyard.search.schedulers import Asha
from tuneyard.search.selection import begun_repeats
from tuneyard.search.state import SearchState, Trial
from tuneyard.store.checkpoints import START
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import best_metrics

FIRST_FAILURES = 3
"""When the first trials all fail, the fault is in the code and not in their settings."""

RETRIES = 3
"""How often a trial may lose its worker without committing anything in between."""


class Controller:
    """One run of a search: the work is the spec less the journal. The caller holds the lock."""

    def __init__(self, folder: SearchFolder, warn: Callable[[str], None]) -> None:
        self.state = folder.read_state()
        self.spec = self.state.spec
        self.out: dict[Key, TrialTask] = {}
        """The tickets that workers hold, by trial."""
        self.folder = folder
        self._warn = warn
        self._journal = folder.journal_writer()
        self._sampler = Sampler(self.spec, self.state.trials)
        self._asha = Asha(self.spec)
        self._holders: dict[Key, Trial] = {}
        self._proposal: Issued | None = None
        self._losses: Counter[Key] = Counter()
        self._damages: Counter[Key] = Counter()
        self._deadline: float | None = None
        self._noticed: set[str] = set()

    def begin(self, notices: list[str]) -> None:
        state, budget = self.state, self.spec.time_budget
        self._record(self._opening(notices))
        self._take_stock()
        self._deadline = budget and state.last_at + budget - state.seconds
        self._holders = {trial.key: trial for trial in state.kept()}
        names = {saved.name for trial in self._holders.values() for saved in trial.checkpoints}
        self.folder.checkpoints.sweep(names | {START})
        for trial in state.trials.values():
            self._asha.prunes(trial.number, trial.history)

    def _opening(self, notices: list[str]) -> Started:
        state, budget = self.state, self.spec.time_budget
        reopened = [
            trial.key
            for trial in state.kept()
            if trial.ending in ("stop", "time_budget")
            and not trial.repeat
            and trial.epoch < self.spec.stop
            and (budget is None or state.seconds < budget)
            and any(self.folder.checkpoints.has(saved, "last") for saved in trial.checkpoints)
        ]
        if state.ended and state.ended.error and not state.confirming:
            reopened += [trial.key for trial in state.trials.values() if trial.ending == "failed"]
        return Started(notices=notices, reopened=reopened)

    def has_work(self) -> bool:
        return bool(self._waiting() or self._next_new() or self._to_export())

    def next_ticket(self) -> TrialTask | None:
        """Unfinished trials first, then new ones, then the export. None while there is none."""
        if trial := self._waiting():
            self._record(Issued(**_about(trial), config=trial.config, seed=trial.seed))
            saved_epoch = trial.checkpoints[-1].epoch if trial.checkpoints else 0
            if saved_epoch < trial.epoch:
                self._record(Rewound(**_about(trial), epoch=saved_epoch))
        elif new := self._next_new():
            self._proposal = None
            self._record(new.model_copy(update={"at": time.time()}))
            trial = self._holders[new.key] = self.state.find(new.key)
        elif self.out or not (trial := self._to_export()):
            return None
        self.out[trial.key] = TrialTask(
            **_about(trial),
            task="export" if trial.ending else "train",
            config=trial.config,
            seed=trial.seed,
            checkpoint=trial.checkpoints[-1] if trial.checkpoints else None,
            best_epoch=trial.best_epoch,
            best_score=trial.best_score,
            stop=trial.judged if trial.verdict else self.spec.stop,
            deadline=None if trial.verdict or trial.repeat else self._deadline,
            metrics=best_metrics(trial) if trial.ending else {},
        )
        return self.out[trial.key]

    def _waiting(self) -> Trial | None:
        idle = [t for t in self._holders.values() if not t.ending and t.key not in self.out]
        return min(
            filter(self._is_due, idle), key=lambda t: (t.repeat or 0, t.number), default=None
        )

    def _is_due(self, trial: Trial) -> bool:
        """A search leaves repeats alone, unless the winner is one and has lost its weights."""
        confirmed = self.state.confirmed
        return not trial.repeat or (confirmed is not None and confirmed.key == trial.key)

    def _next_new(self) -> Issued | None:
        if self._deadline and time.time() >= self._deadline and self.state.trials:
            return None
        if self._proposal is None and (config := self._sampler.propose()) is not None:
            number = len(self.state.trials)
            seed = trial_seed(self.spec.seed, number)
            self._proposal = Issued(trial=number, config=config, seed=seed)
        return self._proposal

    def _to_export(self) -> Trial | None:
        done = self.state.export and (self.folder.best / MANIFEST).exists()
        return None if done else self.state.winner

    def receive(self, key: Key, report: Report) -> bool:
        """Commits a worker's report. Returns whether the worker goes on with its ticket."""
        trial = self.state.find(key)
        for notice in report.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                self._warn(notice)
        if report.fatal:
            raise SearchFailed(report.fatal)
        if report.epochs:
            self._commit(trial, report.epochs)
        elif report.damaged:
            self._fall_back(trial, report.damaged)
        elif report.exported:
            self._record(report.exported.model_copy(update=_about(trial) | {"at": time.time()}))
        if report.epochs and not trial.ending:
            return True
        del self.out[key]
        return False

    def lose(self, key: Key, reason: str, retry: bool) -> None:
        """A worker died. Its ticket goes out again, from the trial's last checkpoint."""
        ticket, trial = self.out.pop(key), self.state.find(key)
        self._losses[key] += 1
        if retry and self._losses[key] <= RETRIES:
            name = trial.name.capitalize()
            self._warn(f"{name} lost its worker and continues from its last checkpoint.")
        elif ticket.task == "export":
            raise SearchFailed(f"The winner could not be exported. {reason}")
        else:
            self._commit(trial, Committed(**_about(trial), rows=[], ending="failed", error=reason))

    def forgive(self, key: Key) -> None:
        """A node was lost, so the trial's lost workers say nothing about the trial."""
        del self._losses[key]

    def _commit(self, trial: Trial, epochs: Committed) -> None:
        ending, epoch = epochs.ending, trial.epoch + len(epochs.rows)
        if ending == "failed" and trial.extended:
            # It may be the winner, which a failure would throw away.
            raise SearchFailed(f"Trial {trial.number} failed past its old limit.\n{epochs.error}")
        pruned = not trial.repeat and self._asha.prunes(trial.number, trial.history + epochs.rows)
        if ending == "stop" and trial.verdict:
            ending = trial.verdict
        elif pruned and ending in (None, "time_budget") and epoch > trial.judged:
            ending = "pruned"
        on_disk = self._checkpoints_on_disk() | (
            {epochs.checkpoint.name} if epochs.checkpoint else set()
        )
        self._record(
            epochs.model_copy(update=_about(trial) | {"ending": ending, "at": time.time()})
        )
        if epochs.checkpoint:
            del self._losses[trial.key]
        if ending:
            self._take_stock()

        # Only now is it safe to delete what the record replaces.
        self._holders = {kept.key: kept for kept in self.state.kept(self._holders.values())}
        for name in on_disk - self._checkpoints_on_disk():
            self.folder.checkpoints.remove(name)
        if ending and epochs.checkpoint and not self.spec.checkpoint_at_end:
            self.folder.checkpoints.remove(epochs.checkpoint.name, "last")

    def _checkpoints_on_disk(self) -> set[str]:
        return {saved.name for trial in self._holders.values() for saved in trial.checkpoints}

    def _fall_back(self, trial: Trial, damaged: Checkpoint) -> None:
        self._damages[trial.key] += 1
        if self._damages[trial.key] > RETRIES:
            raise SearchFailed(f"Checkpoints in {self.folder} keep going bad. Check the disk.")
        epoch = max((s.epoch for s in trial.checkpoints if s.epoch < damaged.epoch), default=0)
        self._record(Rewound(**_about(trial), epoch=epoch))
        self._holders[trial.key] = trial
        self.folder.checkpoints.remove(damaged.name)
        fix = f"falls back to epoch {epoch}" if epoch else "runs again from the start"
        name = trial.name.capitalize()
        self._warn(f"Checkpoint {damaged.name} is damaged or missing. {name} {fix}.")

    def _take_stock(self) -> None:
        """Called as the run begins, and whenever a trial has ended."""
        first = [self.state.trials.get(number) for number in range(FIRST_FAILURES)]
        if all(trial and trial.ending == "failed" for trial in first):
            error = self.state.trials[0].error
            raise SearchFailed(f"The first {FIRST_FAILURES} trials all failed. Trial 0:\n{error}")

    def finish(self) -> None:
        """Ends a search that has no work left."""
        if self.state.winner is None:
            errors = [trial for trial in self.state.trials.values() if trial.error]
            raise SearchFailed(
                f"No trial gave a result. Trial {errors[0].number}:\n{errors[0].error}"
                if errors
                else f"Every trial diverged: its loss or {self.spec.metric} was not finite. "
                "Try a new search with a lower learning rate."
            )
        self._record(Ended())

    def fail(self, error: str) -> None:
        self._record(Ended(error=error))

    def close(self) -> None:
        self._journal.close()

    def _record(self, record: Record) -> None:
        self._journal.append(record)
        self.state.apply(record)


def _about(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.number, "repeat": trial.repeat}


Judge = Callable[[SearchState, Shortlist], Confirmed]
"""Compares the finalists, once all their repeats have ended."""


class RepeatLedger(Controller):
    """The work is the shortlist less the journal. No time budget or rung applies to it."""

    def __init__(
        self, folder: SearchFolder, warn: Callable[[str], None], listed: Shortlist, judge: Judge
    ) -> None:
        super().__init__(folder, warn)
        self._listed, self._judge = listed, judge
        self._planned = {key(*planned): planned for planned in listed.repeats}

    def _opening(self, notices: list[str]) -> Started:
        # A failure may be the machine's, and must not count against a setting for ever.
        state = self.state
        reopened = [
            repeat.key
            for repeat in begun_repeats(state, self._listed)
            if state.cut_short(repeat) or repeat.ending == "failed"
        ]
        return Started(notices=notices, reopened=reopened, shortlist=self._listed)

    def _is_due(self, trial: Trial) -> bool:
        return trial.key in self._planned or super()._is_due(trial)

    def _next_new(self) -> Issued | None:
        for planned, (number, repeat) in self._planned.items():
            if planned not in self.state.repeats:
                config = self.state.trials[number].config
                seed = repeat_seed(self.spec.seed, number, repeat)
                return Issued(trial=number, repeat=repeat, config=config, seed=seed)
        return None

    def _take_stock(self) -> None:
        if self.state.concluded:
            return
        if failed := self._failed_round():
            raise SearchFailed(
                f"The repeats of every finalist fail. {failed.name.capitalize()}:\n{failed.error}"
            )
        ended = sum(bool(repeat.ending) for repeat in begun_repeats(self.state, self._listed))
        if ended == len(self._planned):
            self._record(self._judge(self.state, self._listed))

    def _failed_round(self) -> Trial | None:
        """The first of a row of failures that spans the finalists. No setting is to blame then."""
        row: list[Trial] = []
        for planned in self._planned:
            repeat = self.state.repeats.get(planned)
            row = [*row, repeat] if repeat and repeat.ending == "failed" else []
            if len(row) >= max(2, len(self._listed.trials)):
                return row[0]
        return None
