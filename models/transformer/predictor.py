"""Predicts with an exported transformer."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tuneyard.core.doubts import Doubts
from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.data.drift import Columns
from tuneyard.data.names import find_column
from tuneyard.data.reading import read_chunks
from tuneyard.data.text.columns import guess_words, lists_of, texts_of
from tuneyard.data.text.conll import read_sentences
from tuneyard.data.text.pretrained import load_tokenizer, quiet_transformers
from tuneyard.data.text.task import Task
from tuneyard.data.text.tokenise import encode_texts, encode_words
from tuneyard.errors import InputError
from tuneyard.models.transformer import hardware, lora, network
from tuneyard.models.transformer.batches import Rows, logits_of

BATCH_SIZE = 64
ONE_AT_A_TIME = threading.Lock()
"""A tokenizer stores each call's truncation on itself, and some networks change as they run."""


class TransformerPredictor(Predictor):
    dtype: Any = torch.float32

    def __init__(self, folder: Path, model: type | None = None, where: str = "") -> None:
        super().__init__(folder, model)
        self.task = task = Task.read(folder)
        self.takes_words = tags = task.target.per_word
        self.predicts_numbers = task.target.task == "regression"
        self._tokenizer = load_tokenizer(folder, str(folder), tags, task.trust_remote_code)
        has_card = not where and torch.cuda.is_available()
        self._gpu_problem = hardware.gpu_problem(1) if has_card else None
        device = torch.device(where or ("cuda" if has_card and not self._gpu_problem else "cpu"))
        settings = network.read_settings(folder) if model else {}
        with torch.random.fork_rng(devices=[]):  # New layers draw weights, on the CPU.
            built = lora.merged(
                network.build(model, settings, folder, task, device, dtype=self.dtype)
            )
        self.network = built.to(device)
        network.load_weights(self.network, folder)

    def predict(
        self, frame: pd.DataFrame, doubts: Doubts | None = None, probabilities: bool = False
    ) -> pd.DataFrame:
        doubts, note = doubts or Doubts(), f"The model ran on the CPU. {self._gpu_problem}"
        if self._gpu_problem and note not in doubts.notes:
            doubts.notes.append(note)
        columns = [frame[name] for name in self._columns(frame, "The input")]
        return self._predict(columns, doubts, probabilities)

    def _predict(
        self, columns: list[pd.Series], doubts: Doubts, probabilities: bool
    ) -> pd.DataFrame:
        if self.takes_words:
            return self._tag(columns[0], probabilities)
        index = columns[0].index
        texts = [texts_of(cells, lambda row: f"Row {row + 1}") for cells in columns]
        logits, cut = self.logits(texts)
        empty = [not "".join(row).strip() for row in zip(*texts, strict=True)]
        doubts.add(f"text that was truncated to {self.task.max_length} tokens", index[cut])
        doubts.add("no text, whose prediction is a guess", index[empty])
        return self.task.target.decode(logits, index, probabilities)

    def predict_chunks(
        self, path: Path, flags: ReadFlags, doubts: Doubts, probabilities: bool = False
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        sentences = self.takes_words and [read_sentences(path, flags, predicting=True)]
        for table in sentences or read_chunks(path, flags):
            doubts.notes += table.notes
            self._columns(table.frame, table.name)
            yield table.frame, self.predict(table.frame, doubts, probabilities)

    def profiled(self, frame: pd.DataFrame) -> Columns:
        names = self._columns(frame, "The input")
        return self.task.profiled([texts_of(frame[name], str) for name in names])

    def _columns(self, frame: pd.DataFrame, owner: str) -> list[str]:
        names = [name for name in frame.columns if isinstance(name, str)]
        # A CoNLL file has no column names to agree with those of a JSONL file.
        if self.takes_words and self.task.inputs[0] not in names and (words := guess_words(names)):
            return words
        return [find_column(name, names, owner) for name in self.task.inputs]

    def logits(self, columns: list[list[Any]]) -> tuple[np.ndarray, np.ndarray]:
        """The logits for columns of texts or of word lists, and the rows that were truncated."""
        limit, cut = self.task.max_length, np.empty(0, np.intp)
        with ONE_AT_A_TIME, quiet_transformers():
            if self.takes_words:
                sequences = encode_words(self._tokenizer, columns[0], limit)
            elif (sequences := encode_texts(self._tokenizer, columns, limit)).too_long:
                full = np.flatnonzero(sequences.lengths == limit)  # Some may just fit.
                texts = [[column[row] for row in full] for column in columns]
                cut = full[encode_texts(self._tokenizer, texts, limit + 1).lengths > limit]
            rows = Rows(sequences, self.task, self.network.device)
            return logits_of(self.network, rows, BATCH_SIZE), cut

    def _tag(self, cells: pd.Series, probabilities: bool) -> pd.DataFrame:
        sentences = lists_of(cells)
        distinct = {word for words in sentences for word in words}
        if len(distinct) > 1 and distinct <= set(self.task.labels):
            raise InputError(
                f'"{cells.name}" holds tags, not words. For CoNLL, name the columns as in '
                "training: --columns tags,tokens."
            )
        logits, _ = self.logits([sentences])
        by_word = self.task.target.decode(logits, None, probabilities)
        tags = iter(by_word["prediction"].tolist())
        rows = [[next(tags) for _ in words] for words in sentences]
        return pd.Series(rows, cells.index, object).to_frame("prediction")
