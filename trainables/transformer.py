"""Hugging Face models on text."""

from collections.abc import Mapping
from pathlib import Path

from tuneyard.core.domains import Domain
from tuneyard.core.family import Config, Prepared, Scores, Trainer, TrialContext
from tuneyard.core.flags import TextFlags
from tuneyard.models.devices import device_count
from tuneyard.models.transformer import settings
from tuneyard.trainables.base import ModelTrainable
from tuneyard.trainables.worker_group import WorkerGroup, shared_group


class TransformerTrainable(ModelTrainable):
    """Fine-tunes a pretrained model to give a sentence or a pair a class or a number."""

    _kind = "transformer"
    _trainer_path = "tuneyard.models.transformer.trainer:TransformerTrainer"
    _data_flags = TextFlags
    _settings = settings
    _suited = ("lr",)
    _decays = True
    _spans_nodes = True

    _crew: WorkerGroup | None = None

    def setup(self, config: Config) -> None:
        super().setup(config)
        if self._crew and self._context:
            self._crew.start(config, self._context.seed, self._context.epochs)

    def step(self) -> Scores:
        return self._crew.lead(super().step) if self._crew else super().step()

    def _trainer_for(self, context: TrialContext) -> Trainer:
        if context.workplace.nodes * device_count(context.workplace.gpus) == 1:
            return super()._trainer_for(context)
        self._crew = shared_group(context)
        return self._crew.trainer

    @classmethod
    def _prepare(cls, flags: TextFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.text.prepare import prepare_text

        return prepare_text(flags, seed, folder, restore)

    @classmethod
    def _baselines(cls, data: Path) -> dict[str, dict[str, Scores]]:
        from tuneyard.data.text.scores import baselines

        return baselines(data)

    @classmethod
    def _inputs(cls, export: Path) -> list[str]:
        from tuneyard.data.text.task import Task

        return Task.read(export).inputs

    @classmethod
    def _check_gpus(cls, gpus: float) -> str | None:
        from tuneyard.models.transformer.hardware import gpu_problem

        return gpu_problem(gpus)

    @classmethod
    def _too_small(cls, data: Path, params: Mapping[str, Domain]) -> str | None:
        from tuneyard.models.transformer.size import too_small

        return too_small(data, params)


class TaggerTrainable(TransformerTrainable):
    """Fine-tunes a pretrained model to give each word a tag."""

    @classmethod
    def _prepare(cls, flags: TextFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.text.prepare import prepare_tokens

        return prepare_tokens(flags, seed, folder, restore)
