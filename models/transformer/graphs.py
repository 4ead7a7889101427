"""Replays the work on a batch as a CUDA graph: one launch, where Python would make hundreds.

A graph holds kernels and addresses. Whatever changes between replays must therefore be a tensor
that is updated in place, and no kernel's shape may depend on a value.
"""

import itertools
import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from tuneyard.data.text.pretrained import first_line
from tuneyard.models.agreement import Changes, disagreement
from tuneyard.models.transformer.batches import FILLER, Rows, Work
from tuneyard.models.transformer.hardware import is_out_of_memory
from tuneyard.models.transformer.lora import unwrapped

NARROWEST = 16
WARM_UP_RUNS = 3
MOST_GRAPHS = 64
"""With more than these, the next trial starts anew. Only many batch sizes lead to so many."""
COMPARED_VALUES = 2**20
"""Of a larger model's weights or moments, the check compares an even sample of about this many."""


def padded_width(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    step = max(NARROWEST, 2 ** (length - 1).bit_length() // 4)
    return -(-length // step) * step


def say_eager(reason: str) -> None:
    logging.getLogger(__name__).warning(f"Training without CUDA graphs, and so slower: {reason}.")


@torch.no_grad()
def obstacle(network: nn.Module, rows: Rows) -> str | None:
    """Why replays would give other results than the network itself, even if capturing worked."""
    if not type(unwrapped(network)).__module__.startswith("transformers."):
        return "the model brings its own code, whose Python a replay would skip"
    shortest = rows.lengths.argmin(0, keepdims=True)
    width = min(int(rows.lengths.min()) + NARROWEST, int(rows.lengths.max()))
    batches = rows.batch(shortest), rows.padded(torch.from_numpy(shortest).to(rows.device), width)
    expected, padded = (each.outputs(network.eval())[each.positions != FILLER] for each in batches)
    if not torch.allclose(padded, expected, rtol=0, atol=1e-3 * float(expected.norm())):
        return "padding changes the model's answers"
    return None


class WrongReplay(Exception):
    """A graph was captured, and does not do what the work does."""


class Graphs:
    """The graphs of one network: one for each set of rows, batch size and padded width."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network, self._device = network, device
        self._capturer: Capturer | None = Capturer(device)
        self._graphs: dict[tuple[Rows, int, int, bool], Callable[[np.ndarray], None]] = {}
        self._checked: set[Rows] = set()
        self._short_of_memory = False

    @property
    def reusable(self) -> bool:
        """For the next trial. A failed capture is repeated only if a smaller batch might help."""
        return not self._short_of_memory and len(self._graphs) <= MOST_GRAPHS

    def replayer(self, work: Work, order: list[np.ndarray]) -> Callable[[np.ndarray], None] | None:
        """A function that does the work on any batch of `order`.

        None once a capture has failed, or a replay has differed from an eager run.
        """
        if self._capturer is None or not order:
            return None
        rows, size = work.rows, max(map(len, order))
        longest = int(rows.lengths.max())

        def width_of(numbers: np.ndarray) -> int:
            return min(padded_width(int(rows.lengths[numbers].max())), longest)

        try:
            # Warm-up draws dropout masks, which must not shift those of the epoch.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                # The widest goes first, so that the others fit into the memory that it took.
                if rows not in self._checked:
                    widest = max(order, key=width_of)
                    self._check(work, widest, size, width_of(widest))
                widths = sorted(set(map(width_of, order)), reverse=True)
                graphs = {width: self._graph(work, size, width) for width in widths}
            return lambda numbers: graphs[width_of(numbers)](numbers)
        except WrongReplay as error:
            failure = str(error)
        except Exception as error:  # If the fault is the model's, eager training raises it again.
            self._short_of_memory = is_out_of_memory(error)
            failure = f"the model cannot be captured ({first_line(error)})"
        # Only here, outside the handler, has the traceback let go of the failed run's tensors.
        say_eager("they need more memory than there is" if self._short_of_memory else failure)
        self._capturer = None
        self._graphs.clear()
        torch.cuda.empty_cache()
        return None

    def _graph(self, work: Work, size: int, width: int) -> Callable[[np.ndarray], None]:
        """Captured on first use. With and without dropout, the graphs differ."""
        if (key := (work.rows, size, width, self._network.training)) not in self._graphs:
            assert self._capturer
            chosen = torch.full((size,), FILLER, device=self._device)
            graph = self._capturer.capture(
                lambda: work.run(work.rows.padded(chosen, width)),
                # One row: it allocates outside the pool, and a whole batch would double the memory.
                warm_up=lambda: work.run(work.rows.padded(chosen[:1], width)),
            )

            def replay(numbers: np.ndarray) -> None:
                chosen.copy_(_filled(numbers, size), non_blocking=True)
                graph()

            self._graphs[key] = replay
        return self._graphs[key]

    def _check(self, work: Work, numbers: np.ndarray, size: int, width: int) -> None:
        """Compares a replay with an eager run of the same batch, from the same state."""
        batch = work.rows.padded(_filled(numbers, size).to(self._device), width)
        training = self._network.training
        self._network.eval()  # Without dropout.
        try:
            # The eager run goes first, and returns its memory before the pool takes any.
            eager = _changes(self._network, work, lambda: work.run(batch))
            replay = self._graph(work, size, width)
            replayed = _changes(self._network, work, lambda: replay(numbers))
        finally:
            self._network.train(training)
        if difference := disagreement(replayed, eager):
            raise WrongReplay(f"a replay differed from an eager step {difference}")
        self._checked.add(work.rows)


def _filled(numbers: np.ndarray, size: int) -> Tensor:
    return torch.from_numpy(np.append(numbers, np.full(size - len(numbers), FILLER)))


def _changes(network: nn.Module, work: Work, run: Callable[[], None]) -> Changes:
    """What `run` does to the work's state, which is then put back from a copy on the host."""

    def sample(tensors: list[Tensor]) -> np.ndarray:
        stride = sum(tensor.numel() for tensor in tensors) // COMPARED_VALUES + 1
        values = [tensor.detach().flatten()[::stride].double() for tensor in tensors]
        return torch.cat(values).cpu().numpy()

    weights = [weight for weight in network.parameters() if weight.requires_grad]
    tensors = {*weights, *work.check_at, *itertools.chain(*work.state.values())}
    saved = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        for weight in weights:  # A graph that kept a copy of the weights must not pass.
            weight.detach().mul_(0.75)
        for tensor, value in work.check_at.items():
            tensor.fill_(value)
        before = {name: sample(part) for name, part in work.state.items()}
        run()
        return {name: sample(part) - before[name] for name, part in work.state.items()}
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.detach().copy_(value)


class Capturer:
    """Every call that needs a real card.

    Its graphs share one pool of memory. They can be replayed in any order, because each leaves its
    results in tensors from outside the pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None], warm_up: Callable[[], None]) -> Callable[[], None]:
        """`warm_up` makes what the work would make on first use, which a graph must not hold."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        host_draws = torch.get_rng_state()
        try:
            # This restores the current stream, which torch.cuda.graph does not after a failure.
            with torch.cuda.stream(self._stream):
                for _ in range(WARM_UP_RUNS):
                    warm_up()
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    # A host read now raises in torch, before CUDA sees it and voids the capture.
                    torch.cuda.set_sync_debug_mode("error")
                    try:
                        work()
                    finally:
                        torch.cuda.set_sync_debug_mode("default")
        except Exception:
            self._recover()
            raise
        if not torch.equal(host_draws, torch.get_rng_state()):  # As LayerDrop does.
            raise RuntimeError("it draws random numbers on the host, which a replay would repeat")
        return graph.replay

    def _recover(self) -> None:
        """A capture that CUDA voided leaves the allocator and the generator in capture mode."""
        with suppress(RuntimeError):  # Raised if the allocator has left it.
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        generator = torch.cuda.default_generators[self._device.index]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # CUDA may report the failure once more, at the next launch.
            torch.zeros(1, device=self._device).add_(1)
        torch.cuda.synchronize()
