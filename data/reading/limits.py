"""Refuses a file that is past a limit before it is parsed, which takes far longer than a look."""

import io
import zipfile
from collections.abc import Iterator
from functools import partial

from tuneyard.data.reading.source import SHEET_ROWS, Source
from tuneyard.errors import InputError

ROWS = 50_000_000
"""For a table that is held whole. A file that is streamed may have any number."""
COLUMNS = 20_000
CELL_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000

_BLOCK = 2**26
"""More bytes than the longest line takes in any encoding."""
_STRETCH = 4
"""So many blocks show the rate at which a file unpacks."""
_SLACK = 1000
"""Lines that may be titles, headers and notes."""


def check_rows(source: Source, count: int, unit: str = "rows") -> None:
    if count > ROWS and not source.predicting:
        raise InputError(
            f"{source.name} has more than the limit of {ROWS:,} {unit}. Use a part of it."
        )


def check_width(where: str, count: int) -> None:
    if count > COLUMNS:
        raise InputError(
            f"{where} has {count:,} columns; the limit is {COLUMNS:,}. Keep fewer of them."
        )


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} has a cell longer than the limit of {CELL_CHARACTERS:,} characters. "
        "Shorten it, or look for a quote that is never closed."
    )


def too_many_sheet_rows(source: Source) -> InputError:
    return InputError(
        f"{source.name} has more than the {SHEET_ROWS + 1:,} rows that a sheet holds. "
        "Save it as CSV or Parquet."
    )


def line_too_long(source: Source, line: int) -> InputError:
    return InputError(
        f"{source.name} line {line} is longer than the limit of "
        f"{LINE_CHARACTERS:,} characters. Check that the file is a table."
    )


def check_limits(source: Source, has_lines: bool) -> None:
    """Checks a file's unpacked size and, if it `has_lines`, their number and length."""
    lines = 0
    for block in _blocks(source):
        if not has_lines:
            continue
        if len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
            raise line_too_long(source, lines + 1)
        lines += block.count(b"\n") or block.count(b"\r")
        check_rows(source, lines - _SLACK, "lines")


def check_workbook(source: Source, archive: zipfile.ZipFile) -> None:
    """Checks an xlsx file's unpacked size, and the number and length of its rows."""
    source.check_size(sum(part.file_size for part in archive.infolist()))
    for name in archive.namelist():
        if "worksheets/" not in name and "sharedStrings" not in name:
            continue
        rows = 0
        with archive.open(name) as part:
            while block := part.read(_BLOCK):
                if (rows := rows + block.count(b"<row")) > SHEET_ROWS + _SLACK:
                    raise too_many_sheet_rows(source)
                marks = (b"<row", b":row", b"si>", b"<hyperlink", b"<mergeCell", b"<Rel")
                if len(block) == _BLOCK and not any(mark in block for mark in marks):
                    raise InputError(
                        f"{source.name} has a row longer than the limit of {LINE_CHARACTERS:,} "
                        "characters. Check that the file is a table."
                    )


class _Sips(io.FileIO):
    """A file that gives little at a time, so that its position shows how much was unpacked."""

    most = -1

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, self.most) if size and size > 0 else size)


def _blocks(source: Source) -> Iterator[bytes]:
    """A file's unpacked bytes.

    Unpacking up to the limit would take minutes, and few formats state their size. So the rest of
    a packed file is taken to unpack at the rate of the last stretch.
    """
    size, unpacked, before = source.path.stat().st_size, 0, 0
    with _Sips(source.path) as packed:
        packed.most = max(size // 4000, 16)
        with source.open(packed) as stream:
            for number, block in enumerate(iter(partial(stream.read, _BLOCK), b""), 1):
                source.check_size(unpacked := unpacked + len(block))
                if number % _STRETCH == 0 and (now := packed.tell()):
                    rate = _STRETCH * _BLOCK / max(now - before, 1)
                    source.check_size(unpacked + rate * (size - now))
                    before = now
                yield block
