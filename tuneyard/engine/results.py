"""Turns what a trial's code reports into a row of numbers, and a report of the rest."""

import base64
import json
import logging
import math
import os
import pickle
import platform
import reprlib
import time
from collections.abc import Mapping
from typing import Any

import ray

from tuneyard.core.domains import flatten
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.records import OWN_EPOCH, PICKLE, Report, Row
from tuneyard.decisions.trial import Trial
from tuneyard.engine import faults
from tuneyard.engine.pickling import pickled
from tuneyard.errors import did_you_mean
from tuneyard.spec.search_spec import SearchSpec

_TOTALS = {"timesteps_total": "timesteps_this_iter", "episodes_total": "episodes_this_iter"}
_LARGEST_ERROR = 2**16
"""In characters. An exception may hold a whole file, as `UnicodeDecodeError` does."""


class ResultReader:
    """Reads the results of one task of a trial, in order."""

    def __init__(self, spec: SearchSpec, trial: Trial) -> None:
        self._policy, self._trial = spec.policy, trial
        self._ranked, self._first_epoch = Objective(spec).metrics, trial.epoch
        self._began = {"time_total_s": trial.seconds} | self._before()
        """The result from which this task went on."""

    def read(self, result: Mapping[str, Any], seconds: float) -> tuple[Row, Report]:
        """The row and the report of the trial's next epoch."""
        policy, row = self._policy, as_row(result, self._trial.epoch + 1)
        if not policy.whole_results:
            return row, {name: one for name, one in flatten(result).items() if isinstance(one, str)}
        whole = self._filled(result, seconds)
        # Times differ from run to run, so a row holds one only if a decision reads it.
        read = {*self._ranked, *policy.stop_at, policy.clock, *_TOTALS} - {"epoch"}
        row |= finite({name: whole[name] for name in read & whole.keys()})
        row |= finite({OWN_EPOCH: result.get("epoch")})
        return row, _stored(whole)

    def _before(self) -> dict[str, Any]:
        return self._trial.result(self._trial.epoch) if self._trial.epoch else {}

    def _filled(self, result: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        """The result, with the counters and the times that Ray's `Trainable.train` adds."""
        before, epoch = self._before(), self._trial.epoch + 1
        totals = {
            total: (before.get(total) or 0) + (result.get(step) or 0)
            for total, step in _TOTALS.items()
            if result.get(step) is not None or (total in before and step in before)
        }
        if steps := totals.get("timesteps_total", 0) - (self._began.get("timesteps_total") or 0):
            totals["timesteps_since_restore"] = steps
        seconds = result.get("time_this_iter_s") or seconds
        total = before.get("time_total_s", self._trial.seconds) + seconds
        return {
            **{"training_iteration": epoch, "timestamp": int(time.time()), **totals},
            **result,
            **{"date": time.strftime("%Y-%m-%d_%H-%M-%S"), "time_this_iter_s": seconds},
            **{"time_total_s": total, "time_since_restore": total - self._began["time_total_s"]},
            **{"iterations_since_restore": epoch - self._first_epoch, "pid": os.getpid()},
            **{"hostname": platform.node(), "node_ip": ray.util.get_node_ip_address()},
        }

    def check(self, result: Mapping[str, Any], row: Row) -> None:
        """Raises if the epoch lacks a metric that it must have."""
        required, reported = self._policy.required, flatten(result)
        for name in self._policy.stop_at.keys() - row.keys():
            text = (
                f'A stop condition or the scheduler names "{name}", which a trial did not report.'
            )
            logging.getLogger(__name__).warning(text)
        for metric in self._ranked if required is None else set(required) - reported.keys():
            if metric in row or (required and metric in self._filled(result, 0)):
                continue
            if metric in reported:
                raise faults.TrialFault(
                    f"Epoch {row['epoch']} reported {reprlib.repr(reported[metric])} for "
                    f'"{metric}", which is not a number. Report a score for every epoch.'
                )
            hint = did_you_mean(metric, set(row) - {"epoch"})
            hint += " For several objectives, give --mode for each." * ("," in metric)
            problem = f'reported no number named "{metric}". {hint}'
            if required is None:
                raise faults.TrialFault(f"The trial {problem}")
            raise faults.SearchFault(
                f"Epoch {row['epoch']} of {self._trial.name} {problem} To let some reports go "
                "without it, start the search with TUNE_DISABLE_STRICT_METRIC_CHECKING=1."
            )


def as_row(result: Mapping[str, Any], epoch: int) -> Row:
    metrics = finite(flatten(result))
    for control in ("epoch", "done", "should_checkpoint"):
        metrics.pop(control, None)
    return {"epoch": epoch, **metrics}


def finite(values: Mapping[str, Any]) -> dict[str, float | None]:
    """The entries that are single numbers, of any framework. A non-finite one becomes None."""
    numbers = {}
    for name, value in values.items():
        if not hasattr(value, "__float__"):
            continue
        kind = getattr(getattr(value, "dtype", 0), "kind", "f")
        if kind in "biufV" and math.prod(getattr(value, "shape", ())) == 1:
            number = float(value.item() if hasattr(value, "item") else value)
            numbers[str(name)] = number if math.isfinite(number) else None
    return numbers


def _stored(value: Any) -> Any:
    """A part of a result in a form that JSON can hold, and from which `restored` gives it back."""
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _stored(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_stored, value)]
    if (number := finite({"": value})) and number[""] is None:
        return json.dumps(float(value))
    if value is None or type(value) in (str, int, float, bool):
        return value
    if number and type(value).__module__ != "numpy":  # A tensor may be on a GPU.
        return number[""]
    try:
        return {PICKLE: base64.b64encode(pickled(value, allow_stale=True)).decode()}
    except Exception:  # An object's own hooks may raise anything.
        return str(value)


def stored_error(error: BaseException) -> Any:
    """The exception as the journal holds it. If that is too large, only its class's name."""
    raised = _stored(error)
    return raised if len(str(raised)) <= _LARGEST_ERROR else type(error).__name__


def restored(value: Any) -> Any:
    if isinstance(value, dict) and PICKLE in value:
        return pickle.loads(base64.b64decode(value[PICKLE]))
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(restored, value)]
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value
