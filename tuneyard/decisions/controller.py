"""The controller: hands out a search's work, and journals each decision before it takes effect."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any, Protocol

from tuneyard.core.domains import Complete
from tuneyard.decisions import records, steering
from tuneyard.decisions.records import Checkpoint, Committed, Ending, Key, Part
from tuneyard.decisions.samplers import Avoid, as_it_is
from tuneyard.decisions.schedulers import Scheduler, ToTheEnd, scheduler_of
from tuneyard.decisions.sources import TrialSource
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import TaskResult, TrialTask
from tuneyard.decisions.trial import Trial, ending_of, needs_last
from tuneyard.errors import SearchFailed, TrialsFailed
from tuneyard.spec.search_spec import SearchSpec

RETRIES = 3
"""How often a trial may lose its worker without committing anything in between."""
_MOST_START_UP = 0.2
"""The share of a time budget that the start can take. A slower one leaves the trials their time."""
_QUICK_START = 0.25
"""The share of `trial_seconds` that a model needs if it has nothing to compile."""


class Store(Protocol):
    """What the controller needs of the search folder."""

    def append(self, record: records.Record) -> None:
        """Returns once the record would survive a kill."""

    def has_export(self) -> bool: ...

    def has(self, checkpoint: Checkpoint, part: Part) -> bool: ...

    def remove(self, checkpoint: str, part: Part | None = None) -> None: ...

    def keep_only(self, checkpoints: Collection[str]) -> None: ...

    def requests(self) -> Iterable[records.Steered]:
        """Those that wait in the folder. Each leaves it when the caller asks for the next."""
        return ()

    def summarise(self, state: SearchState) -> None:
        """Keeps the search's line in listings up to date."""


class Controller:
    """One run of a search. Its work is what the spec asks for and the journal lacks."""

    def __init__(
        self,
        state: SearchState,
        store: Store,
        source: TrialSource,
        warn: Callable[[str], None],
        complete: Complete = as_it_is,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.state = state
        self.running: dict[Key, TrialTask] = {}
        """The tasks that have gone out, by trial."""
        self.share = math.inf
        """How many tasks may be out, where other searches want the cluster too."""
        self._store, self._source, self._observer = store, source, source.observer
        self._warn, self._complete, self._clock = warn, complete, clock
        self._kept: dict[Key, Trial] = {}
        """The trials whose checkpoints are on disk."""
        self._lost_workers: Counter[Key] = Counter()
        self._damaged_checkpoints: Counter[Key] = Counter()
        self._halt: str | None = None
        """Why no more tasks go out, once a worker has said so."""
        self._warn_once = functools.cache(warn)

    @property
    def spec(self) -> SearchSpec:
        return self.state.spec

    def begin(self, notices: list[str], planned_at: float | None = None) -> None:
        """A search that keeps time back for its export also counts the time since `planned_at`."""
        state, budget = self.state, self._source.time_budget
        started = self._source.start(self._can_go_on)
        if budget and planned_at and state.closing_seconds:
            started.spent = min(self._clock() - planned_at, _MOST_START_UP * budget)
        self._store.summarise(state)
        self._record(started.model_copy(update={"notices": notices}))
        for trial in map(state.find, started.reopened):
            if trial.extended and not self._can_go_on(trial):
                self._record(records.Rewound(**_ref(trial), epoch=0))
        self._conclude()
        self._kept = {trial.key: trial for trial in state.kept()}
        whole, retained = _checkpoints(self._kept.values())
        self._store.keep_only(whole.keys() | retained)
        self._scheduler = self._source.scheduler or scheduler_of(state)
        self._end_stopped_trials()
        self.poll()

    def poll(self) -> None:
        """Answers the requests in the folder. A task that one of them ends leaves `running`."""
        for request in self._store.requests():
            if request.request not in self.state.requests:
                self.steer(request)
        self._store.summarise(self.state)

    def steer(self, request: records.Steered) -> None:
        self._record(line := steering.answer(self.state, request, running=True))
        if line.stop is not None:
            self._end_stopped_trials()
        elif not line.refused:
            self._source.steer()

    def _end_stopped_trials(self) -> None:
        for trial in [one for one in self._kept.values() if one.stopped and not one.ending]:
            self.running.pop(trial.key, None)
            self._commit(trial, Committed(**_ref(trial), rows=[], ending="pruned"))

    def note_waiting(self, unplaced: Collection[Key], search: bool, ago: float = 0) -> None:
        """Journals which tasks have found no room, and whether the whole search has none.

        Args:
            ago: For how many seconds that has been so.
        """
        state = self.state
        trials = {*unplaced, *state.waiting_trials - self.running.keys()}
        if (trials, search) != (state.waiting_trials, state.waiting):
            line = records.Waiting(trials=sorted(trials, key=str), search=search)
            self._record(line, max(state.last_at, self._clock() - ago))

    def withdraw(self, key: Key) -> None:
        """Takes a task back. Its trial waits, and goes on from its last checkpoint."""
        self.running.pop(key, None)
        self.note_waiting({key, *self.state.waiting_trials}, self.state.waiting)

    @property
    def _budget_end(self) -> float | None:
        state, budget = self.state, self._source.time_budget
        now = self._clock() if state.waiting else state.last_at
        return budget and now + budget - state.seconds

    @property
    def _training_end(self) -> float | None:
        """When training ends, so that the export can end with the budget."""
        return self._budget_end and self._budget_end - self.state.closing_seconds

    def _can_go_on(self, trial: Trial) -> bool:
        has_state = any(self._store.has(saved, "last") for saved in trial.checkpoints)
        return has_state and self.spec.policy.loads_checkpoints

    def _scheduler_for(self, trial: Trial) -> Scheduler:
        """A repeat is never pruned or paused, and is no other trial's rival."""
        return ToTheEnd(self.state) if trial.repeat else self._scheduler

    def has_work(self) -> bool:
        return not self._halt and bool(self._idle() or self._next_new() or self._to_export())

    def next_task(self, avoid: Avoid | None = None) -> TrialTask | None:
        """Unfinished trials first, then new ones, then the export. None while there is none."""
        # A new trial could outrank the one that is being exported, and delete its checkpoint.
        if self._halt or any(task.task == "export" for task in self.running.values()):
            return None
        self._exchange()
        trial = self._waiting()
        new = None if trial and not self._is_resting(trial) else self._next_new(avoid)
        if new:
            self._issue(Trial(new.trial, new.config, new.seed, 0, new.repeat), new.attributes)
            trial = self._kept[new.key] = self.state.find(new.key)
        elif trial:
            self._issue(trial)
            loads = trial.checkpoints and self.spec.policy.loads_checkpoints
            if (saved_epoch := trial.checkpoints[-1].epoch if loads else 0) < trial.epoch:
                with self._tidying(trial):
                    self._record(records.Rewound(**_ref(trial), epoch=saved_epoch))
        elif self.running or not (trial := self._to_export()):
            return None
        candidates = self.state.ensemble_candidates if trial.ending else []
        self.running[trial.key] = TrialTask(
            task="export" if trial.ending else "train",
            trial=trial.for_worker(),
            is_new=bool(new),
            rungs=self._scheduler_for(trial).rungs_of(trial),
            deadline=self.deadline_of(trial),
            candidates=[one.for_worker() for one in candidates],
        )
        return self.running[trial.key]

    def _issue(self, trial: Trial, attributes: dict[str, Any] | None = None) -> None:
        names = None if trial.run or trial.names or trial.repeat else self._observer.name(trial)
        given: dict[str, Any] = {"names": names, "attributes": attributes}
        self._record(records.Issued(**_ref(trial), config=trial.config, seed=trial.seed, **given))

    def deadline_of(self, trial: Trial) -> float | None:
        """A repeat has none, and nor has a trial that is training its lost epochs again."""
        if trial.repeat or (trial.earlier_ending and not trial.ending):
            return None
        return self._budget_end if trial.ending else self._training_end

    def _idle(self) -> list[Trial]:
        """The unfinished trials that no worker has."""
        unfinished = (trial for trial in self._kept.values() if not trial.ending)
        return [one for one in unfinished if one.key not in self.running and self._is_wanted(one)]

    def _is_wanted(self, trial: Trial) -> bool:
        """A repeat runs only if the source asks for it, or if it has won and must be rebuilt."""
        winner = self.state.confirmed and self.state.confirmed.key
        return not trial.repeat or trial.key in self._source.repeats or trial.key == winner

    def _waiting(self) -> Trial | None:
        """The idle trial whose turn it is."""

        def turn(trial: Trial) -> tuple[float, ...]:
            if not self._is_resting(trial):
                return trial.repeat or 0, 0, 0, trial.number
            # The weakest rests longest, and so is compared with others that have come as far.
            return trial.repeat or 0, trial.exchanged, self.state.last_cost(trial), trial.number

        return min(filterfalse(self._is_paused, self._idle()), key=turn, default=None)

    def _is_paused(self, trial: Trial) -> bool:
        return self._scheduler_for(trial).is_paused(trial)

    def _is_resting(self, trial: Trial) -> bool:
        """Whether it has just ended a round of its own. It then lets the others have their turn."""
        return 0 < trial.exchanged == self.state.time(trial)

    def _exchange(self) -> None:
        """Has the scheduler compare the paused trials, if the time has come."""
        while any(map(self._is_paused, self._idle())):
            waits = self._scheduler.synchronous
            if waits and (self.running or self._waiting() or self._next_new()):
                return
            exchanged = self._scheduler.exchange(self._complete)
            with self._tidying():
                self._record(exchanged)
                self._kept |= {one.trial: self.state.trials[one.trial] for one in exchanged.forks}

    def _next_new(self, avoid: Avoid | None = None) -> records.Issued | None:
        """The source's next trial, if there is time and room for one."""
        end, needed = self.state.trials and self._training_end, self.state.trial_seconds
        left = end - self._clock() if end else math.inf
        most = self.spec.policy.most_unfinished
        crowded = most and sum(not trial.ending for trial in self._kept.values()) >= most
        if crowded or left <= _QUICK_START * needed:
            return None
        if left > needed:
            return self._source.next_trial(avoid)
        family = self.spec.code.family
        new = family and self._source.next_trial(family.starts_slowly)
        return new if family and new and not family.starts_slowly(new.config) else None

    def _to_export(self) -> Trial | None:
        return None if self.state.export and self._store.has_export() else self.state.winner

    def receive(self, key: Key, result: TaskResult) -> bool:
        """Commits a worker's result. Returns whether the worker goes on with its task."""
        trial = self.state.find(key)
        for notice in result.notices:
            self._warn_once(notice)
        if result.fatal:
            raise SearchFailed(result.fatal)
        if result.lost:
            self.lose(key, result.lost, retry=True)
            return False
        task, self._halt = self.running.pop(key), self._halt or result.halt
        if result.epochs:
            self._commit(trial, result.epochs)
        elif result.damaged:
            candidates = self.state.ensemble_candidates if trial.ending else []
            holders = (one for one in candidates if result.damaged in one.checkpoints)
            self._fall_back(next(holders, trial), result.damaged)
        elif result.exported:
            self._record(result.exported.model_copy(update=_ref(trial)))
        if not result.epochs or result.epochs.error or not self._keeps_worker(trial):
            return False
        if result.can_pause and self._gives_way(trial):
            self.withdraw(key)
            return False
        self.running[key] = task
        return True

    @property
    def most_tasks(self) -> float:
        return min(self.share, self.spec.concurrency or math.inf)

    def _gives_way(self, trial: Trial) -> bool:
        """Whether the search has too many workers. It gives up its last one only at a rung."""
        at_rung = self.state.time(trial) in self._scheduler_for(trial).rungs
        has_enough = len(self.running) >= self.most_tasks and (at_rung or bool(self.running))
        return has_enough and self.spec.policy.loads_checkpoints

    def _keeps_worker(self, trial: Trial) -> bool:
        if trial.ending or not self._is_paused(trial):
            return not trial.ending
        if self._scheduler.synchronous:
            return False
        self._exchange()
        return self._idle() == [trial] and not self._next_new()

    def lose(self, key: Key, reason: str, retry: bool, with_node: bool = False) -> None:
        """A worker died. Its task goes out again, from the trial's last checkpoint."""
        task, trial = self.running.pop(key), self.state.find(key)
        losses = self._lost_workers[key] = 1 if with_node else self._lost_workers[key] + 1
        blamed = self.spec.policy.lost_worker_fails and task.task == "train" and not with_node
        if retry and not blamed and losses <= RETRIES:
            name = trial.name.capitalize()
            self._warn(f"{name} lost its worker and continues from its last checkpoint.")
        elif task.task == "export":
            raise SearchFailed(f"The winner could not be exported. {reason}")
        else:
            self._commit(trial, Committed(**_ref(trial), rows=[], ending="failed", error=reason))

    def _commit(self, trial: Trial, epochs: Committed) -> None:
        failed, saved = epochs.ending == "failed", epochs.checkpoint
        retried = not 0 <= self.spec.policy.max_failures <= trial.failures
        ending = self._ending(trial.after(self.state.objective, epochs), epochs)
        if failed and (retried or trial.extended):
            ending = None
        with self._tidying(trial, saved):
            self._record(epochs.model_copy(update=_ref(trial) | {"ending": ending}))
            if ending:
                self._conclude()
        if saved:
            del self._lost_workers[trial.key]
        if failed and retried:
            self._warn(f"Trying {trial.name} again, which failed:\n{epochs.error}")
        elif failed and trial.extended:
            # It may be the winner, which a failure would throw away.
            raise SearchFailed(f"Trial {trial.number} failed past its old limit.\n{epochs.error}")
        elif ending and saved and not (failed or needs_last(trial, self.spec, saved)):
            self._store.remove(saved.name, "last")

    def _ending(self, trial: Trial, epochs: Committed) -> Ending | None:
        # A worker's deadline may be out of date: the budget is steered, waits for room do not
        # count, and the time that is kept back grows as the leader trains.
        deadline = self.deadline_of(trial)
        return ending_of(
            trial,
            self.spec,
            self.state.objective,
            told=epochs.ending if epochs.ending in ("done", "pruned", "failed") else None,
            pruned=self._scheduler_for(trial).decide(trial) == "stop",
            target_met=self._target_met(trial),
            out_of_time=bool(deadline and self._clock() >= deadline),
            stopped=not trial.repeat and self._observer.stops(trial),
        )

    def _target_met(self, trial: Trial) -> bool:
        """Whether another trial has met the target. One that is being rebuilt goes on."""
        if self.spec.target_score is None or trial.repeat or trial.earlier_ending:
            return False
        return self.state.goal_met == "target_score"

    @contextmanager
    def _tidying(self, trial: Trial | None = None, new: Checkpoint | None = None) -> Iterator[None]:
        """Deletes the checkpoints that the records made inside leave unneeded.

        Of one that is only retained for the user from then on, the last state stays.

        Args:
            trial: The trial that the records are about, if they are about only one.
            new: The checkpoint that they commit.
        """
        whole, retained = _checkpoints([trial] if trial else self._kept.values())
        whole |= {new.name: new} if new else {}
        yield
        if ranks_anew := trial is None or trial.ending:  # Any trial may now lose its place.
            all_whole, all_retained = _checkpoints(self._kept.values())
            whole, retained = whole | all_whole, retained | all_retained
            self._kept = {kept.key: kept for kept in self.state.kept(self._kept.values())}
        # Under PBT, a copy shares its parent's checkpoint.
        holders = [trial] if trial and not (ranks_anew or self.spec.pbt) else self._kept.values()
        still_whole, still_retained = _checkpoints(holders)
        for name in (whole.keys() | retained) - still_whole.keys() - still_retained:
            self._store.remove(name)
        for name in still_retained & (whole.keys() - still_whole.keys()):
            for part in whole[name].checksums.keys() - {"last"}:
                self._store.remove(name, part)

    def _fall_back(self, trial: Trial, damaged: Checkpoint) -> None:
        self._damaged_checkpoints[trial.key] += 1
        if self._damaged_checkpoints[trial.key] > RETRIES:
            raise SearchFailed("The search's checkpoints keep going bad. Check the disk.")
        epoch = max((s.epoch for s in trial.checkpoints if s.epoch < damaged.epoch), default=0)
        self._record(records.Rewound(**_ref(trial), epoch=epoch))
        self._kept[trial.key] = trial
        self._store.remove(damaged.name)
        shown = self.spec.true_epoch(epoch)
        fix = f"falls back to epoch {shown}" if epoch else "runs again from the start"
        name = trial.name.capitalize()
        self._warn(f"Checkpoint {damaged.name} is damaged or missing. {name} {fix}.")

    def _conclude(self) -> None:
        if choice := self._source.conclude():
            self._record(choice)

    def finish(self) -> None:
        """Ends a search that has no work left."""
        if self._halt:
            raise SearchFailed(self._halt)
        if self.state.winner is None:
            raise TrialsFailed(self._why_no_winner())
        self._record(records.Ended())

    def _why_no_winner(self) -> str:
        trials = self.state.trials.values()
        if failed := next((trial for trial in trials if trial.error), None):
            return f"No trial gave a result. Trial {failed.number}:\n{failed.error}"
        if any(trial.ending != "diverged" for trial in trials):
            return f"No trial ended with a finite {self.spec.metric}."
        fix = "Try a new search with a lower learning rate."
        return f"Every trial diverged: its loss or {self.spec.metric} was not finite. {fix}"

    def fail(self, error: str) -> None:
        self._record(records.Ended(error=error))

    def _record(self, record: records.Record, at: float | None = None) -> None:
        record.at = at or self._clock()
        self._store.append(record)
        self.state.apply(record)
        self._observer.see(record)


def _ref(trial: Trial) -> dict[str, Any]:
    """The fields by which a record names the trial."""
    return {"trial": trial.number, "repeat": trial.repeat}


def _checkpoints(trials: Iterable[Trial]) -> tuple[dict[str, Checkpoint], set[str]]:
    """The trials' checkpoints to go on from, by name; and the names of those kept for the user."""
    whole, retained = dict[str, Checkpoint](), set[str]()
    for trial in trials:
        whole |= {saved.name: saved for saved in trial.checkpoints}
        retained |= {saved.name for saved in (*trial.retained, *trial.abandoned)}
    return whole, retained
