"""Asks a running Ray cluster about its nodes."""

from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuneyard.engine import ray_compat
from tuneyard.engine.resources import Node


def live_nodes() -> list[Node]:
    return [
        Node(
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            node["NodeID"],
            node["NodeManagerAddress"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def pinned_to(node_id: str) -> dict[str, Any]:
    """Ray's options for a small errand, which runs there however busy the node is."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def run_on(node_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives Ray's reference to the result."""
    return ray.remote(function).options(**pinned_to(node_id)).remote(*arguments)


def autoscaler_question() -> Any:
    """A reference to whether the cluster autoscales, or None if it plainly does not.

    Ray has no call for this. Every autoscaler leaves its address in the key-value store, but so
    does the idle one that `ray start --head` runs to serve `ray status`.
    """
    if not ray_compat.kv_get(b"AutoscalerMetricsAddress"):
        return None
    (head,) = (
        node
        for node in ray.nodes()
        if node["Alive"] and "node:__internal_head__" in node["Resources"]
    )
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    return run_on(head["NodeID"], _head_autoscales, port)


def _head_autoscales(port: str) -> bool:
    return not any(
        is_idle_monitor(process.info["cmdline"] or [], port)
        for process in psutil.process_iter(["cmdline"])
    )


def is_idle_monitor(command: list[str], port: str) -> bool:
    """A real one has a config. KubeRay's runs in another container, where it is not seen."""
    return (
        any("/autoscaler/" in word and word.endswith("/monitor.py") for word in command)
        and any(word.startswith("--gcs-address=") and word.endswith(f":{port}") for word in command)
        and not any(word.startswith("--autoscaling-config") for word in command)
    )
