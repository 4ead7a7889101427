"""What a worker sets up for one task, be that to train or to export."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tuneyard.core.family import TrialContext, family_of
from tuneyard.core.manifest import FORMAT
from tuneyard.core.scratch import passing_folder
from tuneyard.core.script import Script
from tuneyard.core.usercode import live_config
from tuneyard.decisions.tasks import TrialTask
from tuneyard.engine import ray_compat
from tuneyard.engine.adapters import ClassAdapter, ModelAdapter, TrainableAdapter
from tuneyard.engine.function_adapter import FunctionAdapter
from tuneyard.engine.job import Job, enter, set_variables, trial_code
from tuneyard.engine.script_adapter import ScriptAdapter
from tuneyard.errors import UnfitNode
from tuneyard.store.folder import SearchFolder
from tuneyard.store.logs import logging_to


def adapter_for(code: object) -> type[TrainableAdapter]:
    if isinstance(code, type):
        return ModelAdapter if family_of(code) else ClassAdapter
    return ScriptAdapter if isinstance(code, Script) else FunctionAdapter


class Workspace(ExitStack):
    """A task's log, scratch folder, working folder and code. Closing it undoes them all."""

    def __init__(self, job: Job, task: TrialTask) -> None:
        super().__init__()
        self.job, self.task, self.folder = job, task, SearchFolder(job.folder)
        self._cwd: Path | None = None

    def open(self) -> Path:
        """Sends this process's output to the trial's log. Returns an empty scratch folder."""
        set_variables(self.job)
        if not self.folder.exists():
            # From here, every checkpoint would seem to be missing.
            raise UnfitNode(f"It does not see {self.job.folder}. Mount that folder there.")
        self.enter_context(logging_to(self.folder.log(self.task.key), self.job.debug))
        return Path(self.enter_context(passing_folder()))

    def load_code(self, trial_folder: Path) -> TrainableAdapter:
        job, trial, spec, policy = self.job, self.task.trial, self.job.spec, self.job.spec.policy
        context = TrialContext(
            worker=enter(job).context,
            trial=trial.key,
            seed=trial.seed + len(trial.raised_after),
            draws_anew=trial.raised_after[-1:] == [trial.epoch],
            epochs=spec.stop,
            enter=lambda: enter(job).context,
            space=policy.experiment or spec.space,
            trial_id=trial.named.id,
            trial_name=trial.named.name,
            bundles=job.all_bundles,
            storage=ray_compat.storage_context(self.folder.path, trial.folder),
            pauses=spec.pbt is not None,
            reads_prose=policy.reads_prose,
            seeds_epochs=policy.seeds_epochs,
            is_retry=trial.failures > 0,
        )
        code, objects = trial_code(job)
        # Ray sets the first variable, and reads the second.
        origin = os.environ.get("TUNE_ORIG_WORKING_DIR") or Path.cwd()
        enters = policy.enters_folder and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        self._cwd = trial_folder if enters else Path(origin)
        os.chdir(self._cwd)
        self.callback(os.chdir, origin)
        config = live_config(trial.config, objects)
        adapter = adapter_for(code)(code, config, context, str(trial_folder))
        self.callback(adapter.close)
        return adapter

    @contextmanager
    def in_working_folder(self) -> Iterator[None]:
        """Goes back to where the code last was, since the caller may change folder meanwhile."""
        if self._cwd:
            with suppress(FileNotFoundError):
                os.chdir(self._cwd)
        yield
        with suppress(FileNotFoundError):
            self._cwd = self._cwd and Path.cwd()

    def close(self) -> None:
        with self.in_working_folder():
            self._cwd = None
            super().close()

    def manifest(self, evaluation: int) -> dict[str, Any]:
        """What a checkpoint or an export of this evaluation says about itself."""
        spec, trial = self.job.spec, self.task.trial
        return {
            "format": FORMAT,
            "kind": spec.code.kind,
            "trial": trial.number,
            **({"repeat": trial.repeat} if trial.repeat else {}),
            "epoch": spec.true_epoch(evaluation),
            "config": trial.config,
            "seed": spec.seed,
            "fingerprint": spec.fingerprint,
            **({"held_out": spec.held_out} if spec.held_out else {}),
        }
