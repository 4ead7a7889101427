"""Reads a design table, and checks each cell by itself."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.core.s3 import S3Path, is_s3
from tuneyard.data.cells import Decimal, as_text, is_missing
from tuneyard.data.names import fold, name_key
from tuneyard.data.numbers import common_decimal, parse_numbers, shown_decimal
from tuneyard.data.reading import Table, read_table
from tuneyard.errors import InputError
from tuneyard.launch.design.options import FLAG_NAMES, HYPERPARAMETERS
from tuneyard.launch.sagemaker.settings import s3_address
from tuneyard.models.transformer.family import SETTINGS

COUNTS = ("dataset_size", "num_nodes", "epochs", "per_device_train_batch_size")
REQUIRED = ("dataset_name", "automodel_name", *COUNTS)
_OPTIONAL = ("s3_bucket", "learning_rate", *HYPERPARAMETERS)
# The reader's errors suggest flags such as --sep. In a design, those apply to the data files only.
_FLAG_ADVICE = re.compile(r"(?:^| )(?:(?!\. ).)*--(?:columns|sep|encoding|sheet|ragged)\b.*")
_LARGEST_COUNT = 10**9
_MOST_SHOWN = 10
# The errors come from a search's checks and name its flags. Here they must name columns.
_AS_COLUMNS = {
    r"--model_name_or_path: ": "",
    r"--model_name_or_path": "automodel_name",
    r"--(dataset_size|num_nodes)": r"\1",
}


class NumberCells:
    """Reads numbers that are spelled with a decimal point or a decimal comma."""

    def __init__(self, table: Table, columns: Iterable[str]) -> None:
        self._separator = table.separator
        self._shown = common_decimal(shown_decimal(table.frame[column]) for column in columns)

    def number(self, cell: pd.Series) -> float | None:
        """None for an empty cell."""
        text, readings = self._readings(cell)
        if not text:
            return None
        if not readings:
            raise InputError(
                f'"{text}" is not one number. Correct it; a row takes no list or range.'
            )
        return self._choose(text, readings)

    def count(self, cell: pd.Series) -> int:
        text, readings = self._readings(cell)
        whole = {mark: n for mark, n in readings.items() if n % 1 == 0 and 1 <= n <= _LARGEST_COUNT}
        if not whole:
            found = f'It is "{text}".' if text else "It is empty."
            raise InputError(f"It must be a whole number from 1 to {_LARGEST_COUNT:,}. {found}")
        return int(self._choose(text, whole))

    def _readings(self, cell: pd.Series) -> tuple[str, dict[Decimal, float]]:
        """The cell's text, and its value under each decimal mark that gives one."""
        if is_missing(texts := as_text(cell), ()).iloc[0]:
            return "", {}
        # A cell that a workbook stores as a number is never ambiguous, even beside text cells.
        marks = get_args(Decimal) if isinstance(cell.iloc[0], str) else ("point",)
        values = {mark: float(parse_numbers(texts, mark)[0][0]) for mark in marks}
        return texts.iloc[0], {mark: n for mark, n in values.items() if math.isfinite(n)}

    def _choose(self, text: str, readings: dict[Decimal, float]) -> float:
        values = sorted(set(readings.values()))
        if len(values) == 1:
            return values[0]
        # Between commas, a quoted "10,000" comes from a spreadsheet that groups with commas.
        usual: Decimal | None = "point" if "," in text and self._separator == "," else None
        if mark := self._shown or usual:
            return readings[mark]
        low, high = values
        raise InputError(f'"{text}" may be {low:g} or {high:g}. Write it with no separator.')


class Faults:
    """Collects the errors of many cells, so that the user sees them all at once."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._found: dict[tuple[str, str], list[int]] = {}

    @contextmanager
    def blaming(self, row: int, column: str) -> Iterator[None]:
        """Notes an `InputError` against that cell, and goes on. Rows count from 1."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for flag, spelled in _AS_COLUMNS.items():
                message = re.sub(flag, spelled, message)
            self._found.setdefault((column, message), []).append(row)

    def refuse(self) -> None:
        """Raises if anything was noted."""
        lines = []
        for (column, message), (row, *others) in sorted(self._found.items(), key=lambda f: f[1]):
            rest = ", ".join(map(str, others[:_MOST_SHOWN]))
            if len(others) > _MOST_SHOWN:
                rest += " …"
            also = f" The same in row{'s' * (len(others) > 1)} {rest}." if others else ""
            where = self._table.where(row - 1)
            lines.append(f'Row {row} ({where}), column "{column}": {message}{also}')
        if more := len(lines[_MOST_SHOWN:]):
            lines[_MOST_SHOWN:] = [f"And {more:,} more."]
        if lines:
            raise InputError("\n".join(lines))


@dataclass(frozen=True)
class Row:
    number: int
    """From 1."""
    dataset_name: str
    automodel_name: str
    dataset_size: int
    num_nodes: int
    epochs: int
    per_device_train_batch_size: int
    hyperparameters: dict[str, float]
    bucket: S3Path | None


@dataclass(frozen=True)
class Design:
    table: Table
    folder: Path
    """Where paths in the table are looked for first."""
    headings: dict[str, str]
    """How the table spells each column that has a meaning."""
    rows: list[Row]

    def locate(self, name: str) -> str:
        """The path that a cell names, beside the table or here. Else the name as it is."""
        for folder in (self.folder, Path.cwd()):
            with suppress(OSError, ValueError, RuntimeError):  # It may be no path at all.
                if (path := folder / Path(name).expanduser()).exists():
                    return str(path.absolute())
        return name

    def warnings(self) -> list[str]:
        """What the reader assumed, and the other columns that look as if they set something."""
        warnings = [_FLAG_ADVICE.sub("", note) for note in self.table.notes]
        for column in self.table.frame.columns.drop([*self.headings.values()]):
            name = re.sub("[- ]", "_", fold(column))
            close = difflib.get_close_matches(name, _OPTIONAL, 1, 0.65)
            if name in FLAG_NAMES or close:
                is_flag = name in FLAG_NAMES
                hint = f"--{name} is a flag." if is_flag else f'Did you mean "{close[0]}"?'
                said = f'The column "{column}" sets nothing, and is only carried into the results.'
                warnings.append(f"{said} {hint}")
        return warnings


def read_design(file: str) -> Design:
    try:
        table = read_table(file, ReadFlags())
    except InputError as error:
        plainly = " Save the table with one header, and a cell under each name in every row."
        raise InputError(_FLAG_ADVICE.sub(plainly, str(error)).strip()) from None
    headings = _headings(table)
    numeric = [headings[name] for name in (*COUNTS, *HYPERPARAMETERS) if name in headings]
    numbers, faults = NumberCells(table, numeric), Faults(table)
    found: list[dict] = [{} for _ in table.frame.index]
    for at, cells in enumerate(found):
        for name, heading in headings.items():
            with faults.blaming(at + 1, heading):
                cells[name] = _read_cell(name, table.frame[heading].iloc[[at]], numbers)
    faults.refuse()
    rows = [
        Row(
            number,
            **{name: cells[name] for name in REQUIRED},
            hyperparameters={n: cells[n] for n in HYPERPARAMETERS if cells.get(n) is not None},
            bucket=cells.get("s3_bucket"),
        )
        for number, cells in enumerate(found, 1)
    ]
    folder = Path.cwd() if is_s3(file) else Path(file).expanduser().absolute().parent
    return Design(table, folder, headings, rows)


def _headings(table: Table) -> dict[str, str]:
    headings = {}
    for name in (*REQUIRED, *_OPTIONAL):
        with suppress(InputError):
            headings[name] = table.column(name)
    if missing := [name for name in REQUIRED if name not in headings]:
        spare = [name for name in table.frame.columns if name not in headings.values()]
        close = difflib.get_close_matches(missing[0], spare, 1)
        hint = f' Is "{close[0]}" meant to be "{missing[0]}"?' if close else ""
        raise InputError(
            f"{table.name} lacks {', '.join(missing)}.{hint} "
            f"A design table has the columns {', '.join(REQUIRED)}."
        )
    if "learning_rate" in headings:
        if "lr" in headings:
            raise InputError(f'{table.name} has both "lr" and "learning_rate". Keep one.')
        headings["lr"] = headings.pop("learning_rate")
    return headings


def _read_cell(name: str, cell: pd.Series, numbers: NumberCells) -> object:
    text = as_text(cell).iloc[0]
    # The reader takes #REF! for a gap, which here would quietly mean the default.
    if text.startswith("#") and not name_key(text):
        raise InputError(f"{text} is a formula's error. Mend the formula, or empty the cell.")
    if control := re.search(r"[\x00-\x1f]", text):
        raise InputError(f"It holds the control character {control[0]!r}. Type it again.")
    if name in COUNTS:
        return numbers.count(cell)
    if name in HYPERPARAMETERS:
        value = numbers.number(cell)
        return None if value is None else SETTINGS.check(name, value)
    if name == "s3_bucket":
        return s3_address(text) if name_key(text) else None
    if not name_key(text):
        raise InputError("It is empty. Give a name on the hub, or a path.")
    return text
