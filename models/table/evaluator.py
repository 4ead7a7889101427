"""Runs an exported table model and its baselines on labelled rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.reading import Table, read_table
from tuneyard.data.table.baselines import baselines
from tuneyard.data.table.encoder import TableEncoder, Unusable
from tuneyard.data.table.examples import read_held_out, standardised
from tuneyard.data.table.folds import Folds
from tuneyard.data.table.rows import Rows
from tuneyard.data.targets import Answers
from tuneyard.models.evaluator import Evaluator, Scored
from tuneyard.models.table.predictor import TablePredictor


class TableEvaluator(Evaluator):
    predictor: TablePredictor

    def read(self, path: Path, flags: TableFlags) -> Table:
        encoder = self.predictor.encoder
        return read_table(path, flags, [*encoder.target.names, *encoder.features])

    def run(self, table: Table, flags: TableFlags) -> None:
        encoder, target = self.predictor.encoder, self.predictor.encoder.target
        reader = ColumnReader(table, encoder.na_values, self.reference.flags.get("decimal"))
        reader, values, weights = read_held_out(reader, flags, target)
        self._frame, self.units = reader.table.frame, self.units_of(reader.table, flags)
        self._arrays: dict[str, Any] = {"values": values, "targets": standardised(values, target)}
        self._arrays |= {"weights": weights, "units": self.units}
        self.answers, self.weighs = Answers(self._arrays.__getitem__), weights is not None
        unreadable = Unusable(counts_unseen=False)  # New categories are drift, and get named so.
        self.scored = target, self.predictor.outputs(self._frame, self.doubts, unreadable)
        unreadable.refuse()
        self.columns = self.predictor.profiled(self._frame) | target.profiled(values)

    def baselines(self, prepared: Path, manifest: dict[str, Any]) -> dict[str, Scored]:
        folds = Folds(WorkerContext(prepared, metric=manifest["metric"]))
        folds.splits = [replace(one, test=self._rows(one.encoder)) for one in folds.splits]
        pairs = baselines(folds).items()
        return {n: (folds.for_new_rows(val), test) for n, (val, test) in pairs if test is not None}

    def hashes(self, prepared: Path, with_test: bool) -> tuple[np.ndarray, np.ndarray]:
        last = Folds(WorkerContext(prepared)).splits[-1]
        parts = [last.joined().train, *filter(None, [last.test] * with_test)]
        return _hashes(self._rows(last.encoder)), _hashes(Rows.joined(parts))

    def _rows(self, encoder: TableEncoder) -> Rows:
        inputs = Rows.encoded(encoder, encoder.read(self._frame, Unusable())[0])
        return Rows(lambda name: self._arrays[name] if name in self._arrays else inputs.array(name))


def _hashes(rows: Rows) -> np.ndarray:
    parts = [pd.DataFrame(rows.array(name)) for name in ("standard", "categories", "values")]
    return pd.util.hash_pandas_object(pd.concat(parts, axis=1), index=False).to_numpy()
