"""What was odd about the rows that a model was asked to predict."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Doubts:
    """Collects what is odd in one frame or file. Its caller owns it, so predictors keep nothing."""

    strict: bool = False
    """Whether a cell that cannot be read is an error, instead of being taken as missing."""
    notes: list[str] = field(default_factory=list)
    """Sentences about the input as a whole."""
    counts: Counter[str] = field(default_factory=Counter)
    """The number of rows with each oddity, such as `unseen categories in "city"`."""
    _rows: list[tuple[str, Sequence[int]]] = field(default_factory=list)

    def add(self, oddity: str, rows: Sequence[int]) -> None:
        """`rows` are the index labels of the rows that have it."""
        if len(rows):
            self.counts[oddity] += len(rows)
            self._rows.append((oddity, rows))

    def summary(self) -> list[str]:
        return self.notes + [f"Rows with {what}: {n:,}." for what, n in self.counts.items()]

    def of_rows(self, index: Sequence[int]) -> list[list[str]]:
        """For each row, the notes and then its own oddities."""
        found = defaultdict(list)
        for oddity, rows in self._rows:
            for row in rows:
                found[row].append(oddity)
        return [self.notes + found[row] for row in index]
