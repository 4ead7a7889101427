"""Rows as they were read, and where each came from."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from tuneyard.data.cells.names import find_column


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    """Cells of text formats are strings as written, so that NA and 007 survive."""
    name: str
    notes: list[str] = field(default_factory=list)
    """What was skipped or assumed."""
    lines: np.ndarray | None = None
    """Each row's number in the file. Default: counted from 1."""
    unit: str = "row"
    separator: str | None = None
    derived: tuple[str, ...] = ()
    """Columns that were added to an embedded sample, and that its raw file lacks."""

    def where(self, position: int) -> str:
        """Such as "train.csv line 17", for the row at this position of the frame."""
        number = position + 1 if self.lines is None else self.lines[position]
        return f"{self.name} {self.unit} {number}"

    def column(self, name: str) -> str:
        """The column of this name, whatever its padding or case."""
        return find_column(name, self.frame.columns, self.name)

    def take(self, positions: np.ndarray) -> "Table":
        """These rows alone. They keep their line numbers, and the notes stay shared."""
        lines = positions + 1 if self.lines is None else self.lines[positions]
        return replace(self, frame=self.frame.iloc[positions].reset_index(drop=True), lines=lines)
