"""Samplers choose the next trial's config. The grid and random search are here."""

import itertools
import math
import pkgutil
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tuneyard.core import domains
from tuneyard.core.domains import PENDING, Choice, Complete, Computed, Domain, Normal, Range
from tuneyard.core.family import Config
from tuneyard.core.registry import SAMPLERS
from tuneyard.decisions.state import SearchState
from tuneyard.spec.search_spec import NO_LIMIT, SearchSpec

_DRAWS = 64
"""Repeats in a row after which a finite space is taken to be nearly used up."""

Avoid = Callable[[Config], bool]
"""True of a config that would have to wait for room. A sampler with a choice passes it over."""


def trial_seed(search_seed: int, number: int) -> int:
    return random.Random(f"trial/{search_seed}/{number}").getrandbits(31)


def repeat_seed(search_seed: int, number: int, repeat: int) -> int:
    """Each finalist has seeds of its own, so that their scores are independent samples."""
    return random.Random(f"repeat/{search_seed}/{number}/{repeat}").getrandbits(31)


def as_it_is(config: Config, seed: int) -> Config:
    """The `Complete` of a space that has no functions."""
    return config


class Sampler:
    """Proposes the default point, then its `candidates`, then the grid. None is proposed twice.

    It goes only by the search's seed, its trials and what it is told to avoid. A new sampler over
    the same journal therefore carries on where the old one stopped.
    """

    description: str
    """What the plan says of it, after "16 trials"."""

    def __init__(self, state: SearchState) -> None:
        """`state` goes on changing as the search runs."""
        self._state, self._spec = state, state.spec
        self._used = {domains.identity(trial.config) for trial in state.trials.values()}
        self._grid = grid(self._spec.params)
        listed: Sequence[Config | None] = [state.spec.default_point, *state.spec.portfolio[1:]]
        policy = state.spec.policy
        self._listed = policy.points if policy.repeats_configs else listed
        if policy.searcher:
            self.description = f"chosen by {policy.searcher}"

    def propose(
        self, number: int, complete: Complete = as_it_is, avoid: Avoid | None = None
    ) -> Config | None:
        """The config of the trial with this number, or None if the space is used up."""
        spec, first, is_added = self._spec, [], bool(self._state.to_add)
        if (point := self._point(number)) is not None:
            # What the point leaves out is drawn, or takes the grid's first value.
            drawn = next(itertools.chain(self.candidates(number), grid(spec.params))) | point
            # An added value may switch on a range that the sampler has left out as unused.
            rest, left = random.Random(f"rest/{spec.seed}/{number}"), spec.params.items()
            first = [drawn | {n: draw(one, rest) for n, one in left if drawn.get(n) == PENDING}]
        seeds = random.Random(f"complete/{spec.seed}/{number}")
        preferred = itertools.filterfalse(avoid, self.candidates(number)) if avoid else ()
        for drawn in itertools.chain(first, preferred, self.candidates(number), self._grid):
            config = complete(domains.active(drawn, spec.only_if), seeds.getrandbits(31))
            is_new = domains.identity(config) not in self._used
            if is_new or is_added or spec.policy.repeats_configs:
                self._used.add(domains.identity(config))
                return config
        return None

    def _point(self, number: int) -> Config | None:
        """The settings that a user has added; or else the next listed, less any steered away."""
        state, spec = self._state, self._spec
        if state.to_add:
            return state.to_add[0]
        turn = number - (sum(trial.added for trial in state.trials.values()) if spec.former else 0)
        if turn >= len(self._listed) or (point := self._listed[turn]) is None:
            return None
        return {n: v for n, v in point.items() if n not in spec.former or v in spec.params[n]}

    def candidates(self, number: int) -> Iterator[Config]:
        """The configs to try, in order. If all are used, the grid finds a point that is left."""
        return iter(())


def sampler_of(state: SearchState) -> Sampler:
    return pkgutil.resolve_name(SAMPLERS[state.spec.sampler])(state)


class GridSampler(Sampler):
    description = "from the grid"


class RandomSampler(Sampler):
    description = "drawn at random"

    def candidates(self, number: int) -> Iterator[Config]:
        generator = random.Random(f"config/{self._spec.seed}/{number}")
        params = self._spec.params
        points = list(grid({name: params[name] for name in self._spec.crossed}))
        for _ in range(_DRAWS):
            drawn = {name: draw(domain, generator) for name, domain in params.items()}
            yield drawn | points[number % len(points)]


def draw(domain: Domain, generator: random.Random) -> Any:
    if isinstance(domain, Computed):
        return PENDING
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
    if isinstance(domain, Choice | Computed):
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


def trial_limit(state: SearchState) -> int | None:
    """How many trials are planned. None if the search goes on until it is stopped."""
    spec, configs = state.spec, [*state.to_add, *(one.config for one in state.trials.values())]
    outside = sum(any(c[n] not in spec.params[n] for n in spec.former if n in c) for c in configs)
    return planned if (planned := planned_trials(spec, outside)) < NO_LIMIT else None


def planned_trials(spec: SearchSpec, outside: int = 0) -> int:
    """How many trials the search runs if time allows, with so many `outside` its present space."""
    sizes = [_size(domain, spec.sampler) for domain in spec.params.values()]
    if spec.policy.repeats_configs or not (points := math.prod(sizes)):
        return spec.trials or 0
    if spec.only_if and points <= 10_000:
        configs = (domains.active(point, spec.only_if) for point in grid(spec.params))
        points = len(set(map(domains.identity, configs)))
    return min(points + outside, spec.trials or NO_LIMIT)


def _size(domain: Domain, sampler: str) -> int:
    """How many values it has. 0 if they cannot be counted."""
    if isinstance(domain, Range) and (step := domain.step or float(domain.integer)):
        return round((domain.high - domain.low) / step) + 1
    return 0 if isinstance(domain, Computed) and sampler != "grid" else len(_countable(domain))


def _countable(domain: Domain) -> Sequence[Any]:
    if isinstance(domain, Choice | Computed):
        return domain.values if isinstance(domain, Choice) else [PENDING]
    if not isinstance(domain, Range) or not (step := domain.step or float(domain.integer)):
        return []
    multiples = range(round(domain.low / step), round(domain.high / step) + 1)
    return [snap(domain, multiple * step) for multiple in multiples]
