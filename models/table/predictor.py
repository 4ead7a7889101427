"""Predicts from raw rows with an exported table model: one network, some trees, or a blend."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import read_chunks
from tuneyard.data.table.encoder import TableEncoder, Unusable
from tuneyard.data.table.features import Category, Date, Feature, Number
from tuneyard.data.table.folds import Model
from tuneyard.data.table.rows import Rows
from tuneyard.data.table.targets import ClassTarget
from tuneyard.errors import InputError
from tuneyard.models.table.ensemble import members
from tuneyard.models.trees.settings import FOREST, TREES


def input_features(export: Path) -> dict[str, Feature]:
    """A fold may have left out a column that is constant in it."""
    encoders = (TableEncoder.load(folder) for folder, _ in members(export))
    return {feature.name: feature for encoder in encoders for feature in encoder.inputs}


def example(export: Path) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """Each column's median or commonest value. None for arrays."""
    row: dict[str, object] = {}
    for name, feature in input_features(export).items():
        if isinstance(feature, Category):
            row[name] = next(filter(None, feature.levels), "")
        elif isinstance(feature, Date):
            row[name] = pd.Timestamp(round(feature.scale.median), unit="s").isoformat()
        elif isinstance(feature, Number):
            row[name] = feature.scale.median
        else:
            return None
    encoder, rows = TableEncoder.load(next(iter(members(export)))[0]), pd.DataFrame([row])
    return rows, encoder.decode(np.zeros((1, encoder.n_outputs)), rows.index)


class TablePredictor(Predictor):
    def __init__(self, folder: Path, model: type | None = None) -> None:
        super().__init__(folder, model)
        self._groups: dict[str, tuple[TableEncoder, list[tuple[Model, float]]]] = {}
        """The models of one fold share their encoder, so that the rows are read once for all."""
        for home, weight in members(folder):
            encoder = TableEncoder.load(home)
            group = self._groups.setdefault(encoder.model_dump_json(), (encoder, []))
            group[1].append((_opener(home)(home, encoder, model), weight))
        self._encoder = encoder
        self.array = encoder.array.name if encoder.array else None
        self._oddities: Counter[str] = Counter()
        self._notes: list[str] = []
        self._unusable: Unusable | None = None
        """The count for the whole file, while one is being read."""
        self._hint = ""

    def read(self, path: Path, flags: ReadFlags) -> Iterator[pd.DataFrame]:
        self._unusable = Unusable()
        try:
            for table in read_chunks(path, flags, self._encoder.features):
                self._notes += table.notes
                self._hint = table.hint
                yield table.frame
            with self._hinting():
                self._unusable.refuse()
        finally:
            self._unusable, self._hint = None, ""

    @contextmanager
    def _hinting(self) -> Iterator[None]:
        """A wrong encoding or sheet shows as a missing column or as unseen values."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{error} {self._hint}".strip()) from None

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self._encoder.decode(self._outputs(frame), frame.index)

    def predict_probabilities(self, frame: pd.DataFrame) -> pd.DataFrame:
        if not isinstance(target := self._encoder.target, ClassTarget):
            return super().predict_probabilities(frame)
        outputs, names = self._outputs(frame), [f"probability_{one}" for one in target.labels]
        probabilities = pd.DataFrame(target.natural(outputs), frame.index, names)
        return pd.concat([self._encoder.decode(outputs, frame.index), probabilities], axis=1)

    def _outputs(self, frame: pd.DataFrame) -> np.ndarray:
        outputs, weights = [], []
        for encoder, models in self._groups.values():
            reports = encoder == self._encoder  # What is odd is counted once, not for each fold.
            with self._hinting():
                raws, oddities = encoder.read(frame, self._unusable if reports else Unusable())
            self._oddities += oddities if reports else Counter()
            rows = Rows.encoded(encoder, raws)
            outputs += [encoder.matrix(model(rows)) for model, _ in models]
            weights += [weight for _, weight in models]
        return self._encoder.target.blend(outputs, weights)

    def warnings(self) -> list[str]:
        oddities, self._oddities = self._oddities, Counter()
        notes, self._notes = self._notes, []
        return notes + [f"Rows with {what}: {count:,}." for what, count in oddities.items()]


def _opener(folder: Path) -> Callable[[Path, TableEncoder, type | None], Model]:
    """Imports only the library that this model needs."""
    if (folder / TREES).exists():
        from tuneyard.models.trees.learner import open_trees

        return open_trees
    if (folder / FOREST).exists():
        from tuneyard.models.trees.forest import open_forest

        return open_forest
    from tuneyard.models.keras.trainer import open_network

    return open_network
