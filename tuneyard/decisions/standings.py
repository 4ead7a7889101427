"""How trials compare in the eyes of a sampler, however far each one has come."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from tuneyard.decisions.objective import UNSCORED, Objective, Standing
from tuneyard.decisions.records import Row
from tuneyard.decisions.trial import Trial

_UNFINISHED = None, "pruned", "time_budget"
_PEERS = 10
"""How many longer trials a forecast goes by."""


def standings(objective: Objective, trials: Sequence[Trial], seed: int) -> list[Standing]:
    """Each trial's excess over the limits, and its cost had it run to the end.

    The seed weighs the ranks of several objectives into one cost, as in ParEGO (Knowles 2006), so
    that each suggestion aims at another part of the front.
    """
    final = forecasts(objective, trials)
    columns = np.transpose([*final.values()])
    if len(columns) > 1:
        generator = random.Random(f"weights/{seed}")
        ranks = np.array([generator.expovariate(1) * places(one.tolist()) for one in columns])
        columns = ranks.max(axis=0) + 0.05 * ranks.sum(axis=0)
    costs = dict(zip(final, columns.ravel().tolist(), strict=True))
    return [(one.excess, costs[one.number]) if one.can_win else UNSCORED for one in trials]


def forecasts(objective: Objective, trials: Sequence[Trial]) -> dict[int, np.ndarray]:
    """By number, the costs that each trial with a score is expected to end with.

    An early score is worse than a final one whatever the settings. So a trial that was pruned or
    is still running gets the median gain that the next longer trials made after its epoch. No
    forecast beats the best cost that has been seen.
    """
    scored = (trial for trial in trials if trial.can_win)
    order = sorted(scored, key=lambda one: (one.ending in _UNFINISHED, -one.epoch))
    seen = np.array([objective.costs(one.best_metrics) for one in order], float)
    final = dict(zip((trial.number for trial in order), seen, strict=True))
    best_rows: dict[int, list[Row]] = {}

    def cost_at(peer: Trial, epoch: int) -> tuple[float, ...]:
        if peer.number not in best_rows:  # It is asked for the latest epoch first.
            best_rows[peer.number] = [*accumulate(peer.history[:epoch], objective.ranked)]
        return objective.costs(best_rows[peer.number][epoch - 1])

    unfinished = (trial for trial in order if trial.ending in _UNFINISHED)
    for epoch, group in groupby(unfinished, lambda trial: trial.epoch):
        peers = [peer for peer in order if peer.epoch > epoch][-_PEERS:]
        with np.errstate(invalid="ignore"):  # An objective that was not reported is infinite.
            gains = [final[peer.number] - cost_at(peer, epoch) for peer in peers]
            gain = np.nan_to_num(np.median(gains or [0], axis=0), posinf=0, neginf=0)
        floor = seen.min(axis=0)
        final |= {one.number: np.maximum(final[one.number] + gain, floor) for one in group}
    return final


def places(values: Sequence[Any]) -> np.ndarray:
    """Each value's place among them, from 0 to 1. Equal values share the middle of theirs."""
    order = sorted(values)
    middles = [(bisect_left(order, one) + bisect_right(order, one)) / 2 for one in values]
    return np.divide(middles, len(order))
