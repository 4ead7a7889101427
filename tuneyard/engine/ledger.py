"""Decides what runs next and what becomes of each report. Every decision is journalled first."""

import time
from collections import Counter
from collections.abc import Callable

from tuneyard.engine.asha import Asha
from tuneyard.engine.messages import Report, Ticket
from tuneyard.engine.sampling import Sampler, trial_seed
from tuneyard.errors import SearchFailed
from tuneyard.hooks import MANIFEST
from tuneyard.store.checkpoints import START
from tuneyard.store.folder import SearchFolder
from tuneyard.store.leaderboard import best_metrics
from tuneyard.store.records import Checkpoint, Committed, Ended, Issued, Record, Rewound, Started
from tuneyard.store.state import Trial

FIRST_FAILURES = 3
"""When the first trials all fail, the fault is in the code and not in their settings."""

RETRIES = 3
"""How often a trial may lose its worker without committing anything in between."""


class Ledger:
    """One run of a search: the work is the spec less the journal. The caller holds the lock."""

    def __init__(self, folder: SearchFolder, warn: Callable[[str], None]) -> None:
        self.state = folder.read_state()
        self.spec = self.state.spec
        self.out: dict[int, Ticket] = {}
        """The tickets that workers hold, by trial."""
        self._folder = folder
        self._warn = warn
        self._journal = folder.journal_writer()
        self._sampler = Sampler(self.spec, self.state.trials)
        self._asha = Asha(self.spec)
        self._holders: dict[int, Trial] = {}
        self._proposal: dict | None = None
        self._losses: Counter[int] = Counter()
        self._damages: Counter[int] = Counter()
        self._deadline: float | None = None

    def begin(self, notices: list[str]) -> None:
        state, budget = self.state, self.spec.time_budget
        self._record(Started(notices=notices, reopened=self._to_reopen()))
        self._deadline = budget and state.last_at + budget - state.seconds
        self._holders = {trial.number: trial for trial in state.kept()}
        names = {saved.name for trial in self._holders.values() for saved in trial.checkpoints}
        self._folder.checkpoints.sweep(names | {START})
        for trial in state.trials.values():
            self._asha.prunes(trial.number, trial.history)
        self._check_first_failures()

    def _to_reopen(self) -> list[int]:
        state, budget = self.state, self.spec.time_budget
        numbers = [
            trial.number
            for trial in state.kept()
            if trial.ending in ("stop", "time_budget")
            and trial.epoch < self.spec.stop
            and (budget is None or state.seconds < budget)
            and any(self._folder.checkpoints.has(saved, "last") for saved in trial.checkpoints)
        ]
        if state.ended and state.ended.error:
            numbers += [trial.number for trial in state.trials.values() if trial.ending == "failed"]
        return numbers

    def has_work(self) -> bool:
        return bool(self._waiting() or self._next_config() is not None or self._to_export())

    def next_ticket(self) -> Ticket | None:
        """Unfinished trials first, then new ones, then the export. None while there is none."""
        if trial := self._waiting():
            self._record(Issued(trial=trial.number, config=trial.config, seed=trial.seed))
            saved_epoch = trial.checkpoints[-1].epoch if trial.checkpoints else 0
            if saved_epoch < trial.epoch:
                self._record(Rewound(trial=trial.number, epoch=saved_epoch))
        elif (config := self._next_config()) is not None:
            number, self._proposal = len(self.state.trials), None
            self._record(
                Issued(trial=number, config=config, seed=trial_seed(self.spec.seed, number))
            )
            trial = self._holders[number] = self.state.trials[number]
        elif self.out or not (trial := self._to_export()):
            return None
        self.out[trial.number] = Ticket(
            task="export" if trial.ending else "train",
            trial=trial.number,
            config=trial.config,
            seed=trial.seed,
            checkpoint=trial.checkpoints[-1] if trial.checkpoints else None,
            best_epoch=trial.best_epoch,
            best_score=trial.best_score,
            stop=trial.judged if trial.verdict else self.spec.stop,
            deadline=None if trial.verdict else self._deadline,
            metrics=best_metrics(trial) if trial.ending else {},
        )
        return self.out[trial.number]

    def _waiting(self) -> Trial | None:
        idle = [n for n, trial in self._holders.items() if not trial.ending and n not in self.out]
        return self._holders[min(idle)] if idle else None

    def _next_config(self) -> dict | None:
        if self._deadline and time.time() >= self._deadline and self.state.trials:
            return None
        if self._proposal is None:
            self._proposal = self._sampler.propose()
        return self._proposal

    def _to_export(self) -> Trial | None:
        done = self.state.export and (self._folder.best / MANIFEST).exists()
        return None if done else self.state.winner

    def receive(self, number: int, report: Report) -> bool:
        """Commits a worker's report. Returns whether the worker goes on with its ticket."""
        trial = self.state.trials[number]
        if report.fatal:
            raise SearchFailed(report.fatal)
        if report.epochs:
            self._commit(trial, report.epochs)
        elif report.damaged:
            self._fall_back(trial, report.damaged)
        elif report.exported:
            self._record(report.exported.model_copy(update={"at": time.time()}))
        if report.epochs and not trial.ending:
            return True
        del self.out[number]
        return False

    def lose(self, number: int, reason: str, retry: bool) -> None:
        """A worker died. Its ticket goes out again, from the trial's last checkpoint."""
        ticket = self.out.pop(number)
        self._losses[number] += 1
        if retry and self._losses[number] <= RETRIES:
            self._warn(f"Trial {number} lost its worker and continues from its last checkpoint.")
        elif ticket.task == "export":
            raise SearchFailed(f"The winner could not be exported. {reason}")
        else:
            failure = Committed(trial=number, rows=[], ending="failed", error=reason)
            self._commit(self.state.trials[number], failure)

    def forgive(self, number: int) -> None:
        """A node was lost, so the trial's lost workers say nothing about the trial."""
        del self._losses[number]

    def _commit(self, trial: Trial, epochs: Committed) -> None:
        ending, epoch = epochs.ending, trial.epoch + len(epochs.rows)
        if ending == "failed" and trial.extended:
            # It may be the winner, which a failure would throw away.
            raise SearchFailed(f"Trial {trial.number} failed past its old limit.\n{epochs.error}")
        pruned = self._asha.prunes(trial.number, trial.history + epochs.rows)
        if ending == "stop" and trial.verdict:
            ending = trial.verdict
        elif pruned and ending in (None, "time_budget") and epoch > trial.judged:
            ending = "pruned"
        on_disk = self._checkpoints_on_disk() | (
            {epochs.checkpoint.name} if epochs.checkpoint else set()
        )
        self._record(epochs.model_copy(update={"ending": ending, "at": time.time()}))
        if epochs.checkpoint:
            del self._losses[trial.number]

        # Only now is it safe to delete what the record replaces.
        self._holders = {kept.number: kept for kept in self.state.kept(self._holders.values())}
        for name in on_disk - self._checkpoints_on_disk():
            self._folder.checkpoints.remove(name)
        if ending and epochs.checkpoint and not self.spec.checkpoint_at_end:
            self._folder.checkpoints.remove(epochs.checkpoint.name, "last")
        if ending == "failed":
            self._check_first_failures()

    def _checkpoints_on_disk(self) -> set[str]:
        return {saved.name for trial in self._holders.values() for saved in trial.checkpoints}

    def _fall_back(self, trial: Trial, damaged: Checkpoint) -> None:
        self._damages[trial.number] += 1
        if self._damages[trial.number] > RETRIES:
            raise SearchFailed(f"Checkpoints in {self._folder} keep going bad. Check the disk.")
        epoch = max((s.epoch for s in trial.checkpoints if s.epoch < damaged.epoch), default=0)
        self._record(Rewound(trial=trial.number, epoch=epoch))
        self._holders[trial.number] = trial
        self._folder.checkpoints.remove(damaged.name)
        fix = f"falls back to epoch {epoch}" if epoch else "runs again from the start"
        self._warn(f"Checkpoint {damaged.name} is damaged or missing. Trial {trial.number} {fix}.")

    def _check_first_failures(self) -> None:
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
