"""Time and peak memory of preparing a table: `python benchmarks/prepare.py [ROWS ...]`.

Each size is prepared in a process of its own, from a generated CSV file with 14 columns: an ID,
8 numbers (some skewed, some with gaps), a date, 3 categories (4 to 5,000 levels) and a label.
The last table is wide: the numbers, date and categories repeat to 2,000 columns, in 2,000 rows.
It should take at most 5 seconds.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tuneyard.core.flags import TableFlags
from tuneyard.core.process import short_lived
from tuneyard.data.table.prepare import prepare_table


def generate(path: Path, rows: int, repeats: int = 1) -> None:
    random = np.random.default_rng(0)

    def category(prefix: str, levels: int) -> pa.Array:
        return pa.array([f"{prefix}{i}" for i in range(levels)]).take(
            random.integers(levels, size=rows)
        )

    columns = {"id": np.arange(rows)}
    for i in range(4 * repeats):
        columns[f"size{i}"] = random.normal(50, 10, rows).round(4)
        skewed = random.lognormal(3, 1.5, rows).round(2)
        columns[f"amount{i}"] = pa.array(skewed, mask=random.random(rows) < 0.05)
    for i in range(repeats):
        columns[f"day{i}"] = np.datetime64("2020-01-01") + random.integers(1500, size=rows)
        for name, levels in [("tier", 4), ("city", 50), ("shop", 5000)]:
            columns[f"{name}{i}"] = category(name, levels)
    columns["label"] = np.where(columns["size0"] + random.normal(0, 10, rows) > 50, "yes", "no")
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)


def peak_bytes() -> int:
    # On Linux, getrusage would count the parent's peak too.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, short_lived():  # As in the command line.
        idle, start = peak_bytes(), time.perf_counter()
        prepare_table(TableFlags(data=str(path), target=["label"]), 0, Path(folder))
        return {
            "seconds": round(time.perf_counter() - start, 2),
            "peak_mb": round(peak_bytes() / 1e6),
            "imports_mb": round(idle / 1e6),
            "csv_mb": round(path.stat().st_size / 1e6),
            "arrays_mb": round(sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[200_000, 2_000_000])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    for rows, repeats in [*((rows, 1) for rows in arguments.rows), (2000, 167)]:
        with tempfile.TemporaryDirectory() as folder:
            generate(path := Path(folder) / "table.csv", rows, repeats)
            result = subprocess.check_output([sys.executable, __file__, "--measure", path])
        print(f"{rows:>10,} rows {12 * repeats + 2:>6,} columns  {result.decode().strip()}")


if __name__ == "__main__":
    main()
