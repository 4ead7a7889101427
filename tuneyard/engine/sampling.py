"""Which settings each new trial gets."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuneyard.hooks import Config
from tuneyard.params import Choice, Domain, Normal, Range, identity
from tuneyard.spec import SearchSpec
from tuneyard.store.state import Trial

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
            from tuneyard.engine.tpe import suggest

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
