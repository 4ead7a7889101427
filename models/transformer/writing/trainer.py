"""Fine-tunes a model that writes. Under LoRA, a worker loads the frozen model once."""

import logging
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuneyard.core.evaluation import Evaluation
from tuneyard.core.family import Config, SavedTrial
from tuneyard.data.reference import Reference
from tuneyard.data.scoring import Outputs
from tuneyard.data.text.pretrained import first_line, load_tokenizer
from tuneyard.data.text.task import PRETRAINED_FOLDER, TOKENIZER_FOLDER, Task
from tuneyard.models.transformer import hardware, lora, network, patches
from tuneyard.models.transformer.family import FULL_RATE_FACTOR, WRITING_SETTINGS
from tuneyard.models.transformer.network import Weights
from tuneyard.models.transformer.parallel import ParallelTrainer
from tuneyard.models.transformer.trainer import CHECKED_ROWS, TransformerTrainer
from tuneyard.models.transformer.writing import judging
from tuneyard.models.transformer.writing.batches import ResponseRows
from tuneyard.models.transformer.writing.predictor import WritingPredictor, generation_config, write

SHORT_ROW = 256
"""Up to this many tokens, plain attention is faster on a CPU than torch's fused one."""
MOST_FP32_WEIGHTS = 2e9
"""A larger model is exported in the precision that it was trained in, so that it fits a card."""
_CPU = torch.device("cpu")


class WritingTrainer(TransformerTrainer):
    settings = WRITING_SETTINGS
    rows_class = ResponseRows
    packs_words = False  # The head shares their matrix, and gives every word a gradient.
    uses_graphs = False  # The number of a batch's response tokens is not fixed.

    def _use(self, folder: Path) -> None:
        super()._use(folder)
        self._adapted: nn.Module | None = None
        """The latest trial's model, if it has adapters. The next trial takes its frozen body."""

    def _usual_rate(self, config: Config) -> float:
        has_adapters = config.get("lora", not self.worker.model)  # A user's model has none unasked.
        return self._training.lr * (1 if has_adapters else FULL_RATE_FACTOR)

    def _build(self) -> nn.Module:
        if self.worker.model or not self._config["lora"]:
            self._adapted = None
            return self._for_speed(self._load(self.worker.model, torch.float32))
        if self._adapted is None:
            body = self._for_speed(self._load(None, self._best_dtype))
        else:
            body, self._adapted = self._adapted.unload(), None
        self._seed_torch(0)  # Loading may have drawn.
        self._adapted = lora.adapt(body, self._config["lora"], self._config["lora_alpha"])
        return self._adapted

    def _load(self, model: type | None, dtype: torch.dtype) -> nn.Module:
        folder = self._folder / PRETRAINED_FOLDER
        return network.build(model, self._config, folder, self._task, self._device, dtype=dtype)

    def _for_speed(self, built: Any) -> nn.Module:
        patches.fuse_gelu(built)
        if not self._on_gpu and self._train.lengths.max() <= SHORT_ROW:
            lora.unwrapped(built).set_attn_implementation("eager")
        return built

    def _step_units(self) -> dict[Tensor, float]:
        return {}

    def _spare_memory(self) -> bool:
        return patches.recompute_activations(self.network)

    def _on_one_device(self) -> type[TransformerTrainer]:
        return WritingTrainer

    def _export(self, folder: Path, task: Task, folds: bool = True) -> None:
        """Adapters are merged into the pretrained weights as they came, before any rounding."""
        dtype = torch.float32 if self._size() <= MOST_FP32_WEIGHTS else self._dtype
        fresh = self._load(self.worker.model, dtype)
        if self._adapted:
            fresh = lora.adapt(fresh, self._config["lora"], self._config["lora_alpha"])
        fresh.load_state_dict(Weights.of(self.network, {}, copied=False).tensors, strict=False)
        with warnings.catch_warnings(action="ignore"):  # That Flan-T5's head is not tied.
            plain = fresh.merge_and_unload() if lora.is_adapted(fresh) else fresh
        plain.config.task_specific_params = None  # `pipeline` would sample, or add a prefix.
        self.write_weights(Weights.of(plain, self._config, copied=False), folder)
        generation_config(task).save_pretrained(folder)
        task.write(folder)

    @torch.no_grad()
    def _export_agrees(self, folder: Path, task: Task) -> bool:
        """Loads it as a user would, and compares its loss on a few rows with the trial's."""
        sequences = next(iter(self._data.val.values())).sequences
        shortest = np.argsort(sequences.lengths)[:CHECKED_ROWS]
        loaded = WritingPredictor(folder, self.worker.model, "cpu").network.eval()
        theirs = ResponseRows(sequences, task, _CPU).batch(shortest).outputs(loaded)
        with self._autocast():
            ours = self._val[0].batch(shortest).outputs(self.network.eval())
        return bool(np.isclose(theirs.mean().item(), ours.mean().item(), rtol=0.05, atol=0.05))

    def finish(
        self, trials: Sequence[SavedTrial], folder: Path, deadline: float | None
    ) -> Evaluation:
        data, refits_on = self._data, self._training.refits_on
        is_late = deadline and time.time() > deadline
        most = judging.HURRIED_PROMPTS if is_late else judging.MOST_PROMPTS
        self.load_weights(trials[0].weights)
        with hardware.more_threads():
            (val, test), after = self._exported(folder, most)
            again = self._refit(trials[0]) if refits_on else None
            if isinstance(again, WritingTrainer):
                (_, later), _ = again._exported(folder, most)
                test = test if "test" in refits_on else later
            nearest = judging.written_outputs(data, None, judging.nearest_prompt(data), most)
            baselines, before = {"nearest prompt": nearest}, [""] * len(after)
            try:
                untuned, before = self._untuned(most)
                baselines = {"untuned model": untuned} | baselines
            except Exception as error:  # No comparison is worth losing the export for.
                logging.getLogger(__name__).warning(f"No untuned baseline: {first_line(error)}.")
        found = self._scorer.evaluate({"winner": (val, test)}, baselines)
        Reference.load(self.worker.data).save(folder)
        found.val = None if data.test else self._scorer.val_scores(val)
        found.fit = judging.samples(data, before, after)
        found.refitted = [trials[0].number] if again else []
        return found

    def _exported(self, folder: Path, most: int) -> tuple[Outputs, list[str]]:
        """Exports the model and frees it. Its texts are then scored as `predict` writes them."""
        losses = self._val_logits(), self._test_logits()
        self._export_checked(folder, self._task)
        self._adapted = None
        self._release()
        model = WritingPredictor(folder, self.worker.model, self._device.type)
        return self._judged(losses, lambda prompts: model.write(prompts).texts, most)

    def _untuned(self, most: int) -> tuple[Outputs, list[str]]:
        files, task = self._folder / TOKENIZER_FOLDER, self._task
        tokenizer = load_tokenizer(files, "", False, task.trust_remote_code)
        self.network = model = self._for_speed(self._load(None, self._dtype)).to(self._device)
        losses = self._val_logits(), self._test_logits()
        return self._judged(losses, lambda asked: write(model, tokenizer, task, asked).texts, most)

    def _judged(
        self, losses: Outputs, answer: judging.Write, most: int
    ) -> tuple[Outputs, list[str]]:
        """A model's outputs with `most` prompts answered, and its answers to the report's."""
        shown, _ = judging.sample_prompts(self._data)
        return judging.written_outputs(self._data, losses, answer, most), answer(shown)


class ParallelWriter(ParallelTrainer, WritingTrainer):
    """One of the processes of a trial that spans several devices."""
