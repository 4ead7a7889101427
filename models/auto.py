"""The family behind `auto`: its hyperparameter `family` names the learner of each trial."""

import math
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Domain
from tuneyard.core.family import Config, Prepared
from tuneyard.core.flags import TableFlags
from tuneyard.errors import InputError
from tuneyard.models.keras.family import KerasFamily
from tuneyard.models.settings import Settings, one_of
from tuneyard.models.table.learner import DEFAULT_LEARNER, learner_kinds


class AutoFamily(KerasFamily):
    """Its backends and GPUs are Keras's, since the MLP is one of its learners."""

    name = "auto"
    alternatives = "wider ranges"
    trainable = "tuneyard.trainables.auto:AutoTrainable"
    trainer = "tuneyard.models.table.trainer:TableTrainer"
    mutable = ()
    restores = False
    model_base = None
    self_test = None

    @property
    def defaults(self) -> Config:  # type: ignore[override]
        return _settings().defaults

    def check(self, name: str, value: Any) -> Any:
        return _settings().check(name, value)

    def prepare(self, flags: TableFlags, seed: int, folder: Path, restore: Path | None) -> Prepared:
        from tuneyard.data.table.prepare import prepare_table

        if restore:
            raise InputError("auto trains every model afresh. Leave out --restore.")
        return prepare_table(flags, seed, folder, auto=True)

    def ordered(self, portfolio: list[Config], data: Path, budget: float | None) -> list[Config]:
        """Those that would take over a sixth of the budget come last, the quickest first."""
        from tuneyard.data.table.rows import TableData

        table, kinds = TableData.read(data), learner_kinds()
        encoder, rows = table.encoder, len(table.train) * table.about["folds"]
        outputs = encoder.n_outputs if encoder.n_outputs > 2 else 1

        def seconds(point: Config) -> float:
            kind = kinds[point.get("family", DEFAULT_LEARNER)]
            return max(kind.seconds(rows, len(encoder.inputs), outputs), (budget or math.inf) / 6)

        return sorted(portfolio, key=seconds)

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        of_learners = [name for kind in learner_kinds().values() for name in kind.libraries]
        return tuple(dict.fromkeys([*super().libraries(backend), *of_learners]))

    def uses_gpu(self, config: Config) -> bool:
        return "gpu" in _device_flags([config.get("family", DEFAULT_LEARNER)])

    def starts_slowly(self, config: Config) -> bool:
        return "backend" in _device_flags([config.get("family", DEFAULT_LEARNER)])

    def unused_flags(self, params: Mapping[str, Domain]) -> Collection[str]:
        used = _device_flags(params.get("family", [DEFAULT_LEARNER]))
        return [flag for flag in ("gpu", "backend") if flag not in used]


def _settings() -> Settings:
    """Gathered on demand, so that a command that lists no hyperparameter imports no learner."""
    kinds = learner_kinds()
    settings = Settings(family=(DEFAULT_LEARNER, one_of(*kinds)))
    for kind in kinds.values():
        settings |= kind.settings
    return settings


def _device_flags(chosen: Container[str]) -> set[str]:
    """Those that have an effect on any of the chosen learners."""
    kinds = [kind for name, kind in learner_kinds().items() if name in chosen]
    return {flag for kind in kinds for flag in kind.device_flags}
