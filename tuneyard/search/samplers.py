"""Samplers choose the next trial's config. The grid and random search are here."""

import itertools
import math
import pkgutil
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from tuneyard.core.domains import Choice, Domain, Normal, Range, identity
from tuneyard.core.family import Config
from tuneyard.core.registry import SAMPLERS
from tuneyard.search.state import SearchState
from tuneyard.spec.search_spec import SearchSpec

_DRAWS = 64
"""Repeats in a row after which a finite space is taken to be nearly used up."""


def trial_seed(search_seed: int, number: int) -> int:
    return random.Random(f"trial/{search_seed}/{number}").getrandbits(31)


def repeat_seed(search_seed: int, number: int, repeat: int) -> int:
    """Each finalist has seeds of its own, so that their scores are independent samples."""
    return random.Random(f"repeat/{search_seed}/{number}/{repeat}").getrandbits(31)


class Sampler(Protocol):
    """Its proposals depend on the search's seed and its trials, and on nothing else.

    A new sampler over the same journal therefore carries on where the old one stopped.
    """

    description: str
    """Ends the plan's "16 trials ..."."""

    def __init__(self, state: SearchState) -> None:
        """`state` goes on changing as the search runs."""

    def propose(self, number: int) -> Config | None:
        """The config of the trial with this number, or None if the space is used up."""


def sampler_of(state: SearchState) -> Sampler:
    return pkgutil.resolve_name(SAMPLERS[state.spec.sampler])(state)


class GridSampler(Sampler):
    """The default point, and then the grid. No config is proposed twice."""

    description = "from the grid"

    def __init__(self, state: SearchState) -> None:
        self._state, self._spec = state, state.spec
        self._used = {identity(trial.config) for trial in state.trials.values()}
        self._grid = grid(self._spec.params)

    def propose(self, number: int) -> Config | None:
        point, first = self._spec.default_point, []
        if number == 0 and point is not None:
            # What has no default is drawn, or takes the grid's first value.
            first = [next(itertools.chain(self.candidates(0), grid(self._spec.params))) | point]
        for config in itertools.chain(first, self.candidates(number), self._grid):
            if identity(config) not in self._used:
                self._used.add(identity(config))
                return config
        return None

    def candidates(self, number: int) -> Iterator[Config]:
        """What a subclass tries first. If all are used, the grid finds a point that is left."""
        return iter(())


class RandomSampler(GridSampler):
    description = "drawn at random"

    def candidates(self, number: int) -> Iterator[Config]:
        generator = random.Random(f"config/{self._spec.seed}/{number}")
        for _ in range(_DRAWS):
            yield {name: draw(domain, generator) for name, domain in self._spec.params.items()}


def draw(domain: Domain, generator: random.Random) -> Any:
    if isinstance(domain, Choice):
        return generator.choice(domain.values)
    if isinstance(domain, Normal):
        return snap(domain, generator.gauss(domain.mean, domain.sd))
    low, high, step = domain.low, domain.high, domain.step or 1
    if domain.log and domain.integer:
        drawn = math.exp(generator.uniform(math.log(low), math.log(high + step)))
        return snap(domain, drawn // step * step)
    if domain.log:
        return snap(domain, math.exp(generator.uniform(math.log(low), math.log(high))))
    # Whole numbers at the ends get as wide a share as those between them.
    margin = step / 2 if domain.integer else 0
    return snap(domain, generator.uniform(low - margin, high + margin))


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
