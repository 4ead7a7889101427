"""A family's hyperparameters, with their defaults and the rules for their values."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from tuneyard.core.family import Config
from tuneyard.core.usercode import live_config
from tuneyard.errors import InputError, did_you_mean

Rule = Callable[[str, Any], Any]
"""Takes a hyperparameter's name and value. Returns the value's normal form, or refuses it."""


class Settings:
    """Each is given as `name=(default, rule)`."""

    def __init__(self, **settings: tuple[Any, Rule]) -> None:
        self._declared = settings
        self.defaults: Config = {name: default for name, (default, _) in settings.items()}

    def __or__(self, other: "Settings") -> "Settings":
        """Those of both. A name that each declares in its own way raises `TypeError`."""
        new = {
            name: one for name, one in other._declared.items() if one != self._declared.get(name)
        }
        return Settings(**self._declared, **new)

    def with_defaults(self, **defaults: Any) -> "Settings":
        changed = {name: (default, self._declared[name][1]) for name, default in defaults.items()}
        return Settings(**self._declared | changed)

    def check(self, name: str, value: Any) -> Any:
        if name not in self._declared:
            hint = did_you_mean(name, self._declared)
            raise InputError(f'There is no hyperparameter "{name}". {hint}')
        _, rule = self._declared[name]
        return rule(name, value)

    def values(self, config: Config) -> Config:
        """Each setting's checked value in a trial: the config's, or else the default."""
        given = self.defaults | config
        return {name: self.check(name, given[name]) for name in self.defaults}

    def complete(self, config: Config) -> Config:
        """A trial's config with every setting present and checked. Other names pass through."""
        return config | self.values(config)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_count(value: Any) -> bool:
    return _is_finite(value) and value >= 1 and value == int(value)


def number(wanted: str, holds: Callable[[float], bool], kind: type = float) -> Rule:
    def rule(name: str, value: Any) -> Any:
        if _is_finite(value) and holds(value):
            return kind(value)
        raise InputError(f"{name} must be {wanted}; got {value!r}.")

    return rule


POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number of 0 or more", lambda value: value >= 0)
COUNT = number("a positive whole number", is_count, int)
SHARE = number("a number above 0, and at most 1", lambda value: 0 < value <= 1)
SEVERAL = number("a whole number from 2 to 65,536", lambda n: is_count(n) and 1 < n <= 2**16, int)


def switch(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise InputError(f"{name} must be true or false; got {value!r}.")


def one_of(*valid: str) -> Rule:
    """The names may be given in any case."""
    by_folded = {choice.casefold(): choice for choice in valid}

    def rule(name: str, value: Any) -> str:
        if choice := by_folded.get(str(value).casefold()):
            return choice
        raise InputError(f'There is no {name} "{value}". {did_you_mean(str(value), valid)}')

    return rule


def saved_config(config: Config) -> Config:
    """An export's config, with the classes and functions that it names imported."""
    try:
        return live_config(config)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The model was built with code that cannot be imported here: {error}."
        ) from error
