"""Fine-tunes a pretrained transformer, one epoch at a time."""

import gc
import json
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tuneyard.data.fit import confusion, residuals
from tuneyard.data.metrics import merge_sets
from tuneyard.data.text import scores
from tuneyard.data.text.sequences import Part, Parts, Sequences
from tuneyard.data.text.task import PRETRAINED_FOLDER, Task, Training
from tuneyard.hooks import Config, Fit, Progress, Scores, Workplace
from tuneyard.models.trainer import Trainer
from tuneyard.models.transformer import hardware, network, settings, shortcuts
from tuneyard.models.transformer.batches import Batch, make_batch, training_order
from tuneyard.models.transformer.inference import logits_of
from tuneyard.models.transformer.optimizer import Optimizer, rate_factor
from tuneyard.models.transformer.weights import Weights, load_weights

OPTIMIZER_FILE = "optimizer.safetensors"
STATE_FILE = "trainer.json"


class TransformerTrainer(Trainer):
    def __init__(self, workplace: Workplace, device_index: int = 0) -> None:
        super().__init__(workplace)
        torch.set_num_threads(workplace.threads)
        self._task = Task.read(workplace.data)
        self._training = Training.read(workplace.data)
        self._parts = Parts.read(workplace.data)
        self._device = hardware.pick_device(workplace.gpus, device_index)
        self._dtype = hardware.pick_dtype(self._training.precision, self._device)
        self._scale = scores.target_scale(self._task, self._parts.train.targets)

    def start(self, config: Config, seed: int, epochs: int) -> None:
        self._config, self._seed, self._epochs = settings.complete(config), seed, epochs
        for large in ("network", "_optimizer"):  # Two trials need not fit in memory together.
            vars(self).pop(large, None)
        if self._device.type == "cuda":
            gc.collect()  # A model with a cycle in it would keep its share of the card.
        self._seed_torch(epoch=0)
        folder, train = self.workplace.data / PRETRAINED_FOLDER, self._parts.train
        model = self.workplace.model
        self.network = network.build(model, self._config, folder, self._task, self._device)
        if self._task.kind != "tags":
            rows = np.argsort(train.sequences.lengths)[[len(train.sequences) // 2]]
            shortcuts.skip_unread_tokens(self.network, self._batch(rows).inputs)
        if self._task.kind == "number":
            self._units = network.fit_head_to_numbers(self.network, train.targets.values, folder)
        else:
            self._units = network.class_head_units(self.network)
        self._memory = hardware.MemoryLimit()
        self._new_optimizer()

    def _new_optimizer(self) -> None:
        fp16 = self._dtype == torch.float16
        self._optimizer = Optimizer(self.network, self._config["weight_decay"], self._units, fp16)

    def _seed_torch(self, epoch: int) -> np.random.Generator:
        random = np.random.default_rng([self._seed % 2**64, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        random = self._seed_torch(epoch)
        lengths = self._parts.train.sequences.lengths
        order = training_order(lengths, self._config["batch_size"], random)
        steps = self._epochs * len(order)
        totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        self.network.train()
        noise = self._dropout_source(random)
        with shortcuts.fast_cpu(noise) if self._device.type == "cpu" else nullcontext():
            for done, rows in enumerate(order):
                totals += self._learn(rows)
                factor = rate_factor((epoch - 1) * len(order) + done, steps, self._config["warmup"])
                if not self._optimizer.step(self._config["lr"] * factor):
                    names = scores.metric_names(self._task, self._training.val_sets)
                    return dict.fromkeys(names, math.nan)
                if progress:
                    progress(done + 1, len(order))
        self._optimizer.zero_grad()
        totals = self._epoch_totals(totals)
        loss, accuracy = (totals / len(self._parts.train.targets.values)).tolist()
        training = {"loss": loss} | ({"mean_accuracy": accuracy} if self._task.labels else {})
        by_set = {name: self._score(part) for name, part in self._parts.val.items()}
        return training | merge_sets(by_set)

    def _dropout_source(self, random: np.random.Generator) -> np.random.Generator:
        return random

    def _epoch_totals(self, totals: torch.Tensor) -> torch.Tensor:
        return totals

    def _learn(self, rows: np.ndarray) -> torch.Tensor:
        """Computes one batch's gradient. Returns its summed loss and its right answers."""
        return self._memory.run(self._backward, rows, self._parts.train.sequences.lengths)

    def _backward(self, pieces: list[np.ndarray]) -> torch.Tensor:
        batches = [self._batch(rows) for rows in pieces]
        weight = self._optimizer.loss_scale / sum(len(batch.positions) for batch in batches)
        totals = torch.zeros(2, device=self._device)
        self._optimizer.zero_grad()
        for batch in batches:
            self._pass(self.network, batch, weight, totals)
        return totals

    def _batch(self, rows: np.ndarray) -> Batch:
        return make_batch(self._parts.train.sequences, rows, self._task, self._device)

    def _pass(
        self, module: torch.nn.Module, batch: Batch, weight: float, totals: torch.Tensor
    ) -> None:
        """Adds the gradient of the rows' summed loss, times `weight`, and adds to `totals`."""
        with self._autocast():
            logits = batch.outputs(module)
        answers = self._parts.train.targets.values[batch.positions]
        targets = torch.from_numpy(answers).to(self._device)
        if self._task.labels:
            loss = functional.cross_entropy(logits, targets, reduction="sum")
            totals[1] += (logits.argmax(1) == targets).sum()
        else:
            loss = ((logits[:, 0] - targets.float()) / self._scale).square().sum()
        (loss * weight).backward()
        totals[0] += loss.detach()

    def _autocast(self) -> AbstractContextManager:
        if self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self._dtype)

    def _score(self, part: Part) -> Scores:
        with self._autocast():
            logits = self._logits(part.sequences)
        return scores.score(self._task, part.targets, logits, self._scale)

    def _logits(self, sequences: Sequences) -> np.ndarray:
        return logits_of(self.network, sequences, self._task, self._training.eval_batch_size)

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
        snapshot.write(folder, self.workplace.data)

    def load_weights(self, folder: Path) -> None:
        load_weights(self.network, folder)
        self._new_optimizer()

    def test(self) -> Scores | None:
        return self._score(self._parts.test) if self._parts.test else None

    def val_fit(self) -> Fit | None:
        sets, task = self._parts.val.values(), self._task
        truth = np.concatenate([part.targets.values for part in sets])
        with self._autocast():
            logits = np.concatenate([self._logits(part.sequences) for part in sets])
        if task.kind == "number":
            return residuals(truth, logits, [task.label])
        return confusion(truth, logits, task.labels, "words" if task.kind == "tags" else "rows")

    def export(self, folder: Path) -> None:
        self.write_weights(Weights.of(self.network, self._config, copied=False), folder)
