"""Sources of trials: a search draws new configs, and a confirmation repeats its finalists."""

from collections.abc import Callable, Collection
from typing import Literal, Protocol

from tuneyard.core.domains import Complete
from tuneyard.decisions.observer import Observer
from tuneyard.decisions.records import Confirmed, Issued, Key, Shortlist, Started
from tuneyard.decisions.samplers import Avoid, as_it_is, repeat_seed, sampler_of, trial_seed
from tuneyard.decisions.schedulers import Scheduler
from tuneyard.decisions.selection import begun_repeats, compare_finalists
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.errors import SearchFailed, TrialsFailed

Retry = Literal["go on", "restart"]
"""What a resume does with failed trials."""

FIRST_FAILURES = 3
"""When the first trials all fail, the fault is in the code and not in their settings."""


class TrialSource(Protocol):
    """Gives one run its trials, and concludes from them. It reads only the spec and the journal."""

    observer: Observer = Observer()
    scheduler: Scheduler | None = None
    """Takes the place of the spec's."""
    time_budget: float | None = None
    repeats: Collection[Key] = ()
    """The repeats that it asks for. Any other that is unfinished is left as it is."""

    def start(self, can_go_on: Callable[[Trial], bool]) -> Started:
        """The run's first record. `can_go_on` tells whether a trial has a state to go on from."""

    def next_trial(self, avoid: Avoid | None) -> Issued | None:
        """The same trial, until that is in the journal. None while there is none."""

    def steer(self) -> None:
        """Called when a user has changed the spec, or added a trial."""
        return

    def conclude(self) -> Confirmed | None:
        """Called as the run begins, and whenever a trial has ended.

        A record that it returns is journalled, and changes `state.winner`. It raises
        `SearchFailed` if more trials would be of no use.
        """


class SampledTrials(TrialSource):
    """A search: the observer or the sampler draws trials, and the leaderboard picks the winner."""

    def __init__(
        self,
        state: SearchState,
        complete: Complete = as_it_is,
        observer: Observer | None = None,
        retry: Retry | None = None,
    ) -> None:
        self._state, self._complete, self._retry = state, complete, retry
        self.observer = observer or Observer()
        self.steer()

    def steer(self) -> None:
        """Starts afresh from the state, just as a resume does."""
        self._spec, self._sampler = self._state.spec, sampler_of(self._state)
        self.time_budget = self._spec.time_budget
        self._next: Issued | None = None

    def start(self, can_go_on: Callable[[Trial], bool]) -> Started:
        trials = self._state.trials.values()
        failed = [trial for trial in trials if self._retry and trial.ending == "failed"]
        retried = [trial.key for trial in failed if self._retry == "go on" and can_go_on(trial)]
        restarted = [trial.key for trial in failed if trial.key not in retried]
        return Started(reopened=self._extended(can_go_on) + restarted, retried=retried or None)

    def _extended(self, can_go_on: Callable[[Trial], bool]) -> list[Key]:
        """The trials that ended at a limit which has since been raised."""
        state, spec = self._state, self._spec
        if not state.has_time or state.goal_met == "target_score":
            return []
        # A later epoch may be worse. Where that counts, no trial may stay behind and then win.
        all_go_on = spec.rank == "last" and spec.policy.loads_checkpoints
        return [
            trial.key
            for trial in (state.trials.values() if all_go_on else state.kept())
            if trial.ending in ("stop", "time_budget")
            and not trial.repeat
            and trial.history
            and spec.policy.epochs(trial.history[-1]) < spec.last_evaluation
            and (can_go_on(trial) or (all_go_on and trial.ending == "stop"))
        ]

    def next_trial(self, avoid: Avoid | None) -> Issued | None:
        number, limit = len(self._state.trials), self._spec.trials
        enough = limit and number - self._state.forks >= limit
        if (enough or self._state.goal_met or self.observer.stops_all()) and not self._state.to_add:
            return None
        if not (self._next and self._next.trial == number):
            self._next = self._draw(number, avoid)
        return self._next

    def _draw(self, number: int, avoid: Avoid | None) -> Issued | None:
        config = self.observer.propose()
        if config is None:
            config = self._sampler.propose(number, self._complete, avoid)
        if config is None:
            return None
        attributes = getattr(config, "attributes", None)
        seed = trial_seed(self._spec.seed, number)
        return Issued(trial=number, config=config, seed=seed, attributes=attributes)

    def conclude(self) -> None:
        state, gives_up = self._state, self._spec.policy.gives_up
        for trial in state.trials.values() if gives_up == "any" else ():
            if trial.ending == "failed" and trial.run == len(state.runs):
                raise TrialsFailed(f"Trial {trial.number} failed:\n{trial.error}")
        first = [state.trials.get(number) for number in range(FIRST_FAILURES)]
        if gives_up == "first" and all(trial and trial.ending == "failed" for trial in first):
            error = state.trials[0].error
            raise SearchFailed(f"The first {FIRST_FAILURES} trials all failed. Trial 0:\n{error}")


class RepeatedFinalists(TrialSource):
    """A confirmation: trains each finalist on fresh seeds, and picks the one with the best mean."""

    def __init__(self, state: SearchState, listed: Shortlist) -> None:
        self._state, self._listed = state, listed
        self.repeats = listed.repeats

    def start(self, can_go_on: Callable[[Trial], bool]) -> Started:
        # A failure may be the machine's, and must not count against a setting for ever.
        begun = begun_repeats(self._state, self._listed)
        again = [one.key for one in begun if self._state.cut_short(one) or one.ending == "failed"]
        return Started(reopened=again, shortlist=self._listed)

    def next_trial(self, avoid: Avoid | None) -> Issued | None:
        for key, (number, repeat) in self._listed.repeats.items():
            if key not in self._state.repeats:
                config = self._state.trials[number].config
                seed = repeat_seed(self._state.spec.seed, number, repeat)
                return Issued(trial=number, repeat=repeat, config=config, seed=seed)
        return None

    def conclude(self) -> Confirmed | None:
        if self._state.concluded:
            return None
        repeats = [self._state.repeats.get(key) for key in self.repeats]
        failed: list[Trial] = []
        for repeat in repeats:
            failed = [*failed, repeat] if repeat and repeat.ending == "failed" else []
            # When every finalist fails in turn, no setting is to blame.
            if len(failed) >= max(2, len(self._listed.trials)):
                name, error = failed[0].name.capitalize(), failed[0].error
                raise SearchFailed(f"The repeats of every finalist fail. {name}:\n{error}")
        ended = all(repeat and repeat.ending for repeat in repeats)
        return compare_finalists(self._state, self._listed) if ended else None
