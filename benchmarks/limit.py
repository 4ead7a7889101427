"""Sets a whole search beside the same epochs in bare compiled loops, with nothing around them.

python benchmarks/limit.py [SPACE [flags]]

Any Keras search will do, with absolute paths. The default is the Keras grid of `side_by_side.py`,
on ten times its rows.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from searches import TUNE_MAIN, timed
from side_by_side import KERAS_GRID
from workloads import TRAIN_ROWS, write_table

from tuneyard.core.family import WorkerContext


def bare_seconds(state):
    """Each trial's epochs at the median pace of three, after one that compiles."""
    spec, family, total = state.spec, state.spec.code.family, 0.0
    family.use_backend(spec.chosen_backend)
    with tempfile.TemporaryDirectory() as folder:
        family.prepare(family.data_flags(**spec.data), spec.seed, Path(folder), None)
        trainer = family.trainer_class()(WorkerContext(Path(folder), threads=1))
        for trial in state.trials.values():
            trainer.start(trial.config, trial.seed, spec.stop)
            paces = []
            for epoch in range(1, 5):
                began = time.perf_counter()
                trainer.train_epoch(epoch)
                paces.append(time.perf_counter() - began)
            total += trial.epoch * statistics.median(paces[1:])
    return total


def measure(*arguments):
    seconds, _, state = timed(TUNE_MAIN, *arguments)
    core_seconds = seconds * len(os.sched_getaffinity(0))
    trials = state.trials.values()
    print(f"{len(trials)} trials, {sum(t.epoch for t in trials)} epochs, {seconds:.0f} s")
    print(f"{state.spec.metric} {state.winner.best_score:.4f}, test {state.export.test}")
    inside = sum(trial.seconds for trial in trials)
    print(f"Inside epochs, XLA's compiling included: {inside / core_seconds:.0%}")
    print(f"The same epochs, bare: {bare_seconds(state) / core_seconds:.0%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as rows:
            write_table(Path(rows), 10 * TRAIN_ROWS)
            measure(*KERAS_GRID, "--data", f"{rows}/train.csv", "--val", f"{rows}/val.csv")
