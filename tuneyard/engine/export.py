"""Writes the winner as `best/`."""

import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tuneyard.core.family import Evaluation, SavedTrial
from tuneyard.core.manifest import FORMAT, MANIFEST
from tuneyard.core.usercode import PICKLED, PICKLED_MODEL, live_config
from tuneyard.decisions.records import Blend, Exported, Member, Part
from tuneyard.decisions.tasks import Rival, TrialTask
from tuneyard.decisions.trial import Trial
from tuneyard.engine.adapters import ModelAdapter, SelfSavingAdapter
from tuneyard.engine.job import Job, enter
from tuneyard.engine.results import finite
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.storage import on_disk

_LOG = logging.getLogger(__name__)


def manifest(spec: SearchSpec, trial: Trial, epoch: int) -> dict[str, Any]:
    """What a checkpoint or an export says about itself."""
    return {
        "format": FORMAT,
        "kind": spec.code.kind,
        "trial": trial.number,
        **({"repeat": trial.repeat} if trial.repeat else {}),
        "epoch": epoch,
        "config": trial.config,
        "seed": spec.seed,
        "fingerprint": spec.fingerprint,
        **({"held_out": spec.held_out} if spec.held_out else {}),
    }


def export(job: Job, task: TrialTask, model: ModelAdapter | None) -> Exported:
    """A `model` also scores the test rows, which no other trial ever sees."""
    trial, code, folder = task.trial, job.spec.code, SearchFolder(job.folder)
    about, found = manifest(job.spec, trial, trial.best_epoch), Evaluation()
    with folder.new_best() as best:
        if model and task.checkpoint:
            with ExitStack() as opened:
                trials = [_saved(folder, one, opened) for one in (Rival.of(trial), *task.rivals)]
                found = model.export(trials, best, task.deadline)
        else:
            about |= _copy_weights(folder, task, job.spec, best)
        if found.inputs is not None:
            about["inputs"] = found.inputs
        if code.file and (code.model or found.inputs is None):
            with on_disk(folder.code) as sources:
                shutil.copytree(sources, best / "code", dirs_exist_ok=True)
            about["space_file"] = Path(code.file).name
        if code.model == PICKLED:
            (best / "code").mkdir(exist_ok=True)
            shutil.copyfile(enter(job).scratch / PICKLED_MODEL, best / "code" / PICKLED_MODEL)
        test = None if found.test is None else finite(found.test)
        about |= {"model": code.model, "metric": job.spec.metric}
        about |= {"metrics": trial.best_metrics, "test": test}
        about |= {"intervals": known} if (known := found.judgement.intervals) else {}
        blend = None
        if ensemble := found.ensemble:
            members = [Member(trial=n, weight=w) for n, w in ensemble.weights.items()]
            tested = None if ensemble.test is None else finite(ensemble.test)
            blend = Blend(members=members, metrics=finite(ensemble.val), test=tested)
            about["ensemble"] = blend.model_dump()
        (best / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    baselines = {
        name: {split: finite(scores) for split, scores in splits.items()}
        for name, splits in found.baselines.items()
    }
    # `fit` holds validation rows, so it stays out of best/, which gets published.
    return Exported(
        trial=trial.number,
        epoch=trial.best_epoch,
        test=test,
        fit=found.fit,
        baselines=baselines,
        rivals=[(rival.trial, rival.best_epoch) for rival in task.rivals] or None,
        ensemble=blend,
        refitted=found.refitted or None,
        new_entities=found.new_entities and finite(found.new_entities) or None,
        **vars(found.judgement),
    )


def _saved(folder: SearchFolder, one: Rival, opened: ExitStack) -> SavedTrial:
    weights = opened.enter_context(folder.checkpoints.open(one.checkpoint, "best"))
    return SavedTrial(one.trial, live_config(one.config), one.seed, one.best_epoch, weights)


def _copy_weights(
    folder: SearchFolder, task: TrialTask, spec: SearchSpec, best: Path
) -> Mapping[str, Any]:
    """Whatever a user's own code saved. Returns what the manifest must say of it."""
    ranked, saved = task.trial.best_epoch, task.checkpoint
    if saved is None:
        if spec.code.script and "checkpoint" in spec.code.script.placeholders:
            _LOG.warning(
                "best/ has no weights: the winner saved none in {checkpoint}, or had gone on to "
                "later epochs before they could be copied."
            )
        return {}
    is_final = spec.metric in (task.trial.returned or ()) and ranked == task.trial.epoch
    from_last = "best" not in saved.checksums or (is_final and "last" in saved.checksums)
    part: Part = "last" if from_last else "best"
    with folder.checkpoints.open(saved, part) as weights:
        ours = shutil.ignore_patterns(SelfSavingAdapter.FORMAT2_NOTES)
        shutil.copytree(weights, best, dirs_exist_ok=True, ignore=ours)
    epoch = saved.epoch if from_last else saved.best[0] if saved.best else ranked
    if epoch == ranked:
        return {}
    _LOG.warning(
        f"The winner saved no checkpoint at epoch {ranked}, which has its score. best/ holds epoch "
        f"{epoch}, the {'last' if from_last else 'best'} that it saved."
    )
    return {"weights_epoch": epoch}
