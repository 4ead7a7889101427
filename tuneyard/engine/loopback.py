"""Starts a Ray cluster that listens and connects on loopback only, and leaves nothing behind."""

import logging
import os
import secrets
import site
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from tuneyard.engine import ray_compat
from tuneyard.engine.environment import environment


@contextmanager
def local_ray(scratch: Path, include_dashboard: bool, **options: Any) -> Iterator[Any]:
    """Gives Ray's context, while the dashboard is still starting. `options` go to `ray.init`."""
    others = set(psutil.Process().children())
    started: set[psutil.Process] | None = None
    with ray_compat.loopback_only():
        try:
            with (
                environment(**private_settings(scratch)),
                warnings.catch_warnings(action="ignore"),
                ray_compat.quick_start(include_dashboard),
            ):
                context = ray.init(
                    address="local",
                    include_dashboard=include_dashboard,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    **options,
                )
            started = set(psutil.Process().children()) - others
            yield context
        finally:
            _shut_down(set(psutil.Process().children()) - others if started is None else started)


def private_settings(scratch: Path) -> dict[str, str]:
    """The environment for Ray's own processes."""
    # The dashboard process queries cloud metadata addresses, even with usage reports off, unless
    # it finds this file in its home folder. Workers get the real home folder back.
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    settings = {
        "HOME": str(home),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # Sets keep their order.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: the node address is 127.0.0.1.
        "RAY_worker_niceness": "0",  # At Ray's 15, workers starve on a busy machine.
        # `ray.init` would wait for idle workers, which Tune's actors then cannot use.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    if file := token_file(scratch):
        settings["RAY_AUTH_TOKEN_PATH"] = str(file)
    return settings


def token_file(scratch: Path) -> Path | None:
    """The file with the dashboard's token: Ray's usual one, so that a login outlives the search."""
    if os.environ.get("RAY_AUTH_TOKEN"):
        return None
    if given := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return Path(given)
    try:
        return _ensure_token(Path.home() / ".ray" / "auth_token")
    except OSError:
        return _ensure_token(scratch / "auth_token")


def _ensure_token(file: Path) -> Path:
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        staged = file.with_name(f"{file.name}.{os.getpid()}")
        staged.touch(mode=0o600)
        staged.write_text(secrets.token_hex(32))
        # Of two searches that start at once, the first to link decides for both.
        with suppress(FileExistsError):
            file.hardlink_to(staged)
        staged.unlink()
    return file


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray's agents and busy workers can outlive `ray.shutdown` by a minute."""
    processes = set(started)
    for process in started:
        with suppress(psutil.Error):
            processes |= set(process.children(recursive=True))
    try:
        ray_compat.shut_down_at_once()
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
