"""Runs each row as a SageMaker training job."""

from collections.abc import Sequence
from typing import Any

from tuneyard.engine.resources import allot
from tuneyard.errors import InputError
from tuneyard.launch.design.faults import Faults
from tuneyard.launch.design.options import Options
from tuneyard.launch.design.plan import Run
from tuneyard.launch.design.table import Design
from tuneyard.launch.sagemaker import launcher
from tuneyard.launch.sagemaker.flags import SageMakerFlags
from tuneyard.launch.sagemaker.machines import machine
from tuneyard.launch.sagemaker.uploads import check_public
from tuneyard.s3 import S3Path
from tuneyard.tracking.address import tracking_uri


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
