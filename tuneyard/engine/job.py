"""A job: what every worker of one run needs, and how that reaches other processes and nodes."""

import functools
import math
import os
import pickle
import random
import shutil
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
from filelock import FileLock
from pydantic import BaseModel, Field

from tuneyard.core import usercode
from tuneyard.core.domains import Normal, Range
from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import COSTS
from tuneyard.core.s3 import Place, place
from tuneyard.core.scratch import lasting_scratch, scratch_path
from tuneyard.core.script import Script
from tuneyard.core.usercode import PICKLED, PICKLED_METRICS, PICKLED_MODEL, PICKLED_OBJECTS
from tuneyard.decisions.objective import Objective
from tuneyard.engine.cluster import live_nodes, pinned_to, run_on
from tuneyard.engine.pickling import pickled
from tuneyard.engine.program import check_script
from tuneyard.spec.search_spec import SearchSpec


class Job(BaseModel):
    """What holds for every trial of one run."""

    spec: SearchSpec
    output: str
    scratch: Path
    """Holds the prepared data in `data/`, the user's files in `code/`, and any pickled code."""
    space_file: Path | None
    """The user's space file, or its copy in the search folder."""
    shipment: str | None = None
    """The name by which a node that lacks those files gets them."""
    script_files: list[str] = []
    """The files that a script needs, by their paths in its folder."""
    script_sources: dict[str, str] = {}
    """The paths of those that must not change, by the names of their copies in `code/`."""
    debug: bool = False
    """Whether trials run in the driver's process, where what they print shows."""
    launched_in: Path = Field(default_factory=Path.cwd)
    gpus: float
    """On each of a trial's `nodes`."""
    nodes: int = 1
    bundles: list[dict[str, float]] | None = None
    """What the code asks of Ray, if that is more than `--cpu` and `--gpu` can say."""
    strategy: str | None = None
    home: str | None = None
    """The user's real home folder, where Ray was started with another."""
    variables: dict[str, str] = {}
    """Where S3 is. Credentials never travel."""

    def steered(self, spec: SearchSpec) -> "Job":
        """The job with what a script's worker needs to write steered values on a command line."""
        steered = self.spec.changed(params=spec.params, spellings=spec.spellings)
        return self.model_copy(update={"spec": steered}) if spec.code.command else self

    @property
    def folder(self) -> Place:
        return place(self.output)

    @property
    def threads(self) -> int:
        return math.ceil(self.all_bundles[0].get("CPU") or 1)

    @property
    def all_bundles(self) -> list[dict[str, float]]:
        """Usually one on each node. The worker takes the first, and its code fills the others."""
        return self.bundles or [{"CPU": self.spec.cpu, "GPU": self.gpus}] * self.nodes


@dataclass(frozen=True)
class WorkerSetup:
    """What a process has once it has entered the job."""

    trainable: Any
    context: WorkerContext
    scratch: Path
    """The driver's scratch folder, or this node's copy of it."""


def needed_files(job: Job) -> dict[str, Path]:
    """What a node must have, by its path in that node's copy. Linked weights count as files."""
    scratch = job.scratch
    paths = [*(scratch / "data").rglob("*"), *(scratch / "code").rglob("*")]
    paths += scratch.glob("*.pickle")
    named = {f"code/{name}": Path(str(job.spec.code.folder), name) for name in job.script_files}
    return named | {path.relative_to(scratch).as_posix(): path for path in paths if path.is_file()}


def set_variables(job: Job) -> None:
    """Sets what is needed to reach the search folder. The node's own settings for S3 come first."""
    if job.home:
        os.environ["HOME"] = job.home
    for name, value in job.variables.items():
        os.environ.setdefault(name, value)


def worker_variables(job: Job) -> dict[str, str]:
    # Ray leaves every GPU visible to an actor that reserved none.
    hides = job.spec.policy.hides_gpus and not any(one.get("GPU") for one in job.all_bundles)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if hides else {}
    return hidden | ({"OMP_NUM_THREADS": str(job.threads)} if job.spec.policy.sets_threads else {})


def enter(job: Job) -> WorkerSetup:
    """Sets this process up for the job and imports its code, once."""
    return _enter(job.model_dump_json())


@functools.lru_cache(maxsize=1)
def _enter(text: str) -> WorkerSetup:
    job = Job.model_validate_json(text)
    set_variables(job)
    os.environ.update(worker_variables(job))
    code, backend = job.spec.code, job.spec.chosen_backend
    if backend and code.family:
        code.family.use_backend(backend)
    scratch, space_file = job.scratch, job.space_file
    if job.shipment and not (_sees_drivers_files(job) and _sees_script(job)):
        scratch = unpack(job.shipment)
        space_file = space_file and scratch / "code" / space_file.name
    if code.command and not _sees_script(job):
        code = code.model_copy(update={"folder": str(scratch / "code")})
        (scratch / "code").mkdir(exist_ok=True)
    if code.stored and code.folder not in sys.path:
        sys.path.append(str(code.folder))
    if space_file or code.stored:
        home = space_file.parent if space_file else Path(str(code.folder))
        usercode.import_from_copy(home, scratch / "code")
    if code.stored and not os.access(str(code.folder), os.R_OK):
        sys.path.append(str(scratch / "code"))  # For its packages that have no __init__.py.
    if space_file:
        # What the file draws or reads as it is imported must be the same in every worker.
        random.seed(job.spec.seed)
        np.random.seed(job.spec.seed)
        with chdir(job.launched_in if os.access(job.launched_in, os.X_OK) else "."):
            usercode.import_space_file(space_file)
    model = usercode.load_class(code.model, scratch / PICKLED_MODEL) if code.model else None
    metrics = usercode.load_class(code.metrics, scratch / PICKLED_METRICS) if code.metrics else {}
    context = WorkerContext(
        *(scratch / "data", model, job.threads, job.gpus, job.nodes, backend),
        metrics=tuple(metrics.items()),
        cache=None if job.debug else scratch / "cache" / socket.gethostname(),
        costs=bool({*COSTS} & {*Objective(job.spec).metrics}),
        evaluations=job.spec.evaluations,
        **job.spec.model_dump(include={"metric", "mode", "ensemble", "refit"}),
    )
    return WorkerSetup(code.load(scratch), context, scratch)


def trial_code(job: Job) -> tuple[Any, dict[str, Any]]:
    """The trainable, and the objects in a stored space. A trial may change what it is given."""
    setup, spec = enter(job), job.spec
    packed = setup.scratch / PICKLED_OBJECTS
    objects = pickle.loads(packed.read_bytes()) if packed.exists() else {}
    if isinstance(code := setup.trainable, Script):
        if not code.folder.is_relative_to(setup.scratch):  # Or it runs from the copy.
            check_script(code, setup.scratch / "code", job.script_sources)
        drawn = (name for name, one in spec.params.items() if isinstance(one, Range | Normal))
        return replace(code, spellings=spec.spellings, drawn=frozenset(drawn)), objects
    is_function = spec.code.kind == "function"
    if spec.code.trainable == PICKLED and (is_function or spec.code.stored):
        # A new process has not used its copy yet.
        is_new = not (spec.policy.reuses_workers or job.debug)
        return code if is_new else spec.code.load(setup.scratch), objects
    # On a cluster, `tune.with_parameters` makes its own copies.
    if is_function and code.__module__.startswith("ray.") and job.debug:
        return pickle.loads(pickled(code)), objects
    return code, objects


def _sees_script(job: Job) -> bool:
    folder = Path(job.spec.code.folder or ".") if job.spec.code.command else Path()
    with suppress(OSError):
        for name in job.script_files:
            (folder / name).open("rb").close()
        return os.access(folder, os.R_OK)
    return False


def _sees_drivers_files(job: Job) -> bool:
    """Whether this node sees the scratch folder, and also the weights that its data links to."""
    try:
        paths = [*job.scratch.iterdir(), *(job.scratch / "data").rglob("*")]
        if job.space_file:
            job.space_file.open("rb").close()
    except OSError:
        return False
    return all(path.exists() for path in paths)


# Nodes that lack the driver's files fetch them through Ray's object store.
_BLOCK = 16 * 2**20

Manifest = dict[str, list[Any]]
"""Ray's references to each file's blocks, by its relative path."""


class Shipment:
    """Lets a worker find the references by a name. They cannot travel as JSON."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def manifest(self) -> Manifest:
        return self._manifest


@contextmanager
def shipped(files: Mapping[str, Path]) -> Iterator[str]:
    """Offers the files to all nodes, also to later ones. Gives the name to `unpack` them by."""
    name = f"shipment-{uuid.uuid4().hex[:12]}"
    manifest = {relative: _put(path) for relative, path in files.items()}
    beside_driver = pinned_to(ray.get_runtime_context().get_node_id())
    holder = ray.remote(Shipment).options(name=name, **beside_driver).remote(manifest)
    try:
        yield name
    finally:
        with suppress(ray.exceptions.RayError):
            ray.kill(holder)
            # What this misses goes when the next search comes to that node.
            tasks = [run_on(node.id, _discard, name) for node in live_nodes()]
            ray.wait(tasks, num_returns=len(tasks), timeout=3)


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
