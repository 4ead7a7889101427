"""Whether a fast path does what the plain one does. It imports no framework."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Changes = Mapping[str, np.ndarray]
"""What some training changed, by a name for the user: "weights", "loss", "outputs" and so on."""

_TOLERANCE = 0.05
_WEIGHTS_TOLERANCE = 0.3
"""Adam's first step is each gradient's sign, and rounding decides that of the smallest ones."""


def disagreement(fast: Changes, plain: Changes) -> str | None:
    """The first part that the fast path changed otherwise than rounding can explain."""
    for name in plain:
        ours, theirs = (np.asarray(each[name], np.float64) for each in (fast, plain))
        finite = np.isfinite(theirs)  # Where the plain path overflows, there is no right answer.
        gap, size = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
        if not gap <= size * (_WEIGHTS_TOLERANCE if name == "weights" else _TOLERANCE):
            amount = f" by {gap / size:.0%}" if size and np.isfinite(gap) else ""
            return f"in the {name}{amount}"
    return None


@dataclass(frozen=True)
class PathRun:
    """A tiny model, trained on one path for `doctor`."""

    name: str
    changes: Changes
    """What its first epoch changed."""
    epoch_seconds: float
    """Of a later epoch, when compiling and capturing are over."""


def run_path(name: str, train: Callable[[int], object], val: Callable[[], np.ndarray]) -> PathRun:
    """`train` takes an epoch's number, and `val` gives the current validation outputs."""
    before = val()
    train(1)
    changes = {"outputs": val() - before}
    return PathRun(name, changes, min(timeit.repeat(lambda: train(2), number=1, repeat=3)))
