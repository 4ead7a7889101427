"""Trains one trial of a search again, from its own seed."""

from collections.abc import Callable, Sequence

from tuneyard.core.domains import Complete
from tuneyard.decisions.records import Exchanged, Fork, Issued, Started
from tuneyard.decisions.samplers import Avoid
from tuneyard.decisions.schedulers import Scheduler
from tuneyard.decisions.sources import TrialSource
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import Rungs
from tuneyard.decisions.trial import Trial


class Replay(Scheduler, TrialSource):
    """The source and the scheduler of a search whose only trial is one of another search.

    Under PBT it begins as the trial's first ancestor, and takes each heir's settings and seed at
    the epoch at which that took over.
    """

    def __init__(self, state: SearchState, ancestry: Sequence[Trial]) -> None:
        self._state, self._number, self.scheduler = state, ancestry[-1].number, self
        self._from_epoch = {trial.inherited: trial for trial in ancestry}

    def start(self, can_go_on: Callable[[Trial], bool]) -> Started:
        return Started()

    def next_trial(self, avoid: Avoid | None) -> Issued | None:
        first = self._from_epoch[0]
        issued = Issued(trial=self._number, config=first.config, seed=first.seed)
        return None if self._state.trials else issued

    def conclude(self) -> None:
        return

    def rungs_of(self, trial: Trial) -> Rungs:
        return Rungs(times=[epoch for epoch in self._from_epoch if epoch > trial.inherited])

    def is_paused(self, trial: Trial) -> bool:
        return trial.inherited < trial.epoch and trial.epoch in self._from_epoch

    def exchange(self, complete: Complete) -> Exchanged:
        heir = self._from_epoch[self._state.trials[self._number].epoch]
        itself = dict.fromkeys(["trial", "replaces", "parent"], self._number)
        fork = Fork(**itself, config=heir.config, seed=heir.seed)
        return Exchanged(epoch=heir.inherited, forks=[fork])
