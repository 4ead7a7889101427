"""Token sequences of uneven length, held flat so that no padding is stored."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tuneyard.data.text.task import Training


@dataclass(frozen=True)
class Sequences:
    """Tokenised rows. A tagged sentence longer than the model's limit is several sequences."""

    ids: np.ndarray
    lengths: np.ndarray
    types: np.ndarray
    """Each token's segment. Empty if the tokenizer gives none."""
    word_starts: np.ndarray
    """Whether a token begins a word. Empty unless words are tagged."""
    too_long: int
    """How many rows were over the limit: truncated texts, or sentences cut into windows."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def word_numbers(self) -> np.ndarray:
        """For each token, the position of its word among all words."""
        return np.cumsum(self.word_starts) - 1

    def write(self, path: Path) -> None:
        np.savez(
            path,
            ids=self.ids,
            lengths=self.lengths,
            types=self.types,
            word_starts=self.word_starts,
            too_long=self.too_long,
        )

    @classmethod
    def read(cls, path: Path) -> "Sequences":
        with np.load(path) as file:
            arrays = {name: file[name] for name in ("ids", "lengths", "types", "word_starts")}
            return cls(**arrays, too_long=int(file["too_long"]))


@dataclass(frozen=True)
class Targets:
    """The right answers: one per row, or for tags one per word."""

    values: np.ndarray
    sentence_lengths: np.ndarray
    """Words per sentence. Empty unless words are tagged."""

    def write(self, path: Path) -> None:
        np.savez(path, values=self.values, sentence_lengths=self.sentence_lengths)

    @classmethod
    def read(cls, path: Path) -> "Targets":
        with np.load(path) as file:
            return cls(file["values"], file["sentence_lengths"])


@dataclass(frozen=True)
class Part:
    """The training rows, one validation set or the test rows."""

    sequences: Sequences
    targets: Targets


@dataclass(frozen=True)
class Parts:
    train: Part
    val: dict[str, Part]
    test: Part | None

    @classmethod
    def read(cls, folder: Path) -> "Parts":
        def part(stem: str) -> Part:
            return Part(
                Sequences.read(tokens_file(folder, stem)), Targets.read(targets_file(folder, stem))
            )

        names = Training.read(folder).val_sets
        return cls(
            part("train"),
            {name: part(val_stem(number)) for number, name in enumerate(names)},
            part("test") if targets_file(folder, "test").exists() else None,
        )


def val_stem(number: int) -> str:
    """Files are numbered because a set's name is the user's and may not suit a file system."""
    return f"val-{number}"


def tokens_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.tokens.npz"


def targets_file(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.targets.npz"
