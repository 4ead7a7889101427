"""A search from its first step to its last."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from tuneyard.core.declaring import unknown_flag
from tuneyard.core.family import publisher
from tuneyard.core.flags import EXPORT_FLAGS
from tuneyard.core.process import (
    Interrupted,
    Signals,
    catching_signals,
    check_no_library_is_hidden,
    command,
)
from tuneyard.core.s3 import local_copy, place
from tuneyard.core.scratch import scratch_folder
from tuneyard.core.usercode import import_from_copy
from tuneyard.decisions.state import SearchState
from tuneyard.engine.executor import Executor, InProcessExecutor, run_search
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.job import Job
from tuneyard.engine.plan import Plan, plan_search
from tuneyard.engine.ray_executor import RayExecutor
from tuneyard.engine.trial_export import plan_export
from tuneyard.errors import InputError, SearchFailed, TrialsFailed, TuneyardError, about_flag
from tuneyard.report import hyperparameters, page
from tuneyard.report.commands import Commands, needs_python
from tuneyard.report.plan import print_plan
from tuneyard.report.progress import Progress
from tuneyard.report.summary import print_summary
from tuneyard.report.terminal import Terminal
from tuneyard.report.trial_export import print_export, print_export_plan
from tuneyard.service import detaching
from tuneyard.spec.space import SpaceRef, find_space
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder, remember
from tuneyard.store.results import Best, Results, best
from tuneyard.tracking.process import MirrorProcess

_Plan = TypeVar("_Plan", bound=Plan)


def search(space: SpaceRef | None = None, **flags: Any) -> Results:
    """Runs a search to its end. With `detach=True`, it returns once the search has begun.

    Args:
        space: A `SearchSpace`, the name of a built-in one, or the path of a space file. It may be
            left out with `resume=`.
        **flags: Any flag or hyperparameter of the command line.

    Raises:
        InputError: Something is wrong with the space, a flag or a file. Nothing was created.
        SearchFailed: The search could not finish. Its folder can be resumed.
    """
    return carry_out(lambda scratch: plan_search(space, flags, scratch))


def carry_out(planner: Callable[[Path], Plan], terminal: Terminal | None = None) -> Results:
    """Plans a search in a scratch folder, and runs it or has another process do so."""
    terminal, began = terminal or Terminal(), time.time()
    with _planned(planner) as (plan, scratch, signals):
        if supervised := detaching.handed_over(plan):
            return _run(supervised, scratch, signals, terminal, began)
        if not (detaching.jobs_address(plan) or (plan.command.detach and not plan.command.dry_run)):
            return _run(plan, scratch, signals, terminal, began)
        detaching.hand_over(plan, scratch, terminal)
    state = SearchState(plan.spec) if plan.command.dry_run else plan.folder.read_state()
    return Results(plan.folder.path, state)


def _run(plan: Plan, scratch: Path, signals: Signals, terminal: Terminal, began: float) -> Results:
    """Runs a search in this process, and writes its report."""
    with _prepared(plan, scratch, signals, terminal) as (plan, executor, job):
        folder, given = plan.folder, plan.command
        print_plan(terminal, plan, executor.resources, job.scratch)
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
            if not folder.is_temporary:
                _write_report(folder, terminal)
            if given.keep_alive:
                before_unlocking.pop_all()
        print_summary(terminal, state, folder)
        if given.push:
            push_winner(folder, given.push, terminal)
        if given.keep_alive:
            executor.linger(terminal.say)
    return Results(folder.path, state)


def export(
    folder: str | os.PathLike[str],
    trial: int | str,
    output: str | os.PathLike[str],
    space: SpaceRef | None = None,
    **flags: Any,
) -> Best:
    """Writes any trial of a search as a model, and returns its scores.

    If its checkpoint is gone, the trial is trained again. After a kill, the same call goes on.

    Args:
        space: Needed only if the search's space was defined in a notebook or a script.
        **flags: Those of the command `export`.
    """
    origin, terminal = SearchFolder.find(folder), Terminal()
    for name in flags.keys() - set(EXPORT_FLAGS):
        raise unknown_flag(name, EXPORT_FLAGS)
    if space is None and needs_python(spec := origin.read_spec(), origin):
        raise InputError(
            f"{spec.space} was defined in a notebook or script. Define it again there, and call "
            f"{Commands(spec, origin).export(trial, output)}."
        )
    found = None if space is None else find_space(space, origin.read_spec().chosen_backend)
    planner = partial(plan_export, origin, str(trial), place(output), found, flags)
    with _planned(planner) as planned, _prepared(*planned, terminal) as (plan, executor, job):
        print_export_plan(terminal, plan, executor.resources)
        executor.start()
        progress = Progress(terminal, 1, live=not plan.runs_here)
        try:
            with plan.folder.lock(terminal.say), closing(executor), progress:
                plan.write()
                state = run_search(plan, executor, job, progress)
                plan.deliver()
        except OSError as error:
            raise SearchFailed(storage_failure(error)) from None
        except TrialsFailed:
            storage.remove(plan.folder.path)  # There is nothing to go on from.
            raise
    storage.remove(plan.folder.path)
    print_export(terminal, state, plan.trial, str(output))
    return cast(Best, best(state))


@contextmanager
def _planned(planner: Callable[[Path], _Plan]) -> Iterator[tuple[_Plan, Path, Signals]]:
    """Makes the plan in a scratch folder. Nothing is created yet."""
    check_no_library_is_hidden()
    with catching_signals() as signals, scratch_folder() as scratch, ExitStack() as afterwards:
        afterwards.callback(import_from_copy, scratch, None)
        plan = planner(scratch)
        if plan.command.push:
            with about_flag("push"):
                publisher(plan.family).check_push(plan.command.push)
        yield plan, scratch, signals


@contextmanager
def _prepared(
    plan: _Plan, scratch: Path, signals: Signals, terminal: Terminal
) -> Iterator[tuple[_Plan, Executor, Job]]:
    """Checks that the plan can run on this machine or its cluster."""
    if plan.runs_here:
        executor: Executor = InProcessExecutor()
    else:
        executor = RayExecutor(signals, terminal.warn, hyperparameters.preload)
    with closing(executor):
        job = executor.prepare(plan, scratch)
        yield replace(plan, spec=plan.spec.changed(backend=job.spec.backend)), executor, job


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
    """Whether there is a folder to resume. S3 being out of reach must not hide how to."""
    try:
        return folder.exists() and not folder.is_temporary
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
