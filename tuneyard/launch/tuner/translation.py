"""Translates the arguments of `ray.tune.Tuner` into a space, its flags and its policy.

Each setting keeps the meaning that it has in Ray, or is refused by name. One that only changes
what Ray prints gets a note.
"""

import datetime
import itertools
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from optuna.samplers import TPESampler
from ray import air, tune
from ray.tune import search
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, PopulationBasedTraining
from ray.tune.search import sample
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.variant_generator import parse_spec_vars

from tuneyard.core.credentials import is_masked, masked
from tuneyard.core.domains import Choice, Domain, flatten, unflatten
from tuneyard.core.usercode import live_config, name_of
from tuneyard.decisions.records import OWN_EPOCH
from tuneyard.engine import ray_compat
from tuneyard.errors import InputError
from tuneyard.launch.tuner.observer import RayObserver
from tuneyard.launch.tuner.searchers import Define, Optuna, Variants, drawable
from tuneyard.spec import hyperparameters
from tuneyard.spec.policy import Policy, Retention
from tuneyard.spec.request import FLAG_PREFIX
from tuneyard.spec.search_spec import NO_LIMIT, PbtSettings
from tuneyard.spec.space import StoredSpace

REFUSED_VARIABLES = {
    "TUNE_RESULT_DIR": "Give RunConfig a storage_path.",
    "RAY_AIR_LOCAL_CACHE_DIR": "Give RunConfig a storage_path.",
    "TUNE_RESTORE_RETRY_NUM": "Give FailureConfig more max_failures.",
    "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "A trial that loses its node always goes on.",
    "TUNE_ONLY_STORE_CHECKPOINT_SCORE_ATTRIBUTE": "The journal holds each checkpoint's metrics.",
}
PRINTING_VARIABLES = (
    "RAY_AIR_NEW_OUTPUT",
    "RAY_AIR_FULL_TRACEBACKS",
    "TUNE_PRINT_ALL_TRIAL_ERRORS",
)

_SAMPLERS = {"GPSampler": "bayes", "RandomSampler": "random"}
"""Tuneyard's nearest to each of Optuna's, for when that cannot draw. For any other it is `tpe`."""
_STEERING_FLAGS = {"sampler", "warm_start", "constraint", "metric", "mode"}
"""With one of these, Tuneyard's own sampler draws the trials."""
_SEARCHES = itertools.count()
"""Counts the searches that this process has begun."""


def translate(
    trainable: Any,
    param_space: Mapping[str, Any],
    tune_config: tune.TuneConfig,
    run_config: tune.RunConfig,
    flags: Mapping[str, Any],
) -> StoredSpace:
    if not isinstance(run_config, air.RunConfig):
        raise InputError("run_config must be a ray.tune.RunConfig, and not Ray Train's.")
    translation = _Translation(trainable, param_space, flags)
    translation.read(tune_config, run_config)
    return translation.space


def restored(space: StoredSpace, trainable: Any, param_space: Any) -> StoredSpace:
    """A search's own space, with the trainable and the objects as this process has them."""
    now = _Translation(trainable, param_space or {}, {}).space
    stored = hyperparameters.declared(space, None)
    for name, domain in hyperparameters.declared(now, None).items():
        if not space.define and not _is_same(stored.get(name), domain, space.objects | now.objects):
            raise InputError(
                f"param_space has other values of {name} than the search. To add values, name "
                f"them as a flag: restore(path, trainable, {name}=[...], trials=N)."
            )
    space.trainable, space.folder, space.warnings = trainable, now.folder, []
    space.objects |= now.objects
    return space


def _is_same(stored: Domain | None, given: Domain, objects: Mapping[str, Any]) -> bool:
    """An earlier release stored a credential itself, where there is now a label."""
    if isinstance(stored, Choice) and isinstance(given, Choice) and is_masked(str(given)):
        then, now = (live_config({"values": one.values}, objects) for one in (stored, given))
        return then == now
    return stored == given


def refuse_filesystem(filesystem: Any) -> None:
    if filesystem is not None:
        raise InputError("storage_filesystem is not supported. Give a folder or s3://BUCKET/NAME.")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def _numpy_is_seeded() -> bool:
    """`np.random.seed` drops the entropy that the global generator began with."""
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]


def _in_rows(name: str) -> str:
    """What a row of the journal calls one of Ray's counters."""
    return {"epoch": OWN_EPOCH, "training_iteration": "epoch"}.get(name, name)


def _first(given: Any) -> Any:
    """The first objective's metric or mode, where `OptunaSearch` lists several."""
    return given[0] if isinstance(given, list) else given


class _Translation:
    """Builds a space from Ray's settings, one group of them at a time."""

    def __init__(self, trainable: Any, param_space: Any, typed: Mapping[str, Any]) -> None:
        space = self.space = StoredSpace(trainable, gpu=0, stop=NO_LIMIT, sampler="random")
        space.name, space.objects, space.warnings = name_of(trainable), {}, []
        script = getattr(sys.modules["__main__"], "__file__", None)
        space.folder = str(Path(script).resolve().parent if script else Path.cwd())
        space.params = self._storable(dict(param_space), "")
        space.defaults = {"rank": "last"}
        self._flags, self._warn = space.flags, space.warnings.append
        flags = typed.keys() - flatten(space.params).keys()
        self._typed = {name.removeprefix(FLAG_PREFIX): typed[name] for name in flags}
        self._sets_params = len(flags) < len(typed)
        self._policy = space.policy = Policy(
            repeats_configs=True,
            nan_ends=False,
            ranks_all=True,
            lost_worker_fails=True,
            whole_results=True,
            shortest_stretch=0.05,  # Ray keeps what a trial reported just before its worker died.
            hides_gpus=False,
            sets_threads=False,
            seeds_epochs=False,
        )

    def read(self, tune_config: tune.TuneConfig, run_config: tune.RunConfig) -> None:
        self._earlier = next(_SEARCHES)
        """How many searches this process has begun before. It seeds an unseeded one."""
        self._observer = self.space.observer = RayObserver(self.space, run_config)
        self._flags |= {"metric": tune_config.metric, "mode": tune_config.mode}
        self._variables()
        self._scheduler(tune_config.scheduler)
        self._searcher(tune_config.search_alg, tune_config.num_samples)
        self._tune_config(tune_config)
        self._run_config(run_config)
        self._checkpoint_config(run_config.checkpoint_config)
        self.space.trial_attributes = {
            "stopping_criterion": run_config.stop if isinstance(run_config.stop, dict) else {},
            "max_failures": self._policy.max_failures,
            "log_to_file": self._policy.output_files or (None, None),
            "checkpoint_freq": run_config.checkpoint_config.checkpoint_frequency,
            "checkpoint_at_end": bool(self._policy.retention and self._policy.retention.at_end),
        }
        self._flags.setdefault("seed", self._seed())

    def _seed(self) -> int:
        """The seed of the trials' own draws. As in Ray, it differs among the searches of a loop."""
        if not _numpy_is_seeded():
            return self._earlier
        # Ray's searcher undoes this draw, so the next search may draw the same.
        return int(np.random.randint(2**30)) + (self._earlier if self._observer.searcher else 0)

    def _variables(self) -> None:
        for name in filter(_is_on, REFUSED_VARIABLES):
            raise InputError(f"{name} is not supported, so unset it. {REFUSED_VARIABLES[name]}")
        for name in filter(os.environ.get, PRINTING_VARIABLES):
            self._warn(f"{name} has no effect: Tuneyard prints its own progress and errors.")
        self._policy.enters_folder = os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        self._observer.writes_logs = not _is_on("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS")

    def _storable(self, value: Any, path: str) -> Any:
        """Puts a label in place of each credential, and of what JSON would not give back."""
        if isinstance(value, sample.Categorical):
            return tune.choice(self._storable(list(value.categories), path))
        if isinstance(value, Mapping) and set(value) == {"grid_search"}:
            return tune.grid_search(self._storable(list(value["grid_search"]), path))
        if type(value) is dict and all(isinstance(key, str) and "/" not in key for key in value):
            return {key: self._storable(item, f"{path}{key} ") for key, item in value.items()}
        if type(value) is list:
            return [self._storable(item, f"{path}{at} ") for at, item in enumerate(value)]
        searched = hyperparameters.holds_draws(value) or len(hyperparameters.points(value)) > 1
        has_grid = parse_spec_vars({"": value})[2]  # It may have only one value.
        if (searched or has_grid or not path) and not isinstance(value, sample.Domain):
            plain = dict(value) if isinstance(value, Mapping) else list(value)
            if type(plain) is type(value):
                raise InputError(f'The keys of {path or "param_space "}must be text with no "/".')
            kinds = f"{type(plain).__name__}, and not as a {type(value).__name__}"
            self.space.warnings.append(f"{path or 'param_space '}arrives as a {kinds}.")
            return self._storable(plain, path)
        value = value.item() if getattr(value, "shape", None) == () else value
        finite = not isinstance(value, float) or math.isfinite(value)
        is_scalar = value is None or (type(value) in (str, int, float, bool) and finite)
        is_secret = isinstance(value, str) and masked(value) != value
        if (is_scalar and not is_secret) or isinstance(value, sample.Domain):
            return value
        label = getattr(value, "__name__", type(value).__name__)
        if isinstance(value, tuple | float) and " at 0x" not in repr(value):
            label = repr(value)
        label = masked(value if is_secret else label)
        if self.space.objects.setdefault(label, value) is not value:
            label = f"{label} ({path.strip()})"
        self.space.objects[label] = value
        return hyperparameters.Labelled(label)

    def _own_metric(self, settings: Mapping[str, Any], name: str) -> None:
        """Takes a searcher's or a scheduler's metric and mode, which must agree with others."""
        for flag in ("metric", "mode"):
            given, had = settings.get(flag), self._flags[flag]
            first, theirs = _first(given), _first(had)
            if first and theirs and first not in (theirs, "_metric"):
                raise InputError(f'{name} has the {flag} "{first}", not "{theirs}". Use only one.')
            self._flags[flag] = given if isinstance(given, list) else had or given

    def _searcher(self, searcher: Any, samples: int) -> None:
        if type(searcher) is search.ConcurrencyLimiter:
            if searcher.batch:
                raise InputError("ConcurrencyLimiter(batch=True) is not supported. Leave it out.")
            self._flags["concurrency"], searcher = searcher.max_concurrent, searcher.searcher
        searcher = searcher or search.BasicVariantGenerator()
        if type(searcher) not in (OptunaSearch, search.BasicVariantGenerator):
            raise InputError(
                f"The searcher {type(searcher).__name__} is not supported. Use OptunaSearch, or "
                "leave search_alg out for random search."
            )
        settings = ray_compat.settings_of(searcher)
        points = [
            {name: self._storable(one, f"{name} ") for name, one in point.items()}
            for point in settings["points_to_evaluate"]
        ]
        self._policy.points = [hyperparameters.to_json("A point", flatten(one)) for one in points]
        steered = self._sets_params or bool(self._typed.keys() & _STEERING_FLAGS)
        seed = self._typed.get("seed", None if _numpy_is_seeded() else self._earlier)
        basics = self.space, seed, self._flags["schedule"] == "asha"
        if type(searcher) is OptunaSearch:
            self._flags["trials"] = samples
            if self._optuna(searcher, points, steered or "seed" in self._typed):
                self._observer.searcher = optuna = Optuna(*basics)
                optuna.search = searcher
        else:
            self._flags["concurrency"] = settings["max_concurrent"] or None
            self._flags["trials"] = ray_compat.count_variants(drawable(self.space), points, samples)
            variants = Variants(*basics)
            variants.points = points
            variants.options = {n: settings[n] for n in ("constant_grid_search", "random_state")}
            self._observer.searcher = None if steered else variants
        if samples == -1:
            self._flags["trials"] = NO_LIMIT

    def _optuna(self, searcher: OptunaSearch, points: list[Any], steered: bool) -> bool:
        """Returns whether Optuna itself is to draw the trials."""
        space, settings = self.space, ray_compat.settings_of(searcher)
        self._own_metric(settings, "OptunaSearch")
        if settings["storage"]:
            raise InputError("OptunaSearch(storage=...) is not supported. The journal stores all.")
        if hyperparameters.grids(space):
            raise InputError("OptunaSearch takes no tune.grid_search. Use tune.choice.")
        if space.pbt:
            raise InputError("As in Ray, PBT takes no searcher. Leave out OptunaSearch.")
        if given := settings["space"]:
            if hyperparameters.holds_draws(space.params):
                raise InputError("Give the space to OptunaSearch or as param_space, not to both.")
            space.define = Define(given, flatten(space.params))
        elif not steered:
            ray_compat.set_points(searcher, points)
            metric, mode = self._flags["metric"], self._flags["mode"]
            searcher.set_search_properties(metric, mode, drawable(space))
        sampler = type(settings["sampler"]).__name__ if settings["sampler"] else "TPESampler"
        self._flags["sampler"] = _SAMPLERS.get(sampler, "tpe")
        self._flags |= {} if settings["seed"] is None else {"seed": settings["seed"]}
        now = ray_compat.settings_of(searcher)  # It may just have got its space and its study.
        draws = bool(searcher.metric and searcher.mode and now["space"] and not steered)
        if draws:
            self._policy.searcher = f"Optuna's {sampler}"
            if not settings["sampler"] and settings["seed"] is None and not _numpy_is_seeded():
                now["ot_study"].sampler = TPESampler(seed=self._earlier)
        elif settings["evaluated_rewards"]:
            raise InputError("Tuneyard's samplers take no evaluated_rewards. Use warm_start=.")
        return draws

    def _scheduler(self, scheduler: Any) -> None:
        self._flags["schedule"] = "random"
        if scheduler is None or type(scheduler) is FIFOScheduler:
            return
        name, settings = type(scheduler).__name__, ray_compat.settings_of(scheduler)
        readers = {ASHAScheduler: self._asha, PopulationBasedTraining: self._pbt}
        if type(scheduler) not in readers:
            raise InputError(
                f"The scheduler {name} is not supported, since its state could not be resumed "
                "exactly. Use ASHAScheduler or PopulationBasedTraining."
            )
        self._own_metric(settings, name)
        if not self._flags["mode"]:
            raise InputError(f"{name} needs a metric and a mode. Give them in TuneConfig.")
        clock = settings["time_attr"]
        if clock in ("time_total_s", "time_since_restore", "time_this_iter_s", "timestamp"):
            raise InputError(
                f'{name} has the time_attr "{clock}", and decisions by the clock cannot be resumed '
                'exactly. Pass time_attr="training_iteration".'
            )
        self._policy.clock = _in_rows(clock)
        readers[type(scheduler)](settings)

    def _stop_at(self, name: str, goal: float) -> None:
        if name == "epoch":
            self._flags["stop"] = math.ceil(min(goal, self._flags["stop"]))
        elif goal < self._policy.stop_at.get(name, math.inf):
            self._policy.stop_at[name] = goal

    def _asha(self, settings: Mapping[str, Any]) -> None:
        if len(settings["brackets"]) > 1 or not settings["stop_last_trials"]:
            raise InputError("ASHAScheduler runs with brackets=1 and stop_last_trials=True only.")
        self._flags |= {name: settings[name] for name in ("grace_period", "reduction_factor")}
        self._flags["schedule"] = "asha"
        self._stop_at(self._policy.clock, settings["max_t"])

    def _pbt(self, settings: Mapping[str, Any]) -> None:
        if settings["custom_explore_fn"]:
            raise InputError("PBT's custom_explore_fn is not supported. Use hyperparam_mutations.")
        if settings["require_attrs"] and settings["time_attr"] != "training_iteration":
            self._policy.required = [settings["time_attr"]]
        self._flags |= {"schedule": "pbt", "grace_period": settings["perturbation_interval"]}
        mutations = flatten(settings["hyperparam_mutations"])
        draws = {name: self._mutation(name, one) for name, one in mutations.items()}
        self.space.resamplers = draws
        # As in Ray, a mutation also draws the first value of what the space leaves out.
        given = flatten(self.space.params)
        self.space.params = unflatten(given | draws | given)
        self.space.pbt = PbtSettings(
            mutations={name: hyperparameters.from_ray(name, one) for name, one in draws.items()},
            burn_in=math.ceil(settings["burn_in_period"]),
            quantile=settings["quantile_fraction"],
            resample=settings["resample_probability"],
            factors=settings["perturbation_factors"],
            synchronous=settings["synch"],
        )

    def _mutation(self, name: str, given: Any) -> sample.Domain:
        if isinstance(given, list | tuple):
            return tune.choice(self._storable(list(given), f"{name} "))
        return given if isinstance(given, sample.Domain) else tune.sample_from(given)

    def _tune_config(self, config: tune.TuneConfig) -> None:
        flags, policy, budget = self._flags, self._policy, config.time_budget_s
        if config.chdir_to_trial_dir != tune.TuneConfig().chdir_to_trial_dir:
            raise InputError("As in Ray, RAY_CHDIR_TO_TRIAL_DIR has replaced chdir_to_trial_dir.")
        flags["concurrency"] = config.max_concurrent_trials or flags.get("concurrency")
        if self.space.pbt and not self.space.pbt.synchronous:
            policy.most_unfinished = flags["concurrency"]
        is_delta = isinstance(budget, datetime.timedelta)
        flags["time_budget"] = budget.total_seconds() if is_delta else budget
        policy.reuses_workers = config.reuse_actors
        self._observer.namers = config.trial_name_creator, config.trial_dirname_creator
        named = flags["metric"] if isinstance(flags["metric"], list) else [flags["metric"]]
        named = [] if _is_on("TUNE_DISABLE_STRICT_METRIC_CHECKING") else named
        policy.required = [name for name in (*named, *(policy.required or ())) if name]
        if not flags["metric"] and flags["mode"]:
            flags["metric"] = "_metric"  # Ray's name for a score that is returned or yielded.
        elif not flags["metric"]:
            flags |= {"metric": "epoch", "mode": "max"}
            self._warn("TuneConfig names no metric, so trials are ranked by their length.")

    def _run_config(self, config: tune.RunConfig) -> None:
        """`sync_config` needs nothing: every file of a trial's is kept."""
        refuse_filesystem(config.storage_filesystem)
        policy, usual, home = self._policy, tune.RunConfig(), str(config.storage_path)
        date = f"_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}"
        date = "" if _is_on("TUNE_DISABLE_DATED_SUBDIR") else date
        policy.experiment = config.name or f"{self.space.name}{date}"
        if config.name or not date or home != usual.storage_path or _is_on("RAY_STORAGE"):
            self._flags["output"] = f"{home.rstrip('/')}/{policy.experiment}"
        if isinstance(config.stop, Mapping):
            for name in config.stop.keys() - {"done"}:  # That always ends a trial.
                self._stop_at(_in_rows(name), config.stop[name])
        elif config.stop:
            self._flags["checkpoint_freq"] = 1  # It must see each result before the next epoch.
        failures = config.failure_config
        policy.max_failures = failures.max_failures
        policy.gives_up = "any" if failures.fail_fast else "never"
        self.space.raises_failures = str(failures.fail_fast).lower() == "raise"
        if names := config.log_to_file:
            names = ("stdout", "stderr") if names is True else names
            policy.output_files = (names, names) if isinstance(names, str) else (names[0], names[1])
        for name in ("progress_reporter", "verbose"):
            if getattr(config, name) != getattr(usual, name):
                self._warn(f"RunConfig's {name} has no effect: Tuneyard shows its own leaderboard.")

    def _checkpoint_config(self, config: tune.CheckpointConfig) -> None:
        retention = self._policy.retention = Retention(
            count=config.num_to_keep,
            metric=config.checkpoint_score_attribute,
            mode=config.checkpoint_score_order,
            every=config.checkpoint_frequency or 0,
            at_end=config.checkpoint_at_end is not False and isinstance(self.space.trainable, type),
        )
        if not isinstance(self.space.trainable, type) and retention.every:
            self._flags.setdefault("checkpoint_freq", retention.every)
        # Ray asks a class for `load_checkpoint` only when it needs it.
        hooks, code = ("save_checkpoint", "load_checkpoint"), self.space.trainable
        lacks = any(getattr(code, hook, None) is getattr(tune.Trainable, hook) for hook in hooks)
        self._policy.loads_checkpoints = bool(self.space.pbt) or not lacks
        self._flags["keep"] = NO_LIMIT
        if "keep" in self._typed and not retention.count:  # Each keeps its best and its last.
            retention.count = 1
            if not retention.metric:
                retention.metric = str(_first(self._flags["metric"]))
                retention.mode = str(_first(self._flags["mode"]))
