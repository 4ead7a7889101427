"""`Evaluator`, which runs an export and its baselines on labelled rows."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tuneyard.core.doubts import Doubts
from tuneyard.core.flags import SourceFlags
from tuneyard.data.drift import Columns
from tuneyard.data.reading import Table
from tuneyard.data.reference import Reference
from tuneyard.data.splits import Rule
from tuneyard.data.targets import Answers, Target
from tuneyard.errors import InputError

Scored = tuple[Target, np.ndarray]
"""A model's outputs, and the target whose calibration and threshold are that model's."""


class Evaluator(ABC):
    """One export on the labelled rows of one table. A family names its subclass as `evaluator`.

    `prepared` is a folder that the family's `prepare` has filled from the search's own data.
    """

    weighs = False
    """Whether the answers have weights."""
    answers: Answers
    units: np.ndarray
    """A key for each row that is scored, shared by those that are not independent."""
    columns: Columns
    """The inputs and the target, as the reference has profiled them."""
    scored: Scored

    def __init__(self, predictor: Any, reference: Reference, doubts: Doubts) -> None:
        self.predictor, self.reference, self.doubts = predictor, reference, doubts

    @abstractmethod
    def read(self, path: Path, flags: Any) -> Table:
        """Reads a file, given an instance of the family's `data_flags`."""

    @abstractmethod
    def run(self, table: Table, flags: Any) -> None:
        """Predicts the rows that have a label, and sets the attributes."""

    @abstractmethod
    def baselines(self, prepared: Path, manifest: dict[str, Any]) -> dict[str, Scored]:
        """Trains them as the search did, and runs them on the rows."""

    @abstractmethod
    def hashes(self, prepared: Path, with_test: bool) -> tuple[np.ndarray, np.ndarray]:
        """A hash of each row, and of each that the search trained and validated on."""

    def units_of(self, table: Table, flags: SourceFlags) -> np.ndarray:
        """The groups or the times of the search's split, if the rows have them."""
        try:
            return Rule.given(table, flags).keys
        except InputError:
            self.doubts.notes.append(
                f"The search was split by {flags.split}, which these rows lack. So each counts as "
                "independent: if some belong together, the intervals and the verdict are too sure."
            )
            return np.arange(len(table.frame))
