"""One host of a job. The first runs the search, and the others lend it their CPUs and GPUs.

The launcher has written the spec, so the first start and a restart are both a resume.
"""

import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from tuneyard import api
from tuneyard.core.process import Interrupted, Signals, catching_signals
from tuneyard.core.s3 import S3Path, download, place
from tuneyard.core.scratch import scratch_folder
from tuneyard.errors import SearchFailed, TuneyardError
from tuneyard.launch.sagemaker.record import Layout
from tuneyard.store.folder import SearchFolder

# Makes one Ray cluster of a job's hosts.
#
# The head makes up Ray's token at each start and leaves it on S3, with its address, until the
# others have joined. In the job's request, anyone who may describe the job could read it.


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
    from tuneyard.engine.cluster import private_settings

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


_REASON_LENGTH = 1000
"""SageMaker keeps the first 1,024 characters."""


def main(channel: Path) -> int:
    root = channel.parents[2]
    try:
        _serve(channel, root)
    except Interrupted as interrupt:
        print("Stopped by a signal. The search's committed work is on S3.")
        return 128 + interrupt.number
    except TuneyardError as error:
        print(f"Error: {error}", file=sys.stderr)
        _leave_reason(root, str(error))
        return 1
    except Exception as error:
        traceback.print_exc()
        _leave_reason(root, f"{type(error).__name__}: {error}")
        return 1
    return 0


def _serve(channel: Path, root: Path) -> None:
    job = json.loads((channel / "job.json").read_bytes())
    resources = json.loads((root / "input" / "config" / "resourceconfig.json").read_bytes())
    hosts, own = sorted(resources["hosts"]), resources["current_host"]
    folder = SearchFolder(place(job["search"]))
    meeting = Layout(folder.path).meeting(job["name"])
    if interface := resources.get("network_interface_name"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with catching_signals() as signals:
        if own != hosts[0]:
            lend(own, meeting)
            return
        # Alone, the search starts its own Ray, as it does on any machine.
        with head(own, len(hosts), meeting, signals) if hosts[1:] else nullcontext():
            _search(folder)
        assert isinstance(folder.best, S3Path)
        download(folder.best, root / "model")


def _search(folder: SearchFolder) -> None:
    try:
        api.search(resume=str(folder))
    except SearchFailed as error:
        # The journal has the cause without the advice, whose commands are for this container.
        # If this run failed before it began, the cause there is an earlier job's.
        with suppress(OSError):
            if (ended := folder.read_state().ended) and ended.error and ended.error in str(error):
                raise SearchFailed(ended.error) from None
        raise


def _leave_reason(root: Path, reason: str) -> None:
    if len(reason) > _REASON_LENGTH:  # A traceback ends with what matters most.
        kept = _REASON_LENGTH // 3
        reason = f"{reason[:kept]}\n...\n{reason[-2 * kept :]}"
    (root / "output").mkdir(exist_ok=True)
    (root / "output" / "failure").write_text(reason, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
