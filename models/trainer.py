"""What every kind of model does for a search."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tuneyard.hooks import Config, Fit, Progress, Scores, Workplace


class Trainer(ABC):
    """Trains one trial after another on one prepared data set.

    A worker keeps its trainer between trials, so that data and compiled code are reused. The
    numbers of a trial depend on the arguments of `start` alone, never on earlier trials.
    """

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace

    @abstractmethod
    def start(self, config: Config, seed: int, epochs: int) -> None:
        """Begins a trial of at most `epochs` epochs, with new weights and a new optimizer."""

    @abstractmethod
    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        """Trains epoch number `epoch`, counted from 1, then scores the validation rows.

        Weights that have diverged give NaN scores, not an exception.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes all that `load` needs to continue exactly. It is a weights folder too."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Continues the started trial from what `save` wrote."""

    @abstractmethod
    def snapshot(self) -> Any:
        """A copy of the current weights in memory."""

    @abstractmethod
    def write_weights(self, snapshot: Any, folder: Path) -> None:
        """Writes a weights folder: the snapshot, and the preprocessing that it depends on."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Gives the started trial the weights of a weights folder or an export."""

    @abstractmethod
    def test(self) -> Scores | None:
        """Scores the test rows, if there are any. The names have no `val_` prefix."""

    @abstractmethod
    def val_fit(self) -> Fit | None:
        """How the predictions meet the rows of all validation sets. None if they have diverged."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the current weights as a model that its `Predictor` can use alone."""
