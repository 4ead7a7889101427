"""Hugging Face models on text."""

from pathlib import Path

from tuneyard.flags import TextFlags
from tuneyard.hooks import Prepared, Scores
from tuneyard.models.transformer import settings
from tuneyard.trainables.base import ModelTrainable


class TransformerTrainable(ModelTrainable):
    """Fine-tunes a pretrained model to give a sentence or a pair a class or a number."""

    _kind = "transformer"
    _trainer_path = "tuneyard.models.transformer.trainer:TransformerTrainer"
    _data_flags = TextFlags
    _settings = settings
    _suited = ("lr",)
    _decays = True

    @classmethod
    def _prepare(cls, flags: TextFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.text.prepare import prepare_text

        return prepare_text(flags, seed, folder, restore)

    @classmethod
    def _baselines(cls, data: Path) -> dict[str, dict[str, Scores]]:
        from tuneyard.data.text.baselines import baselines

        return baselines(data)

    @classmethod
    def _inputs(cls, export: Path) -> list[str]:
        from tuneyard.data.text.task import Task

        return Task.read(export).inputs


class TaggerTrainable(TransformerTrainable):
    """Fine-tunes a pretrained model to give each word a tag."""

    @classmethod
    def _prepare(cls, flags: TextFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.text.prepare import prepare_tokens

        return prepare_tokens(flags, seed, folder, restore)
