"""The journal: numbered segments of JSON lines. On a disk each run has one, on S3 each record."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuneyard.core.s3 import S3Path, side_by_side
from tuneyard.errors import InputError
from tuneyard.search.records import Record
from tuneyard.store.storage import flush

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


def _segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6 + ".jsonl"))


def as_line(record: Record) -> bytes:
    return record.model_dump_json(exclude_none=True).encode() + b"\n"


def parse(content: bytes, segment: object, offset: int = 0) -> tuple[list[Record], int]:
    """The whole lines of what a segment holds from `offset` on, and the offset after them."""
    *lines, _torn = content.split(b"\n")
    records = []
    for line in lines:
        try:
            records.append(_RECORD.validate_json(line))
        except ValidationError:
            raise InputError(
                f"{segment} is damaged at byte {offset}. Restore it from a copy, or cut it "
                "there and delete any later segments to go back to that point."
            ) from None
        offset += len(line) + 1
    return records, offset


class JournalWriter:
    """Appends to a new segment, so that a line torn by a kill stays the last of its own."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        number = max((int(segment.stem) for segment in _segments(folder)), default=0) + 1
        self._file = (folder / f"{number:06d}.jsonl").open("xb", buffering=0)
        self._size = 0
        flush(folder)

    def append(self, record: Record) -> None:
        """Returns once the record is on disk. After an error, it counts as never written."""
        line = unwritten = as_line(record)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(self._size)
            self._file.seek(self._size)
            raise
        self._size += len(line)

    def close(self) -> None:
        self._file.close()


class JournalReader:
    """Reads whole lines only, so it can follow a journal that is being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> list[Record]:
        """The records that are new since the last call."""
        records = []
        for segment in _segments(self._folder):
            offset = self._offsets.get(segment.name, 0)
            with segment.open("rb") as file:
                file.seek(offset)
                new, self._offsets[segment.name] = parse(file.read(), segment, offset)
            records += new
        return records


# The journal on S3, which cannot append: one numbered segment for each record.
#
# The segments are named and filled as on a disk, so a folder can be copied either way.


def _numbers(folder: S3Path) -> list[int]:
    found = (re.fullmatch(r"(\d{6,})\.jsonl", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in found if match)


def _segment(folder: S3Path, number: int) -> S3Path:
    return folder / f"{number:06d}.jsonl"


class S3JournalWriter:
    def __init__(self, folder: S3Path, check_lease: Callable[[], None]) -> None:
        self._folder, self._check_lease = folder, check_lease
        self._last = max(_numbers(folder), default=0)

    def append(self, record: Record) -> None:
        """Returns once the server has the record. After an error, the next one takes its place."""
        self._check_lease()
        _segment(self._folder, self._last + 1).write_bytes(as_line(record))
        self._last += 1

    def close(self) -> None:
        """Nothing stays open."""


class S3JournalReader:
    """Lists the segments once. From then on it asks for the next number only."""

    def __init__(self, folder: S3Path) -> None:
        self._folder = folder
        self._last = 0

    def read(self) -> list[Record]:
        """The records that are new since the last call."""
        if not self._last:
            numbers = _numbers(self._folder)
            parts = side_by_side(self._records, numbers)
            self._last = max(numbers, default=0)
            return [record for part in parts for record in part]
        records: list[Record] = []
        for number in itertools.count(self._last + 1):
            try:
                records += self._records(number)
            except FileNotFoundError:
                self._last = number - 1
                break
        return records

    def _records(self, number: int) -> list[Record]:
        segment = _segment(self._folder, number)
        return parse(segment.read_bytes(), segment)[0]
