"""What the Trainables of all model families share."""

import functools
import timeit
from pathlib import Path

from ray import tune

from tuneyard.core import family
from tuneyard.core.family import Config, ModelFamily, Scores, Trainer, TrialContext, WorkerContext
from tuneyard.core.process import importing
from tuneyard.errors import InputError

_TIMINGS = 7


@functools.lru_cache(maxsize=1)
def shared_trainer(model_family: ModelFamily, worker: WorkerContext) -> Trainer:
    """One trainer serves every trial of a worker. Its framework is imported here, not before."""
    with importing():
        trainer = model_family.trainer_class()
    return trainer(worker)


class ModelTrainable(tune.Trainable):
    """Ray's four hooks around the `Trainer` of `model_family`."""

    model_family: ModelFamily
    trial_context: TrialContext | None = None
    epoch_progress: family.Progress | None = None

    def setup(self, config: Config) -> None:
        if (context := self.trial_context) is None:
            raise InputError(f"{type(self).__name__} needs prepared data. Use tuneyard.search().")
        self.model_trainer = self._trainer_for(context)
        self.model_trainer.start(config, context.seed, context.epochs)

    def _trainer_for(self, context: TrialContext) -> Trainer:
        return shared_trainer(self.model_family, context.worker)

    def step(self) -> Scores:
        trainer = self.model_trainer
        scores = trainer.train_epoch(self.iteration + 1, self.epoch_progress)
        if trainer.worker.costs:
            size, predict = trainer.size_and_call()
            # The quickest is the one that other processes disturbed least.
            seconds = min(timeit.repeat(predict, number=1, repeat=_TIMINGS))
            scores |= {"parameters": size, "predict_ms": round(1000 * seconds, 3)}
        return scores

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.model_trainer.save(Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint: str) -> None:
        self.model_trainer.load(Path(checkpoint))
