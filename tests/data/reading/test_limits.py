"""A file past a limit is refused before it is parsed. Each has a fault that parsing would meet."""

import bz2
import gzip
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import content_hash, limits, read_chunks, read_table, source
from tuneyard.errors import InputError

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
HEADLESS = b"1,2\n3,4\n"


@pytest.mark.parametrize("ending", PACKERS)
def test_a_packed_file_is_refused_long_before_the_limit_is_unpacked(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(limits, "_BLOCK", 2**20)
    monkeypatch.setattr(source, "UNPACKED_BYTES", 2**28)
    part, path = PACKERS[ending](HEADLESS * 2**17), tmp_path / f"t.csv.{ending}"
    # To count up to the limit, a reader would have to pass the damage.
    path.write_bytes(part * 20 + part[: len(part) // 2] + part * 300)
    with pytest.raises(InputError, match="unpacks to more than"):
        next(read_chunks(path, ReadFlags()))
    path.write_bytes(part * 8)
    monkeypatch.setattr(source, "UNPACKED_BYTES", 2**24)
    limits.check_limits(source.locate(path), has_lines=True)


def test_lines_are_counted_for_training_only(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 10)
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n" + "\n" * 2000)
    with pytest.raises(InputError, match="limit of 10 lines"):
        read_table(path, ReadFlags())
    assert len(next(read_chunks(path, ReadFlags())).frame) == 1


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_BLOCK", 100)
    (path := tmp_path / "t.csv").write_bytes(HEADLESS + b"x" * 300)
    with pytest.raises(InputError, match="line 3 is longer"):
        read_table(path, ReadFlags())


def test_a_file_that_is_too_large_is_not_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "UNPACKED_BYTES", 5)
    (path := tmp_path / "t.csv").write_bytes(HEADLESS)
    with pytest.raises(InputError, match="more than the limit"):
        content_hash(path)


@pytest.mark.parametrize(
    ("xml", "message"),
    [(b"<row/>" * 1_100_000, "a sheet holds"), (b"x" * 2**24, "row longer")],
    ids=["rows", "cell"],
)
def test_a_workbook_past_a_limit_is_not_opened(tmp_path, monkeypatch, xml, message):
    monkeypatch.setattr(limits, "_BLOCK", 2**23)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", xml)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.xlsx", ReadFlags())


def test_parquet_is_sized_with_its_repeated_values(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "UNPACKED_BYTES", 2**20)
    pd.DataFrame({"a": [1.5] * 200_000}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="unpacks to more than"):
        next(read_chunks(tmp_path / "t.parquet", ReadFlags()))
