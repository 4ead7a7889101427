"""Population-based training (Jaderberg et al. 2017)."""

import math
import random
from typing import Any

from tuneyard.core.domains import Choice, Complete, Computed, Domain, is_number
from tuneyard.decisions.records import Exchanged, Fork
from tuneyard.decisions.samplers import draw, snap, trial_seed
from tuneyard.decisions.schedulers import Scheduler
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.tasks import Rungs
from tuneyard.decisions.trial import Trial
from tuneyard.errors import SearchFailed
from tuneyard.spec.search_spec import PbtSettings


class Pbt(Scheduler):
    """After each round, the weakest trials give way to perturbed copies of the strongest.

    A copy is a new trial, so that each trial has one config. Where all wait for each other, the
    result does not depend on how many run at once. Otherwise each trial that ends a round is
    compared with the others as they then stand.
    """

    flags = ("grace_period",)

    def __init__(self, state: SearchState) -> None:
        self._state, spec = state, state.spec
        self._settings = spec.pbt or PbtSettings(mutations=spec.params)
        interval, clock = int(spec.grace_period), spec.policy.clock
        self.synchronous = self._settings.synchronous
        self.rungs = range(max(interval, self._settings.burn_in), spec.stop + 1, interval)
        unit = "epochs" if clock == "epoch" else f"of {clock}"
        self.description = (
            f"every {interval} {unit}, PBT replaces the weakest trials by copies of the strongest "
            f"with another {', '.join(self._settings.mutations)}"
        )

    def rungs_of(self, trial: Trial) -> Rungs:
        return Rungs(times=[self._due(trial)], every=self._state.spec.grace_period)

    def _due(self, trial: Trial) -> float:
        latest = max(self._state.exchanged, trial.exchanged)
        return max(latest + self._state.spec.grace_period, self._settings.burn_in)

    def is_paused(self, trial: Trial) -> bool:
        return self._state.time(trial) >= self._due(trial)

    def exchange(self, complete: Complete) -> Exchanged:
        state = self._state
        unfinished = [trial for trial in state.trials.values() if not trial.ending]
        paused = [*filter(self.is_paused, unfinished)][: None if self.synchronous else 1]
        if not all(trial.checkpoints for trial in paused):
            raise SearchFailed(
                f"PBT continues trials from their checkpoints, and by epoch {paused[0].epoch} a "
                f"trial had saved none. Save one at least every {state.spec.grace_period} epochs."
            )
        joined = (one for one in unfinished if one.checkpoints and (one.exchanged or one in paused))
        scored = (trial for trial in joined if state.last_cost(trial) < math.inf)
        ranked = sorted(scored, key=lambda trial: (state.last_cost(trial), trial.number))
        count = min(math.ceil(len(ranked) * self._settings.quantile), len(ranked) // 2)
        weakest = (trial for trial in ranked[len(ranked) - count :] if trial in paused)
        forks = [
            self._fork(number, weak, ranked[:count], complete)
            for number, weak in enumerate(weakest, len(state.trials))
        ]
        alone = None if self.synchronous else paused[0].number
        return Exchanged(epoch=max(map(state.time, paused)), forks=forks, trial=alone)

    def _fork(self, number: int, weak: Trial, strongest: list[Trial], complete: Complete) -> Fork:
        seed = trial_seed(self._state.spec.seed, number)
        generator = random.Random(seed)
        parent = generator.choice(strongest)
        changed = {
            name: self._perturb(domain, parent.config[name], generator)
            for name, domain in self._settings.mutations.items()
            if name in parent.config
        }
        config = complete(parent.config | changed, seed)
        return Fork(
            trial=number, replaces=weak.number, parent=parent.number, config=config, seed=seed
        )

    def _perturb(self, domain: Domain, value: Any, generator: random.Random) -> Any:
        can_step = value in domain if isinstance(domain, Choice) else is_number(value)
        if not can_step or generator.random() < self._settings.resample:
            return draw(domain, generator)
        if isinstance(domain, Choice):
            place = domain.values.index(value) + generator.choice([-1, 1])
            return domain.values[min(max(place, 0), len(domain.values) - 1)]
        scaled = value * generator.choice(self._settings.factors)
        # A range says whether it holds whole numbers. A function's is known only by its value.
        whole = isinstance(domain, Computed) and isinstance(value, int)
        return snap(domain, round(scaled) if whole else scaled)
