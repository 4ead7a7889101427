"""The encoder, which turns raw rows into a model's inputs, and the encoded rows on disk."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from tuneyard.core.family import Scores
from tuneyard.data.cells import (
    BLANK_WORDS,
    Spelling,
    common_decimal,
    distinct_names,
    find_column,
    listed,
    name_key,
    shown_decimal,
    spread,
)
from tuneyard.data.table.features import SCALINGS, Category, Feature, Number
from tuneyard.data.table.targets import Target
from tuneyard.errors import InputError

FILE = "encoder.json"
VERSION = 1
_FEW_CELLS = 5


class Encoded(NamedTuple):
    numbers: np.ndarray
    categories: np.ndarray
    oddities: Counter[str]
    """Counts of rows, by what they have: `unseen categories in "city"`."""


class Unusable:
    """Counts the cells that tell a model nothing: the unreadable and the unseen."""

    def __init__(self) -> None:
        self._usable: Counter[str] = Counter()
        self._unusable: Counter[str] = Counter()
        self._examples: dict[str, tuple[Feature, str]] = {}

    def count(self, feature: Feature, cells: pd.Series, raw: np.ndarray, said: Spelling) -> None:
        if isinstance(feature, Category):
            # A column with many rare levels has taught the model what to do with new ones.
            if feature.embedded and (feature.rare_share is None or feature.rare_share > 0.25):
                return
            lost = raw == 0
        else:
            lost = np.isnan(raw)
        self._usable[feature.name] += int((~lost).sum())
        if lost.any():
            codes, texts = distinct_names(cells[lost])
            gaps = BLANK_WORDS | {""}
            filled = np.array([name_key(t, said.na_values) not in gaps for t in texts])
            self._unusable[feature.name] += int(filled[codes].sum())
            if filled.any():
                self._examples.setdefault(feature.name, (feature, texts[filled.argmax()]))

    def refuse(self) -> None:
        """Raises if they are most of a column. A few rows may all be odd by chance."""
        for name, count in self._unusable.items():
            if count >= _FEW_CELLS and count > self._usable[name]:
                feature, example = self._examples[name]
                what = f"cannot be read as a {feature.kind}"
                if isinstance(feature, Category):
                    what = f"are not among the training values ({listed(feature.levels, 5)})"
                raise InputError(
                    f'{count:,} of the {count + self._usable[name]:,} values of "{name}", such as '
                    f'"{example}", {what}. Write them as in training or, to predict without '
                    "them, leave these cells empty."
                )


class TableEncoder(BaseModel):
    version: int = VERSION
    inputs: list[Feature]
    target: Target
    na_values: tuple[str, ...] = ()

    @property
    def task(self) -> str:
        return self.target.task

    @property
    def features(self) -> list[str]:
        return [feature.name for feature in self.inputs]

    @property
    def n_continuous(self) -> int:
        return sum(feature.n_continuous for feature in self.inputs)

    @property
    def n_numbers(self) -> int:
        """The continuous columns, then the 0/1 ones: missing indicators and one-hot codes."""
        return self.n_continuous + sum(feature.n_binary for feature in self.inputs)

    @property
    def cardinalities(self) -> list[int]:
        """How many codes each embedded category has, counting 0 for the unseen and rare."""
        return [len(f.levels) + 1 for f in self.inputs if isinstance(f, Category) and f.embedded]

    @property
    def n_outputs(self) -> int:
        return self.target.n_outputs

    def save(self, folder: Path) -> None:
        (Path(folder) / FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = Path(folder) / FILE
        if not path.is_file():
            raise InputError(f"{folder} has no {FILE}, so it does not hold a table model.")
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] > VERSION:
                raise InputError(
                    f"{path} has format {saved['version']}, and this Tuneyard reads up to "
                    f"{VERSION}. Upgrade Tuneyard."
                )
            return cls.model_validate(saved)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Restore it from a copy.") from error

    def encode(
        self, frame: pd.DataFrame, scaling: str, unusable: Unusable | None = None
    ) -> Encoded:
        """Raw rows as a model's inputs. Cells may be typed, or strings as a file spells them.

        A column that is mostly unusable is refused. To judge a file and not each of its chunks,
        pass one `unusable` with them all, and call its `refuse` at the end.
        """
        positions = {str(name): at for at, name in enumerate(frame.columns)}
        names = [
            n if n in positions else self._find_column(n, list(positions)) for n in self.features
        ]
        pairs = [(f, frame.iloc[:, positions[n]]) for f, n in zip(self.inputs, names, strict=True)]
        shown = (shown_decimal(spread(cells)) for f, cells in pairs if isinstance(f, Number))
        said = Spelling.of(frame)
        said = replace(
            said, na_values=said.na_values + self.na_values, seen_decimal=common_decimal(shown)
        )
        raws, oddities, tally = [], Counter[str](), unusable or Unusable()
        for feature, cells in pairs:
            raw, odd = feature.read(cells, said)
            raws.append(raw)
            oddities.update(odd)
            tally.count(feature, cells, raw, said)
        if unusable is None:
            tally.refuse()
        return Encoded(self.numbers(raws, scaling), self.categories(raws), oddities)

    def _find_column(self, name: str, columns: list[str]) -> str:
        """The column whose name differs from this feature's only in case or spacing."""
        features = set(self.features)
        try:
            return find_column(name, [c for c in columns if c not in features], "The data")
        except InputError as error:
            message = str(error).partition(" Choose from:")[0]
            raise InputError(f"{message} The model needs: {listed(self.features, 30)}.") from None

    def numbers(self, raws: Sequence[np.ndarray], scaling: str) -> np.ndarray:
        """`raws` holds each feature's raw values, as its `read` gives them."""
        pairs = list(zip(self.inputs, raws, strict=True))
        columns = [column for feature, raw in pairs for column in feature.continuous(raw, scaling)]
        columns += [column for feature, raw in pairs for column in feature.binary(raw)]
        return _side_by_side(columns, len(raws[0]), np.float32)

    def categories(self, raws: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self.inputs, raws, strict=True)
        codes = [raw for f, raw in pairs if isinstance(f, Category) and f.embedded]
        return _side_by_side(codes, len(raws[0]), np.int32)

    def scores(self, rows: "Rows", outputs: np.ndarray) -> Scores:
        """`loss` and the metrics in original units, from standardised values or from logits."""
        return self.target.scores(np.asarray(rows.targets), self._matrix(outputs))

    def decode(self, outputs: np.ndarray, index: pd.Index | None = None) -> pd.DataFrame:
        """The prediction columns, in original units and labels."""
        return self.target.decode(self._matrix(outputs), index)

    def _matrix(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs, dtype=np.float64).reshape(-1, self.n_outputs)


def _side_by_side(columns: list[np.ndarray], n_rows: int, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(np.array(columns, dtype=dtype).reshape(len(columns), n_rows).T)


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
    """The training rows, one validation set or the test rows, mapped from disk."""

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
        step = max(2000, _CHUNK_CELLS // (encoder.n_numbers + 1))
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
