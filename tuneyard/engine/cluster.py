"""The Ray cluster that a search runs on: its own local one, or one that exists already."""

import logging
import os
import re
import secrets
import signal
import site
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuneyard.core.package import copy_package
from tuneyard.core.process import Interrupted, Signals, environment
from tuneyard.engine import ray_compat
from tuneyard.engine.resources import Node, TrialResources, allot, trials_that_fit
from tuneyard.errors import InputError, SearchFailed
from tuneyard.spec.search_spec import SearchSpec


def live_nodes() -> list[Node]:
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            cpus, gpus = node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)
            nodes.append(Node(cpus, gpus, node["NodeID"], node["NodeManagerAddress"]))
    return nodes


def pinned_to(node_id: str) -> dict[str, Any]:
    """Ray's options for a small task, which runs there however busy the node is."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def run_on(node_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a function on that node, and gives Ray's reference to the result."""
    return ray.remote(function).options(**pinned_to(node_id)).remote(*arguments)


Waiting = Callable[[float], None]
"""Called several times a second with the seconds waited so far. It may raise."""


def wait_for(references: list[Any], waiting: Waiting) -> None:
    began = time.monotonic()
    while references := ray.wait(references, num_returns=len(references), timeout=0.2)[1]:
        waiting(time.monotonic() - began)


def _head_autoscales(port: str) -> bool:
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return not any(is_idle_monitor(command, port) for command in commands)


def is_idle_monitor(command: list[str], port: str) -> bool:
    """Whether it is an autoscaler with no config. KubeRay's is unseen, in another container."""
    return (
        any("/autoscaler/" in word and word.endswith("/monitor.py") for word in command)
        and any(word.startswith("--gcs-address=") and word.endswith(f":{port}") for word in command)
        and not any(word.startswith("--autoscaling-config") for word in command)
    )


def _init_quietly(**options: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


_SUBMIT = "From a machine outside the cluster, give --address http://HEAD:8265 for a Ray job."


def is_jobs_address(address: str | None) -> bool:
    """Whether it is that of a cluster's dashboard, which takes jobs."""
    return str(address).startswith(("http://", "https://"))


@contextmanager
def joined(address: str, scratch: Path) -> Iterator[Any]:
    """Joins a cluster that exists, and gives Ray's context."""
    _check_address(address)
    code = copy_package(scratch / "modules" / "tuneyard")
    variables = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}  # Sets keep their order.
    runtime_env = {"py_modules": [str(code)], "env_vars": variables}
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            context = _init_quietly(address=address, runtime_env=runtime_env)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {str(error).strip()}\nRun this on one "
                f"of its nodes, with its token in RAY_AUTH_TOKEN or ~/.ray/auth_token. {_SUBMIT}",
                flag="address",
            ) from None
        yield context


def _check_address(address: str) -> None:
    """Refuses a dead address, which Ray itself would try for minutes."""
    if address == "auto":
        return
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not parts:
        raise InputError(
            "--address (or RAY_ADDRESS) takes auto, local, or the head node's HOST:PORT, as "
            f"`ray start --head` prints it. {_SUBMIT}",
            flag="address",
        )
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Check --address and RAY_ADDRESS, or "
            "run on this machine alone with --address local.",
            flag="address",
        ) from None


@contextmanager
def local_ray(scratch: Path, include_dashboard: bool, **options: Any) -> Iterator[Any]:
    """Starts a cluster on loopback, and gives Ray's context. `options` go to `ray.init`."""
    others = set(psutil.Process().children())
    started: set[psutil.Process] | None = None
    with ray_compat.loopback_only():
        try:
            with environment(**private_settings(scratch)), ray_compat.starting(include_dashboard):
                # Given True, Ray would not start at all if its dashboard does not.
                dashboard = None if include_dashboard else False
                context = _init_quietly(address="local", include_dashboard=dashboard, **options)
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
        "PL_DISABLE_FORK": "1",  # Tune sets this for its workers, or Lightning would hang.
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
    """Ends Ray, and its agents and busy workers, which can outlive `ray.shutdown` by a minute."""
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


_RECOUNT = 2.0
"""Seconds between two counts of the nodes."""
_START_PAUSES = (2, 10, 30, 60)
"""Seconds before each further try to start Ray. On a busy machine, its own waits run out."""
_LASTING = (ValueError, PermissionError, ImportError)
"""Errors that no wait mends. Ray's timeouts come in many types, plain `Exception` among them."""


class Cluster:
    """An existing cluster is joined at once, so that it can be checked. A local one starts late."""

    def __init__(
        self,
        spec: SearchSpec,
        scratch: Path,
        stack: ExitStack,
        signals: Signals,
        warn: Callable[[str], None],
    ) -> None:
        self.spec, self.scratch, self.signals, self.warn = spec, scratch, signals, warn
        self.stack = stack
        """What is entered here is left before Ray stops."""
        self.dashboard: str | None = None
        """The dashboard's address, once Ray has started with one."""
        # In a job, Ray sets the variable. Outside one, as for `export`, the work is done here.
        named = (spec.address, os.environ.get("RAY_ADDRESS"))
        address = next((one for one in named if one and not is_jobs_address(one)), None)
        self.borrowed = ray.is_initialized()
        """Whether the caller started Ray, which then outlives the search."""
        self.local = not self.borrowed and address in (None, "", "local")
        if not self.local and not self.borrowed:
            self.dashboard = stack.enter_context(joined(str(address), scratch)).dashboard_url
        self._started = not self.local
        self.nodes = [this_machine()] if self.local else live_nodes()
        self.alone = self.local or (len(self.nodes) == 1 and ray_compat.started_the_head())
        """Whether this process started the only node, which so has its files and its rights."""
        self._counted_at = time.monotonic()
        self.autoscales = False
        self.resources = TrialResources(0, 1, [])
        signals.install()

    def allot(self, waiting: Waiting) -> None:
        """Settles what each trial gets, or refuses."""
        if not self.alone and ray_compat.has_autoscaler():
            port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
            answer = run_on(ray_compat.head_node_id(), _head_autoscales, port)
            wait_for([answer], waiting)
            with suppress(ray.exceptions.RayError):  # The check of the nodes says what is wrong.
                self.autoscales = ray.get(answer)
        self.resources = allot(self.spec, self.nodes, self.local, self.autoscales)

    def do_without_gpus(self, notice: str) -> None:
        self.resources = allot(self.spec.changed(gpu=0), self.nodes, self.local, self.autoscales)
        self.resources.notices.append(notice)

    def start(self) -> None:
        pauses = iter(_START_PAUSES)
        while not self._started:
            try:
                self._start_once()
            except Exception as error:
                self.signals.check()
                reason = str(error).strip() or type(error).__name__
                if isinstance(error, _LASTING) or (pause := next(pauses, None)) is None:
                    raise SearchFailed(
                        f"Ray could not start: {reason}\nNothing was created or changed. Run the "
                        "same command again, or add --debug to search without Ray."
                    ) from error
                first_line = reason.splitlines()[0]
                self.warn(f"Ray did not start, and is tried again in {pause} s. {first_line}")
                time.sleep(pause)
        self.signals.check()

    def _start_once(self) -> None:
        options = {"num_cpus": int(self.nodes[0].cpus), "num_gpus": int(self.nodes[0].gpus)}
        running = local_ray(self.scratch, include_dashboard=self.spec.dashboard, **options)
        try:
            with self.signals.held():
                self.dashboard = self.stack.enter_context(running).dashboard_url
        except SystemExit:
            raise Interrupted(signal.SIGTERM) from None  # From Ray's own handler.
        self._started = True

    def recount(self, say: Callable[[str], None]) -> None:
        """Follows the nodes as they come and go."""
        if self.local or time.monotonic() - self._counted_at < _RECOUNT:
            return
        before, self.nodes, self._counted_at = self.nodes, live_nodes(), time.monotonic()
        news = [f"The node {node.address} has left." for node in before if node not in self.nodes]
        arrived = (node for node in self.nodes if node not in before)
        news += [f"The node {node.address} has joined." for node in arrived]
        if news:
            fit = trials_that_fit(self.spec, self.resources, self.nodes)
            say(f"{' '.join(news)} Trials that fit now: {fit}.")

    def explain_wait(self) -> str:
        given, nodes = self.resources, self.nodes if self.local else live_nodes()
        need = f"A trial needs {self.spec.cpu:g} CPU and {given.gpus:g} GPU"
        need += f" on each of {given.nodes} nodes" if given.nodes > 1 else ""
        if trials_that_fit(self.spec, given, nodes):
            free = ray.available_resources()
            return (
                f"{need}; {free.get('CPU', 0):g} and {free.get('GPU', 0):g} are not reserved. "
                "Other searches or jobs may hold the cluster, or a trial's setup is slow."
            )
        largest = max(nodes, key=lambda node: (node.gpus, node.cpus))
        if self.autoscales:
            awaited = "the autoscaler to add a node; `ray status` shows whether it can"
        else:
            awaited = "a node to join; or stop the search, and resume it with less for each trial"
        return (
            f"{need}. Live nodes: {len(nodes)}, the largest with {largest.cpus:g} CPU and "
            f"{largest.gpus:g} GPU. Waiting for {awaited}."
        )

    def check_room(self, needed: Mapping[str, float]) -> None:
        """Refuses a trial that needs more than there is, which Ray would leave waiting for ever."""
        here = {"CPU": self.nodes[0].cpus, "GPU": self.nodes[0].gpus}
        total = here | {"memory": psutil.virtual_memory().total}
        total = total if self.local else ray.cluster_resources()
        for name, amount in needed.items():
            if amount > (had := total.get(name, 0)) and not self.autoscales:
                raise InputError(
                    f"The code asks for {amount:g} of the resource {name} for a trial, and the "
                    f"{'machine' if self.local else 'cluster'} has {had:g}. Ask for less."
                )

    def login(self) -> str:
        """How to get the token that the dashboard asks for."""
        file = token_file(self.scratch) if self.local else None
        return f"the token is in {file}" if file else "`ray get-auth-token` prints the token"


def this_machine() -> Node:
    """This machine's CPUs and GPUs as Ray would count them, without starting Ray."""
    cpus, gpus = ray_compat.detected_resources()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Node(max(1, min(cpus, usable or 1)), gpus)
