"""Asks Optuna's TPE sampler for the next settings."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tuneyard.core.domains import Choice, Domain, Normal, Range, identity
from tuneyard.core.family import Config
from tuneyard.search.state import Trial
from tuneyard.spec.search_spec import SearchSpec

_DRAWS = 64
"""Repeats in a row after which a finite space is taken to be nearly used up."""


def trial_seed(search_seed: int, number: int) -> int:
    return random.Random(f"trial/{search_seed}/{number}").getrandbits(31)


def repeat_seed(search_seed: int, number: int, repeat: int) -> int:
    """Each finalist has seeds of its own, so that their scores are independent samples."""
    return random.Random(f"repeat/{search_seed}/{number}/{repeat}").getrandbits(31)


class Sampler:
    """Proposes settings that no trial has had.

    They depend on the search seed, the trial's number and the earlier trials, and on nothing
    else, so a new sampler over the same journal carries on where the old one stopped.
    """

    def __init__(self, spec: SearchSpec, trials: Mapping[int, Trial]) -> None:
        self._spec = spec
        self._trials = trials
        self._used = {identity(trial.config) for trial in trials.values()}
        self._grid = grid(spec.params)

    def propose(self) -> Config | None:
        """The settings of the next trial, or None if the search has no more."""
        number = len(self._trials)
        if self._spec.trials is not None and number >= self._spec.trials:
            return None
        for config in self._candidates(number):
            if identity(config) not in self._used:
                self._used.add(identity(config))
                return config
        return None

    def _candidates(self, number: int) -> Iterator[Config]:
        spec = self._spec
        if number == 0 and spec.default_point is not None:
            # What has no default takes the grid's first value, or is drawn.
            rest = next(grid(spec.params)) if spec.sampler == "grid" else next(self._draws(number))
            yield rest | spec.default_point
        if spec.sampler == "tpe":
            if config := suggest(spec, self._trials.values(), trial_seed(spec.seed, number)):
                yield {name: snap(spec.params[name], value) for name, value in config.items()}
        if spec.sampler != "grid":
            yield from self._draws(number)
        # Not `yield from`, which would close the grid along with this generator.
        for config in self._grid:
            yield config

    def _draws(self, number: int) -> Iterator[Config]:
        generator = random.Random(f"config/{self._spec.seed}/{number}")
        for _ in range(_DRAWS):
            yield {name: draw(domain, generator) for name, domain in self._spec.params.items()}


def draw(domain: Domain, generator: random.Random) -> Any:
    if isinstance(domain, Choice):
        return generator.choice(domain.values)
    if isinstance(domain, Normal):
        return snap(domain, generator.gauss(domain.mean, domain.sd))
    # Whole numbers at the ends get as wide a share as those between them.
    margin = 0.5 if domain.integer else 0
    low, high = domain.low - margin, domain.high + margin
    if domain.log:
        return snap(domain, math.exp(generator.uniform(math.log(low), math.log(high))))
    return snap(domain, generator.uniform(low, high))


def snap(domain: Domain, value: Any) -> Any:
    """The nearest value that the domain holds."""
    if isinstance(domain, Choice):
        return value
    if domain.step:
        value = float(f"{round(value / domain.step) * domain.step:.12g}")
    if isinstance(domain, Normal):
        return value
    value = min(max(value, domain.low), domain.high)
    return round(value) if domain.integer else value


def grid(params: Mapping[str, Domain]) -> Iterator[Config]:
    """Every point, the first hyperparameter changing slowest. Nothing if they are countless."""
    for values in itertools.product(*map(_countable, params.values())):
        yield dict(zip(params, values, strict=True))


def planned_trials(spec: SearchSpec) -> int:
    """How many trials the search runs if time allows."""
    if not all(isinstance(domain, Choice) for domain in spec.params.values()):
        return spec.trials or 0
    points = math.prod(len(_countable(domain)) for domain in spec.params.values())
    return min(points, spec.trials or points)


def _countable(domain: Domain) -> Sequence[Any]:
    if isinstance(domain, Choice):
        return domain.values
    if not isinstance(domain, Range) or not (step := domain.step or float(domain.integer)):
        return []
    multiples = range(round(domain.low / step), round(domain.high / step) + 1)
    return [snap(domain, multiple * step) for multiple in multiples]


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
