"""Ray's own searchers draw a `Tuner`'s trials, so that a seed gives the configs that it gives Ray.

A search stores its searcher as it was before the first trial. A resume replays the journal to it.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ray.tune.search.optuna import OptunaSearch
from ray.tune.utils import merge_dicts

from tuneyard.core.domains import PENDING, NotedConfig, flatten, unflatten
from tuneyard.core.process import private_randomness
from tuneyard.decisions.trial import Trial
from tuneyard.engine import ray_compat
from tuneyard.spec.functions import compute, value_at
from tuneyard.spec.hyperparameters import holds_function, to_json
from tuneyard.spec.space import StoredSpace


class Searcher:
    """One of Ray's searchers, followed as in Ray by the space's `sample_from` functions."""

    learns = False
    """Whether its draws depend on the results that it is told."""

    def __init__(self, space: StoredSpace, seed: int | None, has_asha: bool) -> None:
        """With no seed, it goes on from the state of the global generators, as Ray would."""
        self._space, self._has_asha = space, has_asha
        python, numpy = random.getstate(), np.random.get_state()
        if seed is not None:
            python, numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._generators, self._is_borrowed = (python, numpy), seed is None
        self._ids: dict[int, str] = {}
        self._next: NotedConfig | None = None

    def propose(self) -> NotedConfig:
        """The same config, until `issue` is called."""
        if self._next is None:
            # Ray draws from the global generators, which go on from where they stood at the start.
            with private_randomness():
                self._set_generators()
                drawn = self._suggest(str(len(self._ids)))
                self._next = NotedConfig(compute(self._space, drawn, None))
                self._next.attributes = drawn.attributes
                if self._has_asha:
                    np.random.random()  # Ray's ASHA draws a bracket for each trial.
                self._generators = random.getstate(), np.random.get_state()
        return self._next

    def is_new(self, trial: Trial) -> bool:
        """Whether the trial is yet to be taken from this searcher. A copy under PBT never is."""
        return trial.parent is None and trial.number not in self._ids

    def issue(self, number: int) -> None:
        self._ids[number], self._next = str(len(self._ids)), None

    def tell(self, number: int, result: dict[str, Any] | None) -> None:
        """How a trial has ended. It has no result if it failed."""

    def hand_back_generators(self) -> None:
        """If it has drawn on the script's seed, the script goes on from after those draws."""
        if self._is_borrowed:
            self._set_generators()

    def _set_generators(self) -> None:
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])

    def _suggest(self, trial_id: str) -> NotedConfig:
        raise NotImplementedError

    def _config(self, nested: Mapping[str, Any]) -> NotedConfig:
        config = NotedConfig()
        for name, declared in flatten(self._space.params).items():
            waits = holds_function(declared)
            config[name] = PENDING if waits else to_json(name, value_at(nested, name))
        return config


def drawable(space: StoredSpace) -> dict[str, Any]:
    """The space without its functions."""
    given = flatten(space.params).items()
    return unflatten({name: None if holds_function(one) else one for name, one in given})


class Variants(Searcher):
    """A `BasicVariantGenerator`: its points, and then the grid once for each sample."""

    points: list[dict[str, Any]] = []
    options: dict[str, Any] = {}
    _variants: Iterator[dict[str, Any]] | None = None

    def _suggest(self, trial_id: str) -> NotedConfig:
        if self._variants is None:
            self._variants = ray_compat.variants(drawable(self._space), self.points, **self.options)
        return self._config(next(self._variants))


class Optuna(Searcher):
    learns = True
    search: OptunaSearch

    def _suggest(self, trial_id: str) -> NotedConfig:
        nested = merge_dicts(drawable(self._space), self.search.suggest(trial_id))
        config = self._config(nested)
        if self._space.define:
            config.update({name: to_json(name, one) for name, one in flatten(nested).items()})
        config.note(ray_compat.settings_of(self.search)["ot_trials"][trial_id].user_attrs)
        return config

    def tell(self, number: int, result: dict[str, Any] | None) -> None:
        trial_id, told = self._ids[number], ray_compat.settings_of(self.search)["completed_trials"]
        if trial_id not in told:
            self.search.on_trial_complete(trial_id, result and flatten(result), result is None)


class Define:
    """The space of an `OptunaSearch` as one define-by-run function, with the constants."""

    def __init__(self, space: Any, constants: dict[str, Any]) -> None:
        self._space, self._constants = space, constants

    def __call__(self, trial: Any) -> dict[str, Any]:
        if callable(self._space):
            return self._constants | (self._space(trial) or {})
        for name, one in self._space.items():
            if hasattr(one, "choices"):
                trial.suggest_categorical(name, one.choices)
            else:
                suggest = trial.suggest_int if isinstance(one.low, int) else trial.suggest_float
                suggest(name, one.low, one.high, step=one.step, log=one.log)
        return self._constants
