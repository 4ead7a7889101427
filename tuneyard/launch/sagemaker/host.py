"""One host of a job. The first runs the search, and the others join its Ray cluster.

The launcher has written the spec, so the first start and a restart are both a resume.

Ray reads its variables when it is imported, and `_node` sets them. So whatever imports Ray is
imported inside a function here.
"""

import json
import logging
import multiprocessing
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from tuneyard.core.process import Interrupted, Signals, catching_signals
from tuneyard.core.s3 import S3Path, place
from tuneyard.core.scratch import scratch_folder
from tuneyard.errors import SearchFailed, TuneyardError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder

PATIENCE = 20 * 60
"""Seconds to wait for another host, which may still be installing."""

_REASON_LENGTH = 1000
"""SageMaker keeps the first 1,024 characters of a failure's reason."""

_RAY_COMMAND = "from tuneyard.engine import ray_compat; ray_compat.run_command_line()"
_Found = TypeVar("_Found")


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
    invitation = place(job["invitation"])
    assert isinstance(invitation, S3Path)
    if interface := resources.get("network_interface_name"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with catching_signals() as signals:
        if job["gpus"]:
            _check_gpus(folder.read_spec(), job["gpus"], own)
        if own != hosts[0]:
            join(own, invitation)
            return
        # Alone, the search starts its own Ray, as it does on any machine.
        with head(own, len(hosts), invitation, signals) if hosts[1:] else nullcontext():
            _search(folder)
        if folder.best.exists():
            with folder.exported() as best:
                shutil.copytree(best, root / "model", dirs_exist_ok=True)


def _check_gpus(spec: SearchSpec, gpus: float, name: str) -> None:
    """A search would fall back to the CPU, which in a job is billed at the GPUs' price."""
    # A process of its own imports Ray and the framework, and frees the GPU's memory as it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            problem = pool.submit(gpu_problem, spec, gpus).result()
        except BrokenProcessPool:
            problem = "The process that tried them crashed."
    if problem:
        raise SearchFailed(
            f"The GPUs of {name} cannot be used, so the job ends before it trains. Resume with "
            f"another --image or --instance_type.\n{problem}"
        )


def gpu_problem(spec: SearchSpec, gpus: float) -> str | None:
    from tuneyard.engine.cluster import this_machine

    if (found := this_machine().gpus) < gpus:
        return f"The NVIDIA driver shows {found:g}, and a trial needs {gpus:g}."
    if (family := spec.code.family) is None:
        return None
    family.use_backend(spec.chosen_backend)
    return family.gpu_problem(gpus)


def _search(folder: SearchFolder) -> None:
    from tuneyard import api

    try:
        api.search(resume=str(folder))
    except SearchFailed as error:
        # The error ends in a command that works only in this container, and the journal has the
        # cause without it. But if this run never began, the journal's cause is an earlier job's.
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


@contextmanager
def head(name: str, hosts: int, invitation: S3Path, signals: Signals) -> Iterator[None]:
    """Inside, this process is connected to a cluster of all the hosts.

    Its address and a new token lie in `invitation` until the others have joined. The token is not
    in the job's request, since anyone who may describe the job could read it there.
    """
    own, token = address_of(name), secrets.token_hex(32)
    with socket.create_server((own, 0)) as free:
        port = free.getsockname()[1]
    ours = {"host": own, "port": port, "token": token}
    options = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    with _node(own, token, options), ExitStack() as afterwards:
        import ray

        afterwards.callback(ray.shutdown)
        try:
            invitation.write_bytes(json.dumps(ours).encode())
            with signals.held():
                ray.init(f"{own}:{port}", logging_level=logging.ERROR, log_to_driver=False)
            signals.check()
            failure = f"Not all {hosts} hosts joined the cluster"
            _wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) >= hosts, failure)
        finally:
            invitation.remove()
        print(f"All {hosts} hosts have joined the cluster.")
        yield


def join(name: str, invitation: S3Path) -> None:
    """Keeps this host in the cluster for as long as the head is there."""
    own = address_of(name)
    failure = "The first host did not start the cluster"
    found = _wait_for(lambda: read_invitation(invitation), failure)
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


def read_invitation(invitation: S3Path) -> dict | None:
    """None until a live head has written one. A head that was killed leaves its own behind."""
    with suppress(FileNotFoundError):
        found = json.loads(invitation.read_bytes())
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
    with suppress(OSError), socket.create_connection((host, port), timeout=20):
        return True
    return False


@contextmanager
def _node(address: str, token: str, options: list[str]) -> Iterator[Callable[[], bool]]:
    """Runs Ray on this host. Gives a way to ask whether it still does."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token, RAY_USAGE_STATS_ENABLED="0")
    # On any system, 0 keeps Ray on 127.0.0.1, and 1 lets it use the machine's address.
    reach = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if address == "127.0.0.1" else "1"}
    os.environ.update(reach)
    from tuneyard.engine.cluster import private_settings

    program = [sys.executable, "-c", _RAY_COMMAND, "start", *options]
    program += [f"--node-ip-address={address}", "--dashboard-agent-listen-port=0"]
    program += ["--min-worker-port=0", "--max-worker-port=0", "--log-color=false"]
    with scratch_folder() as scratch, (scratch / "ray.log").open("w+") as log:
        variables = os.environ | private_settings(scratch) | reach
        # Ray's processes outlive this command, but stay in its session.
        start = subprocess.Popen(
            program, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            if start.wait():
                log.seek(0)
                raise SearchFailed(f"Ray could not start:\n{log.read().replace(token, '***')}")
            yield lambda: bool(_session(start.pid, "raylet"))
        finally:
            for process in _session(start.pid):
                with suppress(psutil.Error):
                    process.kill()


def _session(leader: int, name: str | None = None) -> list[psutil.Process]:
    """The live processes of that session."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            ours = os.getsid(process.pid) == leader and name in (None, process.name())
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
