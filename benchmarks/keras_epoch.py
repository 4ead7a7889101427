"""Times Tuneyard's Keras epoch beside `fit(epochs=1)`, on one core.

python benchmarks/keras_epoch.py [epochs] [xla] [memory]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits
from workloads import FEATURES, TRAIN_ROWS, write_table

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


def prepare(folder):
    write_table(folder)
    flags = TableFlags(
        data=str(folder / "train.csv"), val={"val": str(folder / "val.csv")}, target="y"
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
        print(
            f"  its hidden layer's matrix products alone: {products(layers[0], batch_size):.4f} s"
        )


def products(width, batch_size):
    """The floor: one product forward and two backward for each batch, in NumPy's BLAS."""
    rows, weights = np.ones((batch_size, width), "float32"), np.ones((width, width), "float32")
    slopes = rows.copy()

    def epoch():
        for _ in range(TRAIN_ROWS // batch_size):
            _ = rows @ weights, rows @ weights.T, rows.T @ slopes

    with threadpool_limits(1):
        return statistics.median(seconds(epoch) for _ in range(7))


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
    parts = {part.__name__: part for part in (epochs, xla, memory)}
    names = sys.argv[1:] or ["epochs"]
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
