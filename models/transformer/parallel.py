"""One trial on several devices, through DistributedDataParallel, at the same global batch."""

import ipaddress
import os
import socket
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from tuneyard.core.family import Config, Progress, Scores, WorkerContext
from tuneyard.models.transformer import hardware
from tuneyard.models.transformer.batches import Rows, logits_of
from tuneyard.models.transformer.trainer import TransformerTrainer

_CONNECT_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Rank:
    """One of a trial's processes. Rank 0 leads: it alone saves, loads and reports."""

    number: int
    size: int
    per_node: int
    host: str
    """The address at which the other ranks reach this one."""

    @property
    def device_index(self) -> int:
        return self.number % self.per_node


Address = str | tuple[str, int]
"""Where ranks find each other: a file, or a host and a port."""


def open_store(host: str, folder: Path) -> tuple[distributed.Store, Address]:
    """The leader's side: a free port of its own, or on loopback a new file in `folder`."""
    if host.startswith("127."):
        # The ranks share a machine. Over TCP, torch would ask a name server about this address.
        file = str(folder / f"ranks-{uuid.uuid4().hex}")
        return connect_store(file), file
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


def connect_store(address: Address) -> distributed.Store:
    if isinstance(address, str):
        return distributed.FileStore(address)
    return distributed.TCPStore(*address, timeout=_CONNECT_TIMEOUT)


def _join_group(store: distributed.Store, rank: Rank, device: torch.device) -> None:
    """Returns once every rank has called it."""
    if interface := _interface_of(rank.host):
        # gloo would take whichever address the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if ipaddress.ip_address(rank.host).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank.number, world_size=rank.size)


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    wanted = "127.0.0.1" if host.startswith("127.") else host
    return next((name for name, own in interfaces if any(a.address == wanted for a in own)), None)


def _from_leader(value: Any) -> Any:
    box = [value]
    distributed.broadcast_object_list(box, 0)
    return box[0]


def _from_each(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def is_broken_link(error: BaseException) -> bool:
    """Whether another rank has gone or cannot be reached, and this one is not at fault."""
    # gloo raises a plain RuntimeError, which names its own source file.
    from_gloo = isinstance(error, RuntimeError) and "gloo/" in str(error)
    return from_gloo or isinstance(error, distributed.DistError)


class ParallelTrainer(TransformerTrainer):
    """One rank. The leader is used like any trainer; for each of its epochs the others `follow`.

    They get the trial's settings and state from the leader, so they never read a checkpoint.
    """

    packs_words = False  # DistributedDataParallel must know beforehand if a gradient is sparse.

    def __init__(self, worker: WorkerContext, rank: Rank) -> None:
        super().__init__(worker, rank.device_index)
        torch.set_num_threads(max(1, worker.threads // rank.per_node))
        self._rank = rank
        self._parallel: DistributedDataParallel | None = None
        self._in_step = self._in_epoch = False
        self._untrained: tuple[Config, int, int] | None = None
        """What `start` was given, until the first epoch."""

    def _use(self, folder: Path) -> None:
        super()._use(folder)
        sequences = self._data.train.sequences
        self._answers = np.ones(len(sequences), np.int64)
        if self._data.target.per_word:
            words = np.append(0, sequences.word_numbers + 1)
            self._answers = words[sequences.offsets + sequences.lengths] - words[sequences.offsets]

    def join(self, store: distributed.Store) -> None:
        """Every rank calls it once, before the first trial."""
        _join_group(store, self._rank, self._device)
        # Nodes may have different cards, and gradients add up only at one loss scale.
        offered = _from_each(hardware.fast_precisions(self._device))
        common = [name for name in offered[0] if all(name in each for each in offered)]
        self._best_dtype = hardware.pick_dtype(self._training.precision, self._device, common)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._parallel = None
        super().start(config, seed, epochs)
        self._untrained = (config, seed, epochs)

    def _why_eager(self) -> str:
        return "the trial spans several devices"

    def _new_optimizer(self) -> None:
        super()._new_optimizer()
        self._in_step = False

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        state = None if self._in_step else (self._optimizer.state(), self._memory.tokens)
        _from_leader((epoch, self._untrained, state))
        return self._train_together(epoch, progress)

    def follow(self) -> None:
        """Does this rank's part of the leader's next epoch."""
        epoch, trial, state = _from_leader(None)
        if trial and trial != self._untrained:
            self.start(*trial)
        if state:
            self._new_optimizer()
            self._optimizer.load_state(state[0])
            self._memory.tokens = state[1]
        self._train_together(epoch, None)

    def _train_together(self, epoch: int, progress: Progress | None) -> Scores:
        if self._parallel is None:  # It copies the leader's weights to the others.
            self._parallel = DistributedDataParallel(
                self.network,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                forward_sync_buffers=False,  # Ranks may take different numbers of passes.
            )
        elif not self._in_step:
            _copy_leaders([*self.network.parameters(), *self.network.buffers()])
        self._in_step = self._in_epoch = True
        self._untrained = None
        self._fits = _KnownFits()
        try:
            return super().train_epoch(epoch, progress)
        finally:
            self._in_epoch = False

    def _dropout_source(self, random: np.random.Generator) -> np.random.Generator:
        own = random.spawn(self._rank.size)[self._rank.number]
        torch.manual_seed(int(own.integers(2**63)))
        return own

    def _learn(self, rows: np.ndarray) -> Tensor:
        """Takes this rank's rows of the batch, and ends with the whole batch's gradient.

        A pass that exchanges gradients cannot be repeated if it runs out of memory. So rows that
        may not fit are taken alone first, and the exchange follows in a pass that adds nothing.
        """
        assert self._parallel is not None
        rank, lengths = self._rank, self._data.train.sequences.lengths
        # The exchange takes the mean over ranks.
        weight = self._optimizer.loss_scale * rank.size / int(self._answers[rows].sum())
        own = rows[rank.number :: rank.size]
        totals = torch.zeros(2, device=self._device)
        self._optimizer.zero_grad()
        if len(own) and self._fits.holds(lengths[own]):
            self._pass(self._parallel, self._train.batch(own), weight, totals)
            return totals
        if len(own):
            with self._parallel.no_sync():
                totals = self._memory.run(partial(self._alone, weight), own, lengths)
        self._fits.next_step()
        idle = self._train.batch(rows[[lengths[rows].argmin()]])
        self._pass(self._parallel, idle, 0.0, torch.zeros_like(totals))
        return totals

    def _alone(self, weight: Tensor, pieces: list[np.ndarray]) -> Tensor:
        totals = torch.zeros(2, device=self._device)
        self._optimizer.zero_grad()
        for rows in pieces:
            self._pass(self._parallel, self._train.batch(rows), weight, totals)
        if len(pieces) == 1:
            self._fits.note(self._data.train.sequences.lengths[pieces[0]])
        return totals

    def _epoch_totals(self, totals: Tensor) -> Tensor:
        _copy_leaders(self.network.buffers())  # Running statistics have seen different rows.
        distributed.all_reduce(totals)
        return totals

    def _logits(self, rows: Rows) -> np.ndarray:
        if not self._in_epoch:
            return super()._logits(rows)
        share = slice(self._rank.number, None, self._rank.size)
        logits = logits_of(self.network, rows, self._training.eval_batch_size, share)
        distributed.all_reduce(torch.from_numpy(logits))
        return logits


class _KnownFits:
    """The sizes of pass that are known to fit in memory.

    Each epoch learns them anew, so that a resumed trial takes the same passes as an unbroken one.
    """

    def __init__(self) -> None:
        self._fitted: list[tuple[int, int]] = []
        self._first_step = True

    def holds(self, lengths: np.ndarray) -> bool:
        width = int(lengths.max())
        return any(width <= w and width * len(lengths) <= tokens for w, tokens in self._fitted)

    def note(self, lengths: np.ndarray) -> None:
        if not self._first_step:  # The optimizer's state may not have taken its memory yet.
            self._fitted.append((int(lengths.max()), int(lengths.max()) * len(lengths)))

    def next_step(self) -> None:
        self._first_step = False


def _copy_leaders(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.is_contiguous():
            distributed.broadcast(tensor.detach(), 0)
