"""The seam for a user's own code that runs in the driver: searchers, stoppers and callbacks."""

from typing import Any

from tuneyard.decisions.records import Names, Record
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial


class Observer:
    """By default it does nothing. A subclass rebuilds any state from the journal, in `begin`."""

    def begin(self, state: SearchState, folder: str) -> None:
        """`state` goes on changing as the search runs."""

    def propose(self) -> dict[str, Any] | None:
        """The config of the next trial. None leaves it to the sampler."""
        return None

    def name(self, trial: Trial) -> Names | None:
        """Asked once, when the trial first goes to a worker."""
        return None

    def stops(self, trial: Trial) -> bool:
        """Whether the trial is to end. It has the epochs that are about to be committed."""
        return False

    def stops_all(self) -> bool:
        return False

    def see(self, record: Record) -> None:
        """Called with each line of the journal, once the state has it."""

    def finish(self) -> None:
        """Called when the run ends, also if it has failed."""
