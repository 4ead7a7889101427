"""Fused AdamW with clipping, which spends no time on words that training has not met."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MAX_GRADIENT_NORM = 1.0
# For fp16, as in torch's GradScaler, which cannot unscale the gradients that SeenRows gathers.
FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_STEPS = 2000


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


@dataclass
class _Group:
    """Tensors that one fused call updates, each as (values, gradient, mean, square)."""

    decays: bool
    unit: float
    members: list[tuple[Tensor, ...]] = field(default_factory=list)


class Optimizer:
    """Decays matrices, but not biases, norms or embeddings.

    The parameters in `units` take steps that many times larger, as if they were divided by it.
    """

    def __init__(
        self,
        network: nn.Module,
        weight_decay: float,
        units: dict[Tensor, float],
        fp16: bool,
        pack_words: bool = True,
    ) -> None:
        self.loss_scale = FIRST_LOSS_SCALE if fp16 else 1.0
        self._network, self._weight_decay, self._units = network, weight_decay, units
        self._fp16, self._steps = fp16, 0
        self._named = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self._embeddings = {m.weight for m in network.modules() if isinstance(m, nn.Embedding)}
        self._moments: dict[str, Tensor] = {}
        words = network.get_input_embeddings()
        packable = pack_words and isinstance(words, nn.Embedding) and words.weight.requires_grad
        self._seen = SeenRows(words) if packable and words.weight.is_cpu else None

    def zero_grad(self) -> None:
        for parameter in self._named.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: float) -> bool:
        """Clips and applies the gradients. False if they show that training has diverged."""
        groups = self._groups()
        norm = _norm(groups) / self.loss_scale
        if not math.isfinite(norm):
            self.loss_scale /= 2
            return self._fp16 and self.loss_scale >= 1
        # The fused kernel divides by this as it reads the gradients, so clipping is free.
        divisor = self.loss_scale * max(norm / MAX_GRADIENT_NORM, 1.0)
        for group in groups:
            self._update(group, lr, divisor)
        if self._seen:
            self._seen.scatter()
        self._steps += 1
        if self._fp16 and self._steps % LOSS_SCALE_GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return True

    def _groups(self) -> list[_Group]:
        groups: dict[tuple[bool, float], _Group] = {}
        for name, parameter in self._named.items():
            if parameter.grad is None:
                continue
            if self._seen and parameter is self._seen.weight:
                member = self._seen.gather()
            else:
                if name not in self._moments:
                    self._moments[name] = parameter.new_zeros((2, *parameter.shape))
                member = (parameter, parameter.grad, *self._moments[name].unbind())
            decays = parameter.ndim > 1 and parameter not in self._embeddings
            key = decays, self._units.get(parameter, 1.0)
            groups.setdefault(key, _Group(*key)).members.append(member)
        return list(groups.values())

    def _update(self, group: _Group, lr: float, divisor: float) -> None:
        values, gradients, means, squares = map(list, zip(*group.members, strict=True))
        device = values[0].device
        adamw(
            values,
            gradients,
            means,
            squares,
            [],
            list(torch.full((len(values),), float(self._steps), device=device).unbind()),
            fused=True,
            grad_scale=torch.tensor(divisor / group.unit, device=device),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr * group.unit,
            weight_decay=self._weight_decay / group.unit if group.decays else 0.0,
            eps=1e-8,
            maximize=False,
        )

    def state(self) -> dict[str, Tensor]:
        state = {f"moments/{name}": moments for name, moments in self._moments.items()}
        state["steps"] = torch.tensor(self._steps)
        if self._fp16:
            state["loss_scale"] = torch.tensor(self.loss_scale)
        if self._seen:
            # Under the name that a GPU worker gives the whole matrix, so either can continue.
            state["seen_rows"] = self._seen.rows
            state[f"moments/{self._words_name()}"] = torch.stack(self._seen.tensors()[2:])
        return {name: tensor.cpu() for name, tensor in state.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """For a new optimizer, on a network that already has the weights saved with `state`."""
        self._steps = int(state["steps"])
        if self._fp16 and "loss_scale" in state:  # It may have been saved in another precision.
            self.loss_scale = float(state["loss_scale"])
        for name, parameter in self._named.items():
            if (moments := state.get(f"moments/{name}")) is None:
                continue
            rows = torch.arange(len(parameter)) if parameter.ndim else None
            if name == self._words_name():
                rows = state.get("seen_rows", rows)
                if self._seen:
                    self._seen.add(rows)
                    for packed, saved in zip(self._seen.tensors()[2:], moments, strict=True):
                        packed.copy_(saved)
                    continue
                moments = torch.zeros((2, *parameter.shape)).index_copy_(1, rows, moments)
            self._moments[name] = moments.to(parameter.device, copy=True)

    def _words_name(self) -> str | None:
        words = getattr(self._network.get_input_embeddings(), "weight", None)
        return next((name for name, p in self._named.items() if p is words), None)


def _norm(groups: list[_Group]) -> float:
    norms = [
        torch.nn.utils.get_total_norm([member[1] for member in group.members], foreach=True)
        * group.unit
        for group in groups
    ]
    return float(torch.stack(norms).norm())
