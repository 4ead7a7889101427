"""Optuna's TPE as a sampler."""

from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tuneyard.core.domains import PENDING, Choice, Computed, Domain, Normal, Range
from tuneyard.core.family import Config
from tuneyard.search.samplers import RandomSampler, ranks, snap, trial_seed
from tuneyard.search.state import Trial

STARTUP_TRIALS = 8
"""Results that TPE waits for. Until then, settings are drawn at random."""

_BEST, _LATEST = 25, 125
"""TPE sees the best and the latest trials only, so a suggestion costs no more as they pile up."""


class TpeSampler(RandomSampler):
    description = "drawn by TPE"

    def candidates(self, number: int) -> Iterator[Config]:
        ended = [one for one in self._state.trials.values() if one.ending not in (None, "failed")]
        if len(ended) >= STARTUP_TRIALS:
            yield self._suggest(ended, trial_seed(self._spec.seed, number))
        yield from super().candidates(number)

    def _suggest(self, ended: list[Trial], seed: int) -> Config:
        """A fresh seeded study over the ended trials, so that no sampler state needs saving."""
        params = self._spec.params
        costs = dict(
            zip((one.number for one in ended), ranks(self._state, ended, seed), strict=True)
        )
        best = sorted(ended, key=lambda one: costs[one.number])
        seen = {one.number: one for one in best[:_BEST] + ended[-_LATEST:]}
        names = [name for name in self._spec.searched if not isinstance(params[name], Computed)]
        distributions = {name: distribution(params[name]) for name in names}

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed)
        study = optuna.create_study(sampler=sampler)
        study.add_trials(
            self._frozen(seen[n], float(costs[n]), distributions) for n in sorted(seen)
        )
        asked = study.ask(distributions).params
        return {
            name: domain.values[asked.get(name, 0)]
            if isinstance(domain, Choice)
            else (snap(domain, asked[name]) if name in asked else PENDING)
            for name, domain in params.items()
        }

    def _frozen(
        self, trial: Trial, cost: float, within: dict[str, BaseDistribution]
    ) -> FrozenTrial:
        # TPE ranks pruned trials after complete ones, by how far they came and then by score. A
        # diverged trial is given as pruned at epoch 0, which ranks it last.
        complete = trial.ending not in ("pruned", "diverged")
        params = self._spec.params
        # An inactive setting says nothing about the trial's score.
        within = {n: one for n, one in within.items() if trial.config.get(n, PENDING) in params[n]}
        return optuna.trial.create_trial(
            state=TrialState.COMPLETE if complete else TrialState.PRUNED,
            value=cost if complete else None,
            intermediate_values={trial.epoch if trial.can_win else 0: cost},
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
