"""Population-based training (Jaderberg et al. 2017), in rounds that the whole population joins."""

import math
import random
from collections.abc import Sequence
from typing import Any

from tuneyard.core.domains import Choice, Complete, Domain, is_number
from tuneyard.errors import SearchFailed
from tuneyard.search.records import Exchanged, Fork, Row
from tuneyard.search.samplers import draw, snap, trial_seed
from tuneyard.search.schedulers import Decision, Scheduler
from tuneyard.search.state import SearchState, Trial
from tuneyard.spec.search_spec import PbtSettings


class Pbt(Scheduler):
    """After each round, the weakest trials give way to perturbed copies of the strongest.

    A copy is a new trial, so that each trial has one config. Since all wait for each other, the
    result does not depend on how many run at once.
    """

    flags = ("grace_period",)

    def __init__(self, state: SearchState) -> None:
        self._state, spec = state, state.spec
        self._settings = spec.pbt or PbtSettings(mutations=spec.params)
        interval = spec.grace_period
        self.rungs = range(max(interval, self._settings.burn_in), spec.stop + 1, interval)
        self.description = (
            f"every {interval} epochs, PBT replaces the weakest trials by copies of the strongest "
            f"with another {', '.join(self._settings.mutations)}"
        )

    def decide(self, trial: Trial, history: Sequence[Row]) -> Decision:
        return "continue"

    def is_paused(self, trial: Trial) -> bool:
        return trial.epoch > self._state.exchanged and trial.epoch in self.rungs

    def exchange(self, complete: Complete) -> Exchanged:
        state = self._state
        paused = [trial for trial in state.trials.values() if not trial.ending]
        ranked = sorted(paused, key=lambda trial: (state.last_cost(trial), trial.number))
        epoch = max(trial.epoch for trial in paused)
        if not all(trial.checkpoints for trial in paused):
            raise SearchFailed(
                f"PBT continues trials from their checkpoints, and by epoch {epoch} a trial had "
                f"saved none. Save one at least every {state.spec.grace_period} epochs."
            )
        count = min(math.ceil(len(ranked) * self._settings.quantile), len(ranked) // 2)
        forks = []
        for number, weak in enumerate(ranked[len(ranked) - count :], len(state.trials)):
            seed = trial_seed(state.spec.seed, number)
            generator = random.Random(seed)
            parent = generator.choice(ranked[:count])
            changed = {
                name: self._perturb(domain, parent.config[name], generator)
                for name, domain in self._settings.mutations.items()
                if name in parent.config
            }
            config = complete(parent.config | changed, seed)
            forks.append(
                Fork(
                    trial=number,
                    replaces=weak.number,
                    parent=parent.number,
                    config=config,
                    seed=seed,
                )
            )
        return Exchanged(epoch=epoch, forks=forks)

    def _perturb(self, domain: Domain, value: Any, generator: random.Random) -> Any:
        listed = isinstance(domain, Choice)
        can_step = value in domain if listed else is_number(value)
        if not can_step or generator.random() < self._settings.resample:
            return draw(domain, generator)
        if isinstance(domain, Choice):
            place = domain.values.index(value) + generator.choice([-1, 1])
            return domain.values[min(max(place, 0), len(domain.values) - 1)]
        scaled = value * generator.choice(self._settings.factors)
        return snap(domain, round(scaled) if isinstance(value, int) else scaled)
