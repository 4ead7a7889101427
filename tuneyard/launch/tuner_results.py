"""A search's results in Ray's forms: for callbacks as it runs, and as a `ResultGrid` afterwards."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from ray import tune

from tuneyard.core.domains import flatten
from tuneyard.core.s3 import is_s3, local_copy
from tuneyard.core.scratch import lasting_scratch
from tuneyard.core.usercode import Observer, live_config
from tuneyard.errors import InputError, SearchFailed, TuneyardError
from tuneyard.search.records import OWN_EPOCH, Part
from tuneyard.search.state import Trial
from tuneyard.spec.space import TunerSpace
from tuneyard.store.folder import SearchFolder


@dataclass(eq=False)
class TrialView:
    """What callbacks read of Ray's `Trial`."""

    trial_id: str
    config: dict[str, Any]
    trainable_name: str
    local_path: str
    status: str = "RUNNING"
    last_result: dict[str, Any] = field(default_factory=dict)
    checkpoint: None = None

    def __post_init__(self) -> None:
        self.path, self.evaluated_params = self.local_path, flatten(self.config)
        self.experiment_dir_name = self.trainable_name
        self.init_local_path()

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)

    def __str__(self) -> str:
        return self.trial_id


class Callbacks(Observer):
    """Calls Ray's callbacks and stopper, in the driver, as results are committed."""

    _HOOKS = (
        *("setup", "on_trial_start", "on_trial_result"),
        *("on_trial_complete", "on_trial_error", "on_experiment_end"),
    )

    def __init__(self, space: TunerSpace, callbacks: list[tune.Callback], stopper: Any) -> None:
        self._space, self._callbacks, self._stopper = space, callbacks, stopper
        if stopper and (isinstance(stopper, type) or not callable(stopper)):
            raise InputError("RunConfig's stop takes a dict, a function or an instance of Stopper.")

    @classmethod
    def unused_hooks(cls, callback: tune.Callback) -> list[str]:
        """Those that the callback's own code defines, and that have no event here."""
        hooks = [name for name in vars(tune.Callback) if name.startswith("on_")]
        own = [name for name in hooks if not getattr(callback, name).__module__.startswith("ray.")]
        return [name for name in own if name not in cls._HOOKS]

    def _call(self, hook: str, **arguments: Any) -> None:
        if hook != "setup":
            arguments["trials"] = list(self._trials.values())
        if "trial" in arguments:
            arguments["iteration"] = next(self._steps)
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(**arguments)
            except Exception as error:
                name = type(callback).__name__
                raise SearchFailed(f"{name}.{hook} failed: {error!r}") from error

    def begin(self, folder: str) -> None:
        self._trials: dict[int, TrialView] = {}
        self._steps = itertools.count()
        self._home = Path(lasting_scratch() if is_s3(folder) else folder) / "callbacks"
        self._call("setup", stop=self._stopper, total_num_samples=self._space.flags["trials"])

    def on_start(self, trial: int, config: dict[str, Any]) -> None:
        if trial not in self._trials:
            name, space = f"trial_{trial}", self._space
            config = live_config(config, space.objects)
            self._trials[trial] = TrialView(name, config, space.name, str(self._home / name))
            self._call("on_trial_start", trial=self._trials[trial])

    def on_result(self, trial: int, result: dict[str, Any]) -> bool:
        view = self._trials[trial]
        view.last_result = _as_reported(result) | {"trial_id": view.trial_id, "config": view.config}
        self._call("on_trial_result", trial=view, result=dict(view.last_result))
        return bool(self._stopper and self._stopper(view.trial_id, view.last_result))

    def on_end(self, trial: int, failed: bool) -> None:
        if view := self._trials.get(trial):
            view.status = "ERROR" if failed else "TERMINATED"
            self._call("on_trial_error" if failed else "on_trial_complete", trial=view)

    def stops_all(self) -> bool:
        return isinstance(self._stopper, tune.Stopper) and bool(self._stopper.stop_all())

    def finish(self) -> None:
        self._call("on_experiment_end")

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_space", "_callbacks", "_stopper")}


class Result(tune.Result):
    def get_best_checkpoint(self, metric: str, mode: str) -> tune.Checkpoint | None:
        """Ray's picks among the checkpoints that were kept, which here are two at most."""
        found = super().get_best_checkpoint(metric, mode)
        best = getattr(self.metrics_dataframe[metric], mode)()
        if all(metrics.get(metric) != best for _, metrics in self.best_checkpoints):
            warnings.warn(
                f'No checkpoint was kept of the epoch with the best "{metric}". A trial keeps its '
                "last one, and its best by the metric in TuneConfig.",
                stacklevel=2,
            )
        return found


class ResultGrid(Sequence[tune.Result]):
    """What scripts use of Ray's `ResultGrid`. Under PBT, it holds the final population."""

    def __init__(self, folder: SearchFolder, objects: Mapping[str, Any]) -> None:
        self._folder, self._objects, self._state = folder, objects, folder.read_state()
        trials = self._state.trials
        # A copy that was made just as the code ended has trained nothing, and replaces nobody.
        idle = {n for n, t in trials.items() if t.ending == "done" and t.epoch == t.inherited}
        members = (one for n, one in trials.items() if n not in idle)
        self._trials = [one for one in members if one.replaced_by in (None, *idle)]
        self._kept = {trial.key for trial in self._state.kept()}
        self.experiment_path = str(folder.path)

    def __len__(self) -> int:
        return len(self._trials)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._trials[index]
        return [*map(self._result, chosen)] if isinstance(index, slice) else self._result(chosen)

    def __iter__(self) -> Iterator[tune.Result]:
        return map(self._result, self._trials)

    def __repr__(self) -> str:
        return f"ResultGrid({len(self)} trials in {self._folder})"

    @property
    def errors(self) -> list[Exception]:
        return [TuneyardError(trial.error) for trial in self._trials if trial.error]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return sum(trial.ending not in (None, "failed") for trial in self._trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> tune.Result:
        """As in Ray, trials are compared by their last epoch unless `scope` says otherwise."""
        if len(self._trials) == 1:
            return self[0]
        metric, sign = self._ranking(metric, mode)
        if scope not in _SCOPES:
            raise ValueError(f'scope cannot be "{scope}". Choose from: {", ".join(_SCOPES)}.')
        costs = {}
        for at, trial in enumerate(self._trials):
            series = pd.Series([row.get(metric) for row in self._rows(trial)], dtype=float) * sign
            if len(series) and math.isfinite(cost := _SCOPES[scope](series)):
                costs[at] = cost
        if not costs:
            raise RuntimeError(f'No trial has reported a finite "{metric}".')
        trial = self._trials[min(costs, key=costs.__getitem__)]
        if trial.checkpoints and trial.key not in self._kept:
            warnings.warn(
                f"The checkpoint of {trial.name} was not kept. Tuner(..., keep=N) keeps those of "
                f"the N best trials by {self._state.spec.metric}.",
                stacklevel=2,
            )
        return self._result(trial)

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> pd.DataFrame:
        """A row for each trial: its last epoch, or its best by `filter_metric`."""
        chosen = []
        for rows in filter(None, map(self._rows, self._trials)):
            if filter_metric or filter_mode:
                metric, sign = self._ranking(filter_metric, filter_mode)
                scored = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
                rows = sorted(scored, key=lambda row: sign * row[metric])[:1] or rows
            chosen.append(flatten(rows[-1]))
        return pd.DataFrame(chosen)

    def _ranking(self, metric: str | None, mode: str | None) -> tuple[str, int]:
        spec = self._state.spec
        if spec.metric == "epoch" and not (metric and mode):
            raise ValueError("TuneConfig names no metric, so pass a metric and a mode here.")
        if (mode := mode or spec.objectives.get(metric or "", spec.mode)) not in ("min", "max"):
            raise ValueError(f'mode cannot be "{mode}". Choose from: min, max.')
        return metric or spec.metric, 1 if mode == "min" else -1

    def _rows(self, trial: Trial) -> list[dict[str, Any]]:
        """Each epoch as one of Ray's results. The time is spread evenly over them."""
        config = live_config(trial.config, self._objects)
        return [
            _as_reported(row | trial.reported if epoch == trial.epoch else row)
            | {"training_iteration": epoch, "time_total_s": trial.seconds * epoch / trial.epoch}
            | {"done": epoch == trial.epoch and bool(trial.ending)}
            | {"trial_id": f"trial_{trial.number}", "config": config}
            for epoch, row in enumerate(trial.history, 1)
        ]

    def _result(self, trial: Trial) -> tune.Result:
        rows, parts = self._rows(trial), dict[Part, tuple[tune.Checkpoint, dict[str, Any]]]()
        for saved in trial.checkpoints[-1:] if trial.key in self._kept else ():
            best = saved.best[0] if saved.best else trial.best_epoch
            epochs: dict[Part, int] = {"best": best, "last": saved.epoch}
            for part, epoch in epochs.items():
                if self._folder.checkpoints.has(saved, part):
                    path = local_copy(self._folder.checkpoints.folder / saved.name / part)
                    parts[part] = tune.Checkpoint(str(path)), rows[epoch - 1]
        kept = list(parts.values())
        return Result(
            metrics=rows[-1] if rows else {"config": live_config(trial.config, self._objects)},
            checkpoint=kept[-1][0] if kept else None,
            error=TuneyardError(trial.error) if trial.error else None,
            path=self.experiment_path,
            metrics_dataframe=pd.DataFrame(map(flatten, rows)),
            best_checkpoints=kept,
        )


_SCOPES = {
    "last": lambda costs: costs.iloc[-1],
    "all": lambda costs: costs.min(),
    "avg": lambda costs: costs.mean(),
    "last-5-avg": lambda costs: costs.tail(5).mean(),
    "last-10-avg": lambda costs: costs.tail(10).mean(),
}


def _as_reported(result: Mapping[str, Any]) -> dict[str, Any]:
    """The journal holds None for a number that is not finite, and its own count as `epoch`."""
    given = {name: math.nan if value is None else value for name, value in result.items()}
    if OWN_EPOCH in given:
        given["epoch"] = given.pop(OWN_EPOCH)
    return given
