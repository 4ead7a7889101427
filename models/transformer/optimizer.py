"""Fused AdamW with clipping, which spends no time on words that training has not met."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from tuneyard.models.transformer import hardware

MAX_GRADIENT_NORM = 1.0
# For fp16, as in torch's GradScaler, which cannot unscale the gradients that SeenRows gathers.
FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_STEPS = 2000

_Group = list[tuple[Tensor, ...]]
"""Tensors that one fused call updates, each as (values, gradient, mean, square)."""


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Linear warm-up, then linear decay. Steps count from 0, and none is wasted at rate 0."""
    warm = math.ceil(steps * warmup)
    return (step + 1) / warm if step < warm else max(steps - step, 0) / max(steps - warm, 1)


class SeenRows:
    """The rows of the word embedding that have had a gradient, packed into one small matrix.

    The embedding is most of a small model, and a data set uses a fraction of it. Without decay,
    Adam never moves a row that has had no gradient, so leaving those out changes no result.
    """

    def __init__(self, embedding: nn.Embedding) -> None:
        embedding.sparse = True
        self.weight = embedding.weight
        self.rows = torch.empty(0, dtype=torch.long)
        self._slots = torch.full((len(self.weight),), -1)
        # Values, gradient and both moments. Pages that are never written cost no memory.
        self._packed = torch.empty((4, *self.weight.shape))

    def tensors(self) -> tuple[Tensor, ...]:
        return self._packed[:, : len(self.rows)].unbind()

    def gather(self) -> tuple[Tensor, ...]:
        gradient = self.weight.grad
        if not gradient.is_sparse:  # The model uses the matrix for more than look-ups.
            gradient = gradient.to_sparse(1)
        rows = gradient._indices()[0]
        self.add(rows[self._slots[rows] < 0].unique())
        tensors = self.tensors()
        tensors[1].zero_().index_add_(0, self._slots[rows], gradient._values())
        return tensors

    def add(self, rows: Tensor) -> None:
        start, end = len(self.rows), len(self.rows) + len(rows)
        self._slots[rows] = torch.arange(start, end)
        self._packed[:, start:end] = 0
        self._packed[0, start:end] = self.weight.detach()[rows]
        self.rows = torch.cat([self.rows, rows])

    def scatter(self) -> None:
        self.weight.index_copy_(0, self.rows, self.tensors()[0])


class Optimizer:
    """Decays matrices, but not biases, norms or embeddings.

    The parameters in `units` take steps that many times larger, as if they were divided by it.
    All that changes between steps or trials is a tensor that is updated in place, so a step reads
    nothing back from a GPU and can be replayed as a graph.
    """

    def __init__(
        self,
        network: nn.Module,
        weight_decay: float,
        units: dict[Tensor, float],
        fp16: bool,
        pack_words: bool = True,
    ) -> None:
        self._network, self._units, self._fp16 = network, units, fp16
        self._named = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self._embeddings = {m.weight for m in network.modules() if isinstance(m, nn.Embedding)}
        self._moments: dict[str, Tensor] = {}
        device = next(network.parameters()).device
        self._on_gpu = hardware.is_gpu(device)
        self.rate, self.loss_scale, self._weight_decay, self._steps = (
            torch.zeros((), dtype=torch.float64, device=device) for _ in range(4)
        )
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)
        """Whether a gradient was not finite, at any loss scale. No step is taken from then on."""
        self._pack_words = pack_words and not self._on_gpu
        self.reset(weight_decay)

    def reset(self, weight_decay: float) -> None:
        """Forgets every step, for the weights that the network has now."""
        for tensor in (self._steps, self.diverged, *self._moments.values()):
            tensor.zero_()
        self._weight_decay.fill_(weight_decay)
        self.loss_scale.fill_(FIRST_LOSS_SCALE if self._fp16 else 1.0)
        words = self._network.get_input_embeddings()
        packable = isinstance(words, nn.Embedding) and words.weight.requires_grad
        self._seen = SeenRows(words) if packable and self._pack_words else None

    def zero_grad(self) -> None:
        for parameter in self._named.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, wanted: Tensor | bool = True) -> None:
        """Clips the gradients and applies them at `rate`. If not `wanted`, nothing changes."""
        groups = self._groups()
        norms = [
            get_total_norm([member[1] for member in group], foreach=True) * unit
            for (_, unit), group in groups.items()
        ]
        norm = torch.stack(norms).norm().double() / self.loss_scale
        finite, active = norm.isfinite(), ~self.diverged & wanted
        taken, overflow = active & finite, active & ~finite
        # The fused kernel divides by this as it reads the gradients, so clipping is free.
        divisor = self.loss_scale * (norm / MAX_GRADIENT_NORM).clamp(min=1.0)
        for (decays, unit), group in groups.items():
            self._update(group, decays, unit, divisor, taken)
        if self._seen:
            self._seen.scatter()
        self._steps += taken
        if self._fp16:
            grows = taken & (self._steps % LOSS_SCALE_GROWTH_STEPS == 0)
            self.loss_scale *= (1 + grows) / (1 + overflow)
            overflow = self.loss_scale < 1
        self.diverged |= overflow

    def _groups(self) -> dict[tuple[bool, float], _Group]:
        """By whether they decay, and by their unit."""
        groups: dict[tuple[bool, float], _Group] = {}
        for name, parameter in self._named.items():
            if parameter.grad is None:
                continue
            if self._seen and parameter is self._seen.weight:
                member = self._seen.gather()
            else:
                member = (parameter, parameter.grad, *self._moments_of(name).unbind())
            decays = parameter.ndim > 1 and parameter not in self._embeddings
            groups.setdefault((decays, self._units.get(parameter, 1.0)), []).append(member)
        return groups

    def _moments_of(self, name: str) -> Tensor:
        if name not in self._moments:
            self._moments[name] = self._named[name].new_zeros((2, *self._named[name].shape))
        return self._moments[name]

    def _update(
        self, group: _Group, decays: bool, unit: float, divisor: Tensor, taken: Tensor
    ) -> None:
        values, gradients, means, squares = map(list, zip(*group, strict=True))
        rate, decay = self.rate * unit, 0.0
        if decays and self._on_gpu:
            # The kernel takes its decay as a Python number, which a graph would keep for good.
            torch._foreach_mul_(values, (1 - self.rate * self._weight_decay * taken).float())
        elif decays:
            decay = float(self._weight_decay) / unit
        adamw(
            values,
            gradients,
            means,
            squares,
            [],
            list(self._steps.float().repeat(len(values)).unbind()),
            fused=True,
            capturable=self._on_gpu,
            grad_scale=(divisor / unit).float(),
            found_inf=(~taken).float(),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate.float() if self._on_gpu else float(rate),
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )

    def tensors(self) -> dict[str, list[Tensor]]:
        """All that a step on a GPU changes in place."""
        return {
            "weights": [*self._named.values()],
            "optimizer's moments": [*map(self._moments_of, self._named)],
            "optimizer's counters": [self._steps, self.loss_scale, self.diverged],
        }

    def state(self) -> dict[str, Tensor]:
        state = {f"moments/{name}": moments for name, moments in self._moments.items()}
        state["steps"] = self._steps.long()
        if self._fp16:
            state["loss_scale"] = self.loss_scale.float()
        if self._seen:
            # Under the name that a GPU worker gives the whole matrix, so either can continue.
            state["seen_rows"] = self._seen.rows
            state[f"moments/{self._words_name()}"] = torch.stack(self._seen.tensors()[2:])
        return {name: tensor.cpu() for name, tensor in state.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """After `reset`, on a network that already has the weights saved with `state`."""
        self._steps.copy_(state["steps"])
        if self._fp16 and "loss_scale" in state:  # It may have been saved in another precision.
            self.loss_scale.copy_(state["loss_scale"])
        for name, parameter in self._named.items():
            if (moments := state.get(f"moments/{name}")) is None:
                continue
            if name == self._words_name():
                rows = state.get("seen_rows", torch.arange(len(parameter)))
                if self._seen:
                    self._seen.add(rows)
                    for packed, saved in zip(self._seen.tensors()[2:], moments, strict=True):
                        packed.copy_(saved)
                    continue
                moments = torch.zeros((2, *parameter.shape)).index_copy_(1, rows, moments)
            self._moments_of(name).copy_(moments)

    def _words_name(self) -> str | None:
        words = getattr(self._network.get_input_embeddings(), "weight", None)
        return next((name for name, p in self._named.items() if p is words), None)
