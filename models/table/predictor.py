"""Predicts from raw rows with an exported table model: one network, some trees, or a blend."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.doubts import Doubts
from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.data.drift import Columns
from tuneyard.data.reading import read_chunks
from tuneyard.data.table.derived import Derived, with_derived
from tuneyard.data.table.encoder import TableEncoder, Unusable
from tuneyard.data.table.features import Category, Date, Feature, Number, Text
from tuneyard.data.table.folds import Model
from tuneyard.data.table.rows import Rows
from tuneyard.errors import InputError
from tuneyard.models.table.learner import LearnerKind, learner_kinds
from tuneyard.models.table.members import DERIVED_FOLDER, DERIVED_LIST, members

_Member = tuple[Model, list[Derived], float]
"""A single model of an export, the derived columns that it takes, and its weight."""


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
        elif isinstance(feature, Text):
            row[name] = ""
        elif isinstance(feature, Number):
            row[name] = feature.scale.median
        else:
            return None
    encoder, rows = TableEncoder.load(next(iter(members(export)))[0]), pd.DataFrame([row])
    return rows, encoder.target.decode(np.zeros((1, encoder.n_outputs)), rows.index)


class TablePredictor(Predictor):
    def __init__(self, folder: Path, model: type | None = None) -> None:
        super().__init__(folder, model)
        self._groups: dict[str, tuple[TableEncoder, list[_Member]]] = {}
        """The models of one fold share their encoder, so that the rows are read once for all."""
        derived: dict[str, Derived] = {}
        for home, weight in members(folder):
            encoder = TableEncoder.load(home)
            encoder, models = self._groups.setdefault(encoder.model_dump_json(), (encoder, []))
            listed = home / DERIVED_LIST
            names = json.loads(listed.read_bytes()) if listed.exists() else []
            for name in set(names) - derived.keys():
                derived[name] = Derived(folder / DERIVED_FOLDER / name, encoder)
            opened = learner_of(home).learner_class.open(home, encoder, model)
            models.append((opened, [derived[name] for name in names], weight))
        self.encoder = encoder
        self.predicts_numbers = encoder.task == "regression"
        self.array = encoder.array.name if encoder.array else None

    def predict(
        self, frame: pd.DataFrame, doubts: Doubts | None = None, probabilities: bool = False
    ) -> pd.DataFrame:
        return self.answers(frame, doubts or Doubts(), probabilities, None)

    def predict_chunks(
        self, path: Path, flags: ReadFlags, doubts: Doubts, probabilities: bool = False
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        unusable, hint = Unusable(), ""
        try:
            for table in read_chunks(path, flags, self.encoder.features):
                doubts.notes += table.notes
                # A wrong encoding or sheet shows as a missing column or as unseen values.
                hint = table.hint
                yield table.frame, self.answers(table.frame, doubts, probabilities, unusable)
            unusable.refuse()
        except InputError as error:
            raise InputError(f"{error} {hint}".strip()) from None

    def profiled(self, frame: pd.DataFrame) -> Columns:
        return self.encoder.profiled(self.encoder.read(frame, Unusable())[0])

    def answers(
        self, frame: pd.DataFrame, doubts: Doubts, probabilities: bool, unusable: Unusable | None
    ) -> pd.DataFrame:
        """As `predict`. With `unusable`, it is left to the caller to refuse the rows."""
        outputs = self.outputs(frame, doubts, unusable)
        return self.encoder.target.decode(outputs, frame.index, probabilities)

    def outputs(self, frame: pd.DataFrame, doubts: Doubts, unusable: Unusable | None) -> np.ndarray:
        outputs, weights = [], []
        for encoder, models in self._groups.values():
            if encoder is self.encoder:
                raws, _ = encoder.read(frame, unusable, doubts)
            else:  # What is odd is counted once, not for each fold.
                raws, _ = encoder.read(frame, Unusable(), Doubts(doubts.strict))
            rows = Rows.encoded(encoder, raws)
            outputs += [
                encoder.matrix(model(with_derived(rows, more))) for model, more, _ in models
            ]
            weights += [weight for _, _, weight in models]
        return self.encoder.target.blend(outputs, weights)


def learner_of(folder: Path) -> LearnerKind:
    """The learner that trained one model of an export."""
    for kind in learner_kinds().values():
        if (folder / kind.file).exists():
            return kind
    raise InputError(
        f"{folder} holds no model that this Tuneyard knows. Upgrade Tuneyard or, if the export is "
        "damaged, delete best/ and --resume."
    )
