"""Collects what is wrong with a table's rows, so that one attempt shows it all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tuneyard.data.reading import Table
from tuneyard.errors import InputError

_MOST_SHOWN = 10
# The checks are a search's, and name its flags.
_AS_COLUMNS = {
    r"--model_name_or_path: ": "",
    r"--model_name_or_path": "automodel_name",
    r"--(dataset_size|num_nodes)": r"\1",
}


class Faults:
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
            rest = (
                f"{', '.join(map(str, others[:_MOST_SHOWN]))}{' …' * (len(others) > _MOST_SHOWN)}"
            )
            also = f" The same in row{'s' * (len(others) > 1)} {rest}." if others else ""
            where = self._table.where(row - 1)
            lines.append(f'Row {row} ({where}), column "{column}": {message}{also}')
        if more := len(lines[_MOST_SHOWN:]):
            lines[_MOST_SHOWN:] = [f"And {more:,} more."]
        if lines:
            raise InputError("\n".join(lines))
