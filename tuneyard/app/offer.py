"""What the Launch form offers for a space, and the quick checks of each setting."""

import functools
from contextlib import suppress
from typing import Any

from ray import tune

from tuneyard.app import settings
from tuneyard.app.settings import (
    FLAGS,
    LAUNCH_SETTINGS,
    MORE,
    SCRIPT,
    SPACE,
    Problems,
    Settings,
    reporting,
)
from tuneyard.core.declaring import fields
from tuneyard.core.domains import Choice, Domain
from tuneyard.core.extras import require
from tuneyard.core.flags import COMMON_FLAGS
from tuneyard.core.registry import families
from tuneyard.core.s3 import is_s3
from tuneyard.decisions.state import SearchState
from tuneyard.engine.plan import new_folder
from tuneyard.errors import InputError
from tuneyard.spec import hyperparameters
from tuneyard.spec.new import fitted_to_schedule, objectives
from tuneyard.spec.resolve import Setup, resolve
from tuneyard.spec.search_spec import BUILT_IN_METRICS, NO_LIMIT
from tuneyard.spec.space import FoundSpace, SearchSpace, find_space, space_names


class _Unread(tune.Trainable):
    """Stands for the Trainable of a user's file, which is imported by Check and Start only."""


class SpaceOptions:
    def __init__(self, found: FoundSpace) -> None:
        space, family = found.space, found.family
        self.found, self.family = found, family
        self.params = hyperparameters.declared(space, family)
        self.usual = hyperparameters.defaults(space, family, self.params)
        self.only_if = hyperparameters.conditions(space, family)
        self.suited = set(family.suited if family else ()) - self.params.keys()
        """The hyperparameters whose range is chosen once the model is known."""
        self.data_flags = fields(family.data_flags) if family else {}
        self.tags = bool(family and family.takes_words)
        self.writes = bool(family and family.writes)
        self.own_file = found.trainable is _Unread and found.name != SCRIPT
        """Whether it is a user's file, whose family is unknown until Check or Start imports it."""
        self.script = found.name == SCRIPT
        possible = families() if self.own_file else filter(None, [family])
        self.backends = sorted({name for one in possible for name in one.backends})

    def hyperparameters(self) -> dict[str, tuple[Domain, Any]]:
        """Each one's domain and default. The learning rate and the batch size come first."""
        others = self.family.defaults if self.family else {}
        domains = {name: Choice(values=[value]) for name, value in others.items()} | self.params
        first = [*self.params] if self.only_if else []
        return {
            name: (domains[name], self.usual.get(name, _any_value(domains[name])))
            for name in (*first, "lr", "batch_size", *domains)
            if name in domains and name not in (*COMMON_FLAGS, *LAUNCH_SETTINGS)
        }

    def _resolved(self, given: Settings) -> tuple[Setup, Problems]:
        """What the settings come to once the faulty ones are left out, and what those are."""
        problems: Problems = {}
        flags = {name: value for name, value in given.items() if name not in LAUNCH_SETTINGS}
        if self.own_file:  # Check will tell what its model can do.
            flags = {n: flags[n] for n in flags if not (n in FLAGS and FLAGS[n].needs)}
        while True:
            try:
                return resolve(self.found, flags), problems
            except InputError as error:
                if not flags:
                    raise  # The space itself is at fault.
                # If the same error has come again, the setting that it was laid at is innocent.
                problems = {name: said for name, said in problems.items() if said != error.message}
                name = error.flag if error.flag in flags else list(flags)[-1]
                problems[name] = error.message
                del flags[name]

    def sketch(self, given: Settings) -> SearchState:
        """An empty search with the valid settings, to ask its scheduler and sampler about."""
        resolved, _ = self._resolved(given)
        with suppress(InputError):  # `problems` reports it.
            return SearchState(fitted_to_schedule(self.found, resolved.spec, resolved.flagged))
        return SearchState(resolved.spec)

    def problems(self, given: Settings) -> Problems:
        """Reads no data, runs no user's code and contacts nothing."""
        resolved, of_flags = self._resolved(given)
        problems = settings.own_problems(given) | of_flags
        with reporting(SPACE, problems):
            require(self.family.extra if self.family else None, "This task")
        # What PBT may change can come from a file that is not read yet, or from more flags.
        if resolved.spec.schedule != "pbt" or not (self.own_file or MORE in given):
            with reporting("schedule", problems):
                fitted_to_schedule(self.found, resolved.spec, resolved.flagged)
        # Check will tell of a name such as val_loss/en, which comes from the data.
        of_data = "/" in given.get("metric", "") + given.get("constraint", "")
        if not (self.own_file or of_data or {"metric", "mode"} & settings.in_more(given)):
            with reporting("metric", problems):
                objectives(resolved.spec, BUILT_IN_METRICS if self.family else (), "val_loss")
        if "output" in given and not is_s3(given["output"]):
            with reporting("output", problems):
                new_folder(given.get(SPACE, ""), given["output"])
        return problems


def _any_value(domain: Domain) -> Any:
    return domain.values[0] if isinstance(domain, Choice) else getattr(domain, "low", 0.0)


@functools.lru_cache(maxsize=32)
def space_options(space: str, command: str = "") -> SpaceOptions:
    if space in space_names():
        return SpaceOptions(find_space(space))
    if space == SCRIPT:
        about = "Any program that prints its score. Each {name} in it gets a row of values below."
        unset = SearchSpace(params=dict.fromkeys(settings.placeholders(command)), stop=NO_LIMIT)
        return SpaceOptions(FoundSpace(space, unset, _Unread, None, about))
    about = "A .py file of yours that defines SPACE."
    return SpaceOptions(FoundSpace(space, SearchSpace(), _Unread, None, about))
