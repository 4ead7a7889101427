"""Pickles a user's code and values as Ray would, in a form that outlasts the cluster."""

import io
import pickle
from types import CodeType, ModuleType
from typing import Any

import ray
import ray.cloudpickle

from tuneyard.engine import ray_compat
from tuneyard.errors import InputError


class StaleReference:
    """Stands for an object or an actor of a Ray job that has ended. Waiting for one would hang."""


def pickled(
    value: object,
    by_value: list[CodeType] | None = None,
    *,
    allow_stale: bool = False,
    library: ModuleType = ray.cloudpickle,
) -> bytes:
    """Raises `InputError` for a stale reference, unless that is allowed.

    Args:
        by_value: Gains the code of each function that is in the pickle itself.
        library: Ray's cloudpickle knows the serializers that the user has registered. The plain one
            gives a pickle that loads without Ray.
    """

    class Pickler(library.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, one: Any) -> Any:
            if isinstance(one, CodeType):
                if by_value is not None:
                    by_value.append(one)
                # cloudpickle hides the file's name, and a traceback could then show no source.
                make, parts = self.dispatch_table[CodeType](one)
                return make, tuple(one.co_filename if p == "<dynamic-code>" else p for p in parts)
            if isinstance(one, ray.ObjectRef | ray.actor.ActorHandle):
                return _reference, (_ray_job(), ray.cloudpickle.dumps(one))
            if isinstance(one, StaleReference) and not allow_stale:
                raise InputError(
                    "The search refers to objects or actors of a Ray job that has ended. Make them "
                    "again in its script, and go on from there with "
                    "Tuner.restore(path, trainable, param_space=...)."
                )
            if type(one).__name__ == "LazyRandomState":
                _ = one.rng  # An Optuna sampler with no seed must draw alike in a later run.
            parameters = ray_compat.registered_parameters(one)
            return super().reducer_override(one) if parameters is None else (dict, (parameters,))

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _ray_job() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_session_name(), context.get_job_id()


def _reference(job: tuple[str, str], reference: bytes) -> Any:
    """Search folders name this function, so it cannot move without a migration."""
    return pickle.loads(reference) if job == _ray_job() else StaleReference()
