"""Writes the winner as `best/`."""

import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tuneyard.core.evaluation import Evaluation
from tuneyard.core.family import SavedTrial
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.usercode import MASKED_MODEL, PICKLED, PICKLED_MODEL, live_config
from tuneyard.decisions.records import Exported, Part
from tuneyard.engine.adapters import ModelAdapter, copy_saved
from tuneyard.engine.function_adapter import RESUME_STATE
from tuneyard.engine.job import enter
from tuneyard.engine.workspace import Workspace
from tuneyard.store.storage import on_disk

_LOG = logging.getLogger(__name__)


def export(workspace: Workspace) -> Exported:
    """A family's model is also scored on the test rows, which no other trial ever sees.

    A user's own code is not loaded: what it saved is only copied.
    """
    job, folder, trial = workspace.job, workspace.folder, workspace.task.trial
    code, about, found = job.spec.code, workspace.manifest(trial.best_epoch), Evaluation()
    model = workspace.load_code(workspace.open()) if code.family else None
    with folder.new_best() as best:
        if isinstance(model, ModelAdapter) and trial.checkpoints:
            found = _export_model(workspace, model, best)
            about["inputs"] = enter(job).trainable.model_family.inputs(best)
        else:
            about |= _copy_weights(workspace, best)
        if code.file and (code.model or "inputs" not in about):
            with on_disk(folder.code) as sources:
                shutil.copytree(sources, best / "code", dirs_exist_ok=True)
            about["space_file"] = Path(code.file).name
        if code.model == PICKLED:
            (best / "code").mkdir(exist_ok=True)
            shutil.copyfile(enter(job).scratch / MASKED_MODEL, best / "code" / PICKLED_MODEL)
        found.refitted = found.refitted or None
        rivals = [(one.number, one.best_epoch) for one in workspace.task.candidates] or None
        record = Exported(trial=trial.number, epoch=trial.best_epoch, rivals=rivals, **dict(found))
        # `fit` holds validation rows, so it stays out of best/, which gets published.
        about |= {"model": code.model, "metric": job.spec.metric}
        about |= {"metrics": dict(record.val or {}) | trial.best_metrics, "test": record.test}
        if record.baselines:
            about["baselines"] = record.baselines
        if record.intervals:
            about["intervals"] = record.intervals
        if record.ensemble:
            about["ensemble"] = record.ensemble.model_dump()
        (best / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    return record


def _export_model(workspace: Workspace, model: ModelAdapter, best: Path) -> Evaluation:
    task, checkpoints = workspace.task, workspace.folder.checkpoints
    with ExitStack() as opened:
        trials = []
        for one in (task.trial, *task.candidates):
            weights = opened.enter_context(checkpoints.open(one.checkpoints[-1], "best"))
            config = live_config(one.config)
            trials.append(SavedTrial(one.number, config, one.seed, one.best_epoch, weights))
        return model.trainer.finish(trials, best, task.deadline)


def _copy_weights(workspace: Workspace, best: Path) -> Mapping[str, Any]:
    """Copies whatever a user's own code saved. Returns what the manifest must say of it."""
    spec, trial, saved = workspace.job.spec, workspace.task.trial, workspace.task.checkpoint
    if saved is None:
        if spec.code.script and "checkpoint" in spec.code.script.placeholders:
            _LOG.warning(
                "The export has no weights: its trial saved none in {checkpoint}, or had gone on "
                "to later epochs before they could be copied."
            )
        return {}
    is_final = spec.metric in (trial.returned or ()) and trial.best_epoch == trial.epoch
    from_last = "best" not in saved.checksums or (is_final and "last" in saved.checksums)
    part: Part = "last" if from_last else "best"
    with workspace.folder.checkpoints.open(saved, part) as weights:
        copy_saved(weights, best)
    shutil.rmtree(best / RESUME_STATE, ignore_errors=True)
    epoch = saved.epoch if from_last else trial.best_saved_epoch(saved)
    if epoch == trial.best_epoch:
        return {}
    _LOG.warning(
        f"{trial.name.capitalize()} saved no checkpoint at epoch {trial.best_epoch}, which has its "
        f"score. The export holds epoch {epoch}, the {part} that it saved."
    )
    return {"weights_epoch": epoch}
