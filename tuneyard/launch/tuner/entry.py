"""The two ways in: `Tuner`, and `run`, which is built on it."""

import copy
import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.tune import ResumeConfig, schedulers, search

from tuneyard.api import carry_out
from tuneyard.core.s3 import place
from tuneyard.decisions.sources import Retry
from tuneyard.engine import ray_compat
from tuneyard.engine.plan import Plan, plan_search
from tuneyard.errors import InputError, SearchFailed, TrialsFailed
from tuneyard.launch.tuner.errors import as_exception
from tuneyard.launch.tuner.results import Analysis, ResultGrid
from tuneyard.launch.tuner.translation import refuse_filesystem, restored, translate
from tuneyard.report.terminal import Terminal
from tuneyard.spec.resume import read_stored_space
from tuneyard.spec.space import StoredSpace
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
        configs = tune_config or tune.TuneConfig(), run_config or tune.RunConfig()
        self._arguments, self._flags = (trainable, param_space or {}, *configs), flags
        self._retry: Retry | None = None
        self._space: StoredSpace | None = None
        self._folder: SearchFolder | None = None

    def fit(self) -> tune.ResultGrid:
        """Runs the search. As in Ray, trials that fail are among its results."""
        return ResultGrid(self._run())

    def _run(self) -> Analysis:
        if resumed := self._flags.get("resume"):
            folder = self._folder or SearchFolder.find(self._wanted_output(resumed))
            self._space = self._space or _stored(folder, *self._arguments[:2])
            flags = self._flags | {"resume": str(folder.path)}
        else:
            self._space = translate(*self._arguments, self._flags)
            flags = _unused_output(self._space.flags.get("output"), self._flags) | self._flags

        def planner(scratch: Path) -> Plan:
            plan = plan_search(self._space, flags, scratch)
            self._folder = plan.folder
            return replace(plan, retry=self._retry)

        try:
            carry_out(planner)
        except TrialsFailed as error:
            if self._space.raises_failures and (failed := self._analysis().failed):
                cause = getattr(failed[0].get_error(), "cause", None)
                raise as_exception(str(error), cause, TrialsFailed) from None
            Terminal(stderr=True).say(str(error), "red")
        except SearchFailed as error:
            raise as_exception(str(error), None, SearchFailed, tune.TuneError) from None
        return self._analysis()

    def _wanted_output(self, resume: Any) -> Any:
        """The search that the flag `resume` names. `True` stands for that of the `RunConfig`."""
        if resume is not True:
            return resume
        run_config = self._arguments[-1]
        named = run_config.name and f"{run_config.storage_path}/{run_config.name}"
        if not (output := self._flags.get("output") or named):
            raise InputError("resume=True needs the search's name, or its folder in its place.")
        return str(_newest(output).path)

    def get_results(self) -> tune.ResultGrid:
        return ResultGrid(self._analysis())

    def _analysis(self) -> Analysis:
        if not (self._folder and self._space):
            raise RuntimeError("There are no results yet. Call fit(), or use Tuner.restore.")
        return Analysis(self._folder, self._space)

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        refuse_filesystem(storage_filesystem)
        folder = _newest(path)
        return folder.exists() and folder.read_spec().code.stored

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
        folder = _newest(path)
        tuner = cls(trainable, **flags, resume=str(folder.path))
        tuner._folder, tuner._space = folder, _stored(folder, trainable, param_space)
        tuner._retry = "go on" if resume_errored else "restart" if restart_errored else None
        return tuner


def _stored(folder: SearchFolder, trainable: Any, param_space: Any) -> StoredSpace:
    return restored(read_stored_space(folder.read_spec(), folder), trainable, param_space)


def _namesakes(wanted: str) -> "itertools.chain[str]":
    return itertools.chain([wanted], (f"{wanted}-{count}" for count in itertools.count(2)))


def _is_taken(output: str) -> bool:
    return place(output).exists() and any(place(output).iterdir())


def _unused_output(wanted: str | None, flags: dict[str, Any]) -> dict[str, str]:
    """Ray would put a second experiment of one name into the folder of the first."""
    if not wanted or "output" in flags:
        return {}
    output = next(itertools.filterfalse(_is_taken, _namesakes(wanted)))
    if output != wanted:
        Terminal().warn(f"{wanted} is in use, so this search goes to {output}.")
    return {"output": output}


def _newest(path: str | os.PathLike[str]) -> SearchFolder:
    """As in Ray, a name stands for the latest search that was given it."""
    first = SearchFolder(place(path))
    taken = itertools.takewhile(_is_taken, _namesakes(str(first.path)))
    searches = filter(SearchFolder.exists, (SearchFolder(place(name)) for name in taken))
    named = [one for one in searches if one.read_spec().policy.experiment == first.path.name]
    return named[-1] if named else first


def run(
    run_or_experiment: Any,
    *,
    config: dict[str, Any] | None = None,
    resources_per_trial: Any = None,
    search_alg: Any = None,
    scheduler: Any = None,
    checkpoint_config: tune.CheckpointConfig | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    resume: bool | str | None = None,
    resume_config: ResumeConfig | None = None,
    raise_on_failed_trial: bool = True,
    export_formats: Any = None,
    **arguments: Any,
) -> tune.ExperimentAnalysis:
    """Takes the place of `ray.tune.run`.

    Args:
        **arguments: Those of `TuneConfig` and `RunConfig`, and any of Tuneyard's own search flags.
    """
    if export_formats:
        raise InputError("export_formats is not supported. Export from the winner's checkpoint.")
    kept = copy.copy(checkpoint_config) or tune.CheckpointConfig()
    kept.num_to_keep = keep_checkpoints_num or kept.num_to_keep
    kept.checkpoint_frequency = checkpoint_freq or kept.checkpoint_frequency
    kept.checkpoint_at_end = bool(checkpoint_at_end or kept.checkpoint_at_end)
    if checkpoint_score_attr:
        kept.checkpoint_score_attribute = checkpoint_score_attr.removeprefix("min-")
        kept.checkpoint_score_order = "min" if checkpoint_score_attr.startswith("min-") else "max"

    def fields_of(kind: Any) -> dict[str, Any]:
        return {name: arguments.pop(name) for name in kind.__dataclass_fields__ & arguments.keys()}

    tune_config = tune.TuneConfig(
        search_alg=search.create_searcher(search_alg) if type(search_alg) is str else search_alg,
        scheduler=schedulers.create_scheduler(scheduler) if type(scheduler) is str else scheduler,
        **fields_of(tune.TuneConfig),
    )
    failures = tune.FailureConfig(max_failures, fail_fast)
    nested = {"checkpoint_config": kept, "failure_config": failures}
    where = tune.RunConfig(**nested, **fields_of(tune.RunConfig))
    trainable = run_or_experiment
    if resources_per_trial and callable(trainable):
        # `with_resources` would mark the user's own function, for later runs too.
        own = trainable if isinstance(trainable, type) else tune.with_parameters(trainable)
        trainable = tune.with_resources(own, resources_per_trial)

    resume_config = resume_config or ray_compat.resume_config(resume or False)
    path = arguments.get("output") or f"{where.storage_path}/{where.name}"
    if resume_config and (resume is True or Tuner.can_restore(path)):
        kinds = ResumeConfig.ResumeType
        if resume_config.finished != kinds.SKIP:
            raise InputError("ResumeConfig(finished=...) is not supported. Leave it out.")
        goes_on, errored = resume_config.unfinished == kinds.RESUME, resume_config.errored
        retries = errored == kinds.RESUME, errored == kinds.RESTART
        tuner = Tuner.restore(path, trainable, goes_on, *retries, config, **arguments)
        if tuner._space and (observer := tuner._space.observer):
            observer.use(where)
    else:
        configs = {"tune_config": tune_config, "run_config": where}
        tuner = Tuner(trainable, param_space=config, **configs, **arguments)
    analysis = tuner._run()
    if raise_on_failed_trial and analysis.failed:
        raise tune.TuneError("Trials did not complete", analysis.failed)
    return analysis
