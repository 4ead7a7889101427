"""One trial on several devices, through DistributedDataParallel, at the same global batch."""

import ipaddress
import os
import socket
import uuid
from collections.abc import Iterable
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
from tuneyard.models.devices import device_count
from tuneyard.models.transformer import hardware
from tuneyard.models.transformer.batches import Batch, Rows, logits_of
from tuneyard.models.transformer.trainer import TransformerTrainer

_CONNECT_TIMEOUT = timedelta(seconds=60)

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


def is_broken_link(error: BaseException) -> bool:
    """Whether another rank has gone or cannot be reached, and this one is not at fault."""
    # gloo raises a plain RuntimeError, which names its own source file.
    from_gloo = isinstance(error, RuntimeError) and "gloo/" in str(error)
    return from_gloo or isinstance(error, distributed.DistError)


class ParallelTrainer(TransformerTrainer):
    """One of a trial's processes. Rank 0 leads: it is used like any trainer, and it alone saves.

    For each of its epochs the others `follow`. They get the trial's settings and state from it,
    so they never read a checkpoint.
    """

    packs_words = False  # DistributedDataParallel must know beforehand if a gradient is sparse.

    def __init__(self, worker: WorkerContext, rank: int) -> None:
        per_node = device_count(worker.gpus)
        super().__init__(worker, rank % per_node)
        torch.set_num_threads(max(1, worker.threads // per_node))
        self._rank, self._n_ranks = rank, worker.nodes * per_node
        self._parallel: DistributedDataParallel | None = None
        self._in_step = self._in_epoch = False
        self._untrained: tuple[Config, int, int] | None = None
        """What `start` was given, until the first epoch."""

    def join(self, store: distributed.Store, host: str) -> None:
        """Every rank calls it once, before the first trial. The others reach this one at `host`."""
        if interface := _interface_of(host):
            # gloo would take whichever address the host's name resolves to.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(host).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        link = "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"
        distributed.init_process_group(link, store=store, rank=self._rank, world_size=self._n_ranks)
        # Nodes may have different cards, and gradients add up only at one loss scale.
        offered: list[Any] = [None] * self._n_ranks
        distributed.all_gather_object(offered, hardware.fast_precisions(self._device))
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
        # Each epoch learns anew what fits, so a resumed trial takes an unbroken one's passes.
        self._fitted: list[tuple[int, int]] = []
        """The width and the tokens of passes that did fit in memory."""
        self._is_first_step = True
        try:
            return super().train_epoch(epoch, progress)
        finally:
            self._in_epoch = False

    def _dropout_source(self, random: np.random.Generator) -> np.random.Generator:
        own = random.spawn(self._n_ranks)[self._rank]
        torch.manual_seed(int(own.integers(2**63)))
        return own

    def _learn(self, rows: np.ndarray) -> Tensor:
        """Takes this rank's rows of the batch, and ends with the whole batch's gradient.

        A pass that exchanges gradients cannot be repeated if it runs out of memory. So rows that
        may not fit are taken alone first, and the exchange follows in a pass that adds nothing.
        """
        assert self._parallel is not None
        lengths = self._train.lengths
        # The exchange takes the mean over ranks.
        weight = self._optimizer.loss_scale * self._n_ranks / int(self._train.answers[rows].sum())
        own = rows[self._rank :: self._n_ranks]
        totals = torch.zeros(2, device=self._device)
        self._optimizer.zero_grad()
        if len(own):
            width = int(lengths[own].max())
            if any(width <= w and width * len(own) <= tokens for w, tokens in self._fitted):
                return self._backward(self._parallel, [self._train.batch(own)], weight)
            with self._parallel.no_sync():
                totals = self._memory.run(partial(self._alone, weight), own, self._train)
        self._is_first_step = False
        idle = self._train.batch(rows[[lengths[rows].argmin()]])
        self._backward(self._parallel, [idle], 0.0)
        return totals

    def _alone(self, weight: Tensor, pieces: list[Batch]) -> Tensor:
        self._optimizer.zero_grad()
        totals = self._backward(self._parallel, pieces, weight)
        # In the first step, the optimizer's state may not have taken its memory yet.
        if len(pieces) == 1 and not self._is_first_step:
            n_rows, width = pieces[0].inputs["input_ids"].shape
            self._fitted.append((width, width * n_rows))
        return totals

    def _epoch_totals(self, totals: Tensor) -> Tensor:
        _copy_leaders(self.network.buffers())  # Running statistics have seen different rows.
        distributed.all_reduce(totals)
        return totals

    def _logits(self, rows: Rows) -> np.ndarray:
        if not self._in_epoch:
            return super()._logits(rows)
        share = slice(self._rank, None, self._n_ranks)
        logits = logits_of(self.network, rows, self._training.eval_batch_size, share)
        distributed.all_reduce(torch.from_numpy(logits))
        return logits


def _copy_leaders(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.is_contiguous():
            distributed.broadcast(tensor.detach(), 0)
