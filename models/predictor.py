"""What every exported model does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tuneyard.flags import ReadFlags


class Predictor(ABC):
    """An exported model that takes raw rows."""

    def __init__(self, folder: Path, model: type | None = None) -> None:
        """`model` is the user's `KerasModel` or `TransformerModel` subclass, if there was one."""
        self.folder = folder
        self.model = model

    @abstractmethod
    def read(self, path: Path, flags: ReadFlags) -> Iterator[pd.DataFrame]:
        """The rows of a file, in order and in chunks, with their cells as they were written."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The prediction columns alone, on the frame's index, in original units and labels."""

    def warnings(self) -> list[str]:
        """What was odd about the rows predicted since the last call, with counts."""
        return []
