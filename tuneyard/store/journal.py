"""The journal on disk: one numbered segment of JSON lines for each run of a search."""

import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuneyard.errors import InputError
from tuneyard.store import durable
from tuneyard.store.records import Record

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
        durable.flush(folder)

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
