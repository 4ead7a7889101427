"""Orders `auto`'s portfolio by what each point adds to the ensemble for its seconds.

python benchmarks/portfolio.py [TABLE ...]

Each point is trained once on each development table. Its out-of-fold outputs are kept in
build/portfolio, so a new point costs only its own training. No test row is scored.
"""

import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from public_tables import DEVELOPMENT, TABLES, write
from threadpoolctl import threadpool_limits

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TableFlags
from tuneyard.data.table.folds import Folds
from tuneyard.models.auto import AutoFamily
from tuneyard.models.table.ensemble import ensemble_weights
from tuneyard.search_spaces.auto import SPACE

STORE = Path(__file__).resolve().parents[1] / "build/portfolio"
POINTS = [SPACE.default_point, *SPACE.further_points]


def prepared(name, folder):
    table = TABLES[name]
    folder.mkdir()
    write(name, folder)
    files = {"data": str(folder / "train.csv"), "test": str(folder / "test.csv")}
    flags = TableFlags(**files, target=table.target, task=table.task, split="random")
    AutoFamily().prepare(flags, 0, folder, None)
    return WorkerContext(folder, ensemble=len(POINTS))


def trained(name, trainer, point):
    """The point's validation `outputs` at its best epoch, their `loss`, and its `seconds`."""
    file = STORE / f"{name}-{hashlib.sha256(json.dumps(point).encode()).hexdigest()[:12]}.npz"
    if not file.exists():
        began, best = time.process_time(), (np.inf, 0, None)
        trainer.start(point, 0, SPACE.flags["stop"])
        for epoch in range(1, SPACE.flags["stop"] + 1):
            scores = trainer.train_epoch(epoch)
            best = min(best, (scores["val_loss"], epoch, trainer.snapshot()[1]))
            if scores.get("done") or epoch - best[1] >= SPACE.flags["patience"]:
                break
        np.savez(file, loss=best[0], outputs=best[2], seconds=time.process_time() - began)
    return dict(np.load(file))


def log_loss(tables, chosen):
    """The log of the ensemble's validation loss, as a mean over the tables."""
    logs = []
    for worker, folds, results in tables:
        ranked = sorted((results[at] for at in chosen), key=lambda one: one["loss"])
        outputs = [one["outputs"] for one in ranked]
        weights = ensemble_weights(folds, outputs, worker)
        blend = folds.target.blend([outputs[at] for at in weights], list(weights.values()))
        logs.append(np.log(folds.val_score(blend, "val_loss")))
    return np.mean(logs)


STORE.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
    tables = []
    for name in sys.argv[1:] or DEVELOPMENT:
        trainer = AutoFamily().trainer_class()(worker := prepared(name, Path(scratch, name)))
        tables.append((worker, Folds(worker), [trained(name, trainer, one) for one in POINTS]))
    seconds = np.mean([[one["seconds"] for one in results] for *_, results in tables], axis=0)
    chosen = [0]  # The first point must do well alone, so it is not chosen here.
    while others := sorted(set(range(len(POINTS))) - set(chosen)):
        before = log_loss(tables, chosen)
        gains = {at: before - log_loss(tables, [*chosen, at]) for at in others}
        chosen.append(at := max(others, key=lambda at: gains[at] / seconds[at]))
        print(f"{gains[at]:7.2%} in {seconds[at]:4.1f} s  {POINTS[at]}", flush=True)
