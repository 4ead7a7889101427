"""Readies a Ray process, on any node, for the trials of one job."""

import functools
import math
import os
import random
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuneyard.engine.messages import Job
from tuneyard.engine.shipping import unpack
from tuneyard.hooks import Workplace
from tuneyard.usercode import (
    PICKLED_MODEL,
    PICKLED_TRAINABLE,
    import_space_file,
    load_class,
    source_files,
)


@dataclass(frozen=True)
class Entered:
    trainable: type
    workplace: Workplace
    scratch: Path
    """The driver's scratch folder, or this node's copy of it."""


def needed_files(scratch: Path, space_file: Path | None) -> dict[str, Path]:
    """What a node must have, by its path in that node's copy. Linked weights count as files."""
    paths = [*(scratch / "data").rglob("*"), scratch / PICKLED_MODEL, scratch / PICKLED_TRAINABLE]
    files = {path.relative_to(scratch).as_posix(): path for path in paths if path.is_file()}
    if space_file:
        for source in source_files(space_file):
            files[f"code/{source.relative_to(space_file.parent).as_posix()}"] = source
    return files


def set_variables(job: Job) -> None:
    """Enough to reach the search folder. The node's own settings for S3 come first."""
    if job.home:
        os.environ["HOME"] = job.home
    for name, value in job.variables.items():
        os.environ.setdefault(name, value)


def enter(job: Job) -> Entered:
    return _enter(job.model_dump_json())


def workplace_of(job: Job) -> Workplace:
    return enter(job).workplace


@functools.lru_cache(maxsize=1)
def _enter(text: str) -> Entered:
    job = Job.model_validate_json(text)
    set_variables(job)
    threads = math.ceil(job.spec.cpu)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if backend := job.spec.chosen_backend:
        os.environ["KERAS_BACKEND"] = backend  # Before the space file, which may import Keras.
    if not job.gpus:
        # Ray leaves every GPU visible to an actor that reserved none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    scratch, space_file = job.scratch, job.space_file
    if job.shipment and not _sees_drivers_files(job):
        scratch = unpack(job.shipment)
        space_file = space_file and scratch / "code" / space_file.name
    if space_file:
        # What the file draws or reads as it is imported must be the same in every worker.
        random.seed(job.spec.seed)
        np.random.seed(job.spec.seed)
        with chdir(job.launched_in if os.access(job.launched_in, os.X_OK) else "."):
            import_space_file(space_file)
    code = job.spec.code
    model = load_class(code.model, scratch / PICKLED_MODEL) if code.model else None
    workplace = Workplace(scratch / "data", model, threads, job.gpus, job.nodes, backend)
    return Entered(load_class(code.trainable, scratch / PICKLED_TRAINABLE), workplace, scratch)


def _sees_drivers_files(job: Job) -> bool:
    """A shared temporary folder is not enough: the data may link to weights outside it."""
    try:
        paths = [*job.scratch.iterdir(), *(job.scratch / "data").rglob("*")]
        if job.space_file:
            job.space_file.open("rb").close()
    except OSError:
        return False
    return all(path.exists() for path in paths)
