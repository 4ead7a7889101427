"""What each trial gets of the machine or the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuneyard.errors import InputError
from tuneyard.spec import SearchSpec


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Allotment:
    gpus: float
    """Per trial."""
    concurrency: int
    notices: list[str]


def allot(spec: SearchSpec, nodes: Sequence[Node], local: bool) -> Allotment:
    """Refuses a trial that no node could hold, which Ray would leave waiting for ever."""
    cpus, available = max(node.cpus for node in nodes), max(node.gpus for node in nodes)
    where = "this machine has" if local else "the cluster's largest node has"
    if spec.cpu > cpus:
        raise InputError(f"--cpu {spec.cpu:g} is more than {where} ({cpus:g}). Lower --cpu.")
    gpus, notices = min(1.0, available) if spec.gpu is None else spec.gpu, []
    if gpus > available:
        shortfall = f"--gpu {gpus:g} asks for {gpus:g} per trial, but {where} {_count(available)}."
        if spec.strict_resources or not local:
            other = ", or leave out --strict_resources" if local else ""
            raise InputError(f"{shortfall} Lower --gpu{other}.")
        gpus = available
        notices.append(f"{shortfall} Trials run on {_count(gpus) if gpus else 'the CPU'}.")
    fit = sum(
        int(min(node.cpus / spec.cpu, node.gpus / gpus if gpus else float("inf")) + 1e-9)
        for node in nodes
    )
    if not fit:
        raise InputError(f"No node has both {spec.cpu:g} CPUs and {_count(gpus)}. Lower --cpu.")
    return Allotment(gpus, min(fit, spec.concurrency or fit), notices)


def _count(gpus: float) -> str:
    return "no GPU" if not gpus else f"{gpus:g} GPU{'' if gpus == 1 else 's'}"
