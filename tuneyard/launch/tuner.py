"""`tuneyard.Tuner`: translates the arguments of `ray.tune.Tuner` into one search."""

import datetime
import itertools
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.tune import schedulers, search
from ray.tune.search import sample
from ray.tune.search.optuna import OptunaSearch

from tuneyard.api import carry_out
from tuneyard.core.domains import flatten, unflatten
from tuneyard.core.s3 import place
from tuneyard.core.usercode import name_of
from tuneyard.engine.plan import Plan, plan_search
from tuneyard.engine.ray_compat import settings_of
from tuneyard.errors import InputError, TrialsFailed
from tuneyard.launch.tuner_results import Callbacks, ResultGrid
from tuneyard.report.terminal import Terminal
from tuneyard.search.records import OWN_EPOCH
from tuneyard.spec import hyperparameters
from tuneyard.spec.resume import read_tuner_space
from tuneyard.spec.search_spec import NO_LIMIT, PbtSettings, TunerSettings
from tuneyard.spec.space import TunerSpace
from tuneyard.store.folder import SearchFolder


class Tuner:
    """Takes the place of `ray.tune.Tuner`. docs/migrating.md says how each argument is read.

    Args:
        **flags: Any of Tuneyard's own search flags, such as `mlflow="off"` or `keep=10`.
    """

    def __init__(
        self,
        trainable: Any,
        *,
        param_space: dict[str, Any] | None = None,
        tune_config: tune.TuneConfig | None = None,
        run_config: tune.RunConfig | None = None,
        **flags: Any,
    ) -> None:
        self._space = _Translation(trainable, param_space, tune_config, run_config).space
        self._flags, self._retry_failed = flags, False
        self._folder: SearchFolder | None = None

    def fit(self) -> ResultGrid:
        """Runs the search. As in Ray, trials that fail are among its results."""

        def planner(scratch: Path) -> Plan:
            plan = plan_search(self._space, self._unused_output() | self._flags, scratch)
            self._folder = plan.folder
            return replace(plan, retry_failed=self._retry_failed)

        try:
            carry_out(planner)
        except TrialsFailed as error:
            run_config = self._space.arguments["run_config"]
            if run_config and run_config.failure_config.fail_fast == "raise":
                raise
            Terminal(stderr=True).say(str(error), "red")
        return self.get_results()

    def _unused_output(self) -> dict[str, str]:
        """Ray would write a second experiment over the first."""
        wanted = self._space.flags.get("output")
        if not wanted or {"resume", "output"} & set(self._flags):
            return {}
        names = itertools.chain([wanted], (f"{wanted}-{count}" for count in itertools.count(2)))
        output = next(name for name in names if not _is_taken(name))
        if output != wanted:
            Terminal().warn(
                f"{wanted} is in use, so this search goes to {output}. Tuner.restore continues an "
                "earlier search."
            )
        return {"output": output}

    def get_results(self) -> ResultGrid:
        if self._folder is None:
            raise RuntimeError("There are no results yet. Call fit(), or use Tuner.restore.")
        return ResultGrid(self._folder, self._space.objects)

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        _refuse_filesystem(storage_filesystem)
        folder = SearchFolder(place(path))
        return folder.exists() and folder.read_spec().tuner is not None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: dict[str, Any] | None = None,
        storage_filesystem: Any = None,
        **flags: Any,
    ) -> Self:
        """The search in `path`, to go on with `fit`. Flags extend it, as in `trials=100`."""
        if not cls.can_restore(path, storage_filesystem):
            raise InputError(f"{path} holds no search that tuneyard.Tuner began.")
        if not resume_unfinished:
            raise InputError(
                "resume_unfinished=False is not supported: unfinished trials always go on. "
                "get_results() reads a search without running it."
            )
        folder = SearchFolder(place(path))
        stored = read_tuner_space(folder.read_spec(), folder)
        arguments = stored.arguments | ({"param_space": param_space} if param_space else {})
        tuner = cls(trainable, **arguments, **flags, resume=str(folder.path))
        tuner._space.name, tuner._folder = stored.name, folder
        tuner._retry_failed = resume_errored or restart_errored
        if resume_errored:
            tuner._space.warnings.append("A failed trial keeps no checkpoint, so it starts again.")
        return tuner


def _is_taken(output: str) -> bool:
    return place(output).exists() and any(place(output).iterdir())


def _refuse_filesystem(filesystem: Any) -> None:
    if filesystem is not None:
        raise InputError("storage_filesystem is not supported. Give a folder or s3://BUCKET/NAME.")


class _Translation:
    """Each setting is carried over, warned of or refused."""

    def __init__(self, trainable: Any, param_space: Any, tune_config: Any, run_config: Any) -> None:
        space = self.space = TunerSpace(trainable, gpu=0, stop=NO_LIMIT, sampler="random")
        space.arguments = {
            "param_space": param_space,
            "tune_config": tune_config,
            "run_config": run_config,
        }
        space.name, space.objects, space.warnings = name_of(trainable), {}, []
        script = getattr(sys.modules["__main__"], "__file__", None)
        space.folder = str(Path(script).resolve().parent if script else Path.cwd())
        space.settings = TunerSettings()
        space.params = self._storable(dict(param_space or {}), "")
        self._flags, self._warn = space.flags, space.warnings.append
        tune_config, run_config = tune_config or tune.TuneConfig(), run_config or tune.RunConfig()
        self._flags |= {"metric": tune_config.metric, "mode": tune_config.mode}
        self._searcher(tune_config.search_alg)
        self._scheduler(tune_config.scheduler)
        self._tune_config(tune_config)
        self._run_config(run_config)
        self._checkpoint_config(run_config.checkpoint_config)

    def _storable(self, value: Any, path: str) -> Any:
        """Puts a label in place of each value that would not come back from JSON as it was."""
        if isinstance(value, sample.Categorical):
            return tune.choice(self._storable(list(value.categories), path))
        if isinstance(value, Mapping) and set(value) == {"grid_search"}:
            return tune.grid_search(self._storable(list(value["grid_search"]), path))
        if type(value) is dict and all(isinstance(key, str) and "/" not in key for key in value):
            return {key: self._storable(item, f"{path}{key} ") for key, item in value.items()}
        if type(value) is list:
            return [self._storable(item, f"{path}{at} ") for at, item in enumerate(value)]
        searched = hyperparameters.holds_draws(value) or len(hyperparameters.points(value)) > 1
        if searched and not isinstance(value, sample.Domain):
            plain = dict(value) if isinstance(value, Mapping) else list(value)
            if type(plain) is type(value):
                raise InputError(f'The keys of {path or "param_space "}must be text with no "/".')
            kinds = f"{type(plain).__name__}, and not as a {type(value).__name__}"
            self.space.warnings.append(f"{path or 'param_space '}arrives as a {kinds}.")
            return self._storable(plain, path)
        value = value.item() if getattr(value, "shape", None) == () else value
        finite = not isinstance(value, float) or math.isfinite(value)
        if value is None or (type(value) in (str, int, float, bool) and finite):
            return value
        if isinstance(value, sample.Domain) or not path:
            return value
        label = getattr(value, "__name__", type(value).__name__)
        if isinstance(value, tuple | float) and " at 0x" not in repr(value):
            label = repr(value)
        if self.space.objects.setdefault(label, value) is not value:
            label = f"{label} ({path.strip()})"
        self.space.objects[label] = value
        return hyperparameters.Labelled(label)

    def _own_metric(self, settings: Mapping[str, Any], name: str) -> None:
        """Where `OptunaSearch` lists several objectives, the others may name only the first."""
        for flag in ("metric", "mode"):
            given, had = settings.get(flag), self._flags[flag]
            first, theirs = (one[0] if isinstance(one, list) else one for one in (given, had))
            if first and theirs and first not in (theirs, "_metric"):
                raise InputError(f'{name} has the {flag} "{first}", not "{theirs}". Use only one.')
            self._flags[flag] = given if isinstance(given, list) else had or given

    def _searcher(self, searcher: Any) -> None:
        if type(searcher) is search.ConcurrencyLimiter:
            self._flags["concurrency"] = searcher.max_concurrent
            if searcher.batch:
                self._warn("ConcurrencyLimiter(batch=True) has no effect: no trial waits.")
            searcher = searcher.searcher
        if searcher is None:
            return
        name, settings = type(searcher).__name__, settings_of(searcher)
        if type(searcher) is OptunaSearch:
            self._optuna(settings)
        elif type(searcher) is search.BasicVariantGenerator:
            self._flags["concurrency"] = settings["max_concurrent"] or None
            if settings["constant_grid_search"]:
                raise InputError("constant_grid_search=True is not supported. Leave it out.")
            self._warn("The draws follow Tuneyard's seed=, and not a random_state of Ray's.")
        else:
            raise InputError(
                f"The searcher {name} is not supported, since its state could not be resumed "
                "exactly. Use OptunaSearch, or leave search_alg out for random search."
            )
        for point in settings["points_to_evaluate"]:
            stored = flatten(self._storable(point, ""))
            self.space.settings.points.append(hyperparameters.to_json(name, stored))

    def _optuna(self, settings: Mapping[str, Any]) -> None:
        self._own_metric(settings, "OptunaSearch")
        sampler = type(settings["sampler"]).__name__
        if sampler not in _SAMPLERS:
            raise InputError(f"OptunaSearch with {sampler} is not supported. Use its default, TPE.")
        if settings["sampler"]:
            self._warn(f"The arguments of {sampler} are not used. Tuneyard's seed= seeds it.")
        for name in ("storage", "evaluated_rewards"):
            if settings[name]:
                raise InputError(f"OptunaSearch({name}=...) is not supported. Leave it out.")
        self._flags |= {"sampler": _SAMPLERS[sampler]}
        self._flags["seed"] = settings["seed"]
        if given := settings["space"]:
            constants = flatten(self.space.arguments["param_space"] or {})
            if any(isinstance(value, sample.Domain) for value in constants.values()):
                raise InputError("Give the space to OptunaSearch or as param_space, not to both.")
            self.space.define = _Define(given, flatten(self.space.params))

    def _scheduler(self, scheduler: Any) -> None:
        self._flags["schedule"] = "random"
        if scheduler is None or type(scheduler) is schedulers.FIFOScheduler:
            return
        name, settings = type(scheduler).__name__, settings_of(scheduler)
        translate = {
            schedulers.ASHAScheduler: self._asha,
            schedulers.PopulationBasedTraining: self._pbt,
        }.get(type(scheduler))
        if translate is None:
            raise InputError(
                f"The scheduler {name} is not supported, since its state could not be resumed "
                "exactly. Use ASHAScheduler or PopulationBasedTraining."
            )
        self._own_metric(settings, name)
        if not self._flags["mode"]:
            raise InputError(f"{name} needs a metric and a mode. Give them in TuneConfig.")
        if (clock := settings["time_attr"]).startswith("time_"):
            raise InputError(
                f'{name} goes by "{clock}", and decisions by the clock cannot be resumed exactly. '
                'Pass time_attr="training_iteration".'
            )
        if clock != "training_iteration":
            self._warn(f'{name} counts reports, and does not read "{clock}".')
        translate(settings)

    def _asha(self, settings: Mapping[str, Any]) -> None:
        if len(settings["brackets"]) > 1 or not settings["stop_last_trials"]:
            raise InputError("ASHAScheduler runs with brackets=1 and stop_last_trials=True only.")
        self._flags |= {"schedule": "asha", "stop": settings["max_t"]}
        self._flags |= {name: settings[name] for name in ("grace_period", "reduction_factor")}

    def _pbt(self, settings: Mapping[str, Any]) -> None:
        if settings["custom_explore_fn"] or self.space.define:
            raise InputError("PBT runs without custom_explore_fn, and on a param_space only.")
        self._flags |= {"schedule": "pbt", "grace_period": settings["perturbation_interval"]}
        draws = {
            name: tune.choice(self._storable(list(one), f"{name} "))
            if isinstance(one, list | tuple)
            else one
            if isinstance(one, sample.Domain)
            else tune.sample_from(one)
            for name, one in flatten(settings["hyperparam_mutations"]).items()
        }
        self.space.resamplers = draws
        # As in Ray, a mutation also draws the first value of what the space leaves out.
        self.space.params = unflatten(draws | flatten(self.space.params))
        self.space.pbt = PbtSettings(
            mutations={name: hyperparameters.from_ray(name, one) for name, one in draws.items()},
            burn_in=math.ceil(settings["burn_in_period"]),
            quantile=settings["quantile_fraction"],
            resample=settings["resample_probability"],
            factors=settings["perturbation_factors"],
        )

    def _tune_config(self, config: tune.TuneConfig) -> None:
        flags, space, budget = self._flags, self.space, config.time_budget_s
        points = math.prod(len(hyperparameters.points(one)) for one in space.params.values())
        if points > 1 and flags["sampler"] != "random":
            raise InputError("OptunaSearch takes no tune.grid_search. Use tune.choice.")
        flags["trials"] = NO_LIMIT if config.num_samples == -1 else config.num_samples * points
        flags["concurrency"] = config.max_concurrent_trials or flags.get("concurrency")
        is_delta = isinstance(budget, datetime.timedelta)
        flags["time_budget"] = budget.total_seconds() if is_delta else budget
        if not flags["metric"] and flags["mode"]:
            flags["metric"] = "_metric"  # Ray's name for a score that is returned or yielded.
        elif not flags["metric"]:
            # Any trial may turn out to be the best by a metric that is named later.
            flags |= {"metric": "epoch", "mode": "max", "keep": flags["trials"]}
            self._warn("TuneConfig names no metric, so trials are ranked by their length.")
        for name in ("trial_name_creator", "trial_dirname_creator"):
            if getattr(config, name):
                self._warn(f"{name} has no effect: trials go by their numbers.")

    def _run_config(self, config: tune.RunConfig) -> None:
        _refuse_filesystem(config.storage_filesystem)
        space, stop = self.space, config.stop
        usual, home = tune.RunConfig(), str(config.storage_path)
        if config.name or config.storage_path != usual.storage_path:
            name = config.name or f"{space.name}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}"
            self._flags["output"] = f"{home.rstrip('/')}/{name}"
        if isinstance(stop, Mapping):
            goals, stop = dict(stop), None
            goals.pop("done", None)  # Always ends a trial.
            goals = {OWN_EPOCH if name == "epoch" else name: goal for name, goal in goals.items()}
            limit = goals.pop("training_iteration", NO_LIMIT)
            self._flags["stop"], space.settings.stop_at = min(self._flags["stop"], limit), goals
        elif stop:
            self._flags["checkpoint_freq"] = 1  # It must see each result before the next epoch.
            self._warn("A stopper starts afresh on resume, which is exact only if it has no state.")
        if stop or config.callbacks:
            space.observer = Callbacks(space, list(config.callbacks or []), stop)
        for callback in config.callbacks or []:
            if unused := Callbacks.unused_hooks(callback):
                self._warn(f"{type(callback).__name__}: {', '.join(unused)} will not be called.")
        space.settings.max_failures = config.failure_config.max_failures
        space.settings.fail_fast = bool(config.failure_config.fail_fast)
        for name in ("progress_reporter", "sync_config", "verbose", "log_to_file"):
            if getattr(config, name) != getattr(usual, name):
                self._warn(f"RunConfig's {name} has no effect. {_INSTEAD[name]}")

    def _checkpoint_config(self, config: tune.CheckpointConfig) -> None:
        self._flags.setdefault("checkpoint_freq", config.checkpoint_frequency or None)
        kept = "A kept trial has its best checkpoint and its last."
        if config.num_to_keep not in (None, 2):
            self._warn(f"num_to_keep has no effect. {kept}")
        if config.checkpoint_at_end is False:
            self._warn(f"checkpoint_at_end=False has no effect. {kept}")
        ranking = config.checkpoint_score_attribute, config.checkpoint_score_order
        if ranking[0] and ranking != (self._flags["metric"], self._flags["mode"]):
            self._warn("Checkpoints are ranked by the search's metric and mode, as trials are.")


_SAMPLERS = {
    "NoneType": "tpe",
    "TPESampler": "tpe",
    "GPSampler": "bayes",
    "RandomSampler": "random",
}
_INSTEAD = {
    "progress_reporter": "Tuneyard shows its own leaderboard.",
    "verbose": "Tuneyard shows its own leaderboard.",
    "sync_config": "Only checkpoints and logs are kept.",
    "log_to_file": "What trials print is always kept: see `tuneyard logs`.",
}


class _Define:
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
