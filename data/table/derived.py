"""Derived columns of one split: fitted out of fold, once, and shared by a node's workers."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from filelock import FileLock

from tuneyard.data.table.derivations import DERIVATIONS
from tuneyard.data.table.encoder import TableEncoder
from tuneyard.data.table.features import NATIVE
from tuneyard.data.table.rows import Rows, TableData
from tuneyard.data.table.sparse import Arrays

_PARTS, _PERIODS = 5, 10
_MOST_ANSWERS = 6


class Derived:
    """A fitted derivation. Its file is named for its split and its kind: `fold1-means.npz`."""

    def __init__(self, file: Path, encoder: TableEncoder, data: TableData | None = None) -> None:
        """With `data`, it is fitted on first use, unless another trial or worker has done so."""
        self.file, self._encoder, self._data = file, encoder, data
        self._kind = DERIVATIONS[file.stem.rpartition("-")[2]]
        self._known = WeakKeyDictionary[Rows, np.ndarray]()
        self._arrays: Arrays = {} if data else dict(np.load(file))

    @classmethod
    def of(cls, data: TableData, kind: str, cache: Path) -> Self:
        return cls(cache / f"{data.name}-{kind}.npz", data.encoder, data)

    def columns(self, rows: Rows) -> np.ndarray:
        self._share()
        if rows not in self._known:
            self._known[rows] = self._applied(rows)
        return self._known[rows]

    def _applied(self, rows: Rows) -> np.ndarray:
        arrays = self._arrays = self._arrays or dict(np.load(self.file))
        return self._kind.apply(self._kind.inputs(self._encoder, arrays, rows), arrays)

    def _share(self) -> None:
        """Maps the columns of the split's own rows from a file, which the first to come writes."""
        if not (data := self._data) or data.train in self._known:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        parts = [data.train, *data.val.values(), *filter(None, [data.test])]
        stored, partial = (self.file.with_suffix(end) for end in (".npy", ".partial.npy"))
        with FileLock(self.file.with_suffix(".lock")):
            if not stored.exists():
                np.save(partial, np.vstack([self._fit(data), *map(self._applied, parts[1:])]))
                partial.rename(stored)
        ends = np.cumsum([len(rows) for rows in parts])
        self._known.update(zip(parts, np.split(np.load(stored, "r"), ends[:-1]), strict=True))

    def export(self, folder: Path) -> None:
        self._share()
        folder.mkdir(exist_ok=True)
        shutil.copyfile(self.file, folder / self.file.name)

    def _fit(self, data: TableData) -> np.ndarray:
        """Writes what all the training rows teach. Returns their own columns, taught by others."""
        kind, answers, weights = self._kind, _answers(data), data.weights()
        weights = np.ones(len(answers), np.float32) if weights is None else weights
        inputs = kind.inputs(data.encoder, chosen := kind.choose(data, answers), data.train)
        whole = {**chosen, **kind.fit(inputs, answers, weights)}
        np.savez(self.file, **whole)  # type: ignore[arg-type]
        columns = np.zeros((len(answers), kind.apply(inputs[:1], whole).shape[1]), np.float32)
        for sources, rows in _inner_folds(data):
            if weights[sources].any():
                fitted = kind.fit(inputs[sources], answers[sources], weights[sources])
                columns[rows] = kind.apply(inputs[rows], fitted)
        return columns


def with_derived(rows: Rows, derived: Sequence[Derived]) -> Rows:
    """The rows, with these columns after their native ones."""

    def load(name: str) -> np.ndarray:
        added = [one.columns(rows) for one in derived if name == NATIVE]
        return np.hstack([rows.array(name), *added]) if added else rows.array(name)

    return Rows(load) if derived else rows


def _answers(data: TableData) -> np.ndarray:
    """The targets as a few columns. Where classes are many, each gets a random code."""
    answers, count = data.train.targets, data.encoder.n_outputs
    if answers.ndim == 1:
        codes = np.random.RandomState(0).randint(2, size=(count, _MOST_ANSWERS))
        answers = (codes if count > _MOST_ANSWERS else np.eye(count)[:, int(count == 2) :])[answers]
    return answers[:, :_MOST_ANSWERS].astype(np.float32)


def _inner_folds(data: TableData) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Masks of the training rows: those to learn from, and those that then get their columns.

    They follow the split's own rule, so that training rows look as validation rows do. A group
    stays together and, by time, a row learns from earlier periods alone.
    """
    units = np.unique(data.train.array("units"), return_inverse=True)[1]
    if by_time := data.about["by_time"]:
        parts = np.sort(units)[:: 1 + len(units) // _PERIODS].searchsorted(units, "right")
    else:
        parts = np.random.RandomState(0).permutation(units.max() + 1)[units] % _PARTS
    for part in np.unique(parts):
        yield parts < part if by_time else parts != part, parts == part
