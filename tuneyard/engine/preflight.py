"""Readies a cluster for a search, or refuses it, before the search folder is made."""

import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

from tuneyard.core.domains import extremes
from tuneyard.core.family import family_of
from tuneyard.core.s3 import Place, S3Path, endpoint_variables
from tuneyard.core.usercode import live_config
from tuneyard.engine.cluster import Cluster, Waiting, live_nodes, run_on, wait_for
from tuneyard.engine.faults import describe
from tuneyard.engine.gpu_use import may_use_gpu
from tuneyard.engine.job import Job, enter, needed_files, set_variables, shipped
from tuneyard.engine.resources import Node
from tuneyard.errors import InputError
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.storage import STAGING

_OWN_CREDENTIALS = "Each node needs credentials of its own, since Tuneyard sends none."
_SHARED_FOLDER = (
    "Give --output a folder that every node mounts at the same path, or s3://BUCKET/NAME."
)


def check_output(job: Job, nodes: Sequence[Node], waiting: Waiting) -> None:
    """Refuses a folder in which some node cannot read what the driver wrote, and write back."""
    with _probe(job.folder) as probe:
        answers = {node: run_on(node.id, _answer, job, probe, node.id) for node in nodes}
        if answers:
            wait_for(list(answers.values()), waiting)
        for node, answer in answers.items():
            try:
                problem = ray.get(answer)
            except ray.exceptions.RayError as error:
                if node not in live_nodes():
                    continue
                reason = str(error).strip().splitlines()[-1]
                raise InputError(
                    f"The node {node.address} cannot run Tuneyard: {reason}\nInstall Tuneyard's "
                    "libraries on it. If you called ray.init() yourself, pass address= to "
                    "search() instead, so that Tuneyard's own code is sent to the nodes."
                ) from None
            if problem:
                fix = _OWN_CREDENTIALS if isinstance(job.folder, S3Path) else _SHARED_FOLDER
                text = f"The node {node.address} cannot write to {job.folder}: {problem}\n{fix}"
                raise InputError(text, flag="output")


@contextmanager
def _probe(folder: Place) -> Iterator[Place]:
    """A folder that holds the driver's file. Afterwards all is as it was."""
    probe = folder / f"{STAGING}{uuid.uuid4().hex[:12]}"
    places: list[Place] = [folder, *(folder.parents if isinstance(folder, Path) else [])]
    made = [path for path in places if not path.exists()]
    try:
        try:
            storage.make_folder(probe)
            storage.write_file(probe / "driver", "")
        except OSError as error:
            raise InputError(f"{folder} cannot be written. {error}", flag="output") from None
        yield probe
    finally:
        with suppress(OSError):
            storage.remove(probe)
            for path in made:
                if isinstance(path, Path):
                    path.rmdir()  # It fails if another search has begun there meanwhile.
                elif not path.iterdir():
                    path.remove()


def _answer(job: Job, probe: Place, name: str) -> str | None:
    set_variables(job)
    try:
        (probe / "driver").read_bytes()
        storage.write_file(probe / name, "")
    except FileNotFoundError:
        return "it does not see what this machine writes there."
    except OSError as error:
        return str(error)
    return None


@contextmanager
def _reserved(cluster: Cluster, job: Job) -> Iterator[dict[str, Any] | None]:
    """Ray's options for a task on a trial's GPUs. None if the cluster has none free."""
    options = {"num_cpus": job.spec.cpu, "num_gpus": job.gpus}
    if cluster.local:
        yield options
        return
    group = ray.util.placement_group([{"CPU": job.spec.cpu, "GPU": job.gpus}])
    try:
        is_free = group.wait(_FREE_WITHIN)
        yield options | {"scheduling_strategy": InGroup(group)} if is_free else None
    finally:
        ray.util.remove_placement_group(group)


def _ask(
    question: Callable[[Job], str | None], job: Job, options: dict[str, Any], waiting: Waiting
) -> str | None:
    # After one call the process exits, and so gives back the memory that the framework took.
    task = ray.remote(max_calls=1, **options)(question)
    # It is never cancelled: Ray aborts the driver if that coincides with the task's end.
    answer = task.remote(job)
    try:
        wait_for([answer], waiting)
        return ray.get(answer)
    except ray.exceptions.RayError as error:
        return f"The process that tried the GPUs died. Check the GPU driver.\n{error}"


def try_gpus(job: Job) -> str | None:
    """Why the framework cannot use a trial's GPUs."""
    try:
        family = family_of(enter(job).trainable)
        return family.gpu_problem(job.gpus) if family else None
    except Exception as error:
        return f"The GPUs could not be tried.\n{describe(error)}"


def _try_model(job: Job) -> str | None:
    """Why the job's backend cannot train the user's model."""
    try:
        on_cpu = replace(enter(job).context, gpus=0)  # Building and tracing need no card.
        assert job.spec.code.family
        trainer = job.spec.code.family.trainer_class()(on_cpu)
        for config in extremes(job.spec.params):
            trainer.start(live_config(config), seed=0, epochs=1)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    return None


_PATIENCE = 20
"""Seconds after which a check's wait is explained."""
_FREE_WITHIN = 3


def make_job(cluster: Cluster, folder: SearchFolder, space_file: Path | None, dry_run: bool) -> Job:
    """Checks that the cluster can run its search, and offers its nodes the files that they need."""
    spec = cluster.spec
    slow = "A node is slow to start a process. Its logs in Ray's dashboard may say why."
    slow_nodes = _waiting(cluster, lambda: slow)
    cluster.allot(slow_nodes)
    guessed = spec.gpu is None and cluster.resources.gpus and not spec.code.family
    if guessed and not may_use_gpu(spec, space_file):
        cluster.do_without_gpus(
            "Nothing in the code uses a GPU, so trials get none. --gpu 1 would give each one."
        )
    job = Job(
        spec=spec,
        output=str(folder.path),
        scratch=cluster.scratch,
        space_file=space_file,
        gpus=cluster.resources.gpus,
        nodes=cluster.resources.nodes,
        home=os.environ.get("HOME") if cluster.local else None,
        variables=endpoint_variables() if isinstance(folder.path, S3Path) else {},
    )
    if not cluster.alone or isinstance(folder.path, S3Path):
        useful = [node for node in cluster.nodes if node.slots(spec.cpu, job.gpus)]
        check_output(job, [] if cluster.alone else useful, slow_nodes)
    if not (dry_run or cluster.alone):
        if script := spec.code.script:
            inside = filter(script.is_inside, script.files())
            job.script_files = [str(path.relative_to(script.folder)) for path in inside]
        job.shipment = cluster.stack.enter_context(shipped(needed_files(job)))
    return job


def check_gpus(cluster: Cluster, job: Job, backends: Sequence[str]) -> Job:
    """Starts Ray. Gives the job with the first of these backends that can train on the GPUs.

    Cards that are busy, or not up yet, are not waited for. A trial's worker tries its own.
    """
    spec, problems = job.spec, []
    cluster.start()
    slow = _waiting(cluster, lambda: f"The GPUs are yet to be tried. {cluster.explain_wait()}")
    with _reserved(cluster, job) as on_cards:
        for backend in backends:
            tried = job.model_copy(update={"spec": spec.changed(backend=backend)})
            has_fallback = spec.code.model and backend != backends[-1]
            if on_cards and (problem := _ask(try_gpus, tried, on_cards, slow)):
                problems.append(problem)
                continue
            tried_on = tried if on_cards else tried.model_copy(update={"gpus": 0})
            options = on_cards or {"num_cpus": 0}
            if not (has_fallback and (reason := _ask(_try_model, tried_on, options, slow))):
                return tried
            cluster.warn(f"The model does not run on {backend}. {reason}")
    if spec.gpu and (spec.strict_resources or not cluster.local):
        raise InputError(problems[0], flag="gpu")
    cluster.do_without_gpus(f"Trials run on the CPU. {problems[0]}")
    job.gpus, job.nodes = cluster.resources.gpus, cluster.resources.nodes
    return job


def _waiting(cluster: Cluster, explanation: Callable[[], str]) -> Waiting:
    explain_once = functools.cache(lambda: cluster.warn(explanation()))
    return lambda seconds: explain_once() if seconds > _PATIENCE else None
