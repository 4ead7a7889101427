"""Drives built-in Trainables as a worker does. The contract suite runs this in two processes."""

import json
import pkgutil
import sys
from pathlib import Path

from tuneyard.core.family import TrialContext, WorkerContext
from tuneyard.engine.adapters import ModelAdapter
from tuneyard.engine.results import as_row
from tuneyard.models.table.trainer import TableTrainer
from tuneyard.trainables.base import shared_trainer

EPOCHS, HALFWAY = 4, 2


def val_fit(trainer):
    """As `finish` reports it, without the wait for its baselines."""
    if isinstance(trainer, TableTrainer):
        return trainer._folds.fit(trainer._val_outputs())
    return trainer._scorer.fit(trainer._val_logits())


def run(case, config, name, resume=None):
    folder = Path(case["folder"])
    context = TrialContext(WorkerContext(folder / "data"), trial=0, seed=7, epochs=EPOCHS)
    adapter = ModelAdapter(pkgutil.resolve_name(case["trainable"]), config, context, str(folder))
    if resume:
        adapter.load(folder / resume, HALFWAY)
    for epoch in range(HALFWAY + 1 if resume else 1, EPOCHS + 1):
        row = as_row(adapter.train(epoch, lambda done, total: None), epoch)
        if epoch in (HALFWAY, EPOCHS):
            adapter.save(folder / f"{name}-{epoch}")
    (folder / f"{name}.json").write_text(json.dumps(row))
    fit = val_fit(adapter._instance.model_trainer)
    (folder / f"{name}-fit.json").write_text(json.dumps(fit, allow_nan=False))
    adapter.close()


for case in json.loads(Path(sys.argv[2]).read_text()):
    if sys.argv[1] == "first":
        run(case, case["config"], "unbroken")
        run(case, case["config"] | case["other"], "other")
        run(case, case["config"], "reused")
    else:
        shared_trainer.cache_clear()
        run(case, case["config"], "continued", resume=f"unbroken-{HALFWAY}")
