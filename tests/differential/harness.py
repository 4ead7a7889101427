"""The list of scripts, and the object through which a script reaches Ray or Tuneyard."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from unittest import mock

import ray.cloudpickle
from ray import tune

import differential

# Workers cannot import the tests, so the trainables travel whole.
ray.cloudpickle.register_pickle_by_value(differential)

TUNE_FIELDS = {field.name for field in dataclasses.fields(tune.TuneConfig)}
# Cheap and repeatable: one actor, one trial at a time. A script may override any of them.
DEFAULTS = {"metric": "score", "mode": "max", "reuse_actors": True, "max_concurrent_trials": 1}


@dataclasses.dataclass
class Script:
    run: Callable
    expected: dict
    quick: bool


SCRIPTS: dict[str, Script] = {}


def script(quick=False, **expected):
    """Registers a function that takes an `Api` and returns a dict of what it saw.

    `expected` holds some items of that dict under Ray. They show that the script does what its name
    says. Quick scripts run by default.
    """
    assert expected, "A script must state a fact about Ray's run."

    def register(function):
        assert function.__name__ not in SCRIPTS, f"Two scripts are called {function.__name__}."
        SCRIPTS[function.__name__] = Script(function, expected, quick)
        return function

    return register


class Api:
    """One side of the comparison: `ray.tune` or `tuneyard`, and an empty folder for its results.

    `extra` goes to every `Tuner` and `run`.
    """

    def __init__(self, module, folder, **extra):
        folder.mkdir()
        self.module, self.folder, self.extra = module, folder, extra
        self.names = (f"search{number}" for number in itertools.count())

    def fit(self, trainable, space=None, **options):
        """Fits a Tuner. Each option goes to TuneConfig or RunConfig, whichever has that field."""
        options = self.with_defaults(options)
        tuning = {name: options.pop(name) for name in TUNE_FIELDS & set(options)}
        return self.module.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(**tuning),
            run_config=tune.RunConfig(**options),
            **self.extra,
        ).fit()

    def run(self, run_or_experiment, **options):
        return self.module.run(run_or_experiment, **self.with_defaults(options), **self.extra)

    def restore(self, path, trainable, **options):
        return self.module.Tuner.restore(str(path), trainable, **options)

    def can_restore(self, path):
        return self.module.Tuner.can_restore(str(path))

    def with_defaults(self, options):
        place = {"name": next(self.names), "storage_path": str(self.folder), "verbose": 0}
        return DEFAULTS | place | options


def environment(**variables):
    """Sets environment variables for the length of a `with` block."""
    return mock.patch.dict(os.environ, variables)
