"""Runs an exported transformer and its baselines on labelled texts."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.data.reading import Table
from tuneyard.data.targets import Answers
from tuneyard.data.text.datasets import read_file
from tuneyard.data.text.examples import labelled_rows
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.task import Part, Sequences, TextData, Training
from tuneyard.models.evaluator import Evaluator, Scored
from tuneyard.models.transformer.baselines import baselines
from tuneyard.models.transformer.predictor import TransformerPredictor


class TransformerEvaluator(Evaluator):
    predictor: TransformerPredictor

    def read(self, path: Path, flags: Any) -> Table:
        return read_file(str(path), flags, self.predictor.takes_words)

    def run(self, table: Table, flags: Any) -> None:
        task = self.predictor.task
        rows = labelled_rows(table, task)
        self.units, self.columns = self.units_of(rows.table, flags), rows.profiled(task)
        self._part, outputs = self._predicted(rows)
        target = task.target.model_copy(update={"spread": self.reference.spread or np.nan})
        self.answers, self.scored = self._part.answers, (target, outputs)

    def _predicted(self, rows: Rows) -> tuple[Part, np.ndarray]:
        """The rows as a search's test rows are, and the export's outputs."""
        task, (logits, cut) = self.predictor.task, self.predictor.logits(rows.inputs())
        self.doubts.add(f"text that was truncated to {task.max_length} tokens", cut.tolist())
        answers = Answers(task.target.answers(rows.label_cells, self.units).__getitem__)
        no_tokens = Sequences(np.empty(0), np.empty(0), 0)  # Each baseline reads the texts itself.
        return Part(no_tokens, answers, rows.inputs), logits

    def baselines(self, prepared: Path, manifest: dict[str, Any]) -> dict[str, Scored]:
        folder = Training.read(prepared).folder_for(prepared, manifest["config"])
        return self._baselines(replace(TextData.read(folder), test=self._part), folder, manifest)

    def _baselines(self, data: TextData, folder: Path, manifest: Any) -> dict[str, Scored]:
        pairs = baselines(data, folder, self.predictor.network.device, nullcontext, None).items()
        scorer = data.scorer(manifest["metric"])
        return {name: (scorer.tuned(val), test) for name, (val, test) in pairs if test is not None}

    def hashes(self, prepared: Path, with_test: bool) -> tuple[np.ndarray, np.ndarray]:
        def of(*parts: Part) -> np.ndarray:
            return np.array(
                [hash(repr(row)) for x in parts for row in zip(*x.inputs(), strict=True)]
            )

        data = TextData.read(prepared)
        test = filter(None, [data.test] * with_test)
        return of(self._part), of(data.train, *data.val.values(), *test)
