"""A search's trials in Ray's forms, which its `ResultGrid` and `ExperimentAnalysis` then read."""

import copy
import json
import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from ray import tune
from ray.tune.search.variant_generator import format_vars
from ray.tune.utils.util import SafeFallbackEncoder

from tuneyard.core.domains import flatten
from tuneyard.core.usercode import live_config
from tuneyard.decisions.records import OWN_EPOCH, RETURNED, Checkpoint, Part
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.engine import ray_compat
from tuneyard.engine.ray_compat import located
from tuneyard.engine.results import restored
from tuneyard.launch.tuner.errors import ERROR_PICKLE, read_error
from tuneyard.spec.search_spec import NO_LIMIT
from tuneyard.spec.space import StoredSpace
from tuneyard.store.folder import SearchFolder


class TrialView:
    """Stands for Ray's `Trial`, before callbacks and among the results."""

    PENDING, RUNNING, PAUSED = "PENDING", "RUNNING", "PAUSED"
    TERMINATED, ERROR = "TERMINATED", "ERROR"

    def __init__(
        self, folder: SearchFolder, state: SearchState, space: StoredSpace, trial: Trial
    ) -> None:
        vars(self).update(space.trial_attributes)
        self._folder, self._spec, self.trial = folder, state.spec, trial
        self.trial_id, self.trainable_name = trial.named.id, state.spec.space
        self.config = live_config(trial.config, space.objects)
        asked = ray_compat.requested_resources(space.trainable, self.config, True)
        usual = [{"CPU": state.spec.cpu, "GPU": state.spec.gpu or 0}]
        self.placement_group_factory = asked or tune.PlacementGroupFactory(usual)
        varied = {n: one for n, one in flatten(self.config).items() if n in state.spec.searched}
        self.evaluated_params = varied
        tag = format_vars({tuple(name.split("/")): value for name, value in varied.items()})
        self.experiment_tag = f"{trial.number}_{tag}".rstrip("_")
        self.experiment_dir_name = state.spec.policy.experiment or folder.path.name
        self.storage = ray_compat.storage_context(folder.path, trial.folder)
        self.path = self.local_path = self.logdir = self.storage.trial_fs_path
        self.local_experiment_path = self.remote_experiment_path = self.storage.experiment_fs_path
        self.relative_logdir = trial.folder
        self.status, self.checkpoint = "PENDING", None
        self.results: list[dict[str, Any]] = []
        self.kept: list[tuple[tune.Checkpoint, int]] = []
        """Its checkpoints with their epochs, the most valued last."""

    def __repr__(self) -> str:
        return self.trial.named.name

    def is_finished(self) -> bool:
        return self.status in ("TERMINATED", "ERROR")

    def has_checkpoint(self) -> bool:
        return self.checkpoint is not None

    @property
    def num_failures(self) -> int:
        return self.trial.failures

    @property
    def error_file(self) -> str | None:
        return f"{self.path}/error.txt" if self.trial.failures else None

    @property
    def pickled_error_file(self) -> str | None:
        return f"{self.path}/{ERROR_PICKLE}" if self.trial.failures else None

    @property
    def has_reported_at_least_once(self) -> bool:
        return bool(self.results)

    def get_ray_actor_ip(self) -> str | None:
        return None if self.is_finished() else self.last_result.get("node_ip")

    node_ip = property(get_ray_actor_ip)

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)

    def result(self, epoch: int) -> dict[str, Any]:
        """An epoch's result, as in Ray. The one after the last is what the code returned."""
        trial = self.trial
        found = restored(trial.reports.get(RETURNED if epoch > trial.epoch else epoch, {}))
        if "training_iteration" not in found:
            found = self._format2_result(epoch, found)
        was_stopped = trial.ending not in (None, "failed") and trial.returned is None
        found["done"] = bool(found.get("done") or (was_stopped and epoch == trial.epoch))
        if self._spec.code.kind == "function":
            found["checkpoint_dir_name"] = name = self.checkpoint_name(epoch)
            found |= {"should_checkpoint": True} if name else {}
        return found | {"trial_id": self.trial_id, "config": self.config}

    def checkpoint_name(self, epoch: int) -> str | None:
        at = bisect_left(epochs := self.trial.retained_epochs, epoch)
        return f"checkpoint_{at:06d}" if epochs[at : at + 1] == [epoch] else None

    def results_after(self, epoch: int) -> list[dict[str, Any]]:
        trial = self.trial
        has_returned = trial.returned is not None and RETURNED in trial.reports
        return [*map(self.result, range(epoch + 1, trial.epoch + has_returned + 1))]

    @property
    def last_result(self) -> dict[str, Any]:
        done = self.status == "TERMINATED" and self.trial.ending is not None
        if not self.results:
            known = {"trial_id": self.trial_id, "config": self.config}
            return known | {"done": True} if done else known
        return self.results[-1] | {"done": done, "experiment_tag": self.experiment_tag}

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        return ray_compat.summary_of(self.results).metric_analysis

    @property
    def metric_n_steps(self) -> dict[str, dict[str, Any]]:
        return ray_compat.summary_of(self.results).metric_n_steps

    @property
    def latest_checkpoint_result(self) -> SimpleNamespace | None:
        epoch = max((epoch for _, epoch in self.kept), default=0)
        return self.checkpoint and SimpleNamespace(
            checkpoint=self.checkpoint, metrics=self.result(epoch)
        )

    def find_checkpoints(self) -> None:
        """Sets `kept` to those that the policy retains, and `checkpoint` to the latest of them."""
        store = self._folder.checkpoints
        parts = self._format2_parts() + [(one, "last", one.epoch) for one in self.trial.retained]
        self.kept = [
            (tune.Checkpoint(*located(store.folder / saved.name / part)[::-1]), epoch)
            for saved, part, epoch in parts
        ]
        self.checkpoint = max(self.kept[::-1], key=lambda one: one[1])[0] if self.kept else None

    @cached_property
    def run_metadata(self) -> SimpleNamespace:
        """Where Ray's analysis looks for a trial's checkpoints."""
        retention = self._spec.policy.retention
        # A search that has asked for no limit of Ray's lists the latest checkpoint too.
        count = retention.count if retention and self._spec.keep >= NO_LIMIT else None
        found = [SimpleNamespace(checkpoint=one, metrics=self.result(at)) for one, at in self.kept]
        latest, best = self.latest_checkpoint_result, found[-(count or 0) :]
        manager = SimpleNamespace(latest_checkpoint_result=latest, best_checkpoint_results=best)
        return SimpleNamespace(checkpoint_manager=manager)

    def get_pickled_error(self) -> Exception | None:
        text = self.trial.error
        return read_error(text, self._folder.path / self.trial.folder) if text else None

    get_error = get_pickled_error

    def _format2_result(self, epoch: int, report: dict[str, Any]) -> dict[str, Any]:
        """Format 2 kept no whole results, so one is made from the epoch's row."""
        trial = self.trial
        row = {n: math.nan if one is None else one for n, one in trial.history[epoch - 1].items()}
        row |= {"epoch": row.pop(OWN_EPOCH)} if OWN_EPOCH in row else {}
        seconds = trial.seconds * epoch / trial.epoch
        return row | report | {"time_total_s": seconds, "training_iteration": epoch}

    def _format2_parts(self) -> list[tuple[Checkpoint, Part, int]]:
        """Format 2 retained no checkpoints, so the best and last parts of its one stand in."""
        trial = self.trial
        if not trial.checkpoints or (saved := trial.checkpoints[-1]).retained is not None:
            return []
        epochs: dict[Part, int] = {"best": trial.best_saved_epoch(saved), "last": saved.epoch}
        has = self._folder.checkpoints.has
        return [(saved, part, epoch) for part, epoch in epochs.items() if has(saved, part)]


class Analysis(tune.ExperimentAnalysis):
    """Ray's own, read from a search folder. Under PBT, it holds the final population."""

    def __init__(self, folder: SearchFolder, space: StoredSpace) -> None:
        state = folder.read_state()
        spec, trials = state.spec, state.trials
        # A copy that was made just as the code ended has trained nothing, and replaces nobody.
        idle = {n for n, t in trials.items() if t.ending == "done" and 0 < t.epoch == t.inherited}
        members = (t for n, t in trials.items() if n not in idle and t.replaced_by in (None, *idle))
        self.trials = [TrialView(folder, state, space, trial) for trial in members]
        kept = set(state.kept())
        for view in self.trials:
            view.status = "ERROR" if view.trial.ending == "failed" else "TERMINATED"
            view.results = view.results_after(0)
            if view.trial in kept:
                view.find_checkpoints()
        self.failed = [view for view in self.trials if view.status == "ERROR"]
        self._modes = spec.objectives if spec.metric != "epoch" else {}
        self.default_metric = spec.metric if self._modes else None
        self.default_mode = spec.mode if self._modes else None
        frames = {one.trial_id: _frame(one.results) for one in self.trials}
        ray_compat.fill_analysis(self, *located(folder.path), frames)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Any:
        """Ray's choice among the trials that have a finite score and are within the limits."""
        name, among = metric or self.default_metric, copy.copy(self)
        mode = mode or self._modes.get(name or "")
        if name and filter_nan_and_inf:
            among.trials = [one for one in self.trials if not _is_nan(one.last_result, name)]
        if scored := [one.trial.excess for one in among.trials if one.trial.can_win]:
            nearest = min(scored)
            among.trials = [one for one in among.trials if one.trial.excess <= nearest]
        return super(Analysis, among).get_best_trial(metric, mode, scope, filter_nan_and_inf)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))


class ResultGrid(tune.ResultGrid):
    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> tune.Result:
        """Ray would return a lone trial whatever its score."""
        best = super().get_best_result(metric, mode, scope, filter_nan_and_inf)
        name = metric or ray_compat.settings_of(self)["experiment_analysis"].default_metric
        if filter_nan_and_inf and _is_nan(best.metrics, name):
            raise RuntimeError(f"The only trial's {name} is NaN. results[0] gives it all the same.")
        return best


def _frame(results: list[dict[str, Any]]) -> pd.DataFrame:
    """The results as Ray has them, once it has read them back from `result.json`."""
    return pd.json_normalize(json.loads(json.dumps(results, cls=SafeFallbackEncoder)), sep="/")


def _is_nan(result: Mapping[str, Any], metric: str) -> bool:
    score = flatten(result).get(metric)
    return score != score
