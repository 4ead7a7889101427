"""What the Launch form offers for a space, and the quick checks of each setting."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray import tune

from tuneyard.app.settings import (
    FLAGS,
    MORE,
    ON,
    SCRIPT,
    SPACE,
    Problems,
    Settings,
    own_problems,
    reporting,
)
from tuneyard.core.domains import Choice, Conditions, Domain
from tuneyard.core.family import Config, ModelFamily
from tuneyard.core.flags import COMMON_FLAGS, fields
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3
from tuneyard.decisions.state import SearchState
from tuneyard.engine.plan import new_folder
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.spec import hyperparameters
from tuneyard.spec.new import fitted_to_schedule
from tuneyard.spec.resolve import Resolved, resolve
from tuneyard.spec.search_spec import NO_LIMIT
from tuneyard.spec.space import FoundSpace, SearchSpace, find_space, space_names

_LAUNCH_SETTINGS = {SPACE, ON, MORE, SCRIPT, *SageMakerFlags.model_fields}


class _Unread(tune.Trainable):
    """Stands for the Trainable of a user's file, which is imported by Check and Start only."""


@dataclass(frozen=True)
class SpaceOptions:
    found: FoundSpace
    params: dict[str, Domain]
    """Those that the space declares."""
    usual: Config
    only_if: Conditions

    @property
    def family(self) -> ModelFamily | None:
        return self.found.family

    @property
    def own_file(self) -> bool:
        """Whether it is a user's file, whose family is unknown until Check or Start imports it."""
        return self.found.trainable is _Unread

    @property
    def tags(self) -> bool:
        return bool(self.family and self.family.takes_words)

    @property
    def backends(self) -> list[str]:
        possible = families() if self.own_file else filter(None, [self.family])
        return sorted({name for family in possible for name in family.backends})

    def takes(self, data_flag: str) -> bool:
        return bool(self.family and data_flag in fields(self.family.data_flags))

    @property
    def suited(self) -> tuple[str, ...]:
        """The hyperparameters whose range is chosen once the model is known."""
        return tuple(n for n in (self.family.suited if self.family else ()) if n not in self.params)

    def hyperparameters(self) -> dict[str, tuple[Domain, Any]]:
        """Each one's domain and default. The learning rate and the batch size come first."""
        others = self.family.defaults if self.family else {}
        domains = {name: Choice(values=[value]) for name, value in others.items()} | self.params
        names = [
            name
            for name in (*(self.params if self.only_if else ()), "lr", "batch_size", *domains)
            if name in domains
        ]
        return {
            name: (domains[name], self.usual.get(name, _any_value(domains[name])))
            for name in names
            if name not in (*COMMON_FLAGS, *_LAUNCH_SETTINGS)
        }

    def _resolved(self, settings: Settings) -> tuple[Resolved, Problems]:
        """What the settings come to once the faulty ones are left out, and what those are."""
        problems: Problems = {}
        flags = {name: value for name, value in settings.items() if name not in _LAUNCH_SETTINGS}
        if self.own_file:  # Check will tell what its model can do.
            flags = {n: flags[n] for n in flags if not (n in FLAGS and FLAGS[n].needs)}
        while True:
            try:
                return resolve(self.found, flags), problems
            except InputError as error:
                name = error.flag if error.flag in flags else list(flags)[-1]
                problems[name] = str(error)
                del flags[name]

    def sketch(self, settings: Settings) -> SearchState:
        """An empty search with the valid settings, to ask its scheduler and sampler about."""
        resolved, _ = self._resolved(settings)
        with suppress(InputError):  # `problems` reports it.
            return SearchState(fitted_to_schedule(self.found, resolved.spec, resolved.flagged))
        return SearchState(resolved.spec)

    def problems(self, settings: Settings) -> Problems:
        """Reads no data, runs no user's code and contacts nothing."""
        resolved, of_flags = self._resolved(settings)
        problems = own_problems(settings) | of_flags
        # What PBT may change can come from a file that is not read yet, or from more flags.
        if resolved.spec.schedule != "pbt" or not (self.own_file or MORE in settings):
            with reporting("schedule", problems):
                fitted_to_schedule(self.found, resolved.spec, resolved.flagged)
        if "output" in settings and not is_s3(settings["output"]):
            with reporting("output", problems):
                new_folder(settings.get(SPACE, ""), settings["output"])
        return problems


def _any_value(domain: Domain) -> Any:
    return domain.values[0] if isinstance(domain, Choice) else getattr(domain, "low", 0.0)


@functools.lru_cache(maxsize=32)
def space_options(space: str) -> SpaceOptions:
    if space in space_names():
        found = find_space(space)
    elif space == SCRIPT:
        about = "Any program that prints its score. Give each {name}'s values under More flags."
        found = FoundSpace(space, SearchSpace(stop=NO_LIMIT), _Unread, None, about)
    else:
        about = "A .py file of yours that defines SPACE."
        found = FoundSpace(space, SearchSpace(), _Unread, None, about)
    params = hyperparameters.declared(found.space, found.family)
    usual = hyperparameters.defaults(found.space, found.family, params)
    return SpaceOptions(found, params, usual, hyperparameters.conditions(found.space, found.family))
