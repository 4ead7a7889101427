"""Runs an exported model that writes, and its baselines, on prompts with their responses."""

from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.data.targets import Answers
from tuneyard.data.text.chats import joined_prompts
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.task import PRETRAINED_FOLDER, Part, TextData
from tuneyard.models.evaluator import Scored
from tuneyard.models.transformer import network
from tuneyard.models.transformer.batches import logits_of
from tuneyard.models.transformer.evaluator import TransformerEvaluator
from tuneyard.models.transformer.predictor import BATCH_SIZE, ONE_AT_A_TIME
from tuneyard.models.transformer.writing.batches import ResponseRows
from tuneyard.models.transformer.writing.judging import MOST_PROMPTS, nearest_prompt, with_answers
from tuneyard.models.transformer.writing.predictor import WritingPredictor


class WritingEvaluator(TransformerEvaluator):
    predictor: WritingPredictor

    def _predicted(self, rows: Rows) -> tuple[Part, np.ndarray]:
        inputs, prompts = [*rows.inputs(), rows.labels()], joined_prompts(rows.inputs())
        self.units = pd.Series(self.units).groupby(prompts).transform("min").to_numpy()
        if len(set(prompts)) > MOST_PROMPTS:
            self.doubts.notes.append(
                f"chrf and exact_match are of {MOST_PROMPTS:,} of the prompts."
            )
        sequences = self.predictor.sequences(inputs)
        part = Part(
            sequences, Answers(sequences.as_answers(self.units).__getitem__), lambda: inputs
        )
        return part, _outputs(self.predictor, part)

    def _baselines(self, data: TextData, folder: Path, manifest: Any) -> dict[str, Scored]:
        tuned, untuned, part = self.predictor.network, copy(self.predictor), self._part
        files, device = folder / PRETRAINED_FOLDER, tuned.device
        untuned.network = network.build(None, {}, files, data.task, device, dtype=tuned.dtype)
        untuned.network.to(device)
        no_losses = np.full((len(part.answers), 1), np.nan)
        nearest = with_answers(part, no_losses, nearest_prompt(data), MOST_PROMPTS)
        outputs = {"untuned model": _outputs(untuned, part), "nearest prompt": nearest}
        return {name: (data.target, one) for name, one in outputs.items()}


def _outputs(model: WritingPredictor, part: Part) -> np.ndarray:
    rows = ResponseRows(part.sequences, model.task, model.network.device)
    with ONE_AT_A_TIME:
        losses = logits_of(model.network, rows, BATCH_SIZE)
    return with_answers(part, losses, lambda prompts: model.write(prompts).texts, MOST_PROMPTS)
