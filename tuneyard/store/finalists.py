"""Which settings a confirmation trains, and what their repeats add up to."""

import math
import statistics

from tuneyard.store.records import Finalist, Shortlist, key
from tuneyard.store.state import SearchState, Trial

TOP, SEEDS = 3, 5

LEVEL = 0.95
"""The confidence level of every interval, and of the tied set."""


def default_trial(state: SearchState) -> Trial | None:
    """Trial 0, unless it was drawn like any other: a space need not have defaults."""
    point, searched = state.spec.default_point, state.spec.searched
    if point is None or (searched and not point.keys() & searched):
        return None
    return state.trials.get(0)


def shortlist(state: SearchState, top: int, seeds: int) -> Shortlist:
    trials = [trial.number for trial in state.ranked()[:top]]
    default = default_trial(state)
    if default and default.ending != "failed" and default.number not in trials:
        trials.append(default.number)
    return Shortlist(top=top, seeds=seeds, trials=trials)


def begun_repeats(state: SearchState, listed: Shortlist) -> list[Trial]:
    found = (state.repeats.get(key(*planned)) for planned in listed.repeats)
    return [repeat for repeat in found if repeat]


def tally(state: SearchState, listed: Shortlist) -> list[Finalist]:
    """The finalists by their ended repeats, best first, without intervals.

    A lost repeat has no score to average. It counts against its setting by ranking it behind
    those that lost fewer. Equal means keep the leaderboard's order.
    """
    ended = [repeat for repeat in begun_repeats(state, listed) if repeat.ending]
    default, finalists = default_trial(state), []
    for trial in (state.trials[number] for number in listed.trials):
        own = [repeat for repeat in ended if repeat.number == trial.number]
        scores = [repeat.best_score or 0.0 for repeat in own if repeat.can_win]
        finalists.append(
            Finalist(
                trial=trial.number,
                config=trial.config,
                is_default=trial is default,
                scores=scores,
                lost=len(own) - len(scores),
                mean=statistics.mean(scores) if scores else None,
            )
        )
    return sorted(
        finalists,
        key=lambda one: (one.lost, math.inf if one.mean is None else state.spec.cost(one.mean)),
    )


def finalists(state: SearchState) -> list[Finalist]:
    """As the latest confirmation concluded, or as far as it has come."""
    if state.concluded:
        return state.concluded.finalists
    return tally(state, state.shortlist) if state.shortlist else []
