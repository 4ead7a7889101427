"""Whether `auto` keeps its time budget, and its memory, on a million generated rows.

python benchmarks/million.py [SECONDS]
"""

import sys
from contextlib import suppress

import psutil
from prepare import generate
from searches import TUNE_MAIN, timed

budget, peak = int(sys.argv[1]) if sys.argv[1:] else 300, 0


def watch(pid):
    global peak
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            peak = max(peak, process.memory_info().rss)


flags = ["--data", "rows.csv", "--target", "label", "--time_budget", budget]
run = timed(
    TUNE_MAIN, "auto", *flags, rows=lambda folder: generate(folder / "rows.csv", 10**6), watch=watch
)
print(
    f"budget {budget} s, search {run.state.seconds:.0f} s, command {run.seconds:.0f} s, "
    f"{len(run.state.trials)} trials, largest worker {peak / 1e9:.1f} GB"
)
