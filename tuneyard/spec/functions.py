"""Settings that a space's own functions give: `tune.sample_from`, and Optuna's define-by-run."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from ray.tune.search.variant_generator import generate_variants

from tuneyard.core import domains
from tuneyard.core.domains import PENDING, Choice, Domain, Range, choice, flatten, to_json
from tuneyard.core.family import Config
from tuneyard.core.process import private_randomness
from tuneyard.core.usercode import live_config
from tuneyard.errors import FROM_OPTUNA, InputError
from tuneyard.spec.space import SearchSpace

_EXPLORATIONS = 100


def complete(space: SearchSpace, config: Config, seed: int) -> Config:
    """The config with its `PENDING` values computed. They depend on it and on the seed alone."""
    with _seeded(seed):
        if space.define:
            return run_define(space.define, config, seed)[1]
        return compute(space, config, seed)


def compute(space: SearchSpace, config: Config, seed: int | None) -> Config:
    """Calls the space's `sample_from` functions, which draw from the global generators."""
    if not (pending := [name for name, value in config.items() if value == PENDING]):
        return config
    functions = {**flatten(space.params), **space.resamplers}
    asked = config | {name: functions[name] for name in pending}
    try:
        # As in Ray, a function sees the settings that are declared before it.
        variants = list(generate_variants(live_config(asked, space.objects), random_state=seed))
    except Exception as error:
        cause = error.__context__ or error
        raise InputError(f"{' or '.join(pending)} could not be computed: {cause!r}") from error
    _, drawn = variants[0] if seed is None else random.choice(variants)
    return config | {name: to_json(name, value_at(drawn, name)) for name in pending}


def value_at(nested: Any, name: str) -> Any:
    for part in name.split("/"):
        nested = nested[part]
    return nested


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with private_randomness():
        random.seed(seed)
        np.random.seed(seed)
        yield


def explore(define: Callable[[Any], Any]) -> dict[str, Domain]:
    """The hyperparameters of a define-by-run function, found by running it on random choices."""
    params: dict[str, Domain] = {}
    for seed in range(_EXPLORATIONS):
        with _seeded(seed):
            suggested, config = run_define(define, {}, seed)
        for name, value in config.items():
            new = suggested.get(name) or Choice(values=[value])
            old = params.setdefault(name, new)
            if isinstance(old, Range) and isinstance(new, Range):
                ends = {"low": min(old.low, new.low), "high": max(old.high, new.high)}
                params[name] = old.model_copy(update=ends)
            elif name in suggested and isinstance(old, Choice) and isinstance(new, Choice):
                params[name] = choice(old.values + new.values)
            elif old != new:
                params[name] = domains.Computed()
    return params


def run_define(
    define: Callable[[Any], Any], proposed: Config, seed: int
) -> tuple[dict[str, Domain], Config]:
    """What the function asks for, and the config. It gets the proposed values where they fit."""
    import optuna

    def stored(name: str, asked: Any) -> Domain:
        if isinstance(asked, optuna.distributions.CategoricalDistribution):
            return choice(to_json(name, asked.choices))
        integer = isinstance(asked, optuna.distributions.IntDistribution)
        # Optuna counts steps from the low end, and Ray from zero.
        steps = asked.low / (asked.step or 1)
        step = asked.step if math.isclose(steps, round(steps)) else None
        return Range(low=asked.low, high=asked.high, log=asked.log, integer=integer, step=step)

    class Proposing(optuna.samplers.RandomSampler):
        def sample_independent(self, study: Any, trial: Any, name: str, asked: Any) -> Any:
            domain, value = stored(name, asked), proposed.get(name, PENDING)
            if value not in domain:
                return super().sample_independent(study, trial, name, asked)
            if isinstance(domain, Choice):
                return asked.choices[to_json(name, asked.choices).index(value)]
            steps = (value - asked.low) / (asked.step or 1)
            return asked.low + round(steps) * asked.step if asked.step else value

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trial = optuna.create_study(sampler=Proposing(seed)).ask()
    try:
        returned = define(trial) or {}
    except Exception as error:
        raise InputError(f"The space's function failed: {error!r}") from error
    if not isinstance(returned, Mapping):
        raise InputError(
            f"The space's function returned {returned!r}. It must only suggest settings, and "
            f"return None or a dict of constants.\n{FROM_OPTUNA}"
        )
    suggested = {name: stored(name, one) for name, one in trial.distributions.items()}
    settings = trial.params | flatten(returned)
    config = domains.NotedConfig({name: to_json(name, one) for name, one in settings.items()})
    config.note(trial.user_attrs)
    return {name: one for name, one in suggested.items() if name not in returned}, config
