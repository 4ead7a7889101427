"""Which backend Keras runs on, and what a backend must do for a search. It imports neither."""

from __future__ import annotations

import gc
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tuneyard.core.extras import lacking
from tuneyard.core.process import environment
from tuneyard.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from tuneyard.models.keras.network import Inputs
    from tuneyard.models.keras.step import Step

RUNNERS = {
    "jax": "tuneyard.models.keras.on_jax:JaxRunner",
    "tensorflow": "tuneyard.models.keras.on_tensorflow:TensorFlowRunner",
}
EXTRAS = {"tensorflow": "tensorflow"}
"""The extra that brings each backend which a plain install lacks."""
_GROWING_MEMORY = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Left alone, either backend takes most of the memory of every card that it sees."""


class CompiledEpoch(Protocol):
    """A step with the loop around it, and a forward pass."""

    step: Step
    variables: list[Any]
    """All that decides the next epoch. Assigning them continues another trial."""

    def train(self, inputs: Inputs, targets: Any, batches: np.ndarray) -> tuple[float, int]:
        """Returns the loss summed over the rows, and how many were classified right.

        `batches` holds each batch's row numbers. The last is padded with repeats of a row.
        """

    def forward(self, inputs: Inputs) -> np.ndarray:
        """The network's float32 outputs, in inference mode."""


class EpochRunner(Protocol):
    """Compiles epochs for one backend, on one worker's devices."""

    def __init__(self, gpus: float, threads: int, devices: Sequence[Any] = ()) -> None:
        """`devices` are those that share each batch, if not the GPUs."""

    @staticmethod
    def gpu_problem(gpus: float) -> str | None:
        """Why the backend cannot compute on this many GPUs here, with the fix."""

    def share_programs(self, folder: Path) -> None:
        """Keeps what it compiles there for other workers, if the backend can. TensorFlow cannot."""
        return

    def resident(self, array: np.ndarray) -> Any:
        """The array on the devices. On a CPU, a memory-mapped file is shared, not copied."""

    def scope(self) -> AbstractContextManager:
        """Where a step's variables must be made."""

    def uses_xla(self, step: Step, n_batches: int) -> bool:
        """If so, each batch size is a program of its own."""
        return True

    def compile(self, step: Step, xla: bool) -> CompiledEpoch: ...

    def free(self) -> None:
        """Returns the memory of compiled epochs that nothing refers to."""
        gc.collect()  # A program lives as long as its model and trace, which are full of cycles.


def installed() -> list[str]:
    """Those that are there, at a version that works."""
    found = (name for name in RUNNERS if sys.modules.get(name) or find_spec(name))
    return [name for name in found if not lacking(EXTRAS.get(name))]


def prefer(name: str | None = None) -> None:
    """Call before anything imports Keras, which fixes its backend for the life of the process.

    Without an installed `name`, `KERAS_BACKEND` decides, and else TensorFlow is taken if it is
    there. `TF_CPP_MIN_LOG_LEVEL=0` shows TensorFlow's messages.
    """
    present = installed()
    if name in present:
        os.environ["KERAS_BACKEND"] = name
    os.environ.setdefault("KERAS_BACKEND", "jax" if present == ["jax"] else "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN announces itself whatever the log level is.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@contextmanager
def loading(name: str | None) -> Iterator[None]:
    """Around the loading of a network, which may be the first to import Keras or to use a card.

    Without an installed `name`, Keras picks its backend, unless it would pick one that is absent.
    """
    present = installed()
    wanted = _GROWING_MEMORY | ({"KERAS_BACKEND": "jax"} if present == ["jax"] else {})
    unset = {variable: value for variable, value in wanted.items() if variable not in os.environ}
    with environment(**unset | ({"KERAS_BACKEND": name} if name and name in present else {})):
        yield


def runner_class(wanted: str | None = None) -> type[EpochRunner]:
    """The runner of this process's Keras, which must be on the `wanted` backend."""
    import keras

    name = keras.backend.backend()
    if name not in RUNNERS or wanted not in (None, name):
        wanted = wanted or " or ".join(RUNNERS)
        raise InputError(
            f'Keras was imported on "{name}", and the search needs {wanted}. Do not set '
            "KERAS_BACKEND in the space's code: choose with --backend. With --debug, import Keras "
            "only after the search has begun."
        )
    for variable, value in _GROWING_MEMORY.items():
        os.environ.setdefault(variable, value)
    return pkgutil.resolve_name(RUNNERS[name])
