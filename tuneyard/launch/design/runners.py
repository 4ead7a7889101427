"""Runs a design's rows, on Ray or as SageMaker jobs."""

import os
from collections.abc import Sequence
from typing import Any

from tuneyard import api
from tuneyard.core.process import catching_signals
from tuneyard.core.s3 import S3Path
from tuneyard.core.scratch import scratch_folder
from tuneyard.engine.cluster import open_cluster
from tuneyard.engine.preflight import Preflight
from tuneyard.engine.resources import allot
from tuneyard.errors import InputError
from tuneyard.launch.design.options import Options
from tuneyard.launch.design.plan import Run
from tuneyard.launch.design.table import Design, Faults
from tuneyard.launch.sagemaker import launcher
from tuneyard.launch.sagemaker.packing import check_public
from tuneyard.launch.sagemaker.settings import SageMakerFlags, machine
from tuneyard.report.terminal import Terminal
from tuneyard.spec.tracking import tracking_uri
from tuneyard.store.folder import SearchFolder


class OnRay:
    def __init__(self, options: Options, terminal: Terminal) -> None:
        self._options, self._terminal, self._flags = options, terminal, dict(options.running)
        # Said outright, or a resumed row would go back to the cluster that it began on.
        self._flags.setdefault("address", os.environ.get("RAY_ADDRESS") or "local")

    def check(self, design: Design, runs: Sequence[Run]) -> None:
        """Whether the cluster has the nodes for every row, and they can write the folders."""
        tracking_uri(self._flags.get("mlflow"))
        spec, faults = self._options.bare_spec(), Faults(design.table)
        with (
            catching_signals() as signals,
            scratch_folder() as scratch,
            open_cluster(spec, scratch) as cluster,
        ):
            signals.install()
            try:
                cluster.allot(lambda seconds: None)
            except InputError as error:
                advice = ", or leave out --strict_resources"
                raise InputError(str(error).replace(advice, "")) from None
            for run in runs:
                spanning = spec.model_copy(update={"num_nodes": run.row.num_nodes})
                with faults.blaming(run.row.number, design.headings["num_nodes"]):
                    allot(spanning, cluster.nodes, cluster.local, cluster.autoscales)
            faults.refuse()
            preflight = Preflight(cluster, signals, self._terminal.warn)
            for home in {run.folder.path.parent.parent for run in runs}:
                preflight.run(spec, SearchFolder(home), scratch, None, dry_run=True)

    def run(self, run: Run) -> None:
        address = str(run.folder.path)
        if run.folder.exists():
            api.search("text", resume=address, data=run.flags["data"], **self._flags)
        else:
            api.search("text", output=address, **run.flags, **self._flags)


class OnSageMaker:
    def __init__(self, options: Options, job: SageMakerFlags) -> None:
        self._options, self._running, self._job = options, options.running, job

    def check(self, design: Design, runs: Sequence[Run]) -> None:
        tracking_uri(self._running.get("mlflow"))
        faults = Faults(design.table)
        for run in runs:
            with faults.blaming(run.row.number, design.headings.get("s3_bucket", "s3_bucket")):
                if not isinstance(run.folder.path, S3Path):
                    raise InputError("A job needs one. Fill it in, or give --bucket.")
        faults.refuse()
        for run in {run.folder.path.parent: run for run in runs}.values():
            launcher.check_account(self._job, self._flags(run))
        try:
            allot(self._options.bare_spec(), [machine(self._job.instance_type)], local=False)
        except InputError as error:
            raise InputError(f"With --instance_type {self._job.instance_type}: {error}") from None
        for run in {run.flags["model_name_or_path"]: run for run in reversed(runs)}.values():
            with faults.blaming(run.row.number, design.headings["automodel_name"]):
                check_public(run.flags)
        faults.refuse()

    def run(self, run: Run) -> None:
        launcher.run_job("text", self._flags(run), self._job)

    def _flags(self, run: Run) -> dict[str, Any]:
        return run.flags | self._running | {"output": str(run.folder.path)}
