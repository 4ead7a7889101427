"""Keras models on tables, as the service sees them."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Choice, Domain
from tuneyard.core.family import Baselines, ModelFamily, Predictor, Prepared, Trainer
from tuneyard.core.flags import TableFlags
from tuneyard.models import devices
from tuneyard.models.keras import backend, settings
from tuneyard.models.keras.model import KerasModel


class KerasFamily(ModelFamily):
    name = "keras"
    trainable = "tuneyard.trainables.keras:KerasTrainable"
    data_kind = "table"
    data_flags = TableFlags
    defaults = settings.DEFAULTS
    shape = ("layers", "scaling")
    model_base = KerasModel
    backends = ("tensorflow", "jax")

    def prepare(self, flags: TableFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.table.prepare import prepare_table

        return prepare_table(flags, seed, folder, restore)

    def trainer_class(self) -> type[Trainer]:
        backend.prefer()
        from tuneyard.models.keras.trainer import KerasTrainer

        return KerasTrainer

    def predictor_class(self, export: Path) -> type[Predictor]:
        from tuneyard.models.keras.files import backend_to_predict

        backend.prefer(backend_to_predict(export))
        from tuneyard.models.keras.predictor import KerasPredictor

        return KerasPredictor

    def inputs(self, export: Path) -> list[str]:
        from tuneyard.data.table.encoder import TableEncoder

        return list(TableEncoder.load(export).features)

    def check(self, name: str, value: Any) -> Any:
        return settings.check(name, value)

    def baselines(self, data: Path) -> Baselines:
        from tuneyard.data.table.baselines import baselines

        return baselines(data)

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return (backend or self.backends[0], "keras")

    def rank_backends(
        self, wanted: str, model: type | None, imports: Collection[str], gpu: bool
    ) -> list[str]:
        return backend.candidates(wanted, model is not None, imports, gpu)

    def use_backend(self, name: str | None) -> None:
        backend.prefer(name)

    def gpu_problem(self, gpus: float) -> str | None:
        backend.prefer()
        return backend.runner_class().gpu_problem(gpus)

    def too_small(self, data: Path, params: Mapping[str, Domain]) -> str | None:
        """Judges the largest point of the space. Without `layers`, the model is the user's own."""
        from tuneyard.data.table.encoder import TableData

        layers = params.get("layers")
        if not isinstance(layers, Choice):
            return None
        table = TableData(data)
        n_inputs = table.encoder.n_numbers + len(table.encoder.cardinalities)
        weights = max(
            sum((a + 1) * b for a, b in pairwise([n_inputs, *widths, table.encoder.n_outputs]))
            for widths in layers.values
        )
        rows = min(
            devices.largest(params, "batch_size", self.defaults["batch_size"]), len(table.train)
        )
        return devices.too_small(weights, rows, "rows")
