"""The hyperparameters that every Keras model has: their defaults and their valid values."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from tuneyard.core.family import Config
from tuneyard.errors import InputError, did_you_mean

DEFAULTS: Config = {
    "layers": [64, 64],
    "lr": 1e-3,
    "batch_size": 128,
    "optimizer": "Adam",
    "dropout": 0.0,
    "weight_decay": 0.0,
    "scaling": "standard",
}

# Listed here so that a mistyped name is refused without importing Keras.
OPTIMIZERS = (
    *("Adam", "AdamW", "SGD", "RMSprop", "Nadam", "Adamax", "Adagrad", "Adadelta"),
    *("Adafactor", "Ftrl", "Lamb", "Lion", "Muon"),
)
SCALINGS = ("standard", "quantile", "embedding")


def check(name: str, value: Any) -> Any:
    """One value of a setting, in its normal form."""
    if name not in _CHECKS:
        raise InputError(f'There is no hyperparameter "{name}". {did_you_mean(name, _CHECKS)}')
    return _CHECKS[name](value)


def complete(config: Config) -> Config:
    """A trial's config with every setting present and checked. Other names pass through."""
    return config | {name: check(name, config.get(name, DEFAULTS[name])) for name in DEFAULTS}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def _layers(value: Any) -> list[int]:
    if isinstance(value, list | tuple) and all(map(_is_count, value)):
        return [int(width) for width in value]
    raise InputError(f"layers must be a list of positive widths, such as [64,64]; got {value!r}.")


def _batch_size(value: Any) -> int:
    if _is_count(value):
        return int(value)
    raise InputError(f"batch_size must be a positive whole number; got {value!r}.")


def _number(name: str, rule: str, holds: Callable[[float], bool]) -> Callable[[Any], float]:
    def checked(value: Any) -> float:
        if _is_number(value) and holds(value):
            return float(value)
        raise InputError(f"{name} must be a number {rule}; got {value!r}.")

    return checked


def _choice(name: str, value: Any, valid: tuple[str, ...]) -> str:
    for candidate in valid:
        if isinstance(value, str) and value.casefold() == candidate.casefold():
            return candidate
    raise InputError(f'There is no {name} "{value}". {did_you_mean(str(value), valid)}')


def _optimizer(value: Any) -> str | type:
    if isinstance(value, type):
        if hasattr(value, "apply_gradients"):
            return value
        raise InputError(f"optimizer must be a Keras optimizer; got the class {value.__name__}.")
    if hasattr(value, "apply_gradients"):
        raise InputError(
            f"optimizer must be a name or a class, since each trial makes its own. "
            f"Give {type(value).__name__} without calling it."
        )
    return _choice("optimizer", value, OPTIMIZERS)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "layers": _layers,
    "lr": _number("lr", "above 0", lambda value: value > 0),
    "batch_size": _batch_size,
    "optimizer": _optimizer,
    "dropout": _number("dropout", "from 0 to below 1", lambda value: 0 <= value < 1),
    "weight_decay": _number("weight_decay", "of 0 or more", lambda value: value >= 0),
    "scaling": lambda value: _choice("scaling", value, SCALINGS),
}
