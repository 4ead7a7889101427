"""What a search's latest confirmation found, as figures and in words."""

from tuneyard.core.evaluation import LEVEL
from tuneyard.decisions import selection
from tuneyard.decisions.records import Finalist, Shortlist
from tuneyard.decisions.state import SearchState
from tuneyard.report.evidence import within
from tuneyard.report.terminal import counted, number, trials_named


class Confirmation:
    """A search's latest confirmation. `SearchState.winner` says what `best/` holds."""

    def __init__(self, state: SearchState, listed: Shortlist) -> None:
        self.top, self.seeds = listed.top, listed.seeds
        self.complete = state.concluded is not None
        self.finalists = finalists = selection.finalists(state)
        """Best first. Until it is complete they have no intervals, and none is tied."""
        self.planned = len(listed.repeats)
        self.done = sum(len(finalist.scores) + finalist.lost for finalist in finalists)
        """How many of the `planned` repeats have ended."""
        self.first = listed.trials[0]
        """The trial that topped the leaderboard when it began."""
        self.leader = finalists[0] if self.complete and finalists[0].scores else None
        self.tied = [finalist for finalist in finalists if finalist.tied]
        """The rivals that cannot be told from the leader."""
        self.default = next((finalist for finalist in finalists if finalist.is_default), None)
        self.gain = state.concluded.gain if state.concluded else None
        """None without a default point, or if that leads or gave no score."""
        self.outdated = _outdated(state, listed)
        """A sentence on why it must be run again, if the search has been extended since."""
        self._metric = state.spec.metric
        constrained = state.spec.constraint
        self._losses = "diverged, failed or broke a limit" if constrained else "diverged or failed"
        self._counts_rows = bool(selection.row_luck(state, listed))
        """Whether its intervals count the luck of the validation rows, beside that of the seeds."""

    def verdict(self) -> list[str]:
        """Plain sentences. The first is the verdict, and the others qualify it."""
        if not self.complete:
            said = [f"The confirmation has run {self.done} of its {self.planned} repeats."]
        elif (leader := self.leader) is None:
            said = [f"Every repeat {self._losses}, so the winner's score was luck."]
        else:
            said = [self._standing(leader), *self._gain(leader), *self._remarks(leader)]
        return [*said, self.outdated] if self.outdated else said

    def _standing(self, leader: Finalist) -> str:
        seeds = counted(len(leader.scores), "fresh seed")
        score = f"a mean {self._metric} of {number(leader.mean)} over {seeds}"
        level = f"at the {LEVEL:.0%} level"
        if tied := [rival.trial for rival in self.tied]:
            rivalry = f"is tied with {trials_named(tied)} {level}"
            return f"Trial {leader.trial} leads with {score}, but {rivalry}."
        if behind := [rival.trial for rival in self.finalists[1:] if rival.lost == leader.lost]:
            rivalry = f"is really ahead of {trials_named(behind)} {level}"
            return f"Trial {leader.trial} {rivalry}, with {score}."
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
        gain = f"{number(self.gain.mean)} in {self._metric} over the default point"
        if self.gain.interval is None:
            return [f"Tuning gained {gain}, on too few scores for an interval."]
        doubt = "" if self.gain.interval[0] > 0 else ", which may be no gain at all"
        return [f"Tuning gained {gain}{within(self.gain.interval)}{doubt}."]

    def _remarks(self, leader: Finalist) -> list[str]:
        said = []
        if leader.trial != self.first and not self.outdated:
            said.append(
                f"Trial {self.first} topped the leaderboard on one seed; trial {leader.trial} "
                "takes its place as the winner."
            )
        for finalist in (finalist for finalist in self.finalists if finalist.lost):
            repeats = f"{finalist.lost} of trial {finalist.trial}'s {self.seeds} repeats"
            fate = ", which ranks it behind the leader" if finalist.lost > leader.lost else ""
            said.append(f"{repeats} {self._losses}{fate}.")
        if all(len(set(finalist.scores)) == 1 and not finalist.lost for finalist in self.finalists):
            said.append(
                "No score changed with the seed, so the intervals are the luck of the rows alone."
                if self._counts_rows
                else "No score changed with the seed. Training may ignore it, or the validation "
                "rows may be too few to show a change."
            )
        return said


def read_confirmation(state: SearchState) -> Confirmation | None:
    """None if the search was never confirmed."""
    return Confirmation(state, state.shortlist) if state.shortlist else None


def _outdated(state: SearchState, listed: Shortlist) -> str | None:
    now = selection.shortlist(state, listed.top, listed.seeds).trials
    new = [number for number in now if number not in listed.trials]
    if any(map(state.cut_short, selection.begun_repeats(state, listed))):
        change = f"--stop has since been raised to {state.spec.stop}"
    elif new:
        numbers = trials_named(new)
        change = f"The search has since been extended, and its finalists now include {numbers}"
    else:
        return None
    if (winner := state.winner) is None:
        return f"{change}."
    stays = state.confirmed and winner.number == state.confirmed.trial
    fate = "stays the winner" if stays else "tops the leaderboard, and is the winner"
    return f"{change}. Trial {winner.number} {fate} until you confirm again."
