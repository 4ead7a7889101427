"""Writes a table in the format of its ending: streamed, atomically, with formulas escaped."""

import bz2
import gzip
import io
import json
import lzma
import math
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_string_dtype

from tuneyard.data.cells import TEXT, bytes_as_text, full_match
from tuneyard.data.reading.source import SHEET_ROWS
from tuneyard.errors import InputError

Frames = Iterator[pd.DataFrame]

_FORMULA = r"^(?:\s*[=+\-@]|[\t\r])"
_HARMLESS = r"\s*(?:[-+][$€£]?[0-9.,' ]*[0-9](?:[eE][-+]?[0-9]+)? ?[%$€£]?|-+|\+|-inf)\s*"
_SHEET_CELL = 32_767


def write_table(chunks: Iterable[pd.DataFrame], path: Path) -> int:
    """Returns the number of rows written. If anything fails, `path` stays as it was."""
    path = Path(path).expanduser()
    write = _writer(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'predictions.csv'}.")
    lengths = []

    def counted() -> Frames:
        for chunk in chunks:
            lengths.append(len(chunk))
            yield chunk
        if not lengths:
            yield pd.DataFrame()

    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Name a file in a folder that exists "
            "and that you may write to."
        ) from error
    try:
        with file:
            write(counted(), file)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return sum(lengths)


def _writer(path: Path) -> Callable[[Frames, IO[bytes]], None]:
    if text := re.search(r"\.(csv|tsv)(\.(?:gz|bz2|xz|zst|zip))?$", path.name.lower()):
        separator = "," if text[1] == "csv" else "\t"
        return partial(_delimited, separator=separator, packing=text[2], name=path.stem)
    writers: dict[str, Callable[[Frames, IO[bytes]], None]] = {
        ".parquet": partial(_arrow, parquet=True),
        ".feather": partial(_arrow, parquet=False),
        ".json": partial(_json, lines=False),
        ".jsonl": partial(_json, lines=True),
        ".xlsx": _sheet,
    }
    if path.suffix.lower() not in writers:
        raise InputError(
            f"{path.name} has no ending that tells its format. Use .csv or .tsv (also with .gz, "
            f".bz2, .xz, .zst or .zip), {', '.join(writers)}."
        )
    return writers[path.suffix.lower()]


def _plain(value: Any) -> Any:
    """As Python's own types. An array's text is rounded, and leaves out its middle if long."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return None if pd.isna(value) is True else bytes_as_text(value)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if not (is_string_dtype(cells.dtype) or isinstance(cells.dtype, pd.CategoricalDtype)):
        return cells
    if cells.dtype == object:
        cells = pd.Series([_plain(cell) for cell in cells], cells.index, dtype=object)
    texts = cells.astype(TEXT)
    # The csv module leaves a lone carriage return unquoted, and it would start a new row.
    if (returns := texts.str.contains("\r", regex=False, na=False)).any():
        cells = texts = texts.mask(returns, texts.str.replace("\r\n?", "\n", regex=True))
    active = texts.str.contains(_FORMULA, na=False) & ~full_match(texts, _HARMLESS)
    return texts.mask(active, "'" + texts) if active.any() else cells


def _delimited(
    frames: Frames, file: IO[bytes], separator: str, packing: str | None, name: str
) -> None:
    with ExitStack() as stack:
        stream: Any = file
        if packing == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            stream = archive.open(name, "w", force_zip64=True)
        elif packing == ".zst":
            stream = pa.CompressedOutputStream(file, "zstd")
        elif packing == ".gz":
            stream = gzip.GzipFile(name, "wb", compresslevel=6, fileobj=file)
        elif packing:
            stream = stack.enter_context((bz2 if packing == ".bz2" else lzma).open(file, "wb"))
        text = stack.enter_context(io.TextIOWrapper(stream, encoding="utf-8", newline=""))
        for number, frame in enumerate(frames):
            names = _escape_formulas(pd.Series(frame.columns, dtype=TEXT)).tolist()
            header = names if number == 0 else False
            cells = {at: _escape_formulas(column) for at, (_, column) in enumerate(frame.items())}
            pd.DataFrame(cells).to_csv(text, sep=separator, index=False, header=header)


def _arrow(frames: Frames, file: IO[bytes], parquet: bool) -> None:
    import pyarrow.parquet

    first = _arrow_table(next(frames))
    open_writer = pyarrow.parquet.ParquetWriter if parquet else pa.ipc.new_file
    with open_writer(file, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(_arrow_table(frame).cast(first.schema))


def _arrow_table(frame: pd.DataFrame) -> pa.Table:
    columns = []
    for _, cells in frame.items():
        try:
            column = pa.array(cells, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # Objects of several types.
            column = pa.array(cells.astype(TEXT))
        # Later chunks may have other categories, or values where this one has none.
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        columns.append(column.cast(pa.string()) if pa.types.is_null(column.type) else column)
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _json(frames: Frames, file: IO[bytes], lines: bool) -> None:
    """Not by `DataFrame.to_json`, which keeps only 15 decimal places: 1e-15 has one digit left."""

    def text(value: Any) -> str:
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    def cell(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else _plain(value)

    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=text).encode
    file.write(b"" if lines else b"[")
    before = ""
    for frame in frames:
        names = [str(name) for name in frame.columns]
        for row in _rows(frame):
            record = encode(dict(zip(names, map(cell, row), strict=True)))
            file.write((f"{record}\n" if lines else before + record).encode())
            before = ","
    file.write(b"" if lines else b"]\n")


def _rows(frame: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*(cells.tolist() for _, cells in frame.items()), strict=True)


def _sheet(frames: Frames, file: IO[bytes]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if value is None or (isinstance(value, pd.Timestamp) and value.tzinfo is None):
            return value
        if isinstance(value, int | float) and abs(value) < 1e15:
            return value
        if len(str(value)) > _SHEET_CELL:
            raise InputError(f"An xlsx cell holds {_SHEET_CELL:,} characters. Write .csv instead.")
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value)))
        text.data_type = "s"  # Not a formula, whatever it starts with.
        return text

    rows = 0
    try:
        for number, frame in enumerate(frames):
            if (rows := rows + len(frame)) > SHEET_ROWS:
                raise InputError(f"An xlsx sheet holds {SHEET_ROWS:,} rows. Write .csv instead.")
            if number == 0:
                sheet.append([cell(str(name)) for name in frame.columns])
            for row in _rows(frame):
                sheet.append([cell(_plain(value)) for value in row])
    except BaseException:
        sheet.close()
        raise
    book.save(file)
