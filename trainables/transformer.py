"""Hugging Face models on text."""

from tuneyard.core.family import Config, Scores, Trainer, TrialContext
from tuneyard.models.devices import device_count
from tuneyard.models.transformer.family import TaggerFamily, TransformerFamily, WriterFamily
from tuneyard.trainables.base import ModelTrainable
from tuneyard.trainables.worker_group import WorkerGroup, shared_group


class TransformerTrainable(ModelTrainable):
    """Fine-tunes a pretrained model to give a sentence or a pair a class or a number."""

    model_family = TransformerFamily()
    _group: WorkerGroup | None = None

    def setup(self, config: Config) -> None:
        super().setup(config)
        if self._group and self.trial_context:
            self._group.start(config, self.trial_context.seed, self.trial_context.epochs)

    def step(self) -> Scores:
        return self._group.lead(super().step) if self._group else super().step()

    def _trainer_for(self, context: TrialContext) -> Trainer:
        if context.worker.nodes * device_count(context.worker.gpus) == 1:
            return super()._trainer_for(context)
        self._group = shared_group(context)
        return self._group.trainer


class TaggerTrainable(TransformerTrainable):
    """Fine-tunes a pretrained model to give each word a tag."""

    model_family = TaggerFamily()


class WriterTrainable(TransformerTrainable):
    """Fine-tunes a causal or sequence-to-sequence model to write a response."""

    model_family = WriterFamily()
