"""Connects to a Ray cluster that exists already, and brings Tuneyard's code along."""

import logging
import os
import re
import shutil
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from tuneyard.errors import InputError

_PACKAGE = Path(__file__).parents[1]
_SUBMIT = "From a machine outside the cluster, use `ray job submit`."


@contextmanager
def joined(address: str, scratch: Path) -> Iterator[Any]:
    """Gives Ray's context."""
    _check_address(address)
    # The copy holds real folders where the package has links, and no bytecode.
    code = shutil.copytree(
        _PACKAGE, scratch / "modules" / "tuneyard", ignore=shutil.ignore_patterns("__pycache__")
    )
    variables = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}  # Sets keep their order.
    try:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                context = ray.init(
                    address=address,
                    runtime_env={"py_modules": [str(code)], "env_vars": variables},
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {str(error).strip()}\nRun this on one "
                f"of its nodes, with its token in RAY_AUTH_TOKEN or ~/.ray/auth_token. {_SUBMIT}"
            ) from None
        yield context
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Ray itself tries a dead address for minutes."""
    if address == "auto":
        return
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not parts:
        raise InputError(
            "--address (or RAY_ADDRESS) takes auto, local, or the head node's HOST:PORT, as "
            f"`ray start --head` prints it. {_SUBMIT}"
        )
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Check --address and RAY_ADDRESS, or "
            "run on this machine alone with --address local."
        ) from None
