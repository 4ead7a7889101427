"""The Ray cluster that a search runs on: its own local one, or one that exists already."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import utils as ray_utils
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from tuneyard.engine.loopback import local_ray, token_file
from tuneyard.engine.resources import Allotment, Node, allot
from tuneyard.errors import InputError
from tuneyard.spec import SearchSpec


class Cluster:
    """An existing cluster is joined at once, so that it can be checked. A local one starts late."""

    def __init__(self, spec: SearchSpec, scratch: Path, stack: ExitStack) -> None:
        self._spec, self._scratch, self._stack = spec, scratch, stack
        self.dashboard: str | None = None
        address = spec.address or os.environ.get("RAY_ADDRESS")
        self.borrowed = ray.is_initialized()
        """Whether the caller started Ray, which then outlives the search."""
        self.local = not self.borrowed and address in (None, "", "local")
        if not self.local and not self.borrowed:
            self._join(str(address))
        self._nodes = [this_machine()] if self.local else _nodes()
        self.allotment: Allotment = allot(spec, self._nodes, self.local)

    def _join(self, address: str) -> None:
        try:
            context = ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self._stack.callback(ray.shutdown)
        self.dashboard = context.dashboard_url

    def start(self) -> None:
        if self.local:
            node = self._nodes[0]
            options = {"num_cpus": int(node.cpus), "num_gpus": int(node.gpus)}
            running = local_ray(self._scratch, include_dashboard=self._spec.dashboard, **options)
            self.dashboard = self._stack.enter_context(running).dashboard_url

    def stop(self) -> None:
        self._stack.close()

    def explain_wait(self) -> str:
        free = ray.available_resources()
        return (
            f"No trial has reported for a minute. Each needs {self._spec.cpu:g} CPU and "
            f"{self.allotment.gpus:g} GPU; {free.get('CPU', 0):g} and {free.get('GPU', 0):g} are "
            "not reserved. Other jobs may hold the cluster, or a trial's setup is slow."
        )

    def login(self) -> str:
        """How to get the token that the dashboard asks for."""
        file = token_file(self._scratch) if self.local else None
        return f"the token is in {file}" if file else "`ray get-auth-token` prints the token"


@contextmanager
def open_cluster(spec: SearchSpec, scratch: Path) -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(spec, scratch, stack)


def this_machine() -> Node:
    """Counted as Ray would count it, without starting Ray."""
    gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    cpus = min(ray_utils.get_num_cpus(override_docker_cpu_warning=True), _usable_cores())
    return Node(max(1, cpus), gpus if visible is None else min(gpus, len(visible)))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _nodes() -> list[Node]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(node.get("CPU", 0), node.get("GPU", 0)) for node in resources]
