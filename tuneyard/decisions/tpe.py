"""Optuna's TPE as a sampler."""

from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tuneyard.core.domains import PENDING, Choice, Computed, Domain, Normal, Range
from tuneyard.core.family import Config
from tuneyard.decisions.samplers import RandomSampler, snap, trial_seed
from tuneyard.decisions.standings import places, standings
from tuneyard.decisions.trial import Trial

STARTUP_TRIALS = 8
"""Results that TPE waits for. Until then, settings are drawn at random."""
_MOST_STARTUP_TRIALS = 24
"""It waits for two more for each running trial, up to this many. With few results, it would send
every worker to the one best trial."""

_BEST, _LATEST = 25, 125
"""TPE sees the best and the latest trials only, so a suggestion costs no more as they pile up."""


class TpeSampler(RandomSampler):
    description = "drawn by TPE"

    def candidates(self, number: int) -> Iterator[Config]:
        trials = self._state.trials.values()
        seen = [one for one in trials if one.can_win or one.ending not in (None, "failed")]
        running = [one for one in trials if not one.ending]
        if len(seen) >= min(STARTUP_TRIALS + 2 * len(running), _MOST_STARTUP_TRIALS):
            yield self._suggest(seen, running, trial_seed(self._spec.seed, number))
        yield from super().candidates(number)

    def _suggest(self, seen: list[Trial], running: list[Trial], seed: int) -> Config:
        """A fresh seeded study over the trials, so that no sampler state needs saving."""
        params, ranks = self._spec.params, places(standings(self._state.objective, seen, seed))
        costs = dict(zip((one.number for one in seen), ranks.tolist(), strict=True))
        best = sorted(seen, key=lambda one: costs[one.number])
        shown = {one.number: one for one in best[:_BEST] + seen[-_LATEST:] + running[-_LATEST:]}
        names = [name for name in self._spec.searched if not isinstance(params[name], Computed)]
        distributions = {name: distribution(params[name]) for name in names}

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # Beside running trials, each setting is drawn by itself, which mixes the good trials.
        joint = False if running else None
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed, multivariate=joint)
        study = optuna.create_study(sampler=sampler)
        study.add_trials(self._frozen(shown[n], costs.get(n), distributions) for n in sorted(shown))
        asked = study.ask(distributions).params
        return {
            name: domain.values[asked.get(name, 0)]
            if isinstance(domain, Choice)
            else (snap(domain, asked[name]) if name in asked else PENDING)
            for name, domain in params.items()
        }

    def _frozen(
        self, trial: Trial, cost: float | None, within: dict[str, BaseDistribution]
    ) -> FrozenTrial:
        # TPE ranks pruned trials after complete ones, by how far they came and then by score. A
        # diverged trial is given as pruned at epoch 0, which ranks it last. A running one is given
        # as complete with its forecast, and TPE keeps away from one that has no score yet.
        state = TrialState.PRUNED if trial.ending in ("pruned", "diverged") else TrialState.COMPLETE
        params = self._spec.params
        # An inactive setting says nothing about the trial's score.
        within = {n: one for n, one in within.items() if trial.config.get(n, PENDING) in params[n]}
        return optuna.trial.create_trial(
            state=TrialState.RUNNING if cost is None else state,
            value=cost if state == TrialState.COMPLETE else None,
            intermediate_values={} if cost is None else {trial.epoch if trial.can_win else 0: cost},
            params={
                name: coordinate(params[name], within[name], trial.config[name]) for name in within
            },
            distributions=within,
        )


def distribution(domain: Domain) -> BaseDistribution:
    """A choice is searched by position, since Optuna cannot hold lists as values."""
    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.values)))
    if isinstance(domain, Normal):
        return FloatDistribution(domain.mean - 4 * domain.sd, domain.mean + 4 * domain.sd)
    assert isinstance(domain, Range)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def coordinate(domain: Domain, within: Any, value: Any) -> Any:
    """Where a setting lies in its domain's distribution."""
    if isinstance(domain, Choice):
        return domain.values.index(value)
    return min(max(value, within.low), within.high)
