"""What the Launch form offers for a space, and the quick checks of each setting."""

import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray import tune

from tuneyard.app.settings import (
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
from tuneyard.core.family import Config, ModelFamily, family_of
from tuneyard.core.flags import CommandFlags, RunFlags, SearchFlags, fields
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3
from tuneyard.decisions.state import SearchState
from tuneyard.engine.plan import new_folder
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.spec import hyperparameters
from tuneyard.spec.new import pbt_settings, settle_schedule
from tuneyard.spec.request import sort_flags
from tuneyard.spec.search_spec import NO_LIMIT, Code, PbtSettings, SearchSpec
from tuneyard.spec.space import FoundSpace, SearchSpace, find_space, space_names

_FLAGS = {*SearchFlags.model_fields, *RunFlags.model_fields, *CommandFlags.model_fields}
_LAUNCH_SETTINGS = {SPACE, ON, MORE, SCRIPT, *SageMakerFlags.model_fields}
_FAMILY_FLAGS = {"backend", "distributed", "num_nodes"}


class _Unread(tune.Trainable):
    """Stands for the Trainable of a user's file, which is imported by Check and Start only."""


@dataclass(frozen=True)
class SpaceOptions:
    description: str
    space: SearchSpace
    trainable: Any
    params: dict[str, Domain]
    """Those that the space declares."""
    usual: Config
    only_if: Conditions

    @property
    def family(self) -> ModelFamily | None:
        return family_of(self.trainable)

    @property
    def own_file(self) -> bool:
        """Whether it is a user's file, whose family is unknown until Check or Start imports it."""
        return self.trainable is _Unread

    @property
    def tags(self) -> bool:
        return bool(self.family and self.family.data_kind == "tags")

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
            if name not in _FLAGS | _LAUNCH_SETTINGS
        }

    def preset(self, settings: Settings) -> dict[str, Any]:
        """The flags that hold where the form sets none."""
        own_data = {"data", "dataset_name"} & {*settings, *self.space.flags}
        return self.space.flags | ({} if own_data else self.space.sample)

    def sketch(self, settings: Settings) -> SearchState:
        """An empty search with the valid search flags, to ask its scheduler and sampler about."""
        preset, given = map(self._search_flags, (self.preset(settings), settings))
        if given.get("schedule") == "grid":
            given.pop("sampler", None)  # Check reports the conflict.
        flags = settle_schedule(preset, given, self.params)
        if not inspect.isclass(self.trainable):
            flags.setdefault("stop", NO_LIMIT)
        with suppress(InputError):  # `problems` reports it.
            flags["pbt"] = self.pbt_settings(settings) if flags["schedule"] == "pbt" else None
        code = Code(trainable="")
        return SearchState(SearchSpec(id="", space="", code=code, params=self.params, **flags))

    def _search_flags(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        valid: dict[str, Any] = {}
        for name in flags.keys() & fields(SearchFlags):
            with suppress(InputError):
                valid |= sort_flags({name: flags[name]}, self.trainable, ()).search
        return valid

    def pbt_settings(self, settings: Settings) -> PbtSettings:
        params = dict(self.params)
        for name in settings.keys() & self.hyperparameters():
            with suppress(InputError):  # Its own box reports it.
                params |= hyperparameters.typed({name: settings[name]}, self.params, self.family)
        return pbt_settings(FoundSpace("", self.space, self.trainable, None), params, self.only_if)

    def problems(self, settings: Settings) -> Problems:
        """Reads no data, runs no user's code and contacts nothing."""
        problems = own_problems(settings)
        flagged: dict[str, Domain] = {}
        unchecked = _LAUNCH_SETTINGS | (_FAMILY_FLAGS if self.own_file else set())
        for name in (name for name in settings if name not in unchecked):
            with reporting(name, problems):
                given = sort_flags({name: settings[name]}, self.trainable, self.params)
                flagged |= hyperparameters.typed(given.params, self.params, self.family)
        schedule = settings.get("schedule", self.preset(settings).get("schedule"))
        if schedule == "pbt" and not (self.own_file or MORE in settings):
            with reporting("schedule", problems):
                self.pbt_settings(settings)
        sampler = settings.get("sampler", "grid" if schedule == "grid" else None)
        for name, domain in flagged.items() if sampler == "grid" else ():
            with reporting(name, problems):
                hyperparameters.as_grid({name: domain}, self.usual, flagged)
        if "output" in settings and not is_s3(settings["output"]):
            with reporting("output", problems):
                new_folder(settings.get(SPACE, ""), settings["output"])
        return problems


def _any_value(domain: Domain) -> Any:
    return domain.values[0] if isinstance(domain, Choice) else getattr(domain, "low", 0.0)


@functools.lru_cache(maxsize=32)
def space_options(space: str) -> SpaceOptions:
    if space == SCRIPT:
        about = "Any program that prints its score. Give each {name}'s values under More flags."
        return SpaceOptions(about, SearchSpace(stop=NO_LIMIT), _Unread, {}, {}, {})
    if space not in space_names():
        return SpaceOptions(
            "A .py file of yours that defines SPACE.", SearchSpace(), _Unread, {}, {}, {}
        )
    found = find_space(space)
    params = hyperparameters.declared(found.space, found.family)
    usual = hyperparameters.defaults(found.space, found.family, params)
    title = (found.description or "").partition("\n")[0]
    only_if = hyperparameters.conditions(found.space, found.family)
    return SpaceOptions(title, found.space, found.trainable, params, usual, only_if)
