"""A file's bytes, and the table that is read from them."""

import bz2
import datetime
import gzip
import hashlib
import io
import json
import lzma
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from tuneyard.core.frames import is_frame_name
from tuneyard.core.s3 import S3Path, local_copy, place
from tuneyard.data.cells import TEXT
from tuneyard.data.names import find_column
from tuneyard.data.numbers import TypedNumber
from tuneyard.errors import InputError, about_flag, did_you_mean

UNPACKED_BYTES = 20 * 2**30
CLASSES = 10_000
SHEET_ROWS = 1_048_575
"""What an Excel sheet holds below its header."""

CHUNK_ROWS = 50_000
"""Not a limit: how many rows are worked on at a time."""


SAMPLES = Path(__file__).parent.parent / "samples"
PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zip")
LINE_ENDINGS = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    """For messages."""
    sample: str | None = None
    wanted: tuple[str, ...] = ()
    """Columns that the caller needs. They settle which sheet and which header row to read."""
    predicting: bool = False
    """Whether each row gets an answer, so that empty rows keep their places."""

    @property
    def ending(self) -> str:
        """The ending that tells the format: ".csv" for "sales.CSV.gz" and for a zip of a CSV."""
        name = Path(self.path.name.lower())
        if name.suffix == ".zip" and zipfile.is_zipfile(self.path):
            with zipfile.ZipFile(self.path) as archive:
                inner = Path(self._member(archive).filename).suffix.lower()
            # Only the name that the user gave may ask for unpickling.
            return ".csv" if inner in (".p", ".pkl", ".pickle") else inner
        return Path(name.stem).suffix if name.suffix in PACKED_ENDINGS else name.suffix

    @property
    def is_packed(self) -> bool:
        return self.path.suffix.lower() in PACKED_ENDINGS

    def open(self, packed: IO[bytes] | None = None) -> IO[bytes]:
        """The unpacked bytes. Those of gz, bz2, xz and zst are read from `packed`, if given."""
        with self.path.open("rb") as file:
            magic = file.read(10)
        if magic.startswith(b"\x1f\x8b"):
            return cast(IO[bytes], gzip.open(packed or self.path))
        if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
            return bz2.open(packed or self.path)
        if magic.startswith(b"\xfd7zXZ"):
            return lzma.open(packed or self.path)
        if magic.startswith(b"\x28\xb5\x2f\xfd"):
            return io.BufferedReader(pa.CompressedInputStream(packed or str(self.path), "zstd"))
        if magic.startswith(b"PK\x03\x04") and self.path.suffix.lower() == ".zip":
            with zipfile.ZipFile(self.path) as archive:
                member = self._member(archive)
                self.check_size(member.file_size)
                return archive.open(member)
        return self.path.open("rb")

    def seekable(self) -> IO[bytes]:
        """For formats that are read from the end. A packed file is unpacked into memory."""
        if not self.is_packed:
            return self.path.open("rb")
        with self.open() as stream:
            return io.BytesIO(stream.read())

    def check_size(self, unpacked_bytes: float) -> None:
        if unpacked_bytes > UNPACKED_BYTES:
            raise InputError(
                f"{self.name} unpacks to more than the limit of "
                f"{UNPACKED_BYTES / 2**30:g} GiB. Split it, or use a part of it."
            )

    def _member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        files = [member for member in archive.infolist() if not member.is_dir()]
        files = [member for member in files if not Path(member.filename).name.startswith(".")]
        if len(files) != 1:
            raise InputError(f"{self.name} holds {len(files)} files. Unpack it and name one.")
        if files[0].flag_bits & 1:
            raise InputError(f"{self.name} has a password. Unpack it first.")
        return files[0]


def locate(path: str | Path) -> Source:
    """The file that a flag names. `sample:NAME` is an embedded sample; `s3://` is downloaded."""
    if str(path).startswith("sample:"):
        name = str(path).removeprefix("sample:")
        samples = sorted(file.name.removesuffix(".csv.gz") for file in SAMPLES.glob("*.csv.gz"))
        if name not in samples:
            raise InputError(f'There is no sample "{name}". {did_you_mean(name, samples)}')
        return Source(SAMPLES / f"{name}.csv.gz", f"{name}.csv", name)
    file = place(path) if "://" in str(path) else Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    if not file.exists():
        if isinstance(file, S3Path):
            file.check_bucket()
        others = file.parent.glob("*") if isinstance(file, Path) else file.parent.iterdir()
        beside = sorted(other.name for other in others if "." in other.name)
        raise InputError(f"There is no file {path}. {did_you_mean(file.name, beside)}".strip())
    if not file.is_file():
        raise InputError(f"{path} is not a regular file. Save its rows to one first.")
    stem = Path(file.name).stem
    source = Source(local_copy(file), stem if is_frame_name(stem) else file.name)
    source.check_size(source.path.stat().st_size)
    return source


def content_hash(path: str | Path) -> str:
    """The SHA-256 of a file's bytes, wherever it lies."""
    source = locate(path)
    try:
        with source.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{source.name} cannot be read: {error.strerror}.") from error


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    """Cells of text formats are strings as written, so that NA and 007 survive."""
    name: str
    notes: list[str] = field(default_factory=list)
    """What was skipped or assumed."""
    lines: np.ndarray | None = None
    """Each row's number in the file. Default: counted from 1."""
    unit: str = "row"
    separator: str | None = None
    derived: tuple[str, ...] = ()
    """Columns that were added to an embedded sample, and that its raw file lacks."""
    arrays: tuple[str, ...] = ()
    """The columns of an npz file that hold an array in each row."""
    hint: str = ""
    """The guess that may explain a missing column, with its flag: the encoding or the sheet."""

    def where(self, position: int) -> str:
        """Such as "train.csv line 17", for the row at this position of the frame."""
        number = position + 1 if self.lines is None else self.lines[position]
        return f"{self.name} {self.unit} {number}"

    def note(self, positions: np.ndarray, event: str) -> None:
        """Says what happened to these rows, if there are any."""
        if len(positions):
            self.notes.append(rows_note(self.where(int(positions[0])), len(positions), event))

    def column(self, name: str, flag: str | None = None) -> str:
        """The column of this name, whatever its padding or case. `flag` is what gave the name."""
        with about_flag(flag):
            return find_column(name, self.frame.columns, self.name, self.hint)

    def take(self, positions: np.ndarray) -> "Table":
        """These rows alone. They keep their line numbers, and the notes stay shared."""
        lines = positions + 1 if self.lines is None else self.lines[positions]
        return replace(self, frame=self.frame.iloc[positions].reset_index(drop=True), lines=lines)


def rows_note(first: str, count: int, event: str) -> str:
    """Such as "train.csv line 5 and 3 more: skipped as empty."."""
    return f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {event}."


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def typed_column(values: Sequence[Any], types: set[type]) -> pd.Series:
    """`types` are those of the whole column, so that every chunk of it gets the same dtype."""
    types = types - {type(None)}
    if types == {list}:
        return pd.Series(values, dtype=object)
    if types == {bool}:
        return pd.Series(values, dtype="boolean")
    if types == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pd.Series(values, dtype="Int64")
    if types in ({float}, {int, float}):
        return pd.Series(values, dtype="float64")
    if types == {datetime.datetime}:
        return pd.Series(values, dtype="datetime64[us]")
    if float in types:
        texts = [TypedNumber(v) if isinstance(v, float) else cell_text(v) for v in values]
        return pd.Series(texts, dtype=object)
    return pd.Series([cell_text(value) for value in values], dtype=TEXT)
