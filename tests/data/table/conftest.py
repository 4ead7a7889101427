import itertools

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import TableFlags
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.table.rows import TableData


@pytest.fixture
def sales():
    random, n = np.random.default_rng(0), 400
    size = random.normal(50, 10, n).round(2)
    return pd.DataFrame(
        {
            "size": size,
            "spend": np.where(random.random(n) < 0.1, np.nan, random.lognormal(7, 2, n).round(1)),
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(500, size=n), "D"),
            "region": random.choice(["NA", "EU", "Asia"], n),
            "shop": [f"{code:03}" for code in random.integers(30, size=n)],
            "revenue": (size * 100 + random.normal(0, 400, n)).round(2),
            "won": np.where(size + random.normal(0, 4, n) > 50, "Yes", "No"),
        }
    )


@pytest.fixture
def save(tmp_path):
    def save(frame, name="sales.csv", **options):
        frame.to_csv(tmp_path / name, index=False, **options)
        return str(tmp_path / name)

    return save


@pytest.fixture
def prepare(tmp_path, save):
    """Prepares a frame or a file. Gives what was understood, the arrays and their folder."""
    numbers = itertools.count()

    def prepare(data, restore=None, **flags):
        (folder := tmp_path / f"prepared{next(numbers)}").mkdir()
        path = data if isinstance(data, str) else save(data)
        prepared = prepare_table(TableFlags(data=path, **flags), 0, folder, restore)
        return prepared, TableData.read(folder), folder

    return prepare
