"""Executors decide where trials run. The one that `--debug` uses is here, and Ray's beside it."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from threadpoolctl import threadpool_limits

from tuneyard.core.process import Interrupted, environment
from tuneyard.decisions.controller import Controller
from tuneyard.decisions.records import Key
from tuneyard.decisions.state import SearchState
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import this_machine
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.job import Job, worker_variables
from tuneyard.engine.plan import Plan
from tuneyard.engine.preflight import try_gpus
from tuneyard.engine.program import script_sources
from tuneyard.engine.resources import TrialResources, allot
from tuneyard.engine.worker import Heartbeat, Worker
from tuneyard.errors import InputError, SearchFailed, TrialsFailed
from tuneyard.store.writing import FolderStore


class Watcher(Protocol):
    """Shows the user how a run is going."""

    def say(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...
    def show(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> None: ...


class Executor:
    resources: TrialResources
    """What each trial gets. It is set by `prepare`."""

    def prepare(self, plan: Plan, scratch: Path) -> Job:
        """Checks that the plan can run here, or refuses it. It leaves nothing behind."""
        raise NotImplementedError

    def start(self) -> None:
        """Starts what its workers need. If that fails, the search folder is still untouched."""

    def run(self, controller: Controller, job: Job, watcher: Watcher) -> None:
        """Has workers do the controller's tasks, until it has none."""
        raise NotImplementedError

    def linger(self, say: Callable[[str], None]) -> None:
        """For `--keep_alive`: keeps up whatever there is to look at, until Ctrl-C."""

    def close(self) -> None:
        """Ends its workers. It may be called twice."""


def run_search(
    plan: Plan, executor: Executor, job: Job, watcher: Watcher, planned_at: float | None = None
) -> SearchState:
    """One run of a search, to its end. The caller holds the folder's lock."""
    state = plan.folder.read_state()
    if script := plan.spec.code.script:
        for name, file in script_sources(script).items():
            if (job.scratch / "code" / name).exists():
                job.script_sources[str(name)] = os.path.relpath(file, script.folder)
    source = plan.source(state)
    with closing(FolderStore(plan.folder)) as store:
        controller = Controller(state, store, source, watcher.warn, plan.complete)
        try:
            source.observer.begin(state, str(plan.folder.path))
            controller.begin([*executor.resources.notices, *plan.notices], planned_at)
            try:
                check_not_stopped(state)
                if controller.has_work():
                    executor.run(controller, job, watcher)
            finally:
                source.observer.finish()
            controller.finish()
        except (SearchFailed, InputError, OSError) as error:
            message = storage_failure(error) if isinstance(error, OSError) else str(error)
            # On a full disk even this line may not fit. The search then reads as interrupted.
            with suppress(OSError):
                controller.fail(message)
            kind = TrialsFailed if isinstance(error, TrialsFailed) else SearchFailed
            raise kind(message) from None
    return state


def check_not_stopped(state: SearchState) -> None:
    """A user's request to stop does what Ctrl-C does."""
    if state.stopped:
        raise Interrupted(signal.SIGINT)


class InProcessExecutor(Executor):
    """Runs one trial at a time in this process, with no cluster."""

    def prepare(self, plan: Plan, scratch: Path) -> Job:
        asked = plan.spec
        # A resumed search, or the space, may have settings that were meant for Ray.
        for_ray = ("address", "distributed", "epoch_timeout")
        unused = [name for name in for_ray if getattr(asked, name)]
        gpu = asked.gpu and min(asked.gpu, 1)
        spec = asked.changed(gpu=gpu, distributed=False, num_nodes=None, epoch_timeout=None)
        given = allot(spec, [this_machine()], local=True)
        notices = [*given.notices, *(f"--debug runs without --{name}." for name in unused)]
        if not spec.policy.reuses_workers:
            notices.append("--debug runs every trial in this process, so they share its modules.")
        output, file = str(plan.folder.path), plan.space_file
        job = Job(spec=spec, output=output, scratch=scratch, space_file=file, gpus=given.gpus)
        job.debug = True
        if job.gpus and not plan.command.dry_run and (problem := try_gpus(job)):
            if spec.gpu and spec.strict_resources:
                raise InputError(problem, flag="gpu")
            job.gpus, notices = 0, [*notices, f"Trials run on the CPU. {problem}"]
        self.resources = TrialResources(job.gpus, 1, notices)
        return job

    def run(self, controller: Controller, job: Job, watcher: Watcher) -> None:
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(job.threads))}
        variables |= worker_variables(job) | {"TUNE_ORIG_WORKING_DIR": str(Path.cwd())}
        if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):  # `ray.init` sets it.
            variables["PYTHONBREAKPOINT"] = ""
        # Without a cluster, a Trainable would look for this machine's outside address.
        with environment(**variables), ray_compat.loopback_only(), _threads(job.threads):
            while task := controller.next_task():
                worker = Worker(job.steered(controller.spec), task, lambda beat: None)
                try:
                    while task.key in controller.running:
                        with chdir("."):  # The driver keeps its own working folder.
                            result = worker.step()
                        controller.receive(task.key, result)
                        controller.poll()
                        check_not_stopped(controller.state)
                finally:
                    with chdir("."):
                        worker.close()
                watcher.show(controller.state, {})


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Limits the libraries that were loaded too early to read `OMP_NUM_THREADS`."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        stack.enter_context(threadpool_limits(count))
        yield
