"""The processes that train one model together, and what they say to each other."""

import ipaddress
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import distributed

_CONNECT_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Rank:
    """One process's place. Rank 0 leads: it alone saves, loads and reports."""

    rank: int
    size: int
    per_node: int
    host: str
    """The address at which the other ranks reach this one."""

    @property
    def device_index(self) -> int:
        return self.rank % self.per_node


Place = str | tuple[str, int]
"""Where ranks find each other: a file, or a host and a port."""


def open_meeting(host: str, folder: Path) -> tuple[distributed.Store, Place]:
    """The leader's side: a free port of its own, or on loopback a new file in `folder`."""
    if host.startswith("127."):
        # The ranks share a machine. Over TCP, torch would ask a name server about this address.
        file = str(folder / f"ranks-{uuid.uuid4().hex}")
        return reach_meeting(file), file
    # Given only a port, torch would listen on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def reach_meeting(place: Place) -> distributed.Store:
    if isinstance(place, str):
        return distributed.FileStore(place)
    return distributed.TCPStore(*place, timeout=_CONNECT_TIMEOUT)


def join(meeting: distributed.Store, seat: Rank, device: torch.device) -> None:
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
