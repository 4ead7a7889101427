"""Hugging Face models on text, as the service sees them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Domain
from tuneyard.core.family import ModelFamily, Prepared
from tuneyard.core.flags import TextFlags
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
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")


class TransformerFamily(ModelFamily):
    name = "transformer"
    trainable = "tuneyard.trainables.transformer:TransformerTrainable"
    trainer = "tuneyard.models.transformer.trainer:TransformerTrainer"
    predictor = "tuneyard.models.transformer.predictor:TransformerPredictor"
    takes_prose = True
    alternatives = "another pretrained model (--model_name_or_path)"
    data_flags = TextFlags
    defaults = SETTINGS.defaults
    check = SETTINGS.check
    suited = ("lr",)
    listable = ("model_name_or_path", "max_length")
    left_to_models = ("lora", "lr_factor")
    format1_flags = {"one_label": True, "plain_recipe": True, "label_smoothing": 0}
    model_base = TransformerModel
    decays = True
    unlisted_export = UNLISTED_EXPORT
    first_rung = 1 / 3
    spans_nodes = True
    self_test = "tuneyard.models.transformer.self_test:train_on_both_paths"

    def prepare(self, flags: TextFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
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
        sure_of_the_first = np.where(np.arange(task.target.n_outputs) == 0, 1e3, -1e3)
        answer = task.target.decode(sure_of_the_first[None])
        if task.target.per_word:
            answer = pd.DataFrame({"prediction": [answer["prediction"].tolist()]})
        return pd.DataFrame([dict.fromkeys(task.inputs, "Some text")]), answer

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return ("torch", "transformers", "peft")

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
