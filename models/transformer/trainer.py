"""Fine-tunes a pretrained transformer, one epoch at a time."""

import gc
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tuneyard.core import family
from tuneyard.core.evaluation import Evaluation
from tuneyard.core.family import Config, SavedTrial, Scores, Trainer, WorkerContext
from tuneyard.data.reference import export_reference
from tuneyard.data.text.pretrained import first_line
from tuneyard.data.text.task import PRETRAINED_FOLDER, Task, TextData, Training
from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.transformer import batches, graphs, hardware, lora, network, patches
from tuneyard.models.transformer.batches import FILLER, Batch, Loss, Rows, Work, logits_of
from tuneyard.models.transformer.family import SETTINGS
from tuneyard.models.transformer.network import Weights
from tuneyard.models.transformer.optimizer import Optimizer, rate_factor

OPTIMIZER_FILE = "optimizer.safetensors"
STATE_FILE = "trainer.json"
CHECKED_ROWS = 8
CHECKED_RATE = 1e-4


class TransformerTrainer(Trainer):
    _optimizer: Optimizer
    settings = SETTINGS
    rows_class = Rows
    uses_graphs = True
    packs_words = True
    """Whether the optimizer may leave out the words that training has not met."""

    def __init__(self, worker: WorkerContext, device_index: int = 0, refits: bool = False) -> None:
        """If it `refits`, the latest rows train too."""
        super().__init__(worker)
        self._refits = refits
        torch.set_num_threads(worker.threads)
        self._device = hardware.pick_device(worker.gpus, device_index)
        self._on_gpu = hardware.is_gpu(self._device)
        self._best_dtype = hardware.pick_dtype(Training.read(worker.data).precision, self._device)
        self._totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        """The epoch's summed loss and its right answers."""
        self._config: Config = {}
        self._use(worker.data)
        if self._on_gpu and self.uses_graphs:
            patches.skip_padding_checks()

    def _use(self, folder: Path) -> None:
        """Takes the rows as one pretrained model reads them. They stay until another is wanted."""
        data = TextData.read(folder)
        self._folder, self._scorer = folder, data.scorer(self.worker.metric)
        self._data = data = data.for_refit() if self._refits else data
        self._task, self._training = data.task, data.training
        rows = partial(self.rows_class, task=data.task, device=self._device)
        self._train = rows(data.train.sequences)
        self._val = [rows(part.sequences) for part in data.val.values()]
        self._test = rows(data.test.sequences) if data.test else None
        self._loss = Loss(data, self._device)
        self._graphs: graphs.Graphs | None = None

    def start(self, config: Config, seed: int, epochs: int) -> None:
        base = self._training.folder_for(self.worker.data, config)
        if base != self._folder:
            self._use(base)
        relative = not (self.worker.model and "lr" in config)
        config = self.settings.complete({"lr": self._usual_rate(config)} | config)
        self._lr = config["lr"] * (config["lr_factor"] if relative else 1)
        if not (self._graphs and self._graphs.reusable and config["lora"] == self._config["lora"]):
            self._release()
        self._config, self._seed, self._epochs = config, seed, epochs
        self._seed_torch(0)
        built = self._build()
        if self._graphs:  # They hold the addresses of the last trial's weights.
            self.network.load_state_dict(built.state_dict())
        else:
            self._adopt(built)
        self._units = self._step_units()
        self._memory = batches.MemoryLimit(self._spare_memory)
        self._new_optimizer()

    def _usual_rate(self, config: Config) -> float:
        return self._training.lr

    def _build(self) -> torch.nn.Module:
        """The trial's model, with a new head and any adapters."""
        model, config, resets = self.worker.model, self._config, self._training.resets_pooler
        folder = self._folder / PRETRAINED_FOLDER
        built = network.build(model, config, folder, self._task, self._device, resets)
        return lora.adapt(built, config["lora"]) if config["lora"] and not model else built

    def _step_units(self) -> dict[torch.Tensor, float]:
        """Fits the head to the targets. Returns the weights that take larger steps than `lr`."""
        if self._data.target.task == "regression":
            folder = self._folder / PRETRAINED_FOLDER
            units = network.fit_head_to_numbers(self.network, self._data.truth, folder)
        else:
            units = network.class_head_units(self.network)
        return units if self.worker.model else units | lora.adapter_units(self.network)

    def _spare_memory(self) -> bool:
        """Called when even one row does not fit. Returns whether a pass will now take less."""
        return False

    def _release(self) -> None:
        """Frees the trial's model, which need not fit on the card beside another."""
        self._graphs = None
        for large in ("network", "_optimizer", "_units"):
            vars(self).pop(large, None)
        if self._on_gpu:
            gc.collect()  # A model with a cycle in it would keep its share of the card.

    def _adopt(self, built: torch.nn.Module) -> None:
        """Makes it the trial's network, and finds out how fast a path it can take."""
        self.network: torch.nn.Module = built.to(self._device)
        self._has_scored, probe = False, self._median_row()
        if not (self._data.target.per_word or self._data.target.writes):
            patches.skip_unread_tokens(self.network, probe.inputs)
        self._dtype = self._best_dtype
        if self._dtype != torch.float32 and (problem := self._half_precision_problem(probe)):
            problem = f"This model cannot run in half precision ({problem})"
            if self._training.precision != "auto":
                raise InputError(f"{problem}. Pass --precision fp32.")
            logging.getLogger(__name__).warning(f"{problem}, so training uses fp32.")
            self._dtype = torch.float32
        if self._on_gpu and self.uses_graphs:
            if reason := self._why_eager():
                graphs.say_eager(reason)
            else:
                self._graphs = graphs.Graphs(self.network, self._device)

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
        return problem if probe.outputs(self.network.float()).isfinite().all() else None

    def _why_eager(self) -> str | None:
        if self.worker.model:
            return "the model is your own, and a replay would skip its Python"
        return graphs.obstacle(self.network, self._train)

    def _new_optimizer(self) -> None:
        fp16, decay = self._dtype == torch.float16, self._config["weight_decay"]
        if self._graphs and hasattr(self, "_optimizer"):
            self._optimizer.reset(decay)
        else:
            self._optimizer = Optimizer(self.network, decay, self._units, fp16, self.packs_words)

    def _seed_torch(self, *position: int) -> np.random.Generator:
        random = np.random.default_rng([self._seed % 2**64, *position])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    def train_epoch(self, epoch: int, progress: family.Progress | None = None) -> Scores:
        stretches = self.worker.evaluations
        epochs_done, stretch = divmod(epoch - 1, stretches)
        random = self._seed_torch(epochs_done + 1)
        order = batches.training_order(self._train.lengths, self._config["batch_size"], random)
        steps, optimizer = self._epochs * len(order), self._optimizer
        first, last = (-(-at * len(order) // stretches) for at in (stretch, stretch + 1))
        first_step, latest = epochs_done * len(order) + first, order[last - 1]
        order = order[first:last]
        if stretch:  # Its dropout must not repeat that of the epoch's first stretch.
            random = self._seed_torch(epochs_done + 1, stretch)
        self.network.train(self._training.dropout or self.worker.model is not None)
        replay = self._graphs and self._graphs.replayer(self._training_work(), order)
        self._totals.zero_()
        noise = self._dropout_source(random)
        with nullcontext() if self._on_gpu else patches.fast_cpu(noise):
            for done, rows in enumerate(order):
                factor = rate_factor(first_step + done, steps, self._config["warmup"])
                optimizer.rate.fill_(self._lr * factor)
                if replay:
                    replay(rows)
                else:
                    self._totals += self._learn(rows)
                    optimizer.step()
                if not self._on_gpu and optimizer.diverged:  # A GPU is asked once, below.
                    break
                if progress:
                    progress(done + 1, len(order))
            if not order:  # A batch is longer than this stretch, whose loss is that of the latest.
                order = [latest]
                self._totals += self._learn(latest)
        optimizer.zero_grad()
        names = self._data.metrics
        if optimizer.diverged:
            return dict.fromkeys(names, math.nan)
        totals = self._epoch_totals(self._totals)
        answers = sum(int(self._train.answers[rows].sum()) for rows in order)
        loss, accuracy = (totals / answers).tolist()
        if "rows_per_second" in names and not self._has_scored:
            self._val_logits()  # Untimed, since a first pass captures graphs or compiles kernels.
            self._has_scored = True
        began, self._scored = time.perf_counter(), self._val_logits()
        scored = sum(len(one.lengths) for one in self._val)
        found = {
            "loss": loss,
            "mean_accuracy": accuracy,
            "parameters": self._size(),
            "rows_per_second": round(scored / (time.perf_counter() - began)),
            **self._scorer.val_scores(self._scored),
        }
        return {name: found[name] for name in names}

    def _size(self) -> int:
        return sum(weight.numel() for weight in self.network.parameters())

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        row = self._median_row()
        return self._size(), torch.no_grad()(lambda: row.outputs(self.network.eval()).cpu())

    def _median_row(self) -> Batch:
        lengths = self._train.lengths
        return self._train.batch(np.argsort(lengths)[[len(lengths) // 2]])

    def _dropout_source(self, random: np.random.Generator) -> np.random.Generator:
        return random

    def _epoch_totals(self, totals: torch.Tensor) -> torch.Tensor:
        return totals

    def _training_work(self) -> Work:
        optimizer = self._optimizer
        state = {"loss": [self._totals]}
        # At fp16's first loss scale, the gradients would overflow and the step be skipped.
        check_at = {optimizer.rate: CHECKED_RATE, optimizer.loss_scale: 1, self._totals: 0}
        return Work(self._step, self._train, state | optimizer.tensors(), check_at)

    def _step(self, batch: Batch) -> None:
        """A whole training step, as a graph holds it. A batch with no answers changes nothing."""
        self._totals += self._gradient([batch])
        self._optimizer.step(wanted=batch.answers() > 0)
        self._optimizer.zero_grad()  # The other graphs can use the gradients' memory.

    def _learn(self, rows: np.ndarray) -> torch.Tensor:
        """Computes one batch's gradient. Returns its summed loss and its right answers."""
        return self._memory.run(self._gradient, rows, self._train)

    def _gradient(self, pieces: list[Batch]) -> torch.Tensor:
        weight = self._optimizer.loss_scale / sum(piece.answers() for piece in pieces)
        self._optimizer.zero_grad()
        return self._backward(self.network, pieces, weight)

    def _backward(
        self, module: torch.nn.Module, pieces: list[Batch], weight: torch.Tensor | float
    ) -> torch.Tensor:
        """Adds the gradient of the summed loss, times `weight`. Returns the same as `_learn`."""
        totals = torch.zeros(2, device=self._device)
        for piece in pieces:
            with self._autocast():
                logits = piece.outputs(module)
            loss, right = self._loss(logits, piece.positions)
            (loss * weight).backward()
            totals[0].add_(loss.detach())
            totals[1].add_(right)
        return totals

    def _autocast(self) -> AbstractContextManager:
        if self._dtype == torch.float32:
            return nullcontext()
        # A graph that used a cached copy of a weight would never see that weight change.
        return torch.autocast(self._device.type, self._dtype, cache_enabled=not self._graphs)

    def _val_logits(self) -> np.ndarray:
        with self._autocast():
            return np.concatenate([self._logits(rows) for rows in self._val])

    def _logits(self, rows: Rows) -> np.ndarray:
        replayer = self._graphs.replayer if self._graphs else None
        return logits_of(self.network, rows, self._training.eval_batch_size, replayer=replayer)

    def save(self, folder: Path) -> None:
        self.write_weights(Weights.of(self.network, self._config, copied=False), folder)
        save_file(self._optimizer.state(), folder / OPTIMIZER_FILE)
        (folder / STATE_FILE).write_text(json.dumps({"token_limit": self._memory.tokens}))

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        self._optimizer.load_state(load_file(folder / OPTIMIZER_FILE))
        self._memory.tokens = json.loads((folder / STATE_FILE).read_text())["token_limit"]

    def snapshot(self) -> Weights:
        return Weights.of(self.network, self._config, copied=True)

    def write_weights(self, snapshot: Weights, folder: Path) -> None:
        snapshot.write(folder, self._folder)

    def load_weights(self, folder: Path) -> None:
        network.load_weights(self.network, folder)
        network.unfold_decision(self.network, folder)
        self._new_optimizer()

    def _test_logits(self) -> np.ndarray | None:
        with self._autocast():
            return self._logits(self._test) if self._test else None

    def val_jackknife(self) -> list[float]:
        return self._scorer.val_jackknife(self._scored)

    def export(self, folder: Path) -> None:
        self._export(folder, self._tuned_task(self._val_logits()))

    def _tuned_task(self, val: np.ndarray) -> Task:
        return self._task.model_copy(update=self._scorer.tuned(val).stored())

    def _export(self, folder: Path, task: Task, folds: bool = True) -> None:
        plain = lora.merged(self.network)
        weights = Weights.of(plain, self._config, copied=False)
        if folds and task.target.has_probabilities:
            task = network.fold_decision(plain, weights.tensors, task)
        self.write_weights(weights, folder)
        task.write(folder)

    def finish(
        self, trials: Sequence[SavedTrial], folder: Path, deadline: float | None
    ) -> Evaluation:
        from tuneyard.models.transformer.baselines import baselines

        self.load_weights(trials[0].weights)
        val, test = self._val_logits(), self._test_logits()
        self._export_checked(folder, task := self._tuned_task(val))
        self._release()  # The refit and the frozen baseline each load a model of their own.
        refitted = []
        if self._training.refits_on and (again := self._refit(trials[0])):
            again._export_checked(folder, task)
            refitted = [trials[0].number]
            test = test if "test" in self._training.refits_on else again._test_logits()
            again._release()
        with hardware.more_threads():
            simple = baselines(self._data, self._folder, self._device, self._autocast, deadline)
        found = self._scorer.evaluate({"winner": (val, test)}, simple)
        export_reference(self.worker.data, folder, self._scorer, (val, test), simple["trivial"])
        found.refitted = refitted
        return found

    def _refit(self, trial: SavedTrial) -> "TransformerTrainer | None":
        """The trial again, on one device and with the latest rows. None if it diverges."""
        again = self._on_one_device()(self.worker, refits=True)
        again.start(trial.config, trial.seed, self._epochs)
        for epoch in range(1, trial.epoch + 1):
            again.train_epoch(epoch)
        return None if again._optimizer.diverged else again

    def _on_one_device(self) -> "type[TransformerTrainer]":
        return TransformerTrainer

    def _export_checked(self, folder: Path, task: Task) -> None:
        for folds in (True, False):  # A model may go on after its last linear layer.
            self._export(folder, task, folds)
            if self._export_agrees(folder, task):
                return
        raise TuneyardError(
            "The exported model answers differently from the trial, whose checkpoint is kept. "
            "A model of your own must keep all that it learns in parameters or buffers."
        )

    @torch.no_grad()
    def _export_agrees(self, folder: Path, task: Task) -> bool:
        """Loads it as a user would, and compares its answers to a few texts with the trial's."""
        from tuneyard.models.transformer.predictor import TransformerPredictor

        part = next(iter(self._data.val.values()))
        columns = [column[:CHECKED_ROWS] for column in part.inputs()]
        loaded, _ = TransformerPredictor(folder, self.worker.model, "cpu").logits(columns)
        batch = self._val[0].batch(np.arange(len(columns[0])))
        kept = batch.positions != FILLER
        ours = task.calibrated(batch.outputs(self.network.eval())[kept].cpu().numpy())
        theirs = Task.read(folder).calibrated(loaded[batch.positions[kept].cpu().numpy()])
        return np.allclose(theirs, ours, rtol=1e-4, atol=0.02 * self._data.target.spread)
