"""Prepared rows on disk. They are memory-mapped, so a node's workers share one copy."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.scaling import SCALINGS

_SETS = "sets.json"
_CHUNK_CELLS = 1_000_000


@dataclass(frozen=True)
class RawRows:
    """Some rows of a file that has been read but not yet scaled."""

    columns: Sequence[np.ndarray]
    """Each feature's raw values, for all the rows of the file."""
    targets: np.ndarray
    positions: np.ndarray


class Rows:
    def __init__(self, folder: Path, part: str) -> None:
        def mapped(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"{part}-{name}.npy", mmap_mode="r"))

        self._numbers: dict[str, np.ndarray] = {scaling: mapped(scaling) for scaling in SCALINGS}
        self.categories = mapped("categories")
        """int32 [n, len(encoder.cardinalities)]."""
        self.targets = mapped("targets")
        """Standardised float32 [n, targets], or int32 [n] class indices."""

    def numbers(self, scaling: str) -> np.ndarray:
        """float32 [n, encoder.n_numbers], scaled the "standard" or the "quantile" way."""
        return self._numbers[scaling]

    def __len__(self) -> int:
        return len(self.targets)


class TableData:
    def __init__(self, folder: Path) -> None:
        folder = Path(folder)
        sets = json.loads((folder / _SETS).read_bytes())
        self.encoder = TableEncoder.load(folder)
        self.train = Rows(folder, "train")
        self.val = {name: Rows(folder, f"val{at}") for at, name in enumerate(sets["val"])}
        self.test = Rows(folder, "test") if sets["test"] else None


def write_arrays(
    folder: Path,
    encoder: TableEncoder,
    train: RawRows,
    val: Mapping[str, RawRows],
    test: RawRows | None,
) -> None:
    """Writes what `TableData` reads."""
    parts = {"train": train} | {f"val{at}": rows for at, rows in enumerate(val.values())}
    for part, rows in (parts | ({"test": test} if test else {})).items():
        step = max(1000, _CHUNK_CELLS // (encoder.n_numbers + 1))
        for scaling in SCALINGS:
            encode = partial(encoder.numbers, scaling=scaling)
            _write_in_chunks(folder / f"{part}-{scaling}.npy", rows, encode, step)
        _write_in_chunks(folder / f"{part}-categories.npy", rows, encoder.categories, step)
        np.save(folder / f"{part}-targets.npy", rows.targets[rows.positions])
    encoder.save(folder)
    (folder / _SETS).write_text(json.dumps({"val": list(val), "test": test is not None}))


def _write_in_chunks(
    path: Path, rows: RawRows, encode: Callable[[list[np.ndarray]], np.ndarray], step: int
) -> None:
    with path.open("wb") as file:
        for start in range(0, len(rows.positions), step):
            chunk = encode(
                [column[rows.positions[start : start + step]] for column in rows.columns]
            )
            if start == 0:
                shape = (len(rows.positions), chunk.shape[1])
                header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(chunk.tobytes())
