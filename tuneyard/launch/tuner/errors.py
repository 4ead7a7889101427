"""A trial's error as Ray gives it: an instance of the class that was raised, and two files."""

import builtins
import pickle
import re
from contextlib import suppress
from typing import Any

from ray.exceptions import RayTaskError

from tuneyard.core.s3 import Place
from tuneyard.engine.pickling import pickled
from tuneyard.engine.results import restored
from tuneyard.errors import TuneyardError
from tuneyard.store import storage
from tuneyard.store.logs import append_text

ERROR_PICKLE = "error.pkl"


def write_error(text: str, raised: Any, folder: Place) -> None:
    """Into a trial's folder. `raised` is the exception as the journal holds it."""
    append_text(folder / "error.txt", text)
    error = as_exception(text, None, TuneyardError)
    with suppress(Exception):  # Some exceptions cannot be unpickled, and some not subclassed.
        if isinstance(cause := restored(raised), Exception):
            error = as_exception(text, cause, TuneyardError, RayTaskError)
    with suppress(OSError):
        storage.write_file(folder / ERROR_PICKLE, pickled(error, allow_stale=True))


def read_error(text: str, folder: Place) -> Exception:
    """From the text alone, if the pickle is missing, is of an earlier failure or will not load."""
    with suppress(Exception):
        if str(error := pickle.loads((folder / ERROR_PICKLE).read_bytes())) == text:
            return error
    return as_exception(text, None, TuneyardError)


def as_exception(text: str, cause: Exception | None, *bases: type[Exception]) -> Exception:
    """An error of these classes and of its cause's. What it lacks is looked up on its cause.

    With no cause, it is of the built-in class that the traceback in `text` ends in.
    """
    members = {name: getattr(Exception, name) for name in ("__init__", "__str__")}
    members["__reduce__"] = lambda error: (as_exception, (text, cause, *bases))
    if cause is not None:
        members |= {"cause": cause, "traceback_str": text}
        members["__getattr__"] = lambda error, name: getattr(cause, name)
    kind = _built_in_class(text) if cause is None else type(cause)
    classes = [one for one in bases if not issubclass(kind, one)]
    return type(bases[0].__name__, (*classes, kind), members)(text)


def _built_in_class(text: str) -> type[Exception]:
    _, has_traceback, frames = text.rpartition("Traceback (most recent call last):")
    named = re.search(r"^\w+", frames, re.MULTILINE) if has_traceback else None
    kind: Any = getattr(builtins, named[0], None) if named else None
    is_error = isinstance(kind, type) and issubclass(kind, Exception) and kind is not ExceptionGroup
    return kind if is_error else Exception
