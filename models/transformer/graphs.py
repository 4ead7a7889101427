"""Replays the work on a batch as a CUDA graph: one launch, where Python would make hundreds.

A graph holds kernels and addresses. Whatever changes between replays must therefore be a tensor
that is updated in place, and no kernel's shape may depend on a value.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from tuneyard.data.text.pretrained import first_line
from tuneyard.models.transformer.batches import FILLER, Batch, Rows
from tuneyard.models.transformer.hardware import is_out_of_memory
from tuneyard.models.transformer.lora import unwrapped

NARROWEST = 16
WARM_UP_RUNS = 3
MOST_GRAPHS = 64
"""With more than these, the next trial starts anew. Only many batch sizes lead to so many."""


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


class Graphs:
    """The graphs of one network: one for each set of rows, batch size and padded width."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capturer: Capturer | None = Capturer(device)
        self._graphs: dict[tuple[Rows, int, int], tuple[Tensor, Callable[[], None]]] = {}
        self._short_of_memory = False

    @property
    def reusable(self) -> bool:
        """For the next trial. A failed capture is repeated only if a smaller batch might help."""
        return not self._short_of_memory and len(self._graphs) <= MOST_GRAPHS

    def replayer(
        self, work: Callable[[Batch], None], rows: Rows, order: list[np.ndarray]
    ) -> Callable[[np.ndarray], None] | None:
        """A function that does `work` on any batch of `order`. None once a capture has failed.

        `work` must be the same whenever `rows` is, and must change nothing on a batch of FILLER.
        """
        size, longest = max(map(len, order), default=0), int(rows.lengths.max(initial=0))

        def width_of(numbers: np.ndarray) -> int:
            return min(padded_width(int(rows.lengths[numbers].max())), longest)

        def replay(numbers: np.ndarray) -> None:
            chosen, graph = self._graphs[rows, size, width_of(numbers)]
            filled = np.append(numbers, np.full(size - len(numbers), FILLER))
            chosen.copy_(torch.from_numpy(filled), non_blocking=True)
            graph()

        # The widest goes first, so that the others fit into the memory that it took.
        for width in sorted(set(map(width_of, order)), reverse=True):
            if (rows, size, width) not in self._graphs:
                self._capture(work, rows, size, width)
        return replay if self._capturer else None

    def _capture(self, work: Callable[[Batch], None], rows: Rows, size: int, width: int) -> None:
        if self._capturer is None:
            return
        try:
            chosen = torch.full((size,), FILLER, device=self._device)
            # Warm-up draws dropout masks, which must not shift those of the epoch.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                graph = self._capturer.capture(lambda: work(rows.padded(chosen, width)))
            self._graphs[rows, size, width] = chosen, graph
            return
        except Exception as error:  # If the fault is the model's, eager training raises it again.
            self._short_of_memory = is_out_of_memory(error)
            failure = f"the model cannot be captured ({first_line(error)})"
        # Only here, outside the handler, has the traceback let go of the failed run's tensors.
        say_eager("they need more memory than there is" if self._short_of_memory else failure)
        self._capturer = None
        self._graphs.clear()
        torch.cuda.empty_cache()


class Capturer:
    """Every call that needs a real card.

    Its graphs share one pool of memory. They can be replayed in any order, because each leaves its
    results in tensors from outside the pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        host_draws = torch.get_rng_state()
        try:
            # This restores the current stream, which torch.cuda.graph does not after a failure.
            with torch.cuda.stream(self._stream):
                for _ in range(WARM_UP_RUNS):
                    work()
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
