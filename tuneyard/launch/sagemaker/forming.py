"""Makes one Ray cluster of a job's hosts.

The head makes up Ray's token at each start and leaves it on S3, with its address, until the others
have joined. In the job's request, anyone who may describe the job could read it.
"""

import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import psutil

from tuneyard.engine.signals import Signals
from tuneyard.errors import SearchFailed
from tuneyard.s3 import S3Path
from tuneyard.scratch import scratch_folder

PATIENCE = 20 * 60
"""Seconds to wait for another host, which may still be installing."""

_REACHES_OUT = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""At 0, on any system, Ray keeps to 127.0.0.1. At 1 it swaps that for the machine's address."""

# `ray start` lets no second node join while it keeps to loopback, though Ray itself can run so.
_JOIN_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""
_Found = TypeVar("_Found")


@contextmanager
def head(name: str, hosts: int, meeting: S3Path, signals: Signals) -> Iterator[None]:
    """Inside, this process is connected to a cluster of all the hosts."""
    own, token = address_of(name), secrets.token_hex(32)
    with socket.create_server((own, 0)) as free:
        port = free.getsockname()[1]
    options = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    with _node(own, token, options):
        import ray

        try:
            try:
                meeting.write_bytes(
                    json.dumps({"host": own, "port": port, "token": token}).encode()
                )
                with signals.held():
                    ray.init(f"{own}:{port}", logging_level=logging.ERROR, log_to_driver=False)
                signals.check()
                _wait_for(
                    lambda: sum(node["Alive"] for node in ray.nodes()) >= hosts,
                    f"Not all {hosts} hosts joined the cluster",
                )
            finally:
                meeting.remove()
            print(f"All {hosts} hosts have joined the cluster.")
            yield
        finally:
            ray.shutdown()


def lend(name: str, meeting: S3Path) -> None:
    """Keeps this host in the cluster for as long as the head is there."""
    own = address_of(name)
    found = _wait_for(lambda: invitation(meeting), "The first host did not start the cluster")
    host, port = found["host"], found["port"]
    with _node(own, found["token"], [f"--address={host}:{port}"]) as is_alive:
        print(f"Joined the cluster at {host}:{port}.")
        silences = 0
        while silences < 3:
            time.sleep(0.5)
            alive = is_alive()
            silences = 0 if _answers(host, port) else silences + 1
            if not alive and not silences:
                # A distributed trial would wait for this host until the job's time ran out.
                raise SearchFailed(f"Ray died on {name}, perhaps for lack of memory.")


def invitation(meeting: S3Path) -> dict | None:
    """A killed head's leads nowhere."""
    with suppress(FileNotFoundError):
        found = json.loads(meeting.read_bytes())
        return found if _answers(found["host"], found["port"]) else None
    return None


def address_of(name: str) -> str:
    """A host's name may not resolve at first."""

    def resolved() -> str | None:
        with suppress(OSError):
            return socket.gethostbyname(name)
        return None

    return _wait_for(resolved, f"The host name {name} did not resolve")


def _wait_for(look: Callable[[], _Found | None], failure: str) -> _Found:
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        if time.monotonic() > deadline:
            raise SearchFailed(f"{failure} within {PATIENCE / 60:g} minutes.")
        time.sleep(0.5)
    return found


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=20).close()
    except OSError:
        return False
    return True


@contextmanager
def _node(address: str, token: str, options: list[str]) -> Iterator[Callable[[], bool]]:
    """Runs Ray on this host. Gives a way to ask whether it still does."""
    # Ray reads some of these when it is imported.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token, RAY_USAGE_STATS_ENABLED="0")
    on_loopback = address == "127.0.0.1"
    os.environ[_REACHES_OUT] = "0" if on_loopback else "1"
    from tuneyard.engine.loopback import private_settings

    plain = "--head" in options or not on_loopback
    ray = ["-m", "ray.scripts.scripts"] if plain else ["-c", _JOIN_ON_LOOPBACK]
    program = [sys.executable, *ray, "start", *options]
    program += [f"--node-ip-address={address}", "--dashboard-agent-listen-port=0"]
    program += ["--min-worker-port=0", "--max-worker-port=0", "--log-color=false"]
    with scratch_folder() as scratch, (scratch / "ray.log").open("w+") as log:
        variables = os.environ | private_settings(scratch)
        variables |= {_REACHES_OUT: os.environ[_REACHES_OUT]}
        # Ray's processes outlive this command, but stay in its session.
        start = subprocess.Popen(
            program, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            if start.wait():
                log.seek(0)
                raise SearchFailed(f"Ray could not start:\n{log.read().replace(token, '***')}")
            raylets = _session(start.pid, "raylet")
            yield lambda: any(map(_is_alive, raylets))
        finally:
            for process in _session(start.pid):
                with suppress(psutil.Error):
                    process.kill()


def _session(leader: int, name: str | None = None) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and name in (None, process.name()):
                found.append(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
