"""The journal: numbered segments of JSON lines, the same on a disk and on S3.

On a disk each run appends to a segment of its own. S3 cannot append, so each record gets one.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuneyard.core.s3 import Place, S3Path, side_by_side
from tuneyard.errors import InputError
from tuneyard.search.records import Record
from tuneyard.store.storage import flush

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


def _name(number: int) -> str:
    return f"{number:06d}.jsonl"


def _numbers(folder: Place) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(match[1]) for n in names if (match := re.fullmatch(r"(\d{6,})\.jsonl", n)))


def segments(folder: Place) -> list[Place]:
    return [folder / _name(number) for number in _numbers(folder)]


def _lines(content: bytes) -> list[bytes]:
    """A last line without a newline was torn by a kill, or is still being written."""
    return content.split(b"\n")[:-1]


class JournalWriter(ABC):
    """Starts a new segment, so that a line torn by a kill stays the last of its own."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._number = max(_numbers(folder), default=0) + 1

    def append(self, record: Record) -> None:
        """Returns once the record would survive a kill. After an error, it counts as unwritten."""
        self._write(record.model_dump_json(exclude_none=True).encode() + b"\n")

    @abstractmethod
    def _write(self, line: bytes) -> None: ...

    def close(self) -> None:
        return


class DiskWriter(JournalWriter):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        super().__init__(folder)
        self._file = (folder / _name(self._number)).open("xb", buffering=0)
        flush(folder)

    def _write(self, line: bytes) -> None:
        size = self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(size)
            self._file.seek(size)
            raise

    def close(self) -> None:
        self._file.close()


class S3Writer(JournalWriter):
    def __init__(self, folder: S3Path, check_lease: Callable[[], None]) -> None:
        super().__init__(folder)
        self._check_lease = check_lease

    def _write(self, line: bytes) -> None:
        self._check_lease()
        (self._folder / _name(self._number)).write_bytes(line)
        self._number += 1


class JournalReader:
    """Reads whole lines only, so it can follow a journal that is being written."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._number = self._offset = 0
        """The segment that was read last, and how far."""

    def read(self) -> list[Record]:
        """The records that are new since the last call."""
        records = []
        for number, content in self._fetch(self._numbers()).items():
            if number > self._number:
                self._number, self._offset = number, 0
            for line in _lines(content):
                records.append(self._parse(line))
                self._offset += len(line) + 1
        return records

    def _numbers(self) -> list[int]:
        """Lists the folder once. From then on it only asks whether the next number exists."""
        if not self._number:
            return _numbers(self._folder)
        numbers = [self._number]
        while (self._folder / _name(numbers[-1] + 1)).is_file():
            numbers.append(numbers[-1] + 1)
        return numbers

    def _fetch(self, numbers: list[int]) -> dict[int, bytes]:
        """What is unread of each segment. On S3 a segment never grows."""
        if isinstance(self._folder, S3Path):
            new = [number for number in numbers if number > self._number]
            return dict(side_by_side(lambda n: (n, (self._folder / _name(n)).read_bytes()), new))
        contents = {}
        for number in numbers:
            with (self._folder / _name(number)).open("rb") as file:
                file.seek(self._offset if number == self._number else 0)
                contents[number] = file.read()
        return contents

    def _parse(self, line: bytes) -> Record:
        try:
            return _RECORD.validate_json(line)
        except ValidationError:
            raise InputError(
                f"{self._folder / _name(self._number)} is damaged at byte {self._offset}. "
                "Restore it from a copy, or cut it there and delete any later segments to go back "
                "to that point."
            ) from None
