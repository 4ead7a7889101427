"""`search` and `load`: all that Tuneyard does, from Python."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuneyard.core.process import Interrupted, catching_signals, command
from tuneyard.core.s3 import local_copy
from tuneyard.core.scratch import scratch_folder
from tuneyard.engine.cluster import Cluster, open_cluster
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.job import Job
from tuneyard.engine.plan import Plan, plan_confirm
from tuneyard.engine.preflight import Preflight
from tuneyard.engine.ray_executor import run_search
from tuneyard.errors import InputError, SearchFailed, TuneyardError
from tuneyard.models.transformer import hub
from tuneyard.report.progress import Progress, print_plan
from tuneyard.report.summary import confirm_command, print_summary
from tuneyard.report.terminal import Terminal
from tuneyard.search.controller import Controller, RepeatLedger
from tuneyard.search.state import SearchState
from tuneyard.spec.new import plan_new
from tuneyard.spec.resume import plan_resume
from tuneyard.spec.space import SpaceRef, find_space
from tuneyard.store.folder import SearchFolder, latest, remember
from tuneyard.store.results import Results
from tuneyard.tracking.process import MirrorProcess


def run(space: SpaceRef | None, flags: Mapping[str, Any]) -> Results:
    return _carry_out(lambda scratch: _plan(space, flags, scratch))


def confirm(
    folder: SearchFolder, top: int | None, seeds: int | None, flags: Mapping[str, Any]
) -> Results:
    return _carry_out(lambda scratch: plan_confirm(folder, top, seeds, flags, scratch))


def _carry_out(planner: Callable[[Path], Plan]) -> Results:
    terminal = Terminal()
    with catching_signals() as signals, scratch_folder() as scratch:
        plan = planner(scratch)
        folder, repo = plan.folder, plan.command.push
        if repo:
            hub.check_push(repo, plan.spec.code.kind)
        with open_cluster(plan.spec, scratch) as cluster:
            signals.install()
            job = Preflight(cluster, signals, terminal.warn).run(
                plan.spec, folder, scratch, plan.space_file, plan.command.dry_run
            )
            warnings = plan.warnings + _too_small(plan, job)
            print_plan(
                terminal,
                plan.spec,
                folder,
                plan.prepared,
                warnings,
                cluster.allotment,
                plan.shortlist,
            )
            if plan.command.dry_run:
                terminal.say("Dry run: nothing was started or created.")
                return Results(folder.path, SearchState(plan.spec))
            progress = Progress(terminal, cluster.allotment.concurrency)
            with _held(plan, terminal) as mirror, ExitStack() as before_unlocking, progress:
                before_unlocking.callback(cluster.stop)  # No worker may outlive the lock.
                ledger = _ledger(plan, terminal)
                prepare = partial(_prepare_report, ledger.state)
                state = run_search(ledger, cluster, job, progress, signals, prepare)
                if mirror:
                    mirror.hurry()
                _write_report(folder, terminal)
                if plan.command.keep_alive:
                    before_unlocking.pop_all()
            print_summary(terminal, state, folder)
            if repo:
                push_winner(folder, repo, terminal)
            if plan.command.keep_alive:
                _keep_dashboard(cluster, terminal)
    return Results(folder.path, state)


def _keep_dashboard(cluster: Cluster, terminal: Terminal) -> None:
    with suppress(KeyboardInterrupt):
        while (address := cluster.dashboard()) is None:
            time.sleep(0.1)
        if address:
            terminal.say(f"\nThe dashboard stays at http://{address} until Ctrl-C.")
            time.sleep(10**9)


def _plan(space: SpaceRef | None, flags: Mapping[str, Any], scratch: Path) -> Plan:
    flags = dict(flags)
    resume = flags.pop("resume", None)
    found = find_space(space) if space is not None else None
    if resume is True and flags.get("output"):
        resume = flags["output"]
    if resume is True:
        return plan_resume(latest(found.name if found else None), found, flags, scratch)
    if resume:
        return plan_resume(SearchFolder.find(resume), found, flags, scratch)
    if found is None:
        raise InputError(f"Name a space, as in `{command('a')}`, or a search to --resume.")
    return plan_new(found, flags, scratch)


def _ledger(plan: Plan, terminal: Terminal) -> Controller:
    if plan.shortlist is None:
        return Controller(plan.folder, terminal.warn)
    from tuneyard.search.selection import judge  # A search has no need of scipy.

    return RepeatLedger(plan.folder, terminal.warn, plan.shortlist, judge)


def _prepare_report(state: SearchState) -> None:
    """Nearly all of a report's time goes to its imports."""
    with suppress(Exception):  # `_write_report` meets the same error, and words it.
        from tuneyard.report.hyperparameters import preload

        preload(state)


def _write_report(folder: SearchFolder, terminal: Terminal) -> None:
    """A fault here must not fail a finished search."""
    try:
        from tuneyard.report.page import write_report

        write_report(folder)
    except Exception as error:
        terminal.warn(
            f"The report could not be written ({type(error).__name__}: {error}). The results "
            f"are whole. To try again: {command('report', folder)}"
        )


def _too_small(plan: Plan, job: Job) -> list[str]:
    if plan.prepared is None or (job.gpus <= 1 and job.nodes == 1):
        return []
    advice = plan.trainable._too_small(job.scratch / "data", plan.spec.params)
    return [advice] if advice else []


def push_winner(folder: SearchFolder, repo: str, terminal: Terminal) -> None:
    try:
        terminal.say(f"\nPushed the winner to {hub.push(local_copy(folder.best), repo)}")
    except TuneyardError as error:
        again = command("push", folder, "--repo", repo)
        raise SearchFailed(
            f"{error}\n\nThe search is finished. Push again with:\n  {again}"
        ) from None


def _begun(folder: SearchFolder) -> bool:
    """When S3 is out of reach, that must not hide the error or the command that resumes."""
    try:
        return folder.exists()
    except OSError:
        return True


@contextmanager
def _held(plan: Plan, terminal: Terminal) -> Iterator[MirrorProcess | None]:
    """Writes and locks the folder, and mirrors it for as long as the search runs."""
    folder, mirror, interrupted = plan.folder, None, False
    listed = plan.shortlist
    resume = confirm_command(folder, listed) if listed else command("--resume", folder)
    try:
        with folder.lock(terminal.say):
            try:
                plan.write()
            except OSError as error:
                raise SearchFailed(storage_failure(error)) from None
            remember(folder)
            mirror = MirrorProcess(folder, plan.tracking_uri) if plan.tracking_uri else None
            yield mirror
    except Interrupted as interrupt:
        interrupted = True
        if _begun(folder):
            terminal.say(f"\nInterrupted. Committed work is kept. To go on:\n  {resume}")
            interrupt.explained = True
        raise
    except SearchFailed as error:
        if not _begun(folder):
            raise
        if plan.spec.code.file:  # Named, so that a mended file is used.
            resume = command(plan.spec.code.file, "--resume", folder)
        raise SearchFailed(
            f"{error}\n\nAfter mending the code or the machine, go on with:\n  {resume}"
        ) from None
    finally:
        wait = 3 if interrupted or mirror is None else mirror.grace
        if mirror and (problem := mirror.finish(wait, leave_running=not interrupted)):
            terminal.warn(f"{problem} To fill any gaps: {command('sync', folder)}")


if TYPE_CHECKING:
    from tuneyard.models.exported import ExportedModel
    from tuneyard.spec.space import SpaceRef
    from tuneyard.store.results import Results


def search(space: "SpaceRef | None" = None, **flags: Any) -> "Results":
    """Runs a search to its end.

    Args:
        space: A `SearchSpace`, the name of a built-in one, or the path of a space file. It may be
            left out with `resume=`.
        **flags: Any flag or hyperparameter of the command line.

    Raises:
        InputError: Something is wrong with the space, a flag or a file. Nothing was created.
        SearchFailed: The search could not finish. Its folder can be resumed.
    """
    return run(space, flags)


def load(folder: str | os.PathLike[str]) -> "ExportedModel":
    """The winner of a search, given its folder or its `best/`. Needs no Ray."""
    from tuneyard.core.s3 import place
    from tuneyard.models.exported import ExportedModel, open_export

    return ExportedModel(open_export(place(folder)))
