"""A search from its first step to its last."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.core.family import publisher
from tuneyard.core.process import Interrupted, catching_signals, check_no_library_is_hidden, command
from tuneyard.core.s3 import local_copy
from tuneyard.core.scratch import scratch_folder
from tuneyard.core.usercode import import_from_copy
from tuneyard.decisions.state import SearchState
from tuneyard.engine.executor import Executor, InProcessExecutor, run_search
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.plan import Plan, plan_search
from tuneyard.engine.ray_executor import RayExecutor
from tuneyard.errors import SearchFailed, TuneyardError, about_flag
from tuneyard.report import hyperparameters, page
from tuneyard.report.commands import Commands
from tuneyard.report.plan import print_plan
from tuneyard.report.progress import Progress
from tuneyard.report.summary import print_summary
from tuneyard.report.terminal import Terminal
from tuneyard.spec.space import SpaceRef
from tuneyard.store.folder import SearchFolder, remember
from tuneyard.store.results import Results
from tuneyard.tracking.process import MirrorProcess


def search(space: SpaceRef | None = None, **flags: Any) -> Results:
    """Runs a search to its end.

    Args:
        space: A `SearchSpace`, the name of a built-in one, or the path of a space file. It may be
            left out with `resume=`.
        **flags: Any flag or hyperparameter of the command line.

    Raises:
        InputError: Something is wrong with the space, a flag or a file. Nothing was created.
        SearchFailed: The search could not finish. Its folder can be resumed.
    """
    return carry_out(lambda scratch: plan_search(space, flags, scratch))


def carry_out(planner: Callable[[Path], Plan]) -> Results:
    """Plans a search in a scratch folder, runs it and writes its report."""
    check_no_library_is_hidden()
    terminal, began = Terminal(), time.time()
    with (
        catching_signals() as signals,
        scratch_folder() as scratch,
        ExitStack() as afterwards,
    ):
        afterwards.callback(import_from_copy, scratch, None)
        plan = planner(scratch)
        folder, given = plan.folder, plan.command
        if given.push:
            with about_flag("push"):
                publisher(plan.family).check_push(given.push)
        if given.debug:
            executor: Executor = InProcessExecutor()
        else:
            executor = RayExecutor(signals, terminal.warn, hyperparameters.preload)
        with closing(executor):
            job = executor.prepare(plan, scratch)
            plan = replace(plan, spec=plan.spec.changed(backend=job.spec.backend))
            print_plan(terminal, plan, executor.resources, scratch)
            if given.dry_run:
                terminal.say("Dry run: nothing was started or created.")
                return Results(folder.path, SearchState(plan.spec))
            executor.start()
            progress = Progress(terminal, executor.resources.concurrency, live=not given.debug)
            with _held(plan, terminal) as mirror, ExitStack() as before_unlocking, progress:
                before_unlocking.callback(executor.close)  # No worker may outlive the lock.
                state = run_search(plan, executor, job, progress, began)
                if mirror:
                    mirror.hurry()
                _write_report(folder, terminal)
                if given.keep_alive:
                    before_unlocking.pop_all()
            print_summary(terminal, state, folder)
            if given.push:
                push_winner(folder, given.push, terminal)
            if given.keep_alive:
                executor.linger(terminal.say)
    return Results(folder.path, state)


def _write_report(folder: SearchFolder, terminal: Terminal) -> None:
    """Writes report.html. A fault here must not fail a finished search."""
    try:
        page.write_report(folder)
    except Exception as error:
        terminal.warn(
            f"The report could not be written ({type(error).__name__}: {error}). The results "
            f"are whole. To try again: {command('report', folder)}"
        )


def push_winner(folder: SearchFolder, repo: str, terminal: Terminal) -> None:
    try:
        url = publisher(folder.read_spec().code.family).push(local_copy(folder.best), repo)
        terminal.say(f"\nPushed the winner to {url}")
    except TuneyardError as error:
        again = command("push", folder, "--repo", repo)
        raise SearchFailed(
            f"{error}\n\nThe search is finished. Push again with:\n  {again}"
        ) from None


def _begun(folder: SearchFolder) -> bool:
    """Whether the folder exists. S3 being out of reach must not hide the command that resumes."""
    try:
        return folder.exists()
    except OSError:
        return True


@contextmanager
def _held(plan: Plan, terminal: Terminal) -> Iterator[MirrorProcess | None]:
    """Writes and locks the folder, and mirrors it for as long as the search runs."""
    folder, mirror, interrupted = plan.folder, None, False
    try:
        with folder.lock(terminal.say), ExitStack() as followers:
            try:
                plan.write()
            except OSError as error:
                raise SearchFailed(storage_failure(error)) from None
            remember(folder)
            mirror = MirrorProcess(folder, plan.tracking_uri) if plan.tracking_uri else None
            if plan.spec.tensorboard:
                from tuneyard.tracking.tensorboard import following

                followers.enter_context(following(folder, terminal.warn))
            yield mirror
    except Interrupted as interrupt:
        interrupted = True
        if _begun(folder):
            line = Commands.here(plan.spec, folder).go_on(plan.shortlist)
            terminal.say(f"\nInterrupted. Committed work is kept. To go on:\n  {line}")
            interrupt.explained = True
        raise
    except SearchFailed as error:
        if not _begun(folder):
            raise
        line = Commands.here(plan.spec, folder).go_on(plan.shortlist, mended=True)
        raise type(error)(
            f"{error}\n\nAfter mending the code or the machine, go on with:\n  {line}"
        ) from None
    finally:
        wait = 3 if interrupted or mirror is None else mirror.grace
        if mirror and (problem := mirror.finish(wait, leave_running=not interrupted)):
            terminal.warn(f"{problem} To fill any gaps: {command('sync', folder)}")
