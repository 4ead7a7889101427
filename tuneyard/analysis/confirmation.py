"""What a confirmation found, as records and in words. Reading it takes no statistics."""

from dataclasses import dataclass

from tuneyard.console.tables import counted, number
from tuneyard.store import finalists as listing
from tuneyard.store.finalists import LEVEL
from tuneyard.store.records import Finalist, Gain, Shortlist
from tuneyard.store.state import SearchState

__all__ = ["LEVEL", "Confirmation", "Finalist", "Gain", "read_confirmation"]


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
    """How an extension of the search has overtaken it, in a sentence. Confirm again then."""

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
            said = ["Every repeat diverged or failed, so the winner's score was luck."]
        else:
            said = [self._standing(leader), *self._gain(leader), *self._remarks(leader)]
        return [*said, self.outdated] if self.outdated else said

    def _standing(self, leader: Finalist) -> str:
        seeds = counted(len(leader.scores), "fresh seed")
        score = f"a mean {self.metric} of {number(leader.mean)} over {seeds}"
        rivals = [rival for rival in self.finalists[1:] if rival.lost == leader.lost]
        if self.tied:
            return (
                f"Trial {leader.trial} leads with {score}, but is tied with {_trials(self.tied)} "
                f"at the {LEVEL:.0%} level."
            )
        if rivals:
            return (
                f"Trial {leader.trial} is really ahead of {_trials(rivals)} at the {LEVEL:.0%} "
                f"level, with {score}."
            )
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
                f"{finalist.lost} of trial {finalist.trial}'s {self.seeds} repeats diverged or "
                f"failed{fate}."
            )
        if all(len(set(finalist.scores)) == 1 and not finalist.lost for finalist in self.finalists):
            said.append(
                "No score changed with the seed. Training may ignore it, or the validation rows "
                "may be too few to show a change."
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
        finalists=listing.finalists(state),
        gain=state.concluded.gain if state.concluded else None,
        complete=state.concluded is not None,
        first=listed.trials[0],
        outdated=_outdated(state, listed),
    )


def _outdated(state: SearchState, listed: Shortlist) -> str | None:
    now = listing.shortlist(state, listed.top, listed.seeds).trials
    new = [state.trials[number] for number in now if number not in listed.trials]
    if any(map(state.cut_short, listing.begun_repeats(state, listed))):
        change = f"--stop has since been raised to {state.spec.stop}"
    elif new:
        numbers = _listed([trial.number for trial in new])
        change = f"The search has since been extended, and its finalists now include {numbers}"
    else:
        return None
    if (winner := state.winner) is None:
        return f"{change}."
    stays = state.confirmed and winner.number == state.confirmed.trial
    fate = "stays the winner" if stays else "tops the leaderboard, and is the winner"
    return f"{change}. Trial {winner.number} {fate} until you confirm again."


def _trials(finalists: list[Finalist]) -> str:
    return _listed([finalist.trial for finalist in finalists])


def _listed(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"trials {', '.join(others)} and {last}" if others else f"trial {last}"
