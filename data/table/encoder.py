"""The encoder, which turns raw rows into a model's inputs."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from tuneyard.core.doubts import Doubts
from tuneyard.core.s3 import Place
from tuneyard.data.cells import Spelling, spread
from tuneyard.data.drift import Columns, of_texts
from tuneyard.data.names import distinct_names, find_column, is_filled, listed
from tuneyard.data.numbers import common_decimal, shown_decimal
from tuneyard.data.table.features import NATIVE, Array, Category, Date, Feature, Number, Text
from tuneyard.data.targets import TableTarget
from tuneyard.errors import InputError

FILE = "encoder.json"
VERSION = 2
_FEW_CELLS = 5
_EXACT_FIELDS: Any = {
    "inputs": {"__all__": {"name": True, "levels": True, "has_gaps": True, "scale": {"knots"}}},
    "target": {"names", "labels"},
}
"""What an encoder of any format takes from the cells as they were read, with no arithmetic."""


class Unusable:
    """Counts the cells that tell a model nothing: the unreadable and the unseen."""

    def __init__(self, counts_unseen: bool = True) -> None:
        self._counts_unseen = counts_unseen
        self._usable: Counter[str] = Counter()
        self._unusable: Counter[str] = Counter()
        self._examples: dict[str, tuple[Feature, object]] = {}

    def count(self, feature: Feature, cells: pd.Series, lost: np.ndarray, odd: np.ndarray) -> None:
        """`lost` marks the cells that gave no value, and `odd` those of them that are filled."""
        if isinstance(feature, Category) and not self._counts_unseen:
            return
        # A column with many rare levels has taught the model what to do with new ones.
        rare_share = feature.rare_share if isinstance(feature, Category) and feature.embedded else 0
        if rare_share is None or rare_share > 0.25:
            return
        self._usable[feature.name] += int((~lost).sum())
        if odd.any():
            self._unusable[feature.name] += int(odd.sum())
            self._examples.setdefault(feature.name, (feature, cells.iloc[odd.argmax()]))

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
    target: TableTarget
    na_values: tuple[str, ...] = ()

    @property
    def task(self) -> str:
        return self.target.task

    @property
    def features(self) -> list[str]:
        """The columns. One may be two inputs: a category, and the text of its names."""
        return list(dict.fromkeys(feature.name for feature in self.inputs))

    @property
    def array(self) -> Array | None:
        return self.inputs[0] if isinstance(self.inputs[0], Array) else None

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
        return [f.n_common + 1 for f in self.inputs if isinstance(f, Category) and f.embedded]

    @property
    def n_outputs(self) -> int:
        return self.target.n_outputs

    def owners(self, matrix: str) -> np.ndarray:
        """The position of the feature behind each column of "categories", "texts" or a scaling."""
        features = list(enumerate(self.inputs))
        if matrix == "texts":
            return np.array([at for at, f in features if isinstance(f, Text)])
        if matrix == "categories":
            return np.array([at for at, f in features if isinstance(f, Category) and f.embedded])
        if matrix == NATIVE:
            return np.array([at for at, f in features for _ in range(f.n_continuous // 2 + 1)])
        continuous = [at for at, f in features for _ in range(f.n_continuous)]
        return np.array(continuous + [at for at, f in features for _ in range(f.n_binary)])

    @property
    def native_features(self) -> list[Feature]:
        """The feature behind each column that trees take."""
        return [self.inputs[at] for at in self.owners(NATIVE)]

    def has_seen_the_same(self, other: Self) -> bool:
        """Whether both were fitted to the same columns, with the same values."""
        if self.model_dump(include=_EXACT_FIELDS) != other.model_dump(include=_EXACT_FIELDS):
            return False
        return np.allclose(self._deviations, other._deviations, rtol=1e-9, atol=0)

    @property
    def _deviations(self) -> list[float]:
        """Those of the numeric inputs and targets. Their last digits may depend on the machine."""
        of_inputs = [f.scale.deviation for f in self.inputs if isinstance(f, Number | Date)]
        return of_inputs + getattr(self.target, "deviations", [])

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

    def read(
        self, frame: pd.DataFrame, unusable: Unusable | None = None, doubts: Doubts | None = None
    ) -> tuple[list[np.ndarray], Counter[str]]:
        """Each feature's raw values, and counts of the odd rows: `unseen categories in "city"`.

        Cells may be typed, or strings as a file spells them. `doubts` learns which rows are odd.

        A column that is mostly unusable is refused. To judge a file and not each of its chunks,
        pass one `unusable` with them all, and call its `refuse` at the end.
        """
        positions = {str(name): at for at, name in enumerate(frame.columns)}
        columns = list(positions)
        wanted = (feature.name for feature in self.inputs)
        names = [n if n in positions else self._find_column(n, columns) for n in wanted]
        if twice := set(names).intersection(frame.columns[frame.columns.duplicated()]):
            raise InputError(f'The data has two columns named "{twice.pop()}". Leave one out.')
        pairs = [(f, frame.iloc[:, positions[n]]) for f, n in zip(self.inputs, names, strict=True)]
        shown = (shown_decimal(spread(cells)) for f, cells in pairs if isinstance(f, Number))
        said = Spelling.of(frame)
        na_values = said.na_values + self.na_values
        said = replace(said, na_values=na_values, seen_decimal=common_decimal(shown))
        raws, tally, doubts = [], unusable or Unusable(), doubts or Doubts()
        worded = {feature.name for feature in self.inputs if isinstance(feature, Text)}
        for feature, cells in pairs:
            raw, oddities = feature.read(cells, said)
            raws.append(raw)
            if isinstance(feature, Array | Text):
                continue
            lost = raw == 0 if isinstance(feature, Category) else np.isnan(raw)
            odd = _filled(cells, lost, said)
            if doubts.strict and odd.any() and not isinstance(feature, Category):
                raise InputError(
                    f'Row {cells.index[odd.argmax()] + 1}: "{cells.iloc[odd.argmax()]}" in '
                    f'"{feature.name}" cannot be read as a {feature.kind}. Write it as in training '
                    "or, to predict without it, leave the cell empty."
                )
            if feature.name not in worded:  # Or a new level is still read, by its words.
                tally.count(feature, cells, lost, odd)
            for what, rows in oddities.items():
                doubts.add(what, cells.index[rows])
        if unusable is None:
            tally.refuse()
        return raws, doubts.counts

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
        pairs = [(f, raw) for f, raw in zip(self.inputs, raws, strict=True) if f.kind != "array"]
        if not pairs:
            return raws[0]
        if scaling == NATIVE:
            columns = [column for feature, raw in pairs for column in feature.native(raw)]
        else:
            columns = [column for f, raw in pairs for column in f.continuous(raw, scaling)]
            columns += [column for feature, raw in pairs for column in feature.binary(raw)]
        return _side_by_side(columns, len(raws[0]), np.float32)

    def categories(self, raws: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self.inputs, raws, strict=True)
        embedded = ((f, raw) for f, raw in pairs if isinstance(f, Category) and f.embedded)
        codes = [raw * (raw <= f.n_common) for f, raw in embedded]
        return _side_by_side(codes, len(raws[0]), np.int32)

    def texts(self, raws: Sequence[np.ndarray]) -> np.ndarray:
        return _side_by_side([raws[at] for at in self.owners("texts")], len(raws[0]), object)

    def profiled(self, raws: Sequence[np.ndarray]) -> Columns:
        """The features' raw values, as profiles take them."""
        columns = Columns()
        for feature, raw in zip(self.inputs, raws, strict=True):
            if isinstance(feature, Category):
                columns[feature.name, "name"] = np.array([None, *feature.levels], object)[raw]
            elif isinstance(feature, Text):
                columns |= of_texts(feature.name, raw.tolist())
            elif isinstance(feature, Array):
                columns[feature.name, "mean"] = raw.mean(axis=1, dtype=float)
            else:
                columns[feature.name, feature.kind] = raw
        return columns

    def matrix(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs, dtype=np.float64).reshape(-1, self.n_outputs)


def is_read_as_before(prepared: Path, models: Iterable[Iterable[Place]]) -> bool:
    """Whether a search's saved models were trained on the values that are now in `prepared`.

    Another release may read the same file otherwise, and its encoders show that. Each of `models`
    is a list of files. The first that has encoders decides, and with none there is no objection.
    """
    for files in models:
        with suppress(ValueError):  # A damaged checkpoint is trained again, and proves nothing.
            stored = (file.read_bytes() for file in files if file.name == FILE)
            saved = list(map(TableEncoder.model_validate_json, stored))
            if saved:
                # Each fold has an encoder of its own, and so has a refit on all the rows.
                fitted = [TableEncoder.load(file.parent) for file in prepared.rglob(FILE)]
                return all(any(map(encoder.has_seen_the_same, fitted)) for encoder in saved)
    return True


def _filled(cells: pd.Series, among: np.ndarray, said: Spelling) -> np.ndarray:
    """A mask of the cells in the mask `among` that are not gaps."""
    filled = among.copy()
    if among.any():
        codes, texts = distinct_names(cells[among])
        filled[among] = np.array([is_filled(text, said.na_values) for text in texts])[codes]
    return filled


def _side_by_side(columns: list[np.ndarray], n_rows: int, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(np.array(columns, dtype=dtype).reshape(len(columns), n_rows).T)
