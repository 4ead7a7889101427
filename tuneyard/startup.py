"""Shortens the start and the exit of Tuneyard's own processes. Never for a caller's process."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def short_lived() -> Iterator[None]:
    """Around a whole program. Its imports make a million objects, and none of them is garbage."""
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.freeze()  # Or Python searches them all again as it exits.


@contextmanager
def importing(without: Iterable[str] = ()) -> Iterator[None]:
    """Around a framework's import, which takes the modules in `without` to be absent.

    They can be imported afterwards as usual.
    """
    hidden = [name for name in without if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces a library's attribute for a while. It raises if there is none of that name."""
    stock = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, stock)
