"""The journal on S3, which cannot append: one numbered segment for each record.

The segments are named and filled as on a disk, so a folder can be copied either way.
"""

import itertools
import re
from collections.abc import Callable

from tuneyard.s3 import S3Path
from tuneyard.s3.transfer import side_by_side
from tuneyard.store.journal import as_line, parse
from tuneyard.store.records import Record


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
