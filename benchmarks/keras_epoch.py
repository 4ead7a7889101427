"""Times Tuneyard's Keras epoch beside `fit(epochs=1)`, and a whole grid, on one core.

python benchmarks/keras_epoch.py [epochs] [grid] [xla] [memory]
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from tuneyard.data.table.arrays import TableData
from tuneyard.data.table.prepare import prepare_table
from tuneyard.flags import TableFlags
from tuneyard.hooks import Workplace
from tuneyard.models.keras.epoch import CompiledEpoch, shuffled, suits_xla
from tuneyard.models.keras.framework import as_tensor
from tuneyard.models.keras.model import KerasModel
from tuneyard.models.keras.settings import complete
from tuneyard.models.keras.steps import BuiltInStep
from tuneyard.models.keras.trainer import KerasTrainer

TRAIN_ROWS, VAL_ROWS, FEATURES = 20_000, 2_500, 12


def prepare(folder):
    rng = np.random.default_rng(0)
    for name, rows in [("train", TRAIN_ROWS), ("val", VAL_ROWS)]:
        x = rng.normal(size=(rows, FEATURES))
        y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(scale=0.1, size=rows)
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_parquet(folder / f"{name}.parquet")
    flags = TableFlags(
        data=str(folder / "train.parquet"), val={"val": str(folder / "val.parquet")}, target="y"
    )
    (folder / "prepared").mkdir()
    prepare_table(flags, 0, folder / "prepared")
    return folder / "prepared"


def seconds(work, *args, **kwargs):
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def epochs(trainer, data):
    """Ours includes validation; `fit` only trains. Medians of 7, in turn, after one to warm up."""
    x, y = np.array(data.train.numbers("standard")), np.array(data.train.targets)
    for layers, batch_size in [([64, 64], 128), ([512, 512], 256)]:
        config = complete({"layers": layers, "batch_size": batch_size})
        trainer.start(config, 0, 8)
        model = KerasModel(n_inputs=FEATURES, n_outputs=1, task="regression").build(config)
        model.compile("adam", "mse")
        pairs = [
            (seconds(trainer.train_epoch, epoch), seconds(model.fit, x, y, batch_size, verbose=0))
            for epoch in range(1, 9)
        ]
        ours, fit = map(statistics.median, zip(*pairs[1:], strict=True))
        print(f"{layers} at {batch_size}: {ours:.4f} s, fit {fit:.4f} s, {fit / ours:.1f}x")


def grid(trainer, data):
    """Two shapes, three learning rates and two batch sizes for 60 epochs, compiling included."""
    start = time.process_time()
    for width, lr, batch_size in itertools.product([64, 128], [1e-4, 1e-3, 1e-2], [128, 256]):
        trainer.start({"layers": [width, width], "lr": lr, "batch_size": batch_size}, 0, 60)
        for epoch in range(1, 61):
            trainer.train_epoch(epoch)
    print(f"12 trials of 60 epochs: {time.process_time() - start:.1f} core-seconds")


def xla(trainer, data):
    """The figures behind `suits_xla`."""
    rows = {"numbers": as_tensor(data.train.numbers("standard"))}, as_tensor(data.train.targets)
    order = shuffled(TRAIN_ROWS, 0, 1)
    for width, size in [(64, 128), (64, 1024), (256, 256), (512, 256), (1024, 512)]:
        step = BuiltInStep(data.encoder, complete({"layers": [width, width]}), 0)
        line = f"[{width},{width}] at {size}:"
        for use_xla in (False, True):
            epoch = CompiledEpoch(step, data.encoder, use_xla)
            first, *later = (seconds(epoch.train, *rows, order, size) for _ in range(3))
            name = "XLA" if use_xla else "graph"
            line += f" {name} {min(later):.3f} s (+{first - min(later):.1f} s once),"
        print(line, "XLA chosen:", suits_xla(step.network.n_weights, TRAIN_ROWS // size))


def memory(trainer, data):
    """Resident memory over 60 trials, each with a shape that is new."""
    peaks = []
    for trial in range(60):
        trainer.start({"layers": [20 + trial, 32]}, 0, 1)
        trainer.train_epoch(1)
        peaks.append(psutil.Process().memory_info().rss >> 20)
    print("Most MiB in each 12 trials:", [max(peaks[i : i + 12]) for i in range(0, 60, 12)])


def main():
    parts = {part.__name__: part for part in (epochs, grid, xla, memory)}
    names = sys.argv[1:] or ["epochs", "grid"]
    if unknown := set(names) - set(parts):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        prepared = prepare(Path(folder))
        for name in names:
            parts[name](KerasTrainer(Workplace(prepared, threads=1)), TableData(prepared))


if __name__ == "__main__":
    main()
