"""Pickles a user's code and values as Ray would, in a form that outlasts the cluster."""

import io
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, ModuleType
from typing import Any

import pyarrow
import ray
import ray.cloudpickle
from ray.exceptions import RaySystemError

from tuneyard.engine import ray_compat
from tuneyard.errors import InputError

_LARGEST_COPY = 2**30
"""Bytes of Arrow rows. Larger data sets stay in their files, unless those are temporary."""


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
                is_actor = not isinstance(one, ray.ObjectRef)
                with suppress(RaySystemError, ValueError):  # Its Ray has been shut down.
                    return _reference, (is_actor, _lifetime(is_actor), ray.cloudpickle.dumps(one))
                one = StaleReference()
            if isinstance(one, StaleReference):
                if allow_stale:
                    return StaleReference, ()
                raise InputError(
                    "The search refers to objects or actors of a Ray job that has ended. Make them "
                    "again in its script, and go on from there with "
                    "Tuner.restore(path, trainable, param_space=...)."
                )
            if type(one).__name__ == "LazyRandomState":
                _ = one.rng  # An Optuna sampler with no seed must draw alike in a later run.
            if state := _in_memory(one):
                return object.__new__, (type(one),), state
            parameters = ray_compat.registered_parameters(one)
            return super().reducer_override(one) if parameters is None else (dict, (parameters,))

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


@contextmanager
def classes_restored(*instances: object) -> Iterator[None]:
    """Gives the classes of these objects their own attributes back afterwards.

    Loading a pickle in the process that made it overwrites a script's classes with copies of their
    methods, which refer to copies of the script's variables.
    """
    before = {kind: dict(vars(kind)) for one in instances for kind in type(one).__mro__}
    try:
        yield
    finally:
        for kind, attributes in before.items():
            for name, value in attributes.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)


def _in_memory(one: Any) -> dict[str, Any] | None:
    """The state of a Hugging Face data set with its rows. Its own names files that may go."""
    datasets = sys.modules.get("datasets.arrow_dataset")
    if not (datasets and type(one) is datasets.Dataset and one.cache_files and len(one)):
        return None
    is_temporary = any(
        file["filename"].startswith(tempfile.gettempdir()) for file in one.cache_files
    )
    if one.data.nbytes * len(one) > _LARGEST_COPY * len(one.data) and not is_temporary:
        return None
    # A slice of a table would be pickled with the whole of its buffers.
    tables = (t.take([*range(len(t))]) for t in one.with_format("arrow").iter(1000))
    return vars(one) | {
        "_data": datasets.InMemoryTable(pyarrow.concat_tables(tables)),
        "_indices": None,
    }


def is_stale(value: object) -> bool:
    """Whether it holds a stale reference."""
    with suppress(InputError):
        pickled(value)
        return False
    return True


def _lifetime(is_actor: bool) -> tuple[str, ...] | None:
    """An object lasts as long as its Ray job. An actor may last as long as its cluster."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_session_name(), "" if is_actor else context.get_job_id()


def _reference(is_actor: bool, lifetime: tuple[str, ...], reference: bytes) -> Any:
    """Search folders name this function, so it cannot move without a migration."""
    if lifetime == _lifetime(is_actor):
        with suppress(AssertionError):  # Ray has dropped the actor's class with its job.
            return pickle.loads(reference)
    return StaleReference()
