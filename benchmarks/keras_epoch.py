"""Times Tuneyard's Keras epoch beside `fit(epochs=1)` on the same backend.

python benchmarks/keras_epoch.py [epochs] [xla] [memory] [--backend NAME]    on one core
python benchmarks/keras_epoch.py --gpu    on JAX and one card; --gpu 0 does the same on the CPU
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits
from workloads import TRAIN_ROWS, write_table

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.prepare import prepare_table
from tuneyard.data.table.rows import TableData
from tuneyard.errors import TuneyardError
from tuneyard.models.keras import backend
from tuneyard.models.keras.settings import SETTINGS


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


def compare(trainer, data, layers, batch_size, n_epochs):
    """From the same weights, in turn. Ours includes validation, and `fit` only trains.

    Times are medians without the first epoch, which compiles. Scores are each one's best.
    """
    from tuneyard.models.keras.network import built_in_network

    (val,) = data.val.values()
    x, y = np.array(data.train.numbers("standard")), np.array(data.train.targets)
    config = SETTINGS.complete({"layers": layers, "batch_size": batch_size})
    trainer.start(config, 0, n_epochs)
    model = built_in_network(data.encoder, config, 0).body
    model.compile("adam", "mse")
    times, losses = [], []
    for epoch in range(1, n_epochs + 1):
        began = time.perf_counter()
        loss = trainer.train_epoch(epoch)["val_loss"]
        times.append((time.perf_counter() - began, seconds(model.fit, x, y, batch_size, verbose=0)))
        outputs = model.predict_on_batch(np.array(val.numbers("standard")))
        losses.append((loss, data.encoder.target.loss(val.targets, outputs)))
    ours, fit = np.median(times[1:], axis=0) * 1000
    our_loss, fit_loss = np.min(losses, axis=0)
    print(f"{layers} at {batch_size}: {ours:.1f} ms, fit {fit:.1f} ms, {fit / ours:.1f}x")
    print(f"  val_loss {our_loss:.4f}, fit {fit_loss:.4f} ({our_loss / fit_loss - 1:+.1%})")


def epochs(trainer, data):
    for layers, batch_size in [([64, 64], 128), ([512, 512], 256)]:
        compare(trainer, data, layers, batch_size, 8)
        floor = products(layers[0], batch_size) * 1000
        print(f"  its hidden layer's matrix products alone: {floor:.1f} ms")


def gpu(trainer, data):
    compare(trainer, data, [128, 128], 128, 30)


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
    """The figures behind TensorFlow's `uses_xla`."""
    from tuneyard.models.keras.step import BuiltInStep
    from tuneyard.models.keras.trainer import shuffled_batches

    runner = backend.runner_class()(gpus=0, threads=1)
    numbers, targets = map(runner.resident, (data.train.numbers("standard"), data.train.targets))
    for width, size in [(64, 128), (64, 1024), (256, 256), (512, 256), (1024, 512)]:
        step = BuiltInStep(data.encoder, SETTINGS.complete({"layers": [width, width]}), 0)
        rows = {"numbers": numbers}, targets, shuffled_batches(TRAIN_ROWS, size, 0, 1)
        line = f"[{width},{width}] at {size}:"
        for use_xla in (False, True):
            epoch = runner.compile(step, use_xla)
            first, *later = (seconds(epoch.train, *rows) for _ in range(3))
            name = "XLA" if use_xla else "graph"
            line += f" {name} {min(later):.3f} s (+{first - min(later):.1f} s once),"
        print(line, "XLA chosen:", runner.uses_xla(step, TRAIN_ROWS // size))


def memory(trainer, data):
    """Resident memory over 60 trials, each with a shape that is new."""
    peaks = []
    for trial in range(60):
        trainer.start({"layers": [20 + trial, 32]}, 0, 1)
        trainer.train_epoch(1)
        peaks.append(psutil.Process().memory_info().rss >> 20)
    print("Most MiB in each 12 trials:", [max(peaks[i : i + 12]) for i in range(0, 60, 12)])


def measure(parts, name, gpus):
    os.environ["KERAS_BACKEND"] = name
    backend.prefer()
    from tuneyard.models.keras.trainer import KerasTrainer

    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{name}, on {'a GPU' if gpus else 'one core'}")
    with tempfile.TemporaryDirectory() as folder:
        prepared = prepare(Path(folder))
        for part in parts:
            part(KerasTrainer(WorkerContext(prepared, gpus=gpus)), TableData.read(prepared))


def main():
    parts = {part.__name__: part for part in (epochs, xla, memory)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=["epochs"])
    parser.add_argument("--backend", choices=backend.RUNNERS)
    parser.add_argument("--gpu", nargs="?", type=float, const=1)
    given = parser.parse_args()
    if unknown := set(given.names) - set(parts):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    if given.gpu is not None:
        measure([gpu], given.backend or "jax", given.gpu)
    elif given.backend:
        names = [name for name in given.names if name != "xla" or given.backend == "tensorflow"]
        measure([parts[name] for name in names], given.backend, 0)
    else:
        for name in backend.installed():  # Keras fixes its backend for the life of a process.
            subprocess.run([sys.executable, *sys.argv, "--backend", name], check=True)


if __name__ == "__main__":
    try:
        main()
    except TuneyardError as error:
        sys.exit(str(error))
