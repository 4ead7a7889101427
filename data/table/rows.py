"""The encoded rows of one split on disk, as the workers map them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import as_numbers
from tuneyard.data.targets import Answers

_SETS = "sets.json"
_CHUNK_CELLS = 1_000_000


class Rows(Answers):
    """The training rows, one validation set or the test rows, with their inputs.

    Their `targets` are standardised float32 [n, targets], or int32 [n] class indices.
    """

    @classmethod
    def encoded(cls, encoder: TableEncoder, raws: Sequence[np.ndarray]) -> Self:
        """New rows, which have no targets."""
        named = {"categories": encoder.categories, "texts": encoder.texts}
        return cls(lambda name: named[name](raws) if name in named else encoder.numbers(raws, name))

    def first(self) -> "Rows":
        return self.take(slice(1))

    def numbers(self, scaling: str) -> np.ndarray:
        """float32, with a column for each of `encoder.owners(scaling)`."""
        return self.array(scaling)

    @property
    def categories(self) -> np.ndarray:
        """int32 [n, len(encoder.cardinalities)]."""
        return self.array("categories")


@dataclass(frozen=True)
class TableData:
    name: str
    """Tells it from the search's other splits."""
    encoder: TableEncoder
    train: Rows
    val: dict[str, Rows]
    test: Rows | None
    about: dict[str, Any]
    """What `write_split` was told: the number of folds, the weighting and the threshold's rule."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        about, encoder = json.loads((folder / _SETS).read_bytes()), TableEncoder.load(folder)

        def mapped(part: str, name: str) -> np.ndarray:
            if name == "texts":
                return pd.read_parquet(folder / f"{part}-texts.parquet").to_numpy(dtype=object)
            name = "standard" if encoder.array and name == "quantile" else name
            return np.asarray(np.load(folder / f"{part}-{name}.npy", mmap_mode="r"))

        val = {name: Rows(partial(mapped, f"val{at}")) for at, name in enumerate(about["val"])}
        test = Rows(partial(mapped, "test")) if about["test"] else None
        return cls(folder.name, encoder, Rows(partial(mapped, "train")), val, test, about)

    def joined(self) -> Self:
        """The validation rows train too."""
        train = Rows.joined([self.train, *self.val.values()])
        return replace(self, name=f"{self.name}_joined", train=train, val={})

    def weights(self) -> np.ndarray | None:
        """Those of the training rows, with a mean of 1. None if they all weigh the same."""
        if not (self.about["sample_weight"] or self.about["class_weight"]):
            return None
        weights, classes = np.ones(len(self.train)), self.train.targets
        if self.about["sample_weight"]:
            weights *= self.train.array("weights")
        if self.about["class_weight"]:
            weights /= np.bincount(classes, weights).clip(1e-300)[classes]
        return (weights / weights.mean()).astype(np.float32)


@dataclass(frozen=True)
class RawRows:
    """Some rows of a file that has been read but not yet scaled."""

    columns: Sequence[np.ndarray]
    """Each feature's raw values, for all the rows of the file."""
    values: np.ndarray
    """The targets as they were read. Standardising them and back would make 0 into 1e-8."""
    targets: np.ndarray
    weights: np.ndarray | None
    units: np.ndarray
    """Rows with one key are not independent of each other."""
    positions: np.ndarray


@dataclass(frozen=True)
class RawSplit:
    encoder: TableEncoder
    train: RawRows
    val: Mapping[str, RawRows]
    test: RawRows | None

    def values_hash(self) -> str:
        """A hash of each part's rows, before any scaling, whose rounding depends on the machine.

        Searches store it, so a change in how it is computed would keep them from resuming.
        """
        names = [getattr(feature, "levels", []) for feature in self.encoder.inputs]
        names.append(getattr(self.encoder.target, "labels", []))
        digest = hashlib.sha256(json.dumps(names).encode())
        for rows in filter(None, [self.train, *self.val.values(), self.test]):
            weights = [] if rows.weights is None else [rows.weights]
            for array in (*rows.columns, rows.values, *weights):
                for chunk in np.array_split(rows.positions, 1 + array.size // _CHUNK_CELLS):
                    # NaN has many bit patterns, so each becomes infinity.
                    digest.update(np.fmin(as_numbers(array[chunk]), np.inf, order="C"))
        return digest.hexdigest()


def write_split(
    folder: Path, split: RawSplit, scalings: Sequence[str], about: Mapping[str, Any]
) -> None:
    """Writes what `TableData` reads."""
    encoder, test = split.encoder, split.test
    val = {f"val{at}": rows for at, rows in enumerate(split.val.values())}
    parts = {"train": split.train} | val | ({"test": test} if test else {})
    step = max(1 if encoder.array else 2000, _CHUNK_CELLS // (encoder.n_numbers + 1))
    folder.mkdir(exist_ok=True)
    for part, rows in parts.items():
        for scaling in scalings[:1] if encoder.array else scalings:
            encode = partial(encoder.numbers, scaling=scaling)
            _write_in_chunks(folder / f"{part}-{scaling}.npy", rows, encode, step)
        _write_in_chunks(folder / f"{part}-categories.npy", rows, encoder.categories, step)
        if texts := {str(at): rows.columns[at][rows.positions] for at in encoder.owners("texts")}:
            pd.DataFrame(texts).to_parquet(folder / f"{part}-texts.parquet")
        for name in ("values", "targets", "weights", "units"):
            if (array := getattr(rows, name)) is not None:
                np.save(folder / f"{part}-{name}.npy", array[rows.positions])
    encoder.save(folder)
    sets = {"val": list(split.val), "test": test is not None, **about}
    (folder / _SETS).write_text(json.dumps(sets))


def _write_in_chunks(
    path: Path, rows: RawRows, encode: Callable[[list[np.ndarray]], np.ndarray], step: int
) -> None:
    """Keeps one chunk in memory at a time. The pages of a memory map would all count."""
    with path.open("wb") as file:
        for start in range(0, len(rows.positions), step):
            positions = rows.positions[start : start + step]
            chunk = encode([column[positions] for column in rows.columns])
            if start == 0:
                shape = (len(rows.positions), chunk.shape[1])
                header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(chunk.tobytes())
