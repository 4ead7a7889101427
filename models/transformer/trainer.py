"""Fine-tunes a pretrained transformer, one epoch at a time."""

import gc
import json
import logging
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tuneyard.core.family import Config, Fit, Progress, Scores, Trainer, WorkerContext
from tuneyard.data.metrics import confusion, merge_sets, residuals
from tuneyard.data.text import scores
from tuneyard.data.text.pretrained import first_line
from tuneyard.data.text.task import PRETRAINED_FOLDER, Part, Parts, Task, Training
from tuneyard.errors import InputError
from tuneyard.models.transformer import graphs, hardware, network, patches
from tuneyard.models.transformer.batches import FILLER, Batch, Rows, logits_of, training_order
from tuneyard.models.transformer.family import SETTINGS
from tuneyard.models.transformer.network import Weights
from tuneyard.models.transformer.optimizer import Optimizer, rate_factor

OPTIMIZER_FILE = "optimizer.safetensors"
STATE_FILE = "trainer.json"
NO_CLASS = -100  # The target that cross_entropy ignores.


class TransformerTrainer(Trainer):
    def __init__(self, worker: WorkerContext, device_index: int = 0) -> None:
        super().__init__(worker)
        torch.set_num_threads(worker.threads)
        self._task = Task.read(worker.data)
        self._training = Training.read(worker.data)
        self._parts = Parts.read(worker.data)
        self._device = hardware.pick_device(worker.gpus, device_index)
        self._on_gpu = hardware.is_gpu(self._device)
        self._best_dtype = hardware.pick_dtype(self._training.precision, self._device)
        train, test = self._parts.train, self._parts.test
        self._scale = scores.target_scale(self._task, train.targets)
        self._train = self._resident(train)
        self._val = {name: self._resident(part) for name, part in self._parts.val.items()}
        self._test = self._resident(test) if test else None
        # The extra last target is that of FILLER.
        targets = torch.tensor(np.append(train.targets.values, NO_CLASS))
        self._targets = (targets if self._task.labels else targets.float()).to(self._device)
        self._totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        """The epoch's summed loss and its right answers."""
        self._graphs: graphs.Graphs | None = None
        if self._on_gpu:
            patches.skip_padding_checks()

    def _resident(self, part: Part) -> Rows:
        return Rows(part.sequences, self._task, self._device)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed, self._epochs = SETTINGS.complete(config), seed, epochs
        if not (self._graphs and self._graphs.reusable):
            self._graphs = None
            for large in ("network", "_optimizer", "_units"):  # Two trials need not fit together.
                vars(self).pop(large, None)
            if self._on_gpu:
                gc.collect()  # A model with a cycle in it would keep its share of the card.
        self._seed_torch(epoch=0)
        folder, targets = self.worker.data / PRETRAINED_FOLDER, self._parts.train.targets
        built = network.build(self.worker.model, self._config, folder, self._task, self._device)
        if self._graphs:  # They hold the addresses of the last trial's weights.
            self.network.load_state_dict(built.state_dict())
        else:
            self._adopt(built)
        if self._task.kind == "number":
            self._units = network.fit_head_to_numbers(self.network, targets.values, folder)
        else:
            self._units = network.class_head_units(self.network)
        self._memory = hardware.MemoryLimit()
        self._new_optimizer()

    def _adopt(self, built: torch.nn.Module) -> None:
        """Makes it the trial's network, and finds out how fast a path it can take."""
        self.network: torch.nn.Module = built.to(self._device)
        lengths = self._train.lengths
        probe = self._train.batch(np.argsort(lengths)[[len(lengths) // 2]])
        if self._task.kind != "tags":
            patches.skip_unread_tokens(self.network, probe.inputs)
        self._dtype = self._best_dtype
        if self._dtype != torch.float32 and (problem := self._half_precision_problem(probe)):
            problem = f"This model cannot run in half precision ({problem})"
            if self._training.precision != "auto":
                raise InputError(f"{problem}. Pass --precision fp32.")
            logging.getLogger(__name__).warning(f"{problem}, so training uses fp32.")
            self._dtype = torch.float32
        if self._on_gpu:
            if reason := self._why_eager():
                graphs.say_eager(reason)
            else:
                self._graphs = graphs.Graphs(self._device)

    @torch.no_grad()
    def _half_precision_problem(self, probe: Batch) -> str | None:
        try:
            with self._autocast():
                if probe.outputs(self.network.eval()).isfinite().all():
                    return None
            problem = "its outputs overflow"
        except RuntimeError as error:
            problem = first_line(error)
        # Precision is to blame only if fp32 does better.
        return problem if probe.outputs(self.network).isfinite().all() else None

    def _why_eager(self) -> str | None:
        if self.worker.model:
            return "the model is your own, and a replay would skip its Python"
        return graphs.obstacle(self.network, self._train)

    def _new_optimizer(self) -> None:
        fp16, decay = self._dtype == torch.float16, self._config["weight_decay"]
        if self._graphs and hasattr(self, "_optimizer"):
            self._optimizer.reset(decay)
        else:
            self._optimizer: Optimizer = Optimizer(self.network, decay, self._units, fp16)

    def _seed_torch(self, epoch: int) -> np.random.Generator:
        random = np.random.default_rng([self._seed % 2**64, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        random = self._seed_torch(epoch)
        order = training_order(self._train.lengths, self._config["batch_size"], random)
        steps, optimizer = self._epochs * len(order), self._optimizer
        self.network.train()
        replay = self._graphs.replayer(self._step, self._train, order) if self._graphs else None
        self._totals.zero_()
        noise = self._dropout_source(random)
        with nullcontext() if self._on_gpu else patches.fast_cpu(noise):
            for done, rows in enumerate(order):
                factor = rate_factor((epoch - 1) * len(order) + done, steps, self._config["warmup"])
                optimizer.rate.fill_(self._config["lr"] * factor)
                if replay:
                    replay(rows)
                else:
                    self._totals += self._learn(rows)
                    optimizer.step()
                if not self._on_gpu and optimizer.diverged:  # A GPU is asked once, below.
                    break
                if progress:
                    progress(done + 1, len(order))
        optimizer.zero_grad()
        if optimizer.diverged:
            return dict.fromkeys(scores.metric_names(self._task, self._training.val_sets), math.nan)
        totals = self._epoch_totals(self._totals)
        loss, accuracy = (totals / len(self._parts.train.targets.values)).tolist()
        training = {"loss": loss} | ({"mean_accuracy": accuracy} if self._task.labels else {})
        by_set = {
            name: self._score(part, self._val[name]) for name, part in self._parts.val.items()
        }
        return training | merge_sets(by_set)

    def _dropout_source(self, random: np.random.Generator) -> np.random.Generator:
        return random

    def _epoch_totals(self, totals: torch.Tensor) -> torch.Tensor:
        return totals

    def _step(self, batch: Batch) -> None:
        """A whole training step, as a graph holds it. A batch with no answers changes nothing."""
        self._totals += self._backward([batch])
        self._optimizer.step(wanted=batch.answers() > 0)
        self._optimizer.zero_grad()  # The other graphs can use the gradients' memory.

    def _learn(self, rows: np.ndarray) -> torch.Tensor:
        """Computes one batch's gradient. Returns its summed loss and its right answers."""

        def backward(pieces: list[np.ndarray]) -> torch.Tensor:
            return self._backward([self._train.batch(piece) for piece in pieces])

        return self._memory.run(backward, rows, self._train.lengths)

    def _backward(self, batches: list[Batch]) -> torch.Tensor:
        weight = self._optimizer.loss_scale / sum(batch.answers() for batch in batches)
        totals = torch.zeros(2, device=self._device)
        self._optimizer.zero_grad()
        for batch in batches:
            self._pass(self.network, batch, weight, totals)
        return totals

    def _pass(
        self,
        module: torch.nn.Module,
        batch: Batch,
        weight: torch.Tensor | float,
        totals: torch.Tensor,
    ) -> None:
        """Adds the gradient of the rows' summed loss, times `weight`, and adds to `totals`."""
        with self._autocast():
            logits = batch.outputs(module)
        targets = self._targets[batch.positions]
        if self._task.labels:
            loss = functional.cross_entropy(logits, targets, reduction="sum")
            totals[1].add_((logits.argmax(1) == targets).sum())
        else:
            errors = (logits[:, 0] - targets).masked_fill(batch.positions == FILLER, 0)
            loss = (errors / self._scale).square().sum()
        (loss * weight).backward()
        totals[0].add_(loss.detach())

    def _autocast(self) -> AbstractContextManager:
        if self._dtype == torch.float32:
            return nullcontext()
        # A graph that used a cached copy of a weight would never see that weight change.
        return torch.autocast(self._device.type, self._dtype, cache_enabled=not self._graphs)

    def _score(self, part: Part, rows: Rows) -> Scores:
        with self._autocast():
            logits = self._logits(rows)
        return scores.score(self._task, part.targets, logits, self._scale)

    def _logits(self, rows: Rows) -> np.ndarray:
        return logits_of(self.network, rows, self._training.eval_batch_size, graphs=self._graphs)

    def save(self, folder: Path) -> None:
        self.export(folder)
        save_file(self._optimizer.state(), folder / OPTIMIZER_FILE)
        (folder / STATE_FILE).write_text(json.dumps({"token_limit": self._memory.tokens}))

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        self._optimizer.load_state(load_file(folder / OPTIMIZER_FILE))
        self._memory.tokens = json.loads((folder / STATE_FILE).read_text())["token_limit"]

    def snapshot(self) -> Weights:
        return Weights.of(self.network, self._config, copied=True)

    def write_weights(self, snapshot: Weights, folder: Path) -> None:
        snapshot.write(folder, self.worker.data)

    def load_weights(self, folder: Path) -> None:
        network.load_weights(self.network, folder)
        self._new_optimizer()

    def test(self) -> Scores | None:
        part, rows = self._parts.test, self._test
        return self._score(part, rows) if part and rows else None

    def val_fit(self) -> Fit | None:
        sets, task = self._parts.val.values(), self._task
        truth = np.concatenate([part.targets.values for part in sets])
        with self._autocast():
            logits = np.concatenate([self._logits(rows) for rows in self._val.values()])
        if task.kind == "number":
            return residuals(truth, logits, [task.label])
        return confusion(truth, logits, task.labels, "words" if task.kind == "tags" else "rows")

    def export(self, folder: Path) -> None:
        self.write_weights(Weights.of(self.network, self._config, copied=False), folder)
