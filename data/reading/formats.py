"""Picks a file's reader and applies the limits. Parquet, Feather, npz and pickles are here."""

import lzma
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.lib.npyio import NpzFile
from pandas.api.types import is_string_dtype

from tuneyard.core.flags import ReadFlags
from tuneyard.core.frames import with_named_index
from tuneyard.data.cells import TEXT_TYPES, Spelling
from tuneyard.data.reading.json_rows import read_json
from tuneyard.data.reading.layout import unique_names
from tuneyard.data.reading.limits import CELL_CHARACTERS, check_limits, check_rows, too_long
from tuneyard.data.reading.lines import not_text, read_delimited
from tuneyard.data.reading.sheets import read_excel
from tuneyard.data.reading.source import CHUNK_ROWS, LINE_ENDINGS, Source, Table, locate
from tuneyard.data.reading.summaries import without_summaries
from tuneyard.errors import InputError

_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()} | TEXT_TYPES
"""Without these, a missing value would turn a chunk's integers into floats and round them."""

_DAMAGE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException),
    *(KeyError, ValueError, SyntaxError, RecursionError),  # From openpyxl, XML and JSON.
)


def read_table(path: str | Path, flags: ReadFlags, wanted: Sequence[str] = ()) -> Table:
    """The rows to learn from in a file or the embedded `sample:NAME`: no totals, no empty rows.

    The `wanted` columns settle which sheet and which header row to read.
    """
    whole = read_whole(replace(locate(path), wanted=tuple(wanted)), flags)
    return whole if whole.arrays else without_summaries(whole)


def read_whole(source: Source, flags: ReadFlags) -> Table:
    chunks, rows = [], 0
    for chunk in _chunks(source, flags):
        chunks.append(chunk)
        check_rows(source, rows := rows + len(chunk.frame))
    return replace(
        chunks[0],
        frame=pd.concat([chunk.frame for chunk in chunks]),
        notes=[note for chunk in chunks for note in chunk.notes],
        lines=np.concatenate([chunk.lines for chunk in chunks if chunk.lines is not None]),
    )


def read_chunks(path: str | Path, flags: ReadFlags, wanted: Sequence[str] = ()) -> Iterator[Table]:
    """The rows to predict, a part at a time: totals and empty rows too, each in its place.

    Each note comes with one of the parts.
    """
    return _chunks(replace(locate(path), wanted=tuple(wanted), predicting=True), flags)


def _chunks(source: Source, flags: ReadFlags) -> Iterator[Table]:
    rows = 0
    held: Table | None = None
    with refusing_damage(source):
        read = _reader(source)
        has_lines = read is read_delimited or source.ending in LINE_ENDINGS
        if has_lines or read is read_json or source.is_packed:
            check_limits(source, has_lines)
        for table in read(source, flags):
            if held is not None and table.frame.empty:
                held.notes.extend(table.notes)
                continue
            for chunk in _slices(_checked(table, source)):
                chunk.frame.index = pd.RangeIndex(rows, rows := rows + len(chunk.frame))
                Spelling.mark(chunk.frame, flags)
                if held is not None and held.frame.empty:
                    chunk.notes[:0] = held.notes
                elif held is not None:
                    yield held
                held = chunk
    if held is None or held.frame.empty:
        fix = " If its one line is a row, add --columns." if held and held.separator else ""
        raise InputError(f"{source.name} has no rows.{fix}")
    yield held


@contextmanager
def refusing_damage(source: Source) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(
            f"{source.name} cannot be read: {reason}. Check that the file is whole, and save it "
            "again if not."
        ) from error


def _reader(source: Source) -> Callable[[Source, ReadFlags], Iterator[Table]]:
    """By content, as endings are often wrong. A pickle runs code, so it needs its ending."""
    ending = source.ending
    if ending in (".p", ".pkl", ".pickle"):
        return read_pickle
    if ending == ".npz":
        return read_npz
    with source.open() as stream:
        head = stream.read(64)
    if head.startswith(b"\xd0\xcf\x11\xe0") or ending in (".ods", ".xlsb", ".numbers"):
        raise InputError(
            f"{source.name} is a workbook that has a password or is not xlsx. "
            "Save it as plain xlsx or as CSV."
        )
    if re.match(rb"\x80[\x02-\x05]", head):  # A pickle.
        raise not_text(source)
    if head.startswith(b"PK\x03\x04"):
        return read_excel
    if head.startswith(b"PAR1\x15") or ending in (".parquet", ".pq"):
        return read_parquet
    if head.startswith(b"ARROW1") or ending in (".feather", ".arrow"):
        return read_feather
    if ending in (".json", *LINE_ENDINGS) or head.startswith((b'{"', b'[{"')):
        return read_json
    return read_delimited


def _checked(table: Table, source: Source) -> Table:
    frame = table.frame
    frame.columns = unique_names(list(frame.columns), table.name, table.notes)
    if table.separator is None:
        for name in (name for name, cells in frame.items() if is_string_dtype(cells)):
            if (long := frame[name].str.len() > CELL_CHARACTERS).any():
                raise too_long(table.where(int(long.argmax())))
    if source.sample == "weather":
        month, day = frame["month"].str.zfill(2), frame["day"].str.zfill(2)
        frame["date"] = frame["year"] + "-" + month + "-" + day
        frame["raining"] = np.where(frame["precip"].astype(float) > 0, "yes", "no")
        return replace(table, derived=("date", "raining"))
    return table


def _slices(table: Table) -> Iterator[Table]:
    lines = np.arange(len(table.frame)) + 1 if table.lines is None else table.lines
    for start in range(0, max(len(lines), 1), CHUNK_ROWS):
        part = slice(start, start + CHUNK_ROWS)
        notes = [] if start else list(table.notes)
        yield replace(table, frame=table.frame.iloc[part], lines=lines[part], notes=notes)


def read_parquet(source: Source, flags: ReadFlags) -> Iterator[Table]:
    import pyarrow.parquet

    with source.seekable() as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        source.check_size(sum(group.total_byte_size for group in groups))
        # That size leaves out repeated values. A cell takes at least its width, or a byte.
        kinds = file.schema_arrow.types
        bits = sum(kind.bit_width if pa.types.is_primitive(kind) else 8 for kind in kinds)
        source.check_size(file.metadata.num_rows * bits // 8)
        check_rows(source, file.metadata.num_rows)
        yield from _tables(source, file.iter_batches(CHUNK_ROWS))


def read_feather(source: Source, flags: ReadFlags) -> Iterator[Table]:
    with source.seekable() as stream:
        is_file = stream.read(6) == b"ARROW1"

        def batches() -> Iterable[pa.RecordBatch]:
            stream.seek(0)
            file = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
            return map(file.get_batch, range(file.num_record_batches)) if is_file else file

        rows, size = 0, 0
        for batch in batches():
            source.check_size(size := size + batch.nbytes)
            check_rows(source, rows := rows + batch.num_rows)
        yield from _tables(source, batches())


def _tables(source: Source, batches: Iterable[pa.RecordBatch]) -> Iterator[Table]:
    rows, size = 0, 0
    for batch in batches:
        source.check_size(size := size + batch.nbytes)
        frame = with_named_index(batch.to_pandas(date_as_object=False, types_mapper=_NULLABLE.get))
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
    yield Table(with_named_index(frame), source.name)


def read_npz(source: Source, flags: ReadFlags) -> Iterator[Table]:
    """Each array is a column, with a row for each step along its first axis."""
    with source.seekable() as stream, NpzFile(stream) as file:
        source.check_size(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
        arrays = {name: np.atleast_1d(file[name]) for name in file}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array):,}" for name, array in arrays.items())
        raise InputError(
            f"The arrays of {source.name} differ in length: {lengths}. Save each of --data, --val "
            "and --test as np.savez(file, x=..., y=...)."
        )
    wide = tuple(name for name, array in arrays.items() if array.size > len(array))
    for name in wide:
        if arrays[name].dtype.kind not in "biuf":
            raise InputError(f'"{name}" in {source.name} must hold numbers. Encode it first.')
    columns = {name: list(x) if name in wide else x.ravel() for name, x in arrays.items()}
    yield Table(pd.DataFrame(columns), source.name, arrays=wide)
