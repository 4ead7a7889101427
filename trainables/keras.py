"""Keras models on tables."""

from collections.abc import Collection, Mapping
from pathlib import Path

from tuneyard.core.domains import Domain
from tuneyard.core.family import Prepared, Scores, Trainer, TrialContext
from tuneyard.core.flags import TableFlags
from tuneyard.models.keras import backend, settings
from tuneyard.trainables.base import ModelTrainable


class KerasTrainable(ModelTrainable):
    """Trains the built-in MLP, or the space's `KerasModel`, on a table."""

    _kind = "keras"
    _trainer_path = "tuneyard.models.keras.trainer:KerasTrainer"
    _data_flags = TableFlags
    _settings = settings
    _format1_backend = "tensorflow"

    def _trainer_for(self, context: TrialContext) -> Trainer:
        backend.prefer()
        return super()._trainer_for(context)

    @classmethod
    def _prepare(cls, flags: TableFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.table.prepare import prepare_table

        return prepare_table(flags, seed, folder, restore)

    @classmethod
    def _baselines(cls, data: Path) -> dict[str, dict[str, Scores]]:
        from tuneyard.data.table.baselines import baselines

        return baselines(data)

    @classmethod
    def _inputs(cls, export: Path) -> list[str]:
        from tuneyard.data.table.encoder import TableEncoder

        return list(TableEncoder.load(export).features)

    @classmethod
    def _backends(
        cls, wanted: str, model: type | None, imports: Collection[str], gpu: bool
    ) -> list[str]:
        return backend.candidates(wanted, model is not None, imports, gpu)

    @classmethod
    def _check_gpus(cls, gpus: float) -> str | None:
        backend.prefer()
        return backend.runner_class().gpu_problem(gpus)

    @classmethod
    def _too_small(cls, data: Path, params: Mapping[str, Domain]) -> str | None:
        from tuneyard.models.keras.size import too_small

        return too_small(data, params)
