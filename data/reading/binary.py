"""Formats that keep their own column names and types: Parquet, Feather and pickles."""

import pickle
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from tuneyard.data import limits
from tuneyard.data.reading.source import Source
from tuneyard.data.reading.table import Table
from tuneyard.errors import InputError
from tuneyard.flags import ReadFlags

_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
"""Else a gap would turn one chunk's integers into floats, which round the long ones."""


def read_parquet(source: Source, flags: ReadFlags) -> Iterator[Table]:
    import pyarrow.parquet

    with source.seekable() as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        source.check_size(sum(group.total_byte_size for group in groups))
        yield from _tables(source, file.iter_batches(limits.CHUNK_ROWS))


def read_feather(source: Source, flags: ReadFlags) -> Iterator[Table]:
    with source.seekable() as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_file:
            file = pa.ipc.open_file(stream)
            yield from _tables(source, map(file.get_batch, range(file.num_record_batches)))
        else:
            yield from _tables(source, pa.ipc.open_stream(stream))


def _tables(source: Source, batches: Iterable[pa.RecordBatch]) -> Iterator[Table]:
    rows, size = 0, 0
    for batch in batches:
        source.check_size(size := size + batch.nbytes)
        frame = _with_named_index(batch.to_pandas(date_as_object=False, types_mapper=_NULLABLE.get))
        yield Table(frame, source.name, lines=np.arange(rows, rows + len(frame)) + 1)
        rows += len(frame)


def read_pickle(source: Source, flags: ReadFlags) -> Iterator[Table]:
    with source.seekable() as stream:
        try:
            frame = pd.read_pickle(stream)
        except (pickle.UnpicklingError, ImportError, AttributeError, TypeError) as error:
            raise InputError(
                f"{source.name} cannot be unpickled here ({error}). Save it as Parquet."
            ) from error
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{source.name} holds a {type(frame).__name__}, not a pandas DataFrame.")
    yield Table(_with_named_index(frame), source.name)


def _with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index with a name is a column. One without is only a row count."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)
