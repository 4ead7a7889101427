"""What the terminal prints about a search's results, at its end and for `status`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import box
from rich.table import Table

from tuneyard.core.process import command, program
from tuneyard.core.s3 import S3Path
from tuneyard.decisions.selection import begun_repeats
from tuneyard.decisions.state import SearchState
from tuneyard.report import evidence, goals, tables, verdict
from tuneyard.report.advice import used_up_notice
from tuneyard.report.commands import Commands
from tuneyard.report.confirmation import Confirmation, read_confirmation
from tuneyard.report.review import failures, first_failure, notices, steered
from tuneyard.report.steps import NextSteps
from tuneyard.report.terminal import Terminal, duration, number, plain
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.tracking import sqlite_file
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status

_STYLES = {
    "winner": "bold",
    "running": "cyan",
    **dict.fromkeys(["pruned", "replaced", "stopped"], "dim"),
    **dict.fromkeys(["diverged", "failed"], "red"),
}
_WHY_CONFIRM = {
    "unconfirmed": "was it luck? retrain the finalists on fresh seeds",
    "outdated": "bring the confirmation up to date",
    "tied": "try to break the tie",
}
_warnings_only = ContextVar("warnings_only", default=False)


@contextmanager
def warnings_only() -> Iterator[None]:
    """Cuts summaries down to their warnings, for a caller that sums up many searches itself."""
    token = _warnings_only.set(True)
    try:
        yield
    finally:
        _warnings_only.reset(token)


def print_summary(
    terminal: Terminal,
    state: SearchState,
    folder: SearchFolder,
    running: bool = False,
    rows: int = 12,
) -> None:
    doubts = [*verdict.outside_limits(state), *evidence.baselines_that_win(state)]
    if in_full := not _warnings_only.get():
        _print_results(terminal, state, folder, running, rows)
        _paragraph(terminal, doubts, "yellow")
        _paragraph(terminal, [f"Warning: {warning}" for warning in state.spec.warnings], "yellow")
    else:
        _paragraph(terminal, [*evidence.guessing(state), *doubts], "yellow")
    for notice in notices(state):
        terminal.say("")
        terminal.alert(notice)
    if running or not in_full or folder.is_temporary:
        return
    steps = NextSteps(state, folder)
    if steps.finished and steps.used_up:
        terminal.say(f"\n{used_up_notice(state)}", "yellow")
    terminal.say("\nNext:", "bold")
    for purpose, line in _next_commands(steps, folder):
        terminal.say(f"  # {purpose}", "dim")
        terminal.say(f"  {line}")


def _paragraph(terminal: Terminal, lines: list[str], style: str) -> None:
    if lines:
        terminal.say("\n".join(["", *lines]), style)


def _print_results(
    terminal: Terminal, state: SearchState, folder: SearchFolder, running: bool, rows: int
) -> None:
    status, took = search_status(state, running), duration(state.seconds)
    headline = f"{status} after {took}"
    if state.confirming:
        confirming = duration(state.confirming_seconds)
        headline = f"searched for {took}; confirmation {status} after {confirming}"
    trials = verdict.trial_counts(state, running) or "none yet"
    budget = "" if state.has_time else " The time budget is spent."
    terminal.say(f"\n{folder}: {headline}. Trials: {trials}.{budget}", "bold")
    for sentence in evidence.guessing(state):
        terminal.say(sentence, "bold yellow")
    for line in [*goals.met(state), *steered(state), *verdict.pinned_revisions(state.spec), ""]:
        terminal.say(line)
    if state.trials:
        terminal.draw(drawn(tables.leaderboard(state, running, rows)))
    if front := tables.pareto(state):
        terminal.say("\nThe Pareto front\n", "bold")
        terminal.draw(drawn(front))
    _print_errors(terminal, state)
    if confirmation := read_confirmation(state):
        _print_confirmation(terminal, state, confirmation)
    if winner := state.winner:
        title = "Winner" if status == "finished" else "Best so far"
        score = f"{state.spec.metric} {number(winner.best_score)}"
        style = "bold yellow" if evidence.guessing(state) else "bold green"
        epoch = state.spec.true_epoch(winner.best_epoch)
        terminal.say(f"\n{title}: {winner.name} at epoch {epoch}, {score}", style)
        terminal.say("  " + state.spec.show_config(winner.config, winner.config))
        for sentence in [*verdict.ancestry(state), *verdict.exported_model(state)]:
            terminal.say(sentence)
    for table in filter(None, [tables.beside_baselines(state), tables.by_validation_set(state)]):
        terminal.say("")
        terminal.draw(drawn(table))
    expected = [*evidence.expected_scores(state), *evidence.baseline_standing(state)]
    _paragraph(terminal, expected, "bold")


def drawn(content: tables.Table) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(content.headings):
        is_words = at in content.words
        table.add_column(plain(heading), justify="left" if is_words else "right", overflow="fold")
    for row in content.rows:
        cells = (plain(cell.text, "bold" if cell.best else "") for cell in row.cells)
        table.add_row(*cells, style=_STYLES.get(row.style))
    table.caption, table.caption_justify = content.caption, "left"
    return table


def _print_confirmation(terminal: Terminal, state: SearchState, confirmation: Confirmation) -> None:
    terminal.say("\nConfirmation on fresh seeds\n", "bold")
    terminal.draw(drawn(tables.finalists(state, confirmation)))
    terminal.say("")
    for sentence in confirmation.verdict():
        terminal.say(sentence, "yellow" if sentence == confirmation.outdated else "")
    begun = begun_repeats(state, state.shortlist) if state.shortlist else []
    failed = [repeat for repeat in begun if repeat.ending == "failed"]
    if failed and not (state.ended and state.ended.error):
        terminal.say(f"\n{failed[0].name.capitalize()} failed:\n{failed[0].error}", "red")
        terminal.say("If the machine was at fault, confirm again: failed repeats start afresh.")


def _print_errors(terminal: Terminal, state: SearchState) -> None:
    if state.ended and state.ended.error:
        terminal.say(f"\n{state.ended.error}", "red")
    elif failed := failures(state):
        more = f" (status --json has all {len(failed)} errors)" if len(failed) > 1 else ""
        terminal.say(f"\nTrial {failed[0].number} failed{more}:\n{failed[0].error}", "red")


def _next_commands(steps: NextSteps, folder: SearchFolder) -> Iterator[tuple[str, str]]:
    """What the user may type next, as (purpose, command)."""
    spec, commands = steps.spec, Commands.here(steps.spec, folder)
    here = " (on this machine, not on SageMaker)" if commands.on_sagemaker else ""
    if failed := first_failure(steps.state):
        yield f"see what {failed.name} printed", commands.logs(failed)
    if not steps.finished:
        in_a_job = commands.on_sagemaker and not steps.open_shortlist
        purpose = "follow its job, or go on in a new one" if in_a_job else f"go on{here}"
        yield purpose, commands.go_on(steps.open_shortlist, mended=steps.failed)
        return
    if folder.report.is_file():
        report = f"{folder}/{folder.report.name}"
        if isinstance(folder.path, S3Path):
            download = shlex.join(["aws", "s3", "cp", report, "."])
            yield "see it in pictures: download this, and open it in a browser", download
        else:
            yield "see it in pictures: open this in a browser", report
    if step := steps.confirm:
        yield _WHY_CONFIRM[step.reason] + here, commands.confirm(step.top, step.seeds)
    if steps.can_predict:
        sample = str(spec.data.get("data", "")).startswith("sample:")
        data = spec.data["data"] if sample else "NEW_ROWS.csv"
        yield "predict", command("predict", folder, "--data", data, "--output", "predictions.csv")
        if not sample and spec.code.family and spec.code.family.evaluator:
            yield "score it on labelled rows", command("evaluate", folder, "--data", data)
    if trials := steps.exportable:
        which = "a trial of the front" if spec.further_objectives else "any other trial"
        yield f"export {which}{here}", "\n  ".join(commands.export(one.key) for one in trials)
    if limits := steps.further:
        purpose = "search further, in a new job" if commands.on_sagemaker else "search further"
        yield purpose, commands.resume(limits)
    if spec.tensorboard:
        logs = f"{folder}/{folder.tensorboard.name}"
        yield "see its curves", shlex.join(["tensorboard", "--logdir", logs])
    yield "every trial's history", command("status", folder, "--json")
    if spec.mlflow and sqlite_file(spec.mlflow):
        serve = [program("mlflow"), "ui", "--workers", "1", "--backend-store-uri", spec.mlflow]
        yield "browse it in MLflow", shlex.join(serve)


def what_stays(spec: SearchSpec, folder: SearchFolder) -> str:
    """Says what outlasts the removal of a search's folder."""
    if folder.on_sagemaker():
        stop = command("sagemaker", "stop", folder)
        return (
            f"What was copied to MLflow stays. If its job still waits to start, first run: {stop}"
        )
    if spec.mlflow in (None, "off"):
        return "It ran with MLflow off, so its winner goes with it, unless you copied it by sync."
    registered = f', as does the registered model "{spec.register_as}"' * bool(spec.register_as)
    return f"The runs and any model that it logged stay in MLflow at {spec.mlflow}{registered}."
