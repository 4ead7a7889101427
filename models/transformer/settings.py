"""The hyperparameters that every transformer has: their defaults and their valid values."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from tuneyard.core.family import Config
from tuneyard.errors import InputError, did_you_mean

DEFAULTS: Config = {"lr": 1e-4, "batch_size": 32, "warmup": 0.1, "weight_decay": 0.01}

_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "lr": ("a number above 0", lambda value: value > 0),
    "batch_size": ("a positive whole number", lambda value: value >= 1 and value == int(value)),
    "warmup": ("a fraction of all steps, from 0 to 1", lambda value: 0 <= value <= 1),
    "weight_decay": ("a number of 0 or more", lambda value: value >= 0),
}


def check(name: str, value: Any) -> Any:
    """One value of a setting, in its normal form."""
    if name not in _RULES:
        raise InputError(f'There is no hyperparameter "{name}". {did_you_mean(name, _RULES)}')
    rule, holds = _RULES[name]
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and holds(value)):
        raise InputError(f"{name} must be {rule}; got {value!r}.")
    return int(value) if name == "batch_size" else float(value)


def complete(config: Config) -> Config:
    """A trial's config with every setting present and checked. Other names pass through."""
    return config | {name: check(name, config.get(name, DEFAULTS[name])) for name in DEFAULTS}
