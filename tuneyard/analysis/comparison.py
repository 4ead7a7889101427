"""The statistics of a confirmation: intervals, the tied set, and the gain over the default."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy import stats

from tuneyard.store.finalists import LEVEL, tally
from tuneyard.store.records import Confirmed, Gain, Shortlist
from tuneyard.store.state import SearchState

Interval = tuple[float, float]


def judge(state: SearchState, listed: Shortlist) -> Confirmed:
    """Sees the ranked metric on validation rows, and nothing else."""
    finalists = tally(state, listed)
    leader, first = finalists[0], listed.trials[0]
    if not leader.scores:
        return Confirmed(trial=first, shortlist=listed, finalists=finalists)

    costs = {one.trial: [state.spec.cost(score) for score in one.scores] for one in finalists}
    rivals = {one.trial: costs[one.trial] for one in finalists[1:] if one.lost == leader.lost}
    margins = step_down(costs[leader.trial], rivals)
    gain = None
    for finalist in finalists:
        finalist.interval = mean_interval(finalist.scores)
        margin = margins.get(finalist.trial)
        finalist.tied = margin is not None and not margin.is_clear
        if finalist.is_default and finalist is not leader and finalist.scores:
            margin = margin or Margin.between(
                costs[leader.trial], costs[finalist.trial], len(finalists)
            )
            gain = Gain(mean=margin.mean, interval=margin.interval)

    # Another finalist's own weights may be deleted, or pruned short. Its best repeat's are kept.
    repeats = (repeat for repeat in state.repeats.values() if repeat.number == leader.trial)
    chosen = state.ranked(repeat for repeat in repeats if repeat.ending)[0]
    keeps_its_own = leader.trial == first and state.trials[first].ending != "time_budget"
    repeat = None if keeps_its_own else chosen.repeat
    return Confirmed(
        trial=leader.trial, repeat=repeat, shortlist=listed, finalists=finalists, gain=gain
    )


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Student's t."""
    if len(scores) < 2:
        return None
    reach = float(stats.t.ppf((1 + LEVEL) / 2, len(scores) - 1)) * _standard_error(scores)
    return _around(statistics.mean(scores), reach)


@dataclass(frozen=True)
class Margin:
    """By how much a rival's mean cost exceeds the leader's."""

    mean: float
    interval: Interval | None

    @classmethod
    def between(cls, leader: Sequence[float], rival: Sequence[float], among: int) -> "Margin":
        """Games and Howell's interval: Welch's, widened for a pair picked from `among` settings."""
        mean = statistics.mean(rival) - statistics.mean(leader)
        if min(len(leader), len(rival)) < 2:
            return cls(mean, None)
        errors = [(_standard_error(scores), len(scores)) for scores in (leader, rival)]
        error = math.hypot(errors[0][0], errors[1][0])
        if error == 0:
            return cls(mean, (mean, mean))
        freedom = 1 / sum((own / error) ** 4 / (count - 1) for own, count in errors)
        # Rounded down, which errs towards a tie: on few seeds the method is a little too bold.
        return cls(mean, _around(mean, _critical(among, int(freedom + 1e-9)) * error))

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


def step_down(leader: Sequence[float], rivals: Mapping[int, Sequence[float]]) -> dict[int, Margin]:
    """Each rival's margin. Those whose margin is not clear are tied with the leader.

    The leader is the lowest of several means, so it looks better than it is, and a plain t test
    would often call it ahead of its equals. Margins are therefore widened by the number of
    settings in contention. A rival that is clearly behind leaves the contest, which narrows the
    others' margins: a hopeless default point must not hide a difference at the top.
    """
    margins: dict[int, Margin] = {}
    left = dict(rivals)
    while left:
        among = len(left) + 1
        margins |= {trial: Margin.between(leader, left[trial], among) for trial in left}
        if not (behind := [trial for trial in left if margins[trial].is_clear]):
            break
        # One at a time, the furthest first, so that each margin is as narrow as it may be.
        del left[max(behind, key=lambda trial: margins[trial].mean)]
    return margins


@functools.cache
def _critical(among: int, freedom: int) -> float:
    """In standard errors of a difference. Each takes a numerical integration to find."""
    return float(stats.studentized_range.ppf(LEVEL, among, freedom)) / math.sqrt(2)


def _standard_error(scores: Sequence[float]) -> float:
    # Exact arithmetic: equal scores give exactly zero, and huge ones do not overflow.
    return statistics.stdev(scores) / math.sqrt(len(scores))


def _around(middle: float, reach: float) -> Interval | None:
    low, high = middle - reach, middle + reach
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None
