"""What a model that reads nothing would score."""

from pathlib import Path

import numpy as np

from tuneyard.data.metrics import merge_sets
from tuneyard.data.text.scores import score, target_scale
from tuneyard.data.text.sequences import Part, Parts
from tuneyard.data.text.task import Task
from tuneyard.hooks import Scores


def baselines(folder: Path) -> dict[str, dict[str, Scores]]:
    """The scores of always answering with the training rows' mean, or their label shares."""
    task, parts = Task.read(folder), Parts.read(folder)
    known = parts.train.targets.values
    if task.kind == "number":
        answer = np.array([known.mean()])
    else:
        # Half a row for a label that training lacks keeps the loss finite.
        answer = np.log(np.bincount(known, minlength=len(task.labels)).clip(0.5))

    def scores(part: Part) -> Scores:
        logits = np.tile(answer, (len(part.targets.values), 1))
        return score(task, part.targets, logits, target_scale(task, parts.train.targets))

    trivial = {"val": merge_sets({name: scores(part) for name, part in parts.val.items()})}
    return {"trivial": trivial | ({"test": scores(parts.test)} if parts.test else {})}
