"""The hyperparameters of Keras models."""

from typing import Any

from tuneyard.errors import InputError
from tuneyard.models import settings as rules
from tuneyard.models.settings import Settings

# Listed here so that a mistyped name is refused without importing Keras.
OPTIMIZERS = (
    *("Adam", "AdamW", "SGD", "RMSprop", "Nadam", "Adamax", "Adagrad", "Adadelta"),
    *("Adafactor", "Ftrl", "Lamb", "Lion", "Muon"),
)


def _widths(name: str, value: Any) -> list[int]:
    if isinstance(value, list | tuple) and all(map(rules.is_count, value)):
        return [int(width) for width in value]
    raise InputError(f"{name} must be a list of positive widths, such as [64,64]; got {value!r}.")


def _optimizer(name: str, value: Any) -> str | type:
    if isinstance(value, type):
        if hasattr(value, "apply_gradients"):
            return value
        raise InputError(f"{name} must be a Keras optimizer; got the class {value.__name__}.")
    if hasattr(value, "apply_gradients"):
        raise InputError(
            f"{name} must be a name or a class, since each trial makes its own. "
            f"Give {type(value).__name__} without calling it."
        )
    return rules.one_of(*OPTIMIZERS)(name, value)


SETTINGS = Settings(
    layers=([64, 64], _widths),
    lr=(1e-3, rules.POSITIVE),
    batch_size=(128, rules.COUNT),
    optimizer=("Adam", _optimizer),
    dropout=(0.0, rules.number("a number from 0 to below 1", lambda value: 0 <= value < 1)),
    weight_decay=(0.0, rules.NOT_NEGATIVE),
    scaling=("standard", rules.one_of("standard", "quantile", "embedding")),
    average_weights=(False, rules.switch),
)
