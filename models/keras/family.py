"""Keras models on tables, as the service sees them."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Choice, Domain
from tuneyard.core.extras import require
from tuneyard.core.family import Metric, ModelFamily, Prepared, WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.errors import InputError
from tuneyard.models import devices
from tuneyard.models.keras import backend
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.settings import SETTINGS


class KerasFamily(ModelFamily):
    name = "keras"
    trainable = "tuneyard.trainables.keras:KerasTrainable"
    trainer = "tuneyard.models.keras.trainer:KerasTrainer"
    predictor = "tuneyard.models.table.predictor:TablePredictor"
    evaluator = "tuneyard.models.table.evaluator:TableEvaluator"
    alternatives = "wider ranges, or the space auto, which searches boosted trees too"
    data_flags = TableFlags
    defaults = SETTINGS.defaults
    check = SETTINGS.check
    shape = ("layers", "scaling")
    mutable: Collection[str] = ("lr", "batch_size", "dropout", "weight_decay")
    left_to_models = ("average_weights",)
    model_base: type | None = KerasModel
    blends = True
    unlisted_export = re.compile(
        r"((trial|fold)\d+/)*"
        r"((encoder|network|members)\.json|(weights|forest)\.npz|trees\.txt|model\.keras)"
    )
    backends = ("tensorflow", "jax")
    self_test: str | None = "tuneyard.models.keras.self_test:train_on_both_paths"

    def prepare(self, flags: TableFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.table.prepare import prepare_table
        from tuneyard.models.table.members import MEMBERS

        if restore and (restore / MEMBERS).exists():
            raise InputError(
                "--restore takes one network, and this export blends several. Name a folder in "
                "the search's checkpoints/."
            )
        return prepare_table(flags, seed, folder, restore)

    def loading(self, export: Path) -> AbstractContextManager[None]:
        return backend.loading(_own_backend(export))

    def inputs(self, export: Path) -> list[str]:
        from tuneyard.models.table.predictor import input_features

        return list(input_features(export))

    def example(self, export: Path) -> Any:
        from tuneyard.models.table.predictor import example

        return example(export)

    def check_metrics(self, data: Path, metrics: Mapping[str, Metric]) -> list[str]:
        from tuneyard.data.table.baselines import outputs, trivial
        from tuneyard.data.table.folds import Folds

        folds = Folds(WorkerContext(data, metrics=tuple(metrics.items())))
        if taken := metrics.keys() & set(folds.target.metrics):
            raise InputError(f'"{taken.pop()}" is a built-in metric. Give yours another name.')
        return list(folds.all_scores(*outputs(folds, trivial))["val"])

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return (backend or self.backends[0], "keras")

    def export_libraries(self, export: Path) -> tuple[str, ...]:
        from tuneyard.models.table.predictor import learner_of, members

        kinds = [learner_of(folder) for folder, _ in members(export)]
        names = dict.fromkeys(name for kind in kinds for name in kind.libraries)
        return (*([_own_backend(export) or "jax"] if "keras" in names else []), *names)

    def rank_backends(
        self, wanted: str, model: type | None, imports: Collection[str], gpu: bool
    ) -> list[str]:
        if wanted != "auto":
            require(backend.EXTRAS.get(wanted), f"--backend {wanted}", "backend")
            return [wanted]
        if "tensorflow" in imports:
            require("tensorflow", "A space that imports tensorflow", "backend")
        present = backend.installed()
        # Only a trial build shows whether a user's model runs on JAX. A GPU's check makes one.
        is_untried = (model is not None or "keras" in imports) and not gpu
        needs_tensorflow = "tensorflow" in imports or is_untried
        return ["tensorflow"] if needs_tensorflow and "tensorflow" in present else present

    def use_backend(self, name: str | None) -> None:
        backend.prefer(name)

    def gpu_problem(self, gpus: float) -> str | None:
        backend.prefer()
        return backend.runner_class().gpu_problem(gpus)

    def too_small(self, data: Path, params: Mapping[str, Domain]) -> str | None:
        """Judges the largest point of the space. Without `layers`, the model is the user's own."""
        from tuneyard.data.table.rows import TableData

        layers = params.get("layers")
        if not isinstance(layers, Choice):
            return None
        table = TableData.read(data)
        n_inputs = table.encoder.n_numbers + len(table.encoder.cardinalities)
        networks = ([n_inputs, *widths, table.encoder.n_outputs] for widths in layers.values)
        weights = max(sum((a + 1) * b for a, b in pairwise(sizes)) for sizes in networks)
        rows = devices.largest_batch(params, self.defaults, len(table.train))
        return devices.too_small(weights, rows, "rows")


def _own_backend(export: Path) -> str | None:
    """A user's model is only known to run on the backend that trained it, the MLP on any."""
    from tuneyard.models.keras.files import RECIPE, Recipe

    file = next(export.rglob(RECIPE), None)
    recipe = file and Recipe.load(file.parent)
    return recipe.backend if recipe and recipe.model else None
