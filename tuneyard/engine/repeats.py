"""The ledger of a confirmation: the same workers train the finalists again, on fresh seeds."""

from collections.abc import Callable

from tuneyard.engine.ledger import Ledger
from tuneyard.engine.sampling import repeat_seed
from tuneyard.errors import SearchFailed
from tuneyard.store.finalists import begun_repeats
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Confirmed, Issued, Shortlist, Started, key
from tuneyard.store.state import SearchState, Trial

Judge = Callable[[SearchState, Shortlist], Confirmed]
"""Compares the finalists, once all their repeats have ended."""


class RepeatLedger(Ledger):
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
