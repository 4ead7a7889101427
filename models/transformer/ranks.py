"""The processes that train one model together, and what they say to each other."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

_CONNECT_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Seat:
    """One process's place. Rank 0 leads: it alone saves, loads and reports."""

    rank: int
    size: int
    per_node: int
    host: str
    """The address at which the other ranks reach this one."""

    @property
    def device_index(self) -> int:
        return self.rank % self.per_node


def open_meeting(host: str) -> distributed.TCPStore:
    """Where the ranks find each other, on a free port of the leader's."""
    # Given only a port, torch would listen on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    return distributed.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_meeting(host: str, port: int) -> distributed.TCPStore:
    return distributed.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)


def join(meeting: distributed.Store, seat: Seat, device: torch.device) -> None:
    """Returns once every rank has called it."""
    if interface := _interface_of(seat.host):
        # gloo would take whichever address the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if ipaddress.ip_address(seat.host).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=meeting, rank=seat.rank, world_size=seat.size)


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    wanted = "127.0.0.1" if host.startswith("127.") else host
    return next((name for name, own in interfaces if any(a.address == wanted for a in own)), None)


def from_leader(value: Any) -> Any:
    box = [value]
    distributed.broadcast_object_list(box, 0)
    return box[0]


def from_each(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def is_broken_link(error: BaseException) -> bool:
    """Whether another rank has gone or cannot be reached, and this one is not at fault."""
    # gloo raises a plain RuntimeError, which names its own source file.
    from_gloo = isinstance(error, RuntimeError) and "gloo/" in str(error)
    return from_gloo or isinstance(error, distributed.DistError)
