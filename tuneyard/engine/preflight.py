"""Readies a cluster for a search, or refuses it, before the search folder is made."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tuneyard.engine import checks
from tuneyard.engine.cluster import Cluster
from tuneyard.engine.entry import needed_files
from tuneyard.engine.messages import Job
from tuneyard.engine.shipping import shipped
from tuneyard.engine.signals import Signals
from tuneyard.errors import InputError
from tuneyard.s3 import S3Path
from tuneyard.s3.connection import whereabouts
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder

_PATIENCE = 20
"""Seconds after which a check's wait is explained."""


class Preflight:
    def __init__(self, cluster: Cluster, signals: Signals, warn: Callable[[str], None]) -> None:
        self._cluster, self._signals, self._warn = cluster, signals, warn

    def run(
        self,
        spec: SearchSpec,
        folder: SearchFolder,
        scratch: Path,
        space_file: Path | None,
        dry_run: bool,
        gpu_backends: Sequence[str] = (),
    ) -> Job:
        """A dry run starts no Ray and takes no GPU, so it does not try the GPUs.

        The job's spec has the first of `gpu_backends` that can train on the GPUs, if any can.
        """
        cluster = self._cluster
        slow = "A node is slow to start a process. Its logs in Ray's dashboard may say why."
        slow_nodes = self._waiting(lambda: slow, _PATIENCE)
        cluster.allot(slow_nodes)
        job = Job(
            spec=spec,
            output=str(folder.path),
            scratch=scratch,
            space_file=space_file,
            gpus=cluster.allotment.gpus,
            nodes=cluster.allotment.nodes,
            home=os.environ.get("HOME") if cluster.local else None,
            variables=whereabouts() if isinstance(folder.path, S3Path) else {},
        )
        if not cluster.alone or isinstance(folder.path, S3Path):
            useful = [node for node in cluster.nodes if node.slots(spec.cpu, job.gpus)]
            checks.check_output(job, [] if cluster.alone else useful, slow_nodes)
        if dry_run:
            return job
        if not cluster.alone:
            job.shipment = cluster.stack.enter_context(shipped(needed_files(scratch, space_file)))
        if job.gpus and spec.code.kind != "plain":
            job = self._check_gpus(job, gpu_backends or [spec.backend])
        return job.model_copy(
            update={"gpus": cluster.allotment.gpus, "nodes": cluster.allotment.nodes}
        )

    def _check_gpus(self, job: Job, backends: Sequence[str]) -> Job:
        cluster, spec = self._cluster, job.spec
        cluster.start(self._signals)
        waiting = self._waiting(
            lambda: f"The GPUs are yet to be tried. {cluster.explain_wait()}",
            _PATIENCE if cluster.has_room() else 0,
        )
        problems = []
        for backend in backends:
            tried = job.model_copy(update={"spec": spec.model_copy(update={"backend": backend})})
            has_fallback = spec.code.model and backend != backends[-1]
            if problem := checks.gpu_problem(tried, waiting):
                problems.append(problem)
            elif has_fallback and (reason := checks.model_problem(tried, waiting)):
                self._warn(f"The model does not run on {backend}. {reason}")
            else:
                return tried
        if spec.gpu and (spec.strict_resources or not cluster.local):
            raise InputError(problems[0])
        cluster.do_without_gpus(f"Trials run on the CPU. {problems[0]}")
        return job

    def _waiting(self, explanation: Callable[[], str], patience: float) -> checks.Waiting:
        explained = False

        def waiting(seconds: float) -> None:
            nonlocal explained
            if not explained and seconds > patience:
                explained = True
                self._warn(explanation())

        return waiting
