"""A prepared table's folds, and the scores of models on them. One split counts as one fold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuneyard.core.family import WorkerContext
from tuneyard.data.decisions import Tuning
from tuneyard.data.scoring import Scorer
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.targets import TableTarget, Target

Model = Callable[[Rows], np.ndarray]
"""Gives a fold's rows their outputs: logits, or standardised numbers."""

ALL_ROWS, NEW_ENTITIES = "all_rows", "new_entities"
RAW_SAMPLE = "sample.pickle"
"""Some rows as the file has them, on which `auto` times its export."""

_SHUFFLED_ROWS, _FEWEST_ROWS, _MOST_ROWS = 20_000, 200, 2000
"""For `importance`: the most rows that are predicted in all, and the range for each column."""
_MOST_COLUMNS = 200


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold{fold}" if fold else folder


class Folds(Scorer[TableTarget]):
    """Validation outputs are one matrix: each fold's rows in turn, or each validation set's."""

    def __init__(self, worker: WorkerContext) -> None:
        first = replace(TableData.read(worker.data), name="fold0")
        about, others = first.about, range(1, first.about["folds"])
        self.splits = [first, *(TableData.read(fold_folder(worker.data, at)) for at in others)]
        self.extra = {name: TableData.read(worker.data / name) for name in about["extra"]}
        """Splits that only the export trains on: `ALL_ROWS` and `NEW_ENTITIES`."""
        self.final = slice(-1 if about["by_time"] else 0, None)
        """The folds whose models predict new rows. Of folds by time, only the last is current."""
        self._encoder = first.encoder
        prior = None if about["prior"] is None else np.array(about["prior"])
        super().__init__(
            first.encoder.target,
            Tuning(prior, bool(about["class_weight"]), about["finds_threshold"], worker.metric),
            val={name: Rows.joined([one.val[name] for one in self.splits]) for name in first.val},
            test=first.test,
            by_time=about["by_time"],
            weighs=about["weighs_scores"],
            own_metrics=worker.metrics,
        )

    def _known_classes(self) -> np.ndarray:
        if not (self.by_time and self.target.one_class_per_row):
            return super()._known_classes()
        pairs = ((rows, split.train) for split in self.splits for rows in split.val.values())
        return np.concatenate([np.isin(val.targets, train.targets) for val, train in pairs])

    def val_outputs(self, models: Sequence[Model]) -> np.ndarray:
        pairs = zip(models, self.splits, strict=True)
        outputs = [model(rows) for model, split in pairs for rows in split.val.values()]
        return self._encoder.matrix(np.concatenate(outputs))

    def test_outputs(self, models: Sequence[Model]) -> np.ndarray | None:
        """The blend of the final folds' models. A single model is the last fold's."""
        pairs = zip(models[self.final], self.splits[-len(models) :][self.final], strict=True)
        outputs = [self._encoder.matrix(model(one.test)) for model, one in pairs if one.test]
        return self.target.blend(outputs, None) if outputs else None

    def importance(self, model: Model, target: Target) -> list[tuple[str, float]]:
        """By how much the last fold's validation loss rises when each column is shuffled."""
        split, generator = self.splits[-1], np.random.default_rng(0)
        encoder, sets, count = split.encoder, split.val.values(), len(split.encoder.features)
        if not 1 < count <= _MOST_COLUMNS:
            return []
        size = np.clip(
            _SHUFFLED_ROWS // count // (1 + encoder.n_outputs // 5), _FEWEST_ROWS, _MOST_ROWS
        )
        chosen = generator.permutation(sum(map(len, sets)))[:size]
        sample = Rows.joined(sets).take(chosen)

        def loss(column: str | None) -> float:
            inputs = [at for at, one in enumerate(encoder.inputs) if one.name == column]

            def shuffled(name: str) -> np.ndarray:
                x = sample.array(name)
                return np.where(np.isin(encoder.owners(name), inputs), np.roll(x, 1, axis=0), x)

            outputs = encoder.matrix(model(Rows(shuffled)))
            return target.loss(sample.targets, outputs, self._weights(sample))

        plain = loss(None)
        rises = [(name, loss(name) - plain) for name in encoder.features]
        return sorted(rises, key=lambda named: -named[1])
