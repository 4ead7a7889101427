import gc
import logging
import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

# The tests' own MLflow clients. The product sets these for its own processes.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS"):
    os.environ.pop(name, None)
# Many images set it, and then each of the tests' hundreds of processes compiles Tuneyard afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Idle threads of torch, LightGBM and NumPy would spin on the core that the other tests need.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
SITE = Path(__file__).parent / "support" / "site"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SITE)]))
runpy.run_path(str(SITE / "sitecustomize.py"))

KERAS_BACKEND = os.environ.get("KERAS_BACKEND")
LONG_FILES = (
    "test_kills.py",
    "test_jobs.py",
    "test_pages.py",
    "test_serving.py",
    "test_backends.py",
)
"""They run first, so that pytest's processes end together."""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


def pytest_runtest_setup(item):
    # Each `gc.collect` in a test would otherwise spend a second on the frameworks' objects.
    gc.collect()
    gc.freeze()
    # A search under --debug sets it for this process, where the first import of Keras fixes it.
    os.environ.pop("KERAS_BACKEND", None)
    os.environ |= {"KERAS_BACKEND": KERAS_BACKEND} if KERAS_BACKEND else {}
    if item.get_closest_marker("gpu"):
        from tuneyard.engine.cluster import this_machine

        if not this_machine().gpus:
            pytest.skip("needs a CUDA card")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def ray_cluster(tmp_path_factory):
    """One cluster on loopback. `tuneyard.search` uses it, as it would a notebook's."""
    from tuneyard.engine.cluster import local_ray

    with local_ray(tmp_path_factory.mktemp("ray"), num_cpus=2, include_dashboard=False) as context:
        logging.getLogger("ray").setLevel(logging.ERROR)
        yield context


@pytest.fixture(scope="session")
def shop_files(tmp_path_factory):
    """A table with numbers, a category and gaps, as train.csv, val.csv and test.csv."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    for name, rows in {"train": 600, "val": 150, "test": 150}.items():
        area, age = rng.uniform(20, 200, rows), rng.integers(0, 60, rows)
        town = rng.choice(["north", "south", "east"], rows)
        rent = 10 * area - 8 * age + 400 * (town == "east") + rng.normal(0, 150, rows) + 1000
        frame = pd.DataFrame(
            {"area": area.round(1), "age": age, "town": town, "rent": rent.round()}
        )
        frame["band"] = np.where(rent + rng.normal(0, 200, rows) > 2000, "dear", "cheap")
        frame.loc[rng.random(rows) < 0.05, "area"] = np.nan
        frame.to_csv(folder / f"{name}.csv", index=False)
    return {"data": folder / "train.csv", "val": folder / "val.csv", "test": folder / "test.csv"}


@pytest.fixture
def fresh_processes(monkeypatch):
    """No process that this test starts is a fork of `support/fork_server.py`."""
    monkeypatch.delenv("TEST_FORK_SERVER", raising=False)


@pytest.fixture
def no_flushing(monkeypatch):
    """No power is cut here, and thousands of flushes would make these tests slow."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
