"""Every use of Ray's undocumented parts, each with its reason.

They bind Ray's range to the minor releases that were tried. `tests/engine/test_ray_compat.py` fails
when Ray changes one of them.
"""

import functools
import gc
import itertools
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Number
from types import SimpleNamespace
from typing import Any

import ray
from pyarrow.fs import LocalFileSystem
from ray._private import parameter, ray_constants, services
from ray._private import utils as ray_utils
from ray._private import worker as ray_worker
from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia
from ray._private.node import Node
from ray.experimental import internal_kv
from ray.train._internal import session as ray_session
from ray.tune import PlacementGroupFactory, Trainable
from ray.tune.execution.class_cache import _ActorClassCache
from ray.tune.execution.placement_groups import resource_dict_to_pg_factory
from ray.tune.registry import _ParameterRegistry
from ray.tune.result import DEBUG_METRICS
from ray.tune.search import variant_generator
from ray.tune.trainable.metadata import _TrainingRunMetadata
from ray.tune.trainable.trainable import _DICT_CHECKPOINT_FILE_NAME
from ray.tune.tune import _build_resume_config_from_legacy_config
from ray.tune.utils import flatten_dict

from tuneyard.core.process import patched
from tuneyard.core.s3 import Place, S3Path

# The key-value store is the one place that every Ray process reaches without an actor.
kv_put = internal_kv._internal_kv_put
kv_get = internal_kv._internal_kv_get
kv_delete = internal_kv._internal_kv_del
kv_list = internal_kv._internal_kv_list

DICT_CHECKPOINT = _DICT_CHECKPOINT_FILE_NAME
"""Where `Trainable.save` pickles a dict that `save_checkpoint` returns. `restore` needs more."""


def own_logdir(logdir: str) -> dict[str, Any]:
    """Members for a Trainable class, or Ray makes a folder in ~/ray_results for each instance."""
    return {"_setup_logdir": lambda instance: setattr(instance, "_logdir", logdir)}


def set_iteration(instance: Trainable, iteration: int) -> None:
    """Only `Trainable.train` counts steps, and it adds Ray's own fields to every result."""
    instance._iteration = iteration


def clean_up_soon(trial: Any) -> None:
    """Tune keeps a stopped trial's actor for reuse, and calls no `cleanup` until it has a use."""
    trial.temporary_state.ray_actor.cleanup.remote()


class Workers:
    """The actors of a running Tune loop. Tune tells a scheduler nothing of them."""

    def __init__(self, shown_to_scheduler: Any) -> None:
        self._loop = loop = shown_to_scheduler._tune_controller
        self._manager = loop._actor_manager
        # With no trial out, Tune would wait for one here, and neither tick nor free its actors.
        ask = loop._update_trial_queue
        loop._update_trial_queue = lambda blocking: ask(blocking=False)

    def placed(self) -> set[str]:
        """The ids of the trials that have their resources, be their processes up yet or not."""
        actors = self._loop._trial_to_actor.items()
        return {trial.trial_id for trial, one in actors if self._manager.is_actor_started(one)}

    def held(self) -> dict[str, float]:
        return self._manager.get_live_actors_resources()

    def release_idle(self) -> None:
        """Tune would keep one for a later trial, however long that is in coming."""
        self._loop._cleanup_cached_actors(force_all=True)

    def drop(self, trial_id: str) -> None:
        """Ends a trial now. `stop_trial` alone would wait for its step, and reuse its actor."""
        trial = self._loop.get_trial(trial_id)
        if actor := self._loop._trial_to_actor.pop(trial, None):
            del self._loop._actor_to_trial[actor]
            actor.set_on_stop(None)
            actor.set_on_error(None)
            self._manager.clear_actor_task_futures(actor)
            self._manager.remove_actor(actor, kill=True)
        if trial in self._loop._staged_trials:
            self._loop._unstage_trial_with_resources(trial)
        self._loop.stop_trial(trial)


_sessions: list[Any] = [None]
"""Ray's own, then each running function's. A stopped one may end after the next has begun."""


@contextmanager
def tune_session(session: Any) -> Iterator[None]:
    """`tune.report`, `get_checkpoint` and `get_context` all ask one global object of Ray's."""
    if len(_sessions) == 1:
        _sessions[0] = ray_session._session
    _sessions.append(session)
    ray_session._session = session
    try:
        yield
    finally:
        _sessions.remove(session)
        ray_session._session = _sessions[-1]


def requested_resources(code: Any, config: dict[str, Any], any_class: bool) -> Any:
    """The `PlacementGroupFactory` that `tune.with_resources` gave code, which keeps it in private.

    With `any_class`, a class's own `default_resource_request` counts too. None if there is none.
    """
    asked = getattr(code, "_resources", None)
    if isinstance(code, type):
        asked = code.default_resource_request  # type: ignore[attr-defined]
        asked = asked if any_class or asked.__module__.startswith("ray.") else None
    if callable(asked) and not isinstance(asked, PlacementGroupFactory):
        asked = asked(config)
    return resource_dict_to_pg_factory(asked) if isinstance(asked, dict) else asked


def registered_parameters(registry: object) -> dict[str, Any] | None:
    """The values that `tune.with_parameters` holds as references. None for any other object."""
    if not isinstance(registry, _ParameterRegistry):
        return None
    return registry.to_flush | {name: ray.get(one) for name, one in registry.references.items()}


def located(where: Place) -> tuple[Any, str]:
    """As Ray names a place: by its file system, and its path there."""
    return (where.fs, where.key) if isinstance(where, S3Path) else (LocalFileSystem(), str(where))


def storage_context(search: Place, trial_folder: str) -> SimpleNamespace:
    """The paths of a `StorageContext`. A real one would lay out folders of its own."""
    filesystem, path = located(search)
    parent, _, name = path.rpartition("/")
    return SimpleNamespace(
        storage_filesystem=filesystem,
        storage_fs_path=parent,
        experiment_dir_name=name,
        experiment_fs_path=path,
        trial_dir_name=trial_folder,
        trial_fs_path=f"{path}/{trial_folder}",
    )


def settings_of(configured: object) -> dict[str, Any]:
    """The arguments of one of Ray's searchers or schedulers, which it keeps in private."""
    settings = {name.lstrip("_"): value for name, value in vars(configured).items()}
    if brackets := settings.get("brackets"):  # ASHA keeps its grace period only as a rung.
        settings["grace_period"] = brackets[0]._rungs[-1][0]
    return settings


def set_points(searcher: Any, points: list[dict[str, Any]]) -> None:
    """A searcher takes its `points_to_evaluate` only as it is made."""
    searcher._points_to_evaluate = points


def variants(
    space: dict[str, Any], points: list[dict[str, Any]], **options: Any
) -> Iterator[dict[str, Any]]:
    """The configs of a `BasicVariantGenerator`, without end. It gives them only inside trials."""
    spec = {"config": space}
    given = (variant_generator._get_preset_variants(spec, point, **options) for point in points)
    drawn = (variant_generator.generate_variants(spec, **options) for _ in itertools.count())
    for sample in itertools.chain(given, drawn):
        yield from [variant["config"] for _, variant in sample]  # Ray draws a whole grid at once.


def count_variants(space: dict[str, Any], points: list[dict[str, Any]], samples: int) -> int:
    return variant_generator._count_variants({"config": space, "num_samples": samples}, points)


resume_config = _build_resume_config_from_legacy_config
"""Reads the `resume` of `tune.run`."""


def summary_of(results: list[dict[str, Any]]) -> Any:
    """Holds a `Trial`'s `metric_analysis` and `metric_n_steps`: last, best and mean values."""
    summary = _TrainingRunMetadata()
    for result in results:
        for name, value in flatten_dict(result | {"config": {}}).items():
            if isinstance(value, Number) and name not in DEBUG_METRICS:
                summary.update_metric(name, value, result["training_iteration"])
    return summary


def fill_analysis(analysis: Any, filesystem: Any, path: str, frames: dict[str, Any]) -> None:
    """An `ExperimentAnalysis` reads these from a snapshot of Ray's, which a search has none of."""
    analysis._fs, analysis._experiment_fs_path = filesystem, path
    analysis._trial_dataframes = frames


def detected_resources() -> tuple[int, int]:
    """The CPUs and GPUs that `ray.init` would find. A plan needs them before Ray starts."""
    gpus = Nvidia.get_current_node_num_accelerators()
    visible = Nvidia.get_current_process_visible_accelerator_ids()
    cpus = ray_utils.get_num_cpus(override_docker_cpu_warning=True)
    return cpus, gpus if visible is None else min(gpus, len(visible))


def has_autoscaler() -> bool:
    """Ray has no call for this. The idle autoscaler of `ray start --head` counts too."""
    return bool(kv_get(b"AutoscalerMetricsAddress"))


def head_node_id() -> str:
    """`ray.nodes` marks the head by an internal resource only."""
    marked = (node for node in ray.nodes() if "node:__internal_head__" in node["Resources"])
    return next(node["NodeID"] for node in marked if node["Alive"])


def started_the_head() -> bool:
    """Whether this process started the cluster. No public call tells that from having joined."""
    return ray_worker._global_node.is_head()


@contextmanager
def quiet() -> Iterator[None]:
    """Silences Ray, which logs each lost worker at length. Tuneyard says what matters."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for logger in map(logging.getLogger, ("ray", "ray.tune", "ray.train", "ray.air")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def loopback_only() -> AbstractContextManager[None]:
    """Ray read its variable for this when it was imported, perhaps long ago in a notebook."""
    return patched(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def starting(dashboard: bool) -> Iterator[None]:
    """Around `ray.init`, which has no options for these."""
    # Without a dashboard, Ray would still start that process, for its usage reports alone. The
    # monitor only serves the dashboard, and the log monitor only `log_to_driver`.
    unused = ["start_log_monitor", *([] if dashboard else ["start_api_server", "start_monitor"])]
    with ExitStack() as stack:
        for name in unused:
            stack.enter_context(patched(Node, name, lambda *arguments, **options: None))
        # They would move `with_parameters`' values into a cluster that ends with the search.
        stack.enter_context(patched(ray_worker, "_post_init_hooks", []))
        # Another search on this machine may hold the usual port, and Ray would wait 3 s for it.
        any_port = functools.partial(parameter.RayParams, dashboard_agent_listen_port=0)
        stack.enter_context(patched(parameter, "RayParams", any_port))
        yield


def without_runtime_env() -> AbstractContextManager[None]:
    """Around a run of Tune, on a cluster that has this process's variables already.

    Tune passes a few on in a runtime environment, for which each worker starts Python twice.
    That adds up where each trial has a worker of its own.
    """
    as_actor = functools.cache(ray.remote)
    return patched(_ActorClassCache, "get", lambda cache, trainable: as_actor(trainable))


def shut_down_at_once() -> None:
    """Saves the second for which `ray.shutdown` waits on processes that hold nothing of ours."""
    if node := ray_worker._global_node:
        kill = node.kill_all_processes
        node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})
    gc.collect()  # Were another thread to free a Ray handle in mid-shutdown, Ray would exit.
    ray.shutdown()


def run_command_line() -> None:
    """`ray`, run by this Python, whose scripts may not be on PATH. It ends the process."""
    from ray.scripts.scripts import main

    # `ray start` lets no second node join on loopback, though Ray itself can run that way.
    if "--node-ip-address=127.0.0.1" in sys.argv and "--head" not in sys.argv:
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda address=None: "127.0.0.1"
    main()
