"""What each trial gets of the machine or the cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuneyard.core.domains import extremes
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    id: str = ""
    address: str = ""

    def slots(self, cpus: float, gpus: float) -> int:
        """How many trials of that size it holds. A share of a GPU lies on one card."""
        by_gpus = math.inf if not gpus else self.gpus * (_whole(1 / gpus) if gpus < 1 else 1 / gpus)
        return _whole(min(self.cpus / cpus, by_gpus))


@dataclass(frozen=True)
class TrialResources:
    gpus: float
    """Per trial, on each of its nodes."""
    concurrency: int
    """How many trials fit now."""
    notices: list[str]
    nodes: int = 1
    some_on_cpu: bool = False
    """Whether some trials' models use no GPU. Those reserve none, and run beside the others."""


def allot(
    spec: SearchSpec, nodes: Sequence[Node], local: bool, autoscales: bool = False
) -> TrialResources:
    """Refuses a trial that no node could hold, which Ray would leave waiting for ever."""
    if spec.gpu and spec.gpu > 1 and spec.gpu % 1:
        text = f"--gpu {spec.gpu:g} must be a share of one GPU, or a whole number."
        raise InputError(text, flag="gpu")
    gpus = min(1.0, max(node.gpus for node in nodes)) if spec.gpu is None else spec.gpu
    notices: list[str] = []
    if not autoscales:
        gpus, notices = _within_one_node(spec, gpus, nodes, local)
    elif spec.gpu is None and not gpus:
        notices = ["No GPU node is up, so trials run on the CPU. --gpu 1 would ask for one."]
    fitting = sum(node.slots(spec.cpu, gpus) > 0 for node in nodes)
    span = spec.num_nodes or (max(1, fitting) if spec.distributed else 1)
    if fitting < span and not autoscales:
        size = f"{spec.cpu:g} CPUs and {_count(gpus)}"
        if not fitting:
            raise InputError(f"No node has both {size}. Lower --cpu.", flag="cpu")
        need = f"{span} nodes with {size} each, but the cluster has {fitting}"
        fix = "Lower --num_nodes, or add nodes"
        if local:
            need, fix = "a cluster, and this machine is 1 node", "Add --address"
        raise InputError(f"--num_nodes {span} needs {need}. {fix}.", flag="num_nodes")
    family = spec.code.family
    some_on_cpu = bool(gpus and family and not all(map(family.uses_gpu, extremes(spec.params))))
    given = TrialResources(gpus, 0, notices, span, some_on_cpu)
    return replace(given, concurrency=trials_at_once(spec, given, nodes))


def _within_one_node(
    spec: SearchSpec, gpus: float, nodes: Sequence[Node], local: bool
) -> tuple[float, list[str]]:
    cpus, available = max(node.cpus for node in nodes), max(node.gpus for node in nodes)
    where = "this machine has" if local else "the cluster's largest node has"
    if spec.cpu > cpus:
        text = f"--cpu {spec.cpu:g} is more than {where} ({cpus:g}). Lower --cpu."
        raise InputError(text, flag="cpu")
    if gpus <= available:
        return gpus, []
    shortfall = f"--gpu {gpus:g} asks for {gpus:g} per trial, but {where} {_count(available)}."
    if spec.strict_resources or not local:
        other = ", or leave out --strict_resources" if local else ""
        raise InputError(f"{shortfall} Lower --gpu{other}.", flag="gpu")
    instead = _count(available) if available else "the CPU"
    return available, [f"{shortfall} Trials run on {instead}."]


def trials_that_fit(spec: SearchSpec, given: TrialResources, nodes: Sequence[Node]) -> int:
    slots = [node.slots(spec.cpu, 0 if given.some_on_cpu else given.gpus) for node in nodes]
    # A trial takes at most one slot of each node, so n trials can use at most n of a node's.
    fit = sum(slots) // given.nodes
    while sum(min(count, fit) for count in slots) < fit * given.nodes:
        fit -= 1
    return fit


def trials_at_once(
    spec: SearchSpec, given: TrialResources, nodes: Sequence[Node], autoscales: bool = False
) -> int:
    """An autoscaler adds nodes only for work that is waiting, so it is offered a quarter more."""
    fit = trials_that_fit(spec, given, nodes)
    wanted = spec.concurrency or fit + 1 + fit // 4 if autoscales else fit
    return max(1, min(wanted, spec.concurrency or wanted))


def _whole(number: float) -> int:
    return int(number + 1e-9)


def _count(gpus: float) -> str:
    return "no GPU" if not gpus else f"{gpus:g} GPU{'' if gpus == 1 else 's'}"
