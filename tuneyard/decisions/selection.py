"""Which settings a confirmation repeats, and what it concludes from their scores."""

import functools
import json
import math
import statistics
from collections.abc import Mapping, Sequence

from tuneyard.core.evaluation import LEVEL
from tuneyard.decisions.records import JACKKNIFE, Confirmed, Finalist, Gain, Shortlist
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial

TOP, SEEDS = 3, 5


def default_trial(state: SearchState) -> Trial | None:
    """Trial 0, unless it was drawn like any other: a space need not have defaults."""
    point, searched = state.spec.default_point, state.spec.searched
    if point is None or (searched and not point.keys() & searched):
        return None
    return state.trials.get(0)


def shortlist(state: SearchState, top: int, seeds: int) -> Shortlist:
    """The best trials and the default point, less any that is further outside the limits."""
    trials, default = state.ranked()[:top], default_trial(state)
    if default and default.ending != "failed" and default not in trials:
        trials.append(default)
    inside = [trial.number for trial in trials if trial.excess <= trials[0].excess]
    return Shortlist(top=top, seeds=seeds, trials=inside)


def begun_repeats(state: SearchState, listed: Shortlist) -> list[Trial]:
    return [state.repeats[key] for key in listed.repeats if key in state.repeats]


def tally(state: SearchState, listed: Shortlist) -> list[Finalist]:
    """The finalists by their ended repeats, best first, without intervals.

    A lost repeat has no score to average, or none within the limits. It counts against its setting
    by ranking it behind those that lost fewer. Equal means keep the leaderboard's order.
    """
    ended = [repeat for repeat in begun_repeats(state, listed) if repeat.ending]
    default, finalists = default_trial(state), []
    for trial in (state.trials[number] for number in listed.trials):
        own = [repeat for repeat in ended if repeat.number == trial.number]
        inside = [repeat for repeat in own if trial.excess or not repeat.excess]
        scores = [repeat.best_score or 0.0 for repeat in inside if repeat.can_win]
        finalist = Finalist(
            trial=trial.number,
            config=trial.config,
            is_default=trial is default,
            scores=scores,
            lost=len(own) - len(scores),
            mean=statistics.mean(scores) if scores else None,
        )
        finalists.append(finalist)

    def place(one: Finalist) -> tuple[int, float]:
        return one.lost, math.inf if one.mean is None else state.objective.cost(one.mean)

    return sorted(finalists, key=place)


def finalists(state: SearchState) -> list[Finalist]:
    """As the latest confirmation concluded, or as far as it has come."""
    if state.concluded:
        return state.concluded.finalists
    return tally(state, state.shortlist) if state.shortlist else []


Interval = tuple[float, float]


def compare_finalists(state: SearchState, listed: Shortlist) -> Confirmed:
    """Picks the winner, by the ranked metric on validation rows and by nothing else."""
    finalists = tally(state, listed)
    leader, first = finalists[0], listed.trials[0]
    if not leader.scores:
        return Confirmed(trial=first, shortlist=listed, finalists=finalists)

    costs = {one.trial: [state.objective.cost(score) for score in one.scores] for one in finalists}
    rivals = {one.trial: costs[one.trial] for one in finalists[1:] if one.lost == leader.lost}
    rows = row_luck(state, listed)
    # Every finalist is scored on the same rows, so in a margin much of their luck cancels.
    shared = {
        trial: [a - b for a, b in zip(blocks, rows.get(leader.trial, ()), strict=False)]
        for trial, blocks in rows.items()
    }
    margins = step_down(costs[leader.trial], rivals, shared)
    gain = None
    for finalist in finalists:
        finalist.interval = mean_interval(finalist.scores, rows.get(finalist.trial, ()))
        margin = margins.get(finalist.trial)
        finalist.tied = margin is not None and not margin.is_clear
        if finalist.is_default and finalist is not leader and finalist.scores:
            own, luck = costs[finalist.trial], shared.get(finalist.trial, ())
            gain = margin or margin_between(costs[leader.trial], own, len(finalists), luck)

    # Another finalist's own weights may be deleted, or pruned short. Its best repeat's are kept.
    repeats = (repeat for repeat in state.repeats.values() if repeat.number == leader.trial)
    chosen = state.ranked(repeat for repeat in repeats if repeat.ending)[0]
    keeps_its_own = leader.trial == first and state.trials[first].ending != "time_budget"
    repeat = None if keeps_its_own else chosen.repeat
    return Confirmed(
        trial=leader.trial, repeat=repeat, shortlist=listed, finalists=finalists, gain=gain
    )


def row_luck(state: SearchState, listed: Shortlist) -> dict[int, list[float]]:
    """Each finalist's mean score with each block of the validation rows left out in turn.

    A user's own code does not show its rows, and has none.
    """
    found: dict[int, list[list[float]]] = {}
    for repeat in begun_repeats(state, listed):
        blocks = json.loads(repeat.reports.get(repeat.best_epoch, {}).get(JACKKNIFE, "[]"))
        if blocks and repeat.ending and repeat.can_win:
            found.setdefault(repeat.number, []).append(blocks)
    return {
        trial: [sum(block) / len(block) for block in zip(*repeats, strict=True)]
        for trial, repeats in found.items()
    }


def mean_interval(scores: Sequence[float], rows: Sequence[float] = ()) -> Interval | None:
    """Student's t. `rows` is the mean's jackknife over the validation rows."""
    from scipy import stats  # A search has no need of it.

    if len(scores) < 2:
        return None
    error, freedom = _joint_error([scores], rows)
    return _around(statistics.mean(scores), float(stats.t.ppf((1 + LEVEL) / 2, freedom)) * error)


def margin_between(
    leader: Sequence[float], rival: Sequence[float], among: int, rows: Sequence[float] = ()
) -> Gain:
    """By how much a rival's mean cost exceeds the leader's.

    The interval is Games and Howell's: Welch's, widened for a pair picked from `among` settings.
    `rows` is the margin's jackknife over the validation rows.
    """
    margin = Gain(mean=statistics.mean(rival) - statistics.mean(leader))
    if min(len(leader), len(rival)) > 1:
        error, freedom = _joint_error([leader, rival], rows)
        margin.interval = _around(margin.mean, error and _critical(among, freedom) * error)
    return margin


def step_down(
    leader: Sequence[float],
    rivals: Mapping[int, Sequence[float]],
    rows: Mapping[int, Sequence[float]],
) -> dict[int, Gain]:
    """Each rival's margin. Those whose margin is not clear are tied with the leader.

    The leader is the lowest of several means, so it looks better than it is, and a plain t test
    would often call it ahead of its equals. Margins are therefore widened by the number of
    settings in contention. A rival that is clearly behind leaves the contest, which narrows the
    others' margins: a hopeless default point must not hide a difference at the top.
    """
    margins: dict[int, Gain] = {}
    left = dict(rivals)
    while left:
        for trial, costs in left.items():
            margins[trial] = margin_between(leader, costs, len(left) + 1, rows.get(trial, ()))
        if not (behind := [trial for trial in left if margins[trial].is_clear]):
            break
        # One at a time, the furthest first, so that each margin is as narrow as it may be.
        del left[max(behind, key=lambda trial: margins[trial].mean)]
    return margins


@functools.cache
def _critical(among: int, freedom: int) -> float:
    """The least clear margin, in standard errors. Each takes a numerical integration to find."""
    from scipy import stats

    return float(stats.studentized_range.ppf(LEVEL, among, freedom)) / math.sqrt(2)


def _joint_error(seeds: Sequence[Sequence[float]], rows: Sequence[float]) -> tuple[float, int]:
    """The standard error from the seeds of each mean and from the rows, with Welch's freedom."""
    # Exact arithmetic: equal scores give exactly zero, and huge ones do not overflow.
    errors = [(statistics.stdev(scores) / math.sqrt(len(scores)), len(scores)) for scores in seeds]
    if len(rows := [*filter(math.isfinite, rows)]) > 1:
        errors.append((statistics.pstdev(rows) * math.sqrt(len(rows) - 1), len(rows)))
    if (error := math.hypot(*(own for own, _ in errors))) == 0:
        return 0, 1
    freedom = 1 / sum((own / error) ** 4 / (count - 1) for own, count in errors)
    # Rounded down, which errs towards a tie: on few seeds the method is a little too bold.
    return error, int(freedom + 1e-9)


def _around(middle: float, reach: float) -> Interval | None:
    low, high = middle - reach, middle + reach
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None
