"""DataFrames from Python, as the tables that files hold.

In a spec, a name such as "the DataFrame" stands where a path would. The rows are in a Parquet
file of that name, in the search's `frames/`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuneyard.core.flags import FILE_FLAGS
from tuneyard.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

FRAMES = "frames"
_NAMES = {"data": "the DataFrame", "val": "the validation DataFrame", "test": "the test DataFrame"}
_NAME = re.compile(rf"({'|'.join(_NAMES.values())})( \w+)?")


def is_frame_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def set_aside(flag: str, value: Any, frames: dict[str, pd.DataFrame]) -> Any:
    """A file flag's value with a name in the place of each DataFrame, which goes into `frames`."""
    import pandas as pd

    def named(one: Any, name: str) -> Any:
        if not isinstance(one, pd.DataFrame):
            return one
        frames[name] = one
        return name

    if flag != "val" or not isinstance(value, Mapping):
        return named(value, _NAMES[flag])
    return {
        key: named(one, f"{_NAMES[flag]} {key if str(key).isidentifier() else number}")
        for number, (key, one) in enumerate(value.items(), 1)
    }


def with_paths(flags: Mapping[str, Any], path_of: Callable[[str], object]) -> dict[str, Any]:
    """The flags with a path in the place of each DataFrame's name. `path_of` takes a file name."""

    def located(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: located(one) for key, one in value.items()}
        return str(path_of(f"{value}.parquet")) if is_frame_name(value) else value

    return {name: located(one) if name in FILE_FLAGS else one for name, one in flags.items()}


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index with a name is a column. One without is only a row count."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def as_table(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame as Parquet would give it back: its names as texts, and its lists as arrays."""
    import pyarrow as pa

    names = [str(name) or f"unnamed_{number}" for number, name in enumerate(frame.columns, 1)]
    table = with_named_index(frame.set_axis(names, axis=1)).rename(columns=str)
    for at in (table.dtypes == "object").to_numpy().nonzero()[0]:
        if _is_nested(cells := table.iloc[:, at]):
            with suppress(pa.ArrowException):  # Arrow holds no images.
                table.isetitem(at, pa.array(cells, from_pandas=True).to_pandas())
    return table


def write_frame(frame: pd.DataFrame, file: Path) -> None:
    """Writes the rows as Parquet. Its bytes depend on no unnamed index and no `attrs`."""
    import pyarrow as pa
    from pyarrow.parquet import write_table

    table = as_table(frame)
    for name in table.columns[table.columns.duplicated()]:
        raise InputError(f'{file.stem} has two columns named "{name}". Rename or drop one.')
    try:
        columns = {name: _column(cells) for name, cells in table.items()}
        write_table(pa.table(columns).combine_chunks(), file)
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{file.stem} cannot be saved as Parquet: {error}") from None


def _column(cells: pd.Series) -> pa.Array:
    """The cells in Arrow's form. If they are of several types, or of one it lacks, as texts."""
    import pandas as pd
    import pyarrow as pa

    if isinstance(cells.dtype, pd.CategoricalDtype):  # Or numbered categories would be amounts.
        return pa.array(cells.astype("string"), pa.string()).dictionary_encode()
    if pd.api.types.infer_dtype(cells) not in ("mixed", "mixed-integer") or _is_nested(cells):
        with suppress(pa.ArrowException, TypeError, OverflowError):
            return pa.array(cells, from_pandas=True)
    return pa.array(cells.astype(object).astype("string"))


def _is_nested(cells: pd.Series) -> bool:
    import pandas as pd

    return any(map(pd.api.types.is_list_like, cells.dropna()[:1]))
