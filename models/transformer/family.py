"""Hugging Face models on text, as the service sees them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Choice, Conditions, Domain
from tuneyard.core.family import ModelFamily, Prepared
from tuneyard.core.flags import GenerateFlags, PretrainedFlags, TextFlags
from tuneyard.core.manifest import UNLISTED_EXPORT
from tuneyard.models import devices
from tuneyard.models.settings import COUNT, NOT_NEGATIVE, POSITIVE, Settings, is_count, number
from tuneyard.models.transformer.model import TransformerModel

SETTINGS = Settings(
    lr=(1e-4, POSITIVE),
    batch_size=(32, COUNT),
    warmup=(0.1, number("a fraction of all steps, from 0 to 1", lambda value: 0 <= value <= 1)),
    weight_decay=(0.01, NOT_NEGATIVE),
    lora=(0, number("a rank, or 0 for none", lambda value: value == 0 or is_count(value), int)),
    lr_factor=(1.0, POSITIVE),
)
WRITING_SETTINGS = SETTINGS.with_defaults(batch_size=8, warmup=0.05, weight_decay=0.0, lora=16)
WRITING_SETTINGS |= Settings(lora_alpha=(32.0, POSITIVE))
FULL_RATE_FACTOR = 0.1
"""The rate that suits all the weights of a model that writes, as a share of that for adapters."""
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")


class TransformerFamily(ModelFamily):
    name = "transformer"
    trainable = "tuneyard.trainables.transformer:TransformerTrainable"
    trainer = "tuneyard.models.transformer.trainer:TransformerTrainer"
    predictor = "tuneyard.models.transformer.predictor:TransformerPredictor"
    evaluator = "tuneyard.models.transformer.evaluator:TransformerEvaluator"
    takes_prose = True
    alternatives = "another pretrained model (--model_name_or_path)"
    data_flags: type[PretrainedFlags] = TextFlags
    defaults = SETTINGS.defaults
    check = SETTINGS.check
    suited = ("lr",)
    listable = ("model_name_or_path", "max_length")
    left_to_models = ("lora", "lora_alpha", "lr_factor")
    format1_flags = {"one_label": True, "plain_recipe": True, "label_smoothing": 0}
    model_base = TransformerModel
    extra = "text"
    decays = True
    unlisted_export = UNLISTED_EXPORT
    first_rung = 1 / 2
    spans_nodes = True
    self_test: str | None = "tuneyard.models.transformer.self_test:train_on_both_paths"

    def prepare(self, flags: Any, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.text.prepare import prepare_text

        return prepare_text(flags, seed, folder, restore, tags=self.takes_words)

    def inputs(self, export: Path) -> list[str]:
        from tuneyard.data.text.task import Task

        return Task.read(export).inputs

    def example(self, export: Path) -> Any:
        import numpy as np
        import pandas as pd

        from tuneyard.data.text.task import Task

        task = Task.read(export)
        if task.target.writes:
            row = pd.DataFrame([dict.fromkeys(task.inputs, "Some text")])
            return row, task.target.decode(np.array(["An answer"], object))
        sure_of_the_first = np.where(np.arange(task.target.n_outputs) == 0, 1e3, -1e3)
        answer = task.target.decode(sure_of_the_first[None])
        if task.target.per_word:
            answer = pd.DataFrame({"prediction": [answer["prediction"].tolist()]})
        return pd.DataFrame([dict.fromkeys(task.inputs, "Some text")]), answer

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return ("torch", "transformers", "peft")

    def export_libraries(self, export: Path) -> tuple[str, ...]:
        """Adapters are merged into an export, but a user's own model builds them again."""
        return ("torch", "transformers", *(["peft"] if (export / "code").exists() else []))

    def gpu_problem(self, gpus: float) -> str | None:
        from tuneyard.models.transformer.hardware import gpu_problem

        return gpu_problem(gpus)

    def too_small(self, data: Path, params: Mapping[str, Domain]) -> str | None:
        """Judges the space's largest batch. A config of an unknown layout is not judged."""
        from tuneyard.data.text.task import PRETRAINED_FOLDER, Sequences, tokens_file

        config = json.loads((data / PRETRAINED_FOLDER / "config.json").read_bytes())
        width, depth = (
            next((config[name] for name in names if isinstance(config.get(name), int)), None)
            for names in (_WIDTH, _DEPTH)
        )
        if width is None or depth is None:
            return None
        lengths = Sequences.read(tokens_file(data, "train")).lengths
        rows = devices.largest_batch(params, self.defaults, len(lengths))
        # Attention has four square matrices and the feed-forward part eight.
        return devices.too_small(12 * depth * width**2, rows * float(lengths.mean()), "tokens")

    def check_push(self, repo: str) -> None:
        from tuneyard.models.transformer import hub

        hub.check_push(repo)

    def push(self, export: Path, repo: str, private: bool = True) -> str:
        from tuneyard.models.transformer import hub

        return hub.push(export, repo, private)


class TaggerFamily(TransformerFamily):
    """The same models with a tag for each word. Their exports open as any transformer's."""

    trainable = "tuneyard.trainables.transformer:TaggerTrainable"
    takes_words = True


class WriterFamily(TransformerFamily):
    """Causal and sequence-to-sequence models, which write a response."""

    name = "writer"
    trainable = "tuneyard.trainables.transformer:WriterTrainable"
    trainer = "tuneyard.models.transformer.writing.trainer:WritingTrainer"
    predictor = "tuneyard.models.transformer.writing.predictor:WritingPredictor"
    evaluator = "tuneyard.models.transformer.writing.evaluator:WritingEvaluator"
    writes = True
    data_flags = GenerateFlags
    defaults = WRITING_SETTINGS.defaults
    check = WRITING_SETTINGS.check
    first_rung = 1 / 4
    self_test = None

    def conditions(self, params: Mapping[str, Domain]) -> Conditions:
        if 0 not in (ranks := _ranks(params)) or "lora_alpha" not in params:
            return {}
        return {"lora_alpha": {"lora": [*filter(None, ranks)] or [self.defaults["lora"]]}}

    def for_space(self, prepared: Prepared, params: Mapping[str, Domain], own: bool) -> Prepared:
        """All the weights take smaller steps than adapters, so a mix searches `lr_factor`."""
        from tuneyard.data.text.pretrained import RATE_FACTORS

        ranks = [0] if own and "lora" not in params else _ranks(params)
        if 0 not in ranks or "lr" not in prepared.ranges:
            return prepared
        low, lr, high = (float(f"{FULL_RATE_FACTOR * rate:.2g}") for rate in prepared.ranges["lr"])
        ranges = {"lr_factor": RATE_FACTORS} if any(ranks) else {"lr": (low, lr, high)}
        return replace(prepared, ranges=ranges)

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return (*super().libraries(backend), "sacrebleu")


def _ranks(params: Mapping[str, Domain]) -> list[int]:
    return domain.values if isinstance(domain := params.get("lora"), Choice) else []
