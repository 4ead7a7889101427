"""How trials compare in the eyes of a sampler, however far each one has come."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuneyard.search.objective import UNSCORED, Objective, Standing
from tuneyard.search.state import Trial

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
    is still running gets the median gain that the next longer trials made after its epoch.
    """
    final: dict[int, np.ndarray] = {}
    gains: dict[int, np.ndarray] = {}
    longer: list[Trial] = []

    @np.errstate(invalid="ignore")  # A further objective that was not reported is infinite.
    def gain(epoch: int) -> np.ndarray:
        made = [
            final[peer.number] - objective.costs(min(peer.history[:epoch], key=objective.standing))
            for peer in longer[-_PEERS:]
        ]
        return np.nan_to_num(np.median(made or [0], axis=0), posinf=0, neginf=0)

    scored = (trial for trial in trials if trial.can_win)
    for trial in sorted(scored, key=lambda one: (one.ending in _UNFINISHED, -one.epoch)):
        final[trial.number] = np.array(objective.costs(trial.history[trial.best_epoch - 1]), float)
        if trial.ending in _UNFINISHED:
            if trial.epoch not in gains:
                gains[trial.epoch] = gain(trial.epoch)
            final[trial.number] += gains[trial.epoch]
        longer.append(trial)
    return final


def places(values: Sequence[Any]) -> np.ndarray:
    """Each value's place among them, from 0 to 1. Equal values share the middle of theirs."""
    order = sorted(values)
    return np.array([bisect_left(order, v) + bisect_right(order, v) for v in values]) / (
        2 * len(order)
    )
