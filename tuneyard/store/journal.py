"""The journal: numbered segments of JSON lines, the same on a disk and on S3.

On a disk each run appends to a segment of its own. S3 cannot append, so each record gets one.

Lines are numbered through all segments, and an empty `.run` file marks each run's first segment.
So the only loss that a reader accepts is the end of the last run, which is what a kill loses.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuneyard.core.s3 import Place, S3Path, side_by_side
from tuneyard.decisions import records
from tuneyard.decisions.records import Record
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store import storage

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


def _name(number: int, suffix: str = "jsonl") -> str:
    return f"{number:06d}.{suffix}"


def _listed(folder: Place) -> tuple[list[int], list[int]]:
    """The numbers of the segments, and of those that are marked as a run's first."""
    found: dict[str, list[int]] = {"jsonl": [], "run": []}
    with suppress(FileNotFoundError):
        for path in folder.iterdir():
            if match := re.fullmatch(r"(\d{6,})\.(jsonl|run)", path.name):
                found[match[2]].append(int(match[1]))
    return sorted(found["jsonl"]), found["run"]


def segments(folder: Place) -> list[Place]:
    return [folder / _name(number) for number in _listed(folder)[0]]


def _lines(content: bytes) -> list[bytes]:
    """A last line without a newline was torn by a kill, or is still being written."""
    return content.split(b"\n")[:-1]


def _line_number(line: bytes) -> int | None:
    """The number that a line begins with. None in format 1, which numbered no line."""
    match = re.match(rb'\{"line": ?(\d+)', line)
    return int(match[1]) if match else None


def _count_lines(folder: Place, numbers: list[int]) -> int:
    """Reads backwards, only as far as the last numbered line."""
    unnumbered = 0
    for number in reversed(numbers):
        for line in reversed(_lines((folder / _name(number)).read_bytes())):
            if count := _line_number(line):
                return count + unnumbered
            unnumbered += 1
    return unnumbered


class JournalWriter:
    """Starts a new segment, so that a line torn by a kill stays the last of its own."""

    def __init__(self, folder: Place, check_lease: Callable[[], None]) -> None:
        numbers, _ = _listed(folder)
        self._folder, self._number = folder, max(numbers, default=0) + 1
        self._check_lease = check_lease
        self._count = _count_lines(folder, numbers)
        self._mark: Place | None = folder / _name(self._number, "run")
        self._file: FileIO | None = None
        if isinstance(folder, Path):
            folder.mkdir(exist_ok=True)
            self._file = (folder / _name(self._number)).open("xb", buffering=0)
            storage.flush(folder)

    def append(self, record: Record) -> None:
        """Returns once the record would survive a kill. After an error, it counts as unwritten."""
        fields = record.model_dump_json(exclude_none=True).removeprefix("{")
        line = f'{{"line":{self._count + 1},{fields}\n'.encode()
        if self._file:
            _append_whole(self._file, line)
        else:
            self._check_lease()
            (self._folder / _name(self._number)).write_bytes(line)
            self._number += 1
        self._count += 1
        if self._mark:
            with suppress(OSError):  # The record stands, and the next one tries again.
                self._mark.write_bytes(b"")
                self._mark = None

    def close(self) -> None:
        if self._file:
            self._file.close()


def _append_whole(file: FileIO, line: bytes) -> None:
    size = file.tell()
    try:
        while line:
            line = line[file.write(line) :]
        os.fsync(file.fileno())
    except OSError:
        file.truncate(size)
        file.seek(size)
        raise


class JournalReader:
    """Reads whole lines only, so it can follow a journal that is being written."""

    def __init__(self, folder: Place, read_spec: Callable[[], SearchSpec]) -> None:
        self._folder, self._read_spec = folder, read_spec
        self._number = self._offset = 0
        """The segment that was read last, and how far."""
        self._count = 0
        self._run_began = 0
        """The segment in which the latest run began."""
        self._state: SearchState | None = None
        """Kept only for a journal that began in format 1, to check its unnumbered lines against."""

    def read(self) -> list[Record]:
        """The records that are new since the last call. Raises if lines have been lost."""
        numbers, marked = (self._following(), []) if self._number else self._all()
        found: list[Record] = []
        for number, content in self._fetch(numbers).items():
            if number in marked and b"\n" not in content:
                raise self._lost(number, "is cut short", keep=number - 1)
            if number > self._number:
                self._number, self._offset = number, 0
            found += map(self._take, _lines(content))
        return found

    def _all(self) -> tuple[list[int], list[int]]:
        numbers, marked = _listed(self._folder)
        # The journal is looked for again last, as a search that is starting makes it first.
        if not numbers and self._has_trained() and not self._folder.is_dir():
            raise InputError(
                f"{self._folder} is missing. Copy the search folder again. Or delete its "
                "checkpoints/, and --resume to train everything again."
            )
        if missing := set(range(1, max([0, *numbers, *marked]) + 1)).difference(numbers):
            raise self._lost(min(missing), "is missing", keep=min(missing) - 1)
        return numbers, marked

    def _has_trained(self) -> bool:
        saved = self._folder.parent / "checkpoints"
        return saved.is_dir() and any(re.match(r"t\d", one.name) for one in saved.iterdir())

    def _following(self) -> list[int]:
        """Asks for the next number only, since listing a long journal on S3 is slow."""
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

    def _take(self, line: bytes) -> Record:
        try:
            record = _RECORD.validate_json(line)
        except ValidationError:
            raise self._damaged() from None
        if isinstance(record, records.Started):
            self._run_began = self._number
        stated = _line_number(line)
        if not (stated or self._count):
            self._state = SearchState(self._read_spec())
        if stated not in (None, self._count + 1):
            raise self._gap_before(0 if self._offset else self._number)
        if self._state:
            if not stated and not _can_follow(self._state, record):
                raise self._gap_before(self._run_began)
            self._state.apply(record)
        self._count += 1
        self._offset += len(line) + 1
        return record

    def _gap_before(self, number: int) -> InputError:
        """Blames the segment before `number`, or the current line if there is none."""
        if number <= 1:
            return self._damaged()
        problem = f"is cut short, or lines are missing from {_name(self._number)}"
        return self._lost(number - 1, problem, keep=number - 1)

    def _lost(self, number: int, problem: str, keep: int) -> InputError:
        return InputError(
            f"{self._folder / _name(number)} {problem}. Copy the search folder again. Or delete "
            f"the journal's files from number {keep + 1:06d} on, and --resume from that point."
        )

    def _damaged(self) -> InputError:
        return InputError(
            f"{self._folder / _name(self._number)} is damaged at byte {self._offset}, or lines "
            "before it are missing. Copy the search folder again. Or cut the file there, delete "
            "the journal's files with higher numbers, and --resume from that point."
        )


def _can_follow(state: SearchState, record: Record) -> bool:
    """Whether format 1 could have written this record next. Only that shows a lost line there."""
    unfinished = (trial for trial in state.trials.values() if not trial.ending)
    try:
        match record:
            case records.Started():
                return all(map(state.find, record.reopened))
            case _ if not state.runs:
                return False
            case records.Issued(repeat=None) if record.trial not in state.trials:
                # Trials are numbered in order, and a run takes up the unfinished ones first.
                taken_up = len(state.runs) == 1 or all(t.run == len(state.runs) for t in unfinished)
                return record.trial == len(state.trials) and taken_up
            case records.Issued():
                return record.trial in state.trials
            case records.Committed(rows=[first, *_]):
                return first["epoch"] == state.find(record.key).epoch + 1
            case records.Ended():
                return bool(record.error) or not any(unfinished)
            case records.Rewound() | records.Exported():
                return record.epoch <= state.find(record.key).epoch
            case _:
                return isinstance(record, records.TrialRecord) and bool(state.find(record.key))
    except KeyError:  # It names a trial that was never issued.
        return False
