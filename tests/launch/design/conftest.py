import csv

import pytest

from tuneyard.launch.design.options import sort_options
from tuneyard.launch.design.plan import plan_design
from tuneyard.launch.design.table import read_design


@pytest.fixture
def write_design(tmp_path):
    """Writes plan.csv. Each row is given by how it differs from `usual`."""

    def write(usual, rows):
        counts = {"dataset_size": 60, "num_nodes": 1, "epochs": 1, "per_device_train_batch_size": 8}
        rows = [counts | usual | row for row in rows or [{}]]
        with (tmp_path / "plan.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({name: 0 for row in rows for name in row}))
            writer.writeheader()
            writer.writerows(rows)
        return "plan.csv"

    return write


@pytest.fixture
def table(write_design, reviews_csv, tiny_model):
    usual = {"dataset_name": reviews_csv, "automodel_name": tiny_model}
    return lambda *rows: write_design(usual, rows)


@pytest.fixture
def plan(table, tmp_path):
    def make(*rows, **flags):
        design = read_design(table(*rows))
        return design, plan_design(design, sort_options(flags), tmp_path / "results" / "plan")

    return make
