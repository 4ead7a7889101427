"""Asks Optuna's TPE sampler for the next settings."""

import math
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tuneyard.hooks import Config
from tuneyard.params import Choice, Domain, Normal
from tuneyard.spec import SearchSpec
from tuneyard.store.state import Trial

STARTUP_TRIALS = 8
"""Results that TPE waits for. Until then, settings are drawn at random."""

_BEST, _LATEST = 25, 125
"""TPE sees the best and the latest trials only, so a suggestion costs no more as they pile up."""


def suggest(spec: SearchSpec, trials: Iterable[Trial], seed: int) -> Config | None:
    """A fresh seeded sampler over the ended trials, so that no sampler state needs saving."""
    ended = [trial for trial in trials if trial.ending not in (None, "failed")]
    if len(ended) < STARTUP_TRIALS:
        return None
    leaders = sorted(ended, key=lambda trial: _cost(spec, trial))[:_BEST]
    seen = {trial.number: trial for trial in leaders + ended[-_LATEST:]}
    distributions = {name: distribution(spec.params[name]) for name in spec.searched}

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed))
    study.add_trials(_frozen(spec, seen[number], distributions) for number in sorted(seen))
    asked = study.ask(distributions).params
    return {
        name: domain.values[asked.get(name, 0)] if isinstance(domain, Choice) else asked[name]
        for name, domain in spec.params.items()
    }


def distribution(domain: Domain) -> BaseDistribution:
    """A choice is searched by position, since Optuna cannot hold lists as values."""
    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.values)))
    if isinstance(domain, Normal):
        return FloatDistribution(domain.mean - 4 * domain.sd, domain.mean + 4 * domain.sd)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def coordinate(domain: Domain, within: Any, value: Any) -> Any:
    """Where a setting lies in its domain's distribution."""
    if isinstance(domain, Choice):
        return domain.values.index(value)
    return min(max(value, within.low), within.high)


def _cost(spec: SearchSpec, trial: Trial) -> float:
    return spec.cost(trial.best_score or 0) if trial.can_win else math.inf


def _frozen(spec: SearchSpec, trial: Trial, within: dict[str, BaseDistribution]) -> FrozenTrial:
    # TPE ranks pruned trials after complete ones, by how far they came and then by score. A
    # diverged trial is given as pruned at epoch 0, which ranks it last.
    complete = trial.ending not in ("pruned", "diverged")
    cost = _cost(spec, trial)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if complete else TrialState.PRUNED,
        value=cost if complete else None,
        intermediate_values={trial.epoch if trial.can_win else 0: cost},
        params={
            name: coordinate(spec.params[name], within[name], trial.config[name]) for name in within
        },
        distributions=within,
    )
