"""Hyperparameter search on Ray Tune that never loses work and ends in a usable model."""

import importlib
import sys
from typing import Any

if sys.platform == "win32":
    raise SystemExit("Tuneyard runs on Linux and macOS. On Windows, run it inside WSL 2.")

# Loaded on first use, so that importing the package costs nothing.
_HOMES = {
    "search": "api",
    "export": "api",
    "load": "models.exported",
    "AutoClassifier": "launch.estimators",
    "AutoRegressor": "launch.estimators",
    "Tuner": "launch.tuner.entry",
    "run": "launch.tuner.entry",
    "hyperparameter_search": "launch.trainer",
    "SearchSpace": "spec.space",
    "KerasModel": "models.keras.model",
    "KerasTrainable": "trainables.keras",
    "TransformerModel": "models.transformer.model",
    "TransformerTrainable": "trainables.transformer",
    "TuneyardError": "errors",
    "InputError": "errors",
    "SearchFailed": "errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuneyard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tuneyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
