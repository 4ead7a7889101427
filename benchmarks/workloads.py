"""The rows that the benchmarks train on."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.flags import TextFlags

TRAIN_ROWS, VAL_ROWS, FEATURES = 20_000, 2_500, 12
TABULATED = Path(__file__).resolve().parents[1] / "build/tabulated"
"""Holds a finished grid search of each real space that samplers are scored on."""


def write_table(folder, train_rows=TRAIN_ROWS):
    """`train.csv` and `val.csv`. The noise sets a floor that a good setting comes close to."""
    rng = np.random.default_rng(0)
    for name, rows in [("train", train_rows), ("val", train_rows * VAL_ROWS // TRAIN_ROWS)]:
        x = rng.normal(size=(rows, FEATURES))
        y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(scale=0.5, size=rows)
        table = pd.DataFrame(x).add_prefix("x").assign(y=y)
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.6f")


def write_text(folder):
    """Banking77's first 16 classes. Its test file serves as the validation rows."""
    train, val = (pd.read_csv(public(f"banking77/{name}.csv")) for name in ("train", "test"))
    classes = sorted(set(train["category"]))[:16]
    for name, rows in [("train", train), ("val", val)]:
        rows[rows["category"].isin(classes)].to_csv(folder / f"{name}.csv", index=False)


def write_responses(folder, train_rows=768):
    """Rows of E2E. An eighth as many validate, and are from its test file."""
    sizes = {"train": ("devset", train_rows), "val": ("testset_w_refs", train_rows // 8)}
    for name, (source, size) in sizes.items():
        rows = pd.read_csv(public(f"e2e/{source}.csv")).sample(size, random_state=0)
        rows.to_csv(folder / f"{name}.csv", index=False)


def download_model(name=None):
    """Ahead of the clock, or the first command would pay for it."""
    from transformers import AutoModel, AutoTokenizer

    for auto in (AutoModel, AutoTokenizer):
        auto.from_pretrained(name or TextFlags().model_name_or_path)


def public(name):
    file = Path(os.environ.get("TUNEYARD_TEST_DATA", ".")).resolve() / name
    if not file.exists():
        sys.exit(
            f"This benchmark needs {name}. Set TUNEYARD_TEST_DATA to the folder that holds it."
        )
    return file
