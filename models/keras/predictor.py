"""Predicts from raw rows with an exported Keras model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import read_chunks
from tuneyard.data.table.encoder import TableEncoder, Unusable
from tuneyard.errors import InputError
from tuneyard.models.keras import files
from tuneyard.models.keras.backend import let_memory_grow
from tuneyard.models.keras.network import (
    Inputs,
    column_scaling,
    named_inputs,
    own_network,
    passes,
    private_randomness,
)


class KerasPredictor(Predictor):
    """The built-in MLP opens from model.keras; a user's model is built again by their class."""

    def __init__(self, folder: Path, model: type | None = None) -> None:
        super().__init__(folder, model)
        let_memory_grow()
        self._encoder = TableEncoder.load(folder)
        self._oddities: Counter[str] = Counter()
        self._notes: list[str] = []
        self._unusable: Unusable | None = None
        """The count for the whole file, while one is being read."""
        self._hint = ""
        recipe = files.Recipe.load(folder)
        self._scaling = column_scaling(recipe.config)
        if recipe.model is None:
            network = keras.saving.load_model(folder / files.MODEL, compile=False)
        elif model is None:
            raise InputError(
                f"The model in {folder} was built by the class {recipe.model}, and needs it to "
                "predict. Pass that class as `model`."
            )
        else:
            with private_randomness():
                network = own_network(model, self._encoder, recipe.config, recipe.seed)
            files.read_into(network.weights, folder / files.WEIGHTS)
        self._network = network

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
        with self._hinting():
            encoded = self._encoder.encode(frame, self._scaling, self._unusable)
        self._oddities += encoded.oddities
        parts = passes(named_inputs(encoded.numbers, encoded.categories))
        return self._encoder.decode(np.concatenate([*map(self._forward, parts)]), frame.index)

    def _forward(self, inputs: Inputs) -> np.ndarray:
        outputs = self._network(
            {name: keras.ops.convert_to_tensor(x) for name, x in inputs.items()}
        )
        return keras.ops.convert_to_numpy(keras.ops.cast(outputs, "float32"))

    def warnings(self) -> list[str]:
        oddities, self._oddities = self._oddities, Counter()
        notes, self._notes = self._notes, []
        return notes + [f"Rows with {what}: {count:,}." for what, count in oddities.items()]
