"""The secrets that each search was started with, in this process's memory and nowhere else.

With them the app can follow, stop and resume a search whose keys were typed into the form.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tuneyard.engine.environment import environment

_secrets: dict[str, dict[str, str]] = {}
_changing = threading.RLock()


def _whole(secrets: Mapping[str, str]) -> dict[str, str]:
    """The app's own AWS session does not go with other keys."""
    return ({"AWS_SESSION_TOKEN": ""} if "AWS_ACCESS_KEY_ID" in secrets else {}) | dict(secrets)


def keep(folder: str, secrets: Mapping[str, str]) -> None:
    _secrets[folder] = dict(secrets)


def of(folder: str) -> dict[str, str]:
    return _secrets.get(folder, {})


def child_environment(secrets: Mapping[str, str]) -> dict[str, str]:
    with _changing:
        return os.environ | _whole(secrets)


@contextmanager
def reaching(folder: str) -> Iterator[None]:
    """The S3 client takes keys from the environment only, so they are lent to it for a moment."""
    if not any(name.startswith("AWS_") for name in of(folder)):
        yield
        return
    with _changing, environment(**_whole(of(folder))):
        yield
