"""What the built-in Trainables share."""

import functools
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ray import tune

from tuneyard.core.domains import Domain
from tuneyard.core.family import (
    Config,
    Fit,
    Prepared,
    Progress,
    Scores,
    Trainer,
    TrialContext,
    WorkerContext,
)
from tuneyard.core.flags import SourceFlags
from tuneyard.core.process import importing
from tuneyard.errors import InputError

_OPTIONAL = ("matplotlib", "scipy.signal", "sklearn")
"""Keras spends a quarter of its import on these, for features that only a user's model may want."""


@functools.lru_cache(maxsize=1)
def _shared_trainer(path: str, workplace: WorkerContext) -> Trainer:
    """One trainer serves every trial of a worker. Its framework is imported here, not before."""
    with importing(without=() if workplace.model else _OPTIONAL):
        trainer = pkgutil.resolve_name(path)
    return trainer(workplace)


class ModelTrainable(tune.Trainable):
    """Ray's four hooks around a `Trainer`, and the private ones that the service looks for."""

    _kind: ClassVar[str]
    _trainer_path: ClassVar[str]
    _data_flags: ClassVar[type[SourceFlags]]
    _settings: Any
    """The module with `DEFAULTS`, `SHAPE` and `check` for the hyperparameters."""
    _suited: ClassVar[tuple[str, ...]] = ()
    """The hyperparameters whose range `_prepare` chooses."""
    _decays: ClassVar[bool] = False
    """Whether the learning rate has reached zero by the last epoch."""
    _spans_nodes: ClassVar[bool] = False
    """Whether one trial can train on several nodes."""
    _format1_backend: ClassVar[str | None] = None
    """If it takes `--backend`: the backend of a search whose spec names none."""

    _context: TrialContext | None = None
    _progress: Progress | None = None

    def setup(self, config: Config) -> None:
        if (context := self._context) is None:
            raise InputError(f"{type(self).__name__} needs prepared data. Use tuneyard.search().")
        self._trainer = self._trainer_for(context)
        self._trainer.start(config, context.seed, context.epochs)

    def _trainer_for(self, context: TrialContext) -> Trainer:
        return _shared_trainer(self._trainer_path, context.workplace)

    def step(self) -> Scores:
        return self._trainer.train_epoch(self.iteration + 1, self._progress)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._trainer.save(Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint: str) -> None:
        self._trainer.load(Path(checkpoint))

    @classmethod
    def _prepare(cls, flags: Any, seed: int, folder: Path, restore: Path | None) -> Prepared:
        """Checks the data and writes it into `folder`. Runs once, before Ray starts."""
        raise NotImplementedError

    @classmethod
    def _baselines(cls, data: Path) -> dict[str, dict[str, Scores]]:
        raise NotImplementedError

    @classmethod
    def _inputs(cls, export: Path) -> list[str]:
        """The columns that an exported model predicts from."""
        raise NotImplementedError

    @classmethod
    def _backends(
        cls, wanted: str, model: type | None, imports: Collection[str], gpu: bool
    ) -> list[str]:
        """What `--backend wanted` may mean, best first. `imports` are those of the user's files."""
        return []

    @classmethod
    def _try_model(cls, workplace: WorkerContext, configs: list[Config]) -> None:
        """Raises unless the workplace's backend can start a trial with each of these configs."""
        trainer = _shared_trainer(cls._trainer_path, workplace)
        for config in configs:
            trainer.start(config, seed=0, epochs=1)

    @classmethod
    def _check_gpus(cls, gpus: float) -> str | None:
        """Why the framework cannot use the GPUs that this process holds, with the fix."""
        raise NotImplementedError

    @classmethod
    def _too_small(cls, data: Path, params: Mapping[str, Domain]) -> str | None:
        """A sentence if the model would not gain from several devices. It loads no framework."""
        raise NotImplementedError

    def _snapshot(self) -> Any:
        return self._trainer.snapshot()

    def _write_snapshot(self, snapshot: Any, folder: Path) -> None:
        self._trainer.write_weights(snapshot, folder)

    def _load_weights(self, folder: Path) -> None:
        self._trainer.load_weights(folder)

    def _export(self, folder: Path) -> Scores | None:
        self._trainer.export(folder)
        return self._trainer.test()

    def _val_fit(self) -> Fit | None:
        return self._trainer.val_fit()
