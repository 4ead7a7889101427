"""Writes the winner into `best/`, on a worker that already holds its framework and data."""

import json
import shutil
from pathlib import Path
from typing import Any

from tuneyard.engine.messages import Ticket
from tuneyard.engine.subject import Subject, finite
from tuneyard.hooks import FORMAT, MANIFEST
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Exported
from tuneyard.store.storage import on_disk
from tuneyard.usercode import PICKLED, PICKLED_MODEL


def manifest(spec: SearchSpec, ticket: Ticket, epoch: int) -> dict[str, Any]:
    """What a checkpoint or an export says about itself."""
    return {
        "format": FORMAT,
        "kind": spec.code.kind,
        "trial": ticket.trial,
        **({"repeat": ticket.repeat} if ticket.repeat else {}),
        "epoch": epoch,
        "config": ticket.config,
        "seed": spec.seed,
        "fingerprint": spec.fingerprint,
    }


def export(
    subject: Subject, ticket: Ticket, spec: SearchSpec, folder: SearchFolder, scratch: Path
) -> Exported:
    """Scores the test rows, which no other trial ever sees."""
    record = Exported(trial=ticket.trial, epoch=ticket.best_epoch)
    about = manifest(spec, ticket, ticket.best_epoch)
    with folder.new_best() as best:
        if ticket.checkpoint:
            with folder.checkpoints.open(ticket.checkpoint, "best") as weights:
                if subject.built_in:
                    subject.start_from(weights)
                else:
                    shutil.copytree(weights, best, dirs_exist_ok=True)
        if subject.built_in:
            test = subject.export(best)
            about["inputs"] = subject.inputs(best)
            record.test = None if test is None else finite(test)
            record.fit = subject.val_fit()  # Not for best/, which gets published.
            record.baselines = {
                name: {split: finite(scores) for split, scores in splits.items()}
                for name, splits in subject.baselines().items()
            }
        code = spec.code
        if code.file and (code.model or not subject.built_in):
            with on_disk(folder.code) as sources:
                shutil.copytree(sources, best / "code", dirs_exist_ok=True)
            about["space_file"] = Path(code.file).name
        if code.model == PICKLED:
            (best / "code").mkdir(exist_ok=True)
            shutil.copyfile(scratch / PICKLED_MODEL, best / "code" / PICKLED_MODEL)
        about |= {"model": code.model, "metric": spec.metric}
        about |= {"metrics": ticket.metrics, "test": record.test}
        (best / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    return record
