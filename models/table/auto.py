"""The family behind `auto`: its hyperparameter `family` makes each trial trees or a network."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Domain
from tuneyard.core.family import Config, Prepared, Trainer
from tuneyard.core.flags import TableFlags
from tuneyard.errors import InputError
from tuneyard.models.keras.family import SETTINGS, KerasFamily
from tuneyard.models.settings import Settings, one_of
from tuneyard.models.trees.settings import FOREST_SETTINGS, TREE_SETTINGS

_FAMILY = Settings(family=("lightgbm", one_of("lightgbm", "forest", "mlp")))
_SETTINGS = _FAMILY | TREE_SETTINGS | FOREST_SETTINGS | SETTINGS


class AutoFamily(KerasFamily):
    name = "auto"
    alternatives = "wider ranges"
    trainable = "tuneyard.trainables.auto:AutoTrainable"
    defaults = _SETTINGS.defaults
    mutable = ()
    model_base = None
    self_test = None

    def prepare(self, flags: TableFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.table.prepare import prepare_table

        if restore:
            raise InputError("auto trains every model afresh. Leave out --restore.")
        return prepare_table(flags, seed, folder, auto=True)

    def trainer_class(self) -> type[Trainer]:
        from tuneyard.models.table.trainer import AutoTrainer

        return AutoTrainer

    def check(self, name: str, value: Any) -> Any:
        return _SETTINGS.check(name, value)

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        return (*super().libraries(backend), "lightgbm")

    def uses_gpu(self, config: Config) -> bool:
        return config.get("family") == "mlp"

    def unused_flags(self, params: Mapping[str, Domain]) -> Collection[str]:
        return () if "mlp" in params.get("family", ()) else ("gpu", "backend")
