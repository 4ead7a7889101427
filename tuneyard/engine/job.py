"""Carries the driver's files to nodes that lack them, through Ray's object store."""

import functools
import math
import os
import random
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import ray
from filelock import FileLock
from pydantic import BaseModel, Field

from tuneyard.core.family import WorkerContext
from tuneyard.core.s3 import Place, place
from tuneyard.core.scratch import lasting_scratch, scratch_path
from tuneyard.core.usercode import (
    PICKLED_MODEL,
    PICKLED_TRAINABLE,
    import_space_file,
    load_class,
    source_files,
)
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import live_nodes, pinned_to, run_on
from tuneyard.search.records import Checkpoint, Committed, Exported, Key, key
from tuneyard.spec.search_spec import SearchSpec


class Job(BaseModel):
    """What holds for every trial of one run."""

    spec: SearchSpec
    output: str
    scratch: Path
    """Holds the prepared data in `data/`, and any classes that travel by value."""
    space_file: Path | None
    """The user's space file, or its copy in the search folder."""
    shipment: str | None = None
    """The name by which a node that lacks those files gets them."""
    launched_in: Path = Field(default_factory=Path.cwd)
    gpus: float
    """On each of a trial's `nodes`."""
    nodes: int = 1
    home: str | None = None
    """The user's real home folder, where Ray was started with another."""
    variables: dict[str, str] = {}
    """Where S3 is. Credentials never travel."""

    @property
    def folder(self) -> Place:
        return place(self.output)


class TrialTask(BaseModel):
    """One piece of work for a worker: to train a trial from where it stands, or to export it."""

    task: Literal["train", "export"]
    trial: int
    repeat: int | None = None
    config: dict[str, Any]
    seed: int
    checkpoint: Checkpoint | None
    best_epoch: int
    best_score: float | None
    stop: int
    deadline: float | None = None
    """The time, in seconds since 1970, at which the search's budget runs out."""
    metrics: dict[str, float | None] = {}
    """For an export: the scores of the best epoch."""

    @property
    def key(self) -> Key:
        return key(self.trial, self.repeat)


class Report(BaseModel):
    """The outcome of one step of a worker. Besides `notices`, exactly one field is set."""

    epochs: Committed | None = None
    exported: Exported | None = None
    damaged: Checkpoint | None = None
    fatal: str | None = None
    """Why the search cannot go on, through no fault of this trial."""
    notices: list[str] = []
    """The warnings that Tuneyard's models logged during the step."""


_NAMESPACE = "tuneyard"


class Heartbeat(BaseModel):
    epoch: int = 0
    started_at: float = 0
    batch: int = 0
    batches: int = 0
    node: str = ""
    retired: bool = False
    """The worker declined the trial, so that a new process takes its place."""


class Heartbeats:
    """One search's bulletins, in the key-value store that every Ray process can reach."""

    def __init__(self, search_id: str) -> None:
        self._prefix = search_id
        self._posted_at = time.monotonic()

    def post(self, trial: Key, bulletin: Heartbeat, urgent: bool = False) -> None:
        if urgent or time.monotonic() - self._posted_at >= 0.5:
            self._posted_at = time.monotonic()
            text = bulletin.model_dump_json()
            ray_compat.kv_put(f"{self._prefix}/{trial}", text, namespace=_NAMESPACE)

    def read(self, trial: Key) -> Heartbeat | None:
        text = ray_compat.kv_get(f"{self._prefix}/{trial}", namespace=_NAMESPACE)
        return Heartbeat.model_validate_json(text) if text else None

    def clear(self, trial: Key) -> None:
        ray_compat.kv_delete(f"{self._prefix}/{trial}", namespace=_NAMESPACE)


@dataclass(frozen=True)
class Entered:
    trainable: type
    workplace: WorkerContext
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


def workplace_of(job: Job) -> WorkerContext:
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
    workplace = WorkerContext(scratch / "data", model, threads, job.gpus, job.nodes, backend)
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


_BLOCK = 16 * 2**20

Manifest = dict[str, list[Any]]
"""Ray's references to each file's blocks, by its relative path."""


class Depot:
    """Lets a worker find the references by a name. They cannot travel as JSON."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def manifest(self) -> Manifest:
        return self._manifest


@contextmanager
def shipped(files: Mapping[str, Path]) -> Iterator[str]:
    """Gives the name to `unpack` by. A node that joins later can still fetch the files."""
    name = f"shipment-{uuid.uuid4().hex[:12]}"
    manifest = {relative: _put(path) for relative, path in files.items()}
    beside_driver = pinned_to(ray.get_runtime_context().get_node_id())
    depot = ray.remote(Depot).options(name=name, **beside_driver).remote(manifest)
    try:
        yield name
    finally:
        with suppress(ray.exceptions.RayError):
            ray.kill(depot)
            # What this misses goes when the next search comes to that node.
            errands = [run_on(node.id, _discard, name) for node in live_nodes()]
            ray.wait(errands, num_returns=len(errands), timeout=3)


def _put(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return [ray.put(block) for block in iter(lambda: file.read(_BLOCK), b"")]


def unpack(name: str) -> Path:
    """The folder with the files on this node. The first process to ask fetches them."""
    shared = lasting_scratch(name)
    folder, partial = shared / "files", shared / "partial"
    with FileLock(shared / "unpacking"):
        if not folder.exists():
            partial.mkdir(exist_ok=True)
            for relative, blocks in ray.get(ray.get_actor(name).manifest.remote()).items():
                (partial / relative).parent.mkdir(parents=True, exist_ok=True)
                with (partial / relative).open("wb") as file:
                    for block in blocks:
                        file.write(ray.get(block))
            partial.rename(folder)
    return folder


def _discard(name: str) -> None:
    shutil.rmtree(scratch_path(name), ignore_errors=True)
