"""What the terminal prints about a search's results, at its end and for `status`."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from rich import box
from rich.table import Table

from tuneyard.core.process import command, program
from tuneyard.core.s3 import S3Path
from tuneyard.decisions.records import Shortlist
from tuneyard.decisions.selection import SEEDS, TOP, begun_repeats, default_trial
from tuneyard.decisions.state import SearchState
from tuneyard.report import advice, evidence, tables
from tuneyard.report.commands import can_confirm, needs_python, python_call
from tuneyard.report.review import Confirmation, has_metric, read_confirmation
from tuneyard.report.terminal import Terminal, counted, duration, number, plain
from tuneyard.report.verdict import (
    ancestry,
    exported_model,
    goal,
    outside_limits,
    pinned_revisions,
    trial_counts,
)
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.tracking import sqlite_file
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status

_STYLES = {
    "winner": "bold",
    "running": "cyan",
    **dict.fromkeys(["pruned", "replaced"], "dim"),
    **dict.fromkeys(["diverged", "failed"], "red"),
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
    if not _warnings_only.get():
        _print_results(terminal, state, folder, running, rows)
    alone = evidence.guessing(state) if _warnings_only.get() else []
    if beaten := [*alone, *outside_limits(state), *evidence.baselines_that_win(state)]:
        terminal.say("\n".join(["", *beaten]), "yellow")
    for at, warning in enumerate([] if _warnings_only.get() else state.spec.warnings):
        terminal.say("\n" * (at == 0) + f"Warning: {warning}", "yellow")
    for notice in state.runs[-1].notices if state.runs else []:
        terminal.say("")
        terminal.alert(notice)
    if running or _warnings_only.get():
        return
    status = search_status(state, running)
    if status == "finished" and (used_up := advice.used_up(state)):
        terminal.say(f"\n{used_up}", "yellow")
    terminal.say("\nNext:", "bold")
    for purpose, line in [*_log_step(state, folder), *_next_steps(state, folder, status)]:
        terminal.say(f"  # {purpose}", "dim")
        terminal.say(f"  {line}")


def _print_results(
    terminal: Terminal, state: SearchState, folder: SearchFolder, running: bool, rows: int
) -> None:
    status, took = search_status(state, running), duration(state.seconds)
    headline = f"{status} after {took}"
    if state.confirming:
        confirming = duration(state.confirming_seconds)
        headline = f"searched for {took}; confirmation {status} after {confirming}"
    trials = trial_counts(state, running) or "none yet"
    budget = " The time budget is spent." if advice.budget_spent(state) else ""
    terminal.say(f"\n{folder}: {headline}. Trials: {trials}.{budget}", "bold")
    for sentence in evidence.guessing(state):
        terminal.say(sentence, "bold yellow")
    for line in [*goal(state), *pinned_revisions(state.spec), ""]:
        terminal.say(line)
    if state.trials:
        terminal.draw(leaderboard(state, running, rows))
    if front := tables.pareto(state):
        terminal.say("\nThe Pareto front\n", "bold")
        terminal.draw(drawn(front))
    _print_errors(terminal, state)
    if confirmation := read_confirmation(state):
        _print_confirmation(terminal, state, confirmation)
    if winner := state.winner:
        terminal.say(
            f"\n{'Winner' if status == 'finished' else 'Best so far'}: {winner.name} at "
            f"epoch {winner.best_epoch}, {state.spec.metric} {number(winner.best_score)}",
            "bold yellow" if evidence.guessing(state) else "bold green",
        )
        terminal.say("  " + state.spec.show_config(winner.config, winner.config))
        for sentence in [*ancestry(state), *exported_model(state)]:
            terminal.say(sentence)
    for table in filter(None, [tables.beside_baselines(state), tables.by_validation_set(state)]):
        terminal.say("")
        terminal.draw(drawn(table))
    if shown := [*evidence.expected_scores(state), *evidence.baseline_standing(state)]:
        terminal.say("\n".join(["", *shown]), "bold")


def drawn(content: tables.Table) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(content.headings):
        table.add_column(
            plain(heading), justify="left" if at in content.words else "right", overflow="fold"
        )
    for row in content.rows:
        cells = (plain(cell.text, "bold" if cell.best else "") for cell in row.cells)
        table.add_row(*cells, style=_STYLES.get(row.style))
    return table


def leaderboard(state: SearchState, running: bool, limit: int) -> Table:
    table = drawn(tables.leaderboard(state, running, limit))
    if len(state.trials) > limit:
        table.caption, table.caption_justify = f"and {len(state.trials) - limit} more", "left"
    return table


def finalists_table(state: SearchState, confirmation: Confirmation) -> Table:
    return drawn(tables.finalists(state, confirmation))


def _print_confirmation(terminal: Terminal, state: SearchState, confirmation: Confirmation) -> None:
    terminal.say("\nConfirmation on fresh seeds\n", "bold")
    terminal.draw(finalists_table(state, confirmation))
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
    elif failed := [trial for trial in state.trials.values() if trial.ending == "failed"]:
        more = f" (status --json has all {len(failed)} errors)" if len(failed) > 1 else ""
        terminal.say(f"\nTrial {failed[0].number} failed{more}:\n{failed[0].error}", "red")


def _confirm_steps(state: SearchState, folder: SearchFolder) -> list[tuple[str, str]]:
    confirmation = read_confirmation(state)
    if not (can_confirm(state.spec, folder) and has_metric(state.spec)):
        return []
    if confirmation is None:
        return [("was it luck? retrain the finalists on fresh seeds", command("confirm", folder))]
    if confirmation.outdated or not confirmation.complete:
        return [("bring the confirmation up to date", command("confirm", folder))]
    if confirmation.tied and len(set(confirmation.finalists[0].scores)) > 1:
        more = command("confirm", folder, "--seeds", 2 * confirmation.seeds)
        return [("try to break the tie", more)]
    return []


def _report_step(folder: SearchFolder) -> tuple[str, str]:
    report = f"{folder}/{folder.report.name}"
    if isinstance(folder.path, S3Path):
        download = shlex.join(["aws", "s3", "cp", report, "."])
        return "see it in pictures: download this, and open it in a browser", download
    return "see it in pictures: open this in a browser", report


def _log_step(state: SearchState, folder: SearchFolder) -> list[tuple[str, str]]:
    if (failed := advice.first_failure(state)) is None:
        return []
    return [(f"see what {failed.name} printed", command("logs", folder, "--trial", failed.key))]


def resume_line(spec: SearchSpec, folder: SearchFolder, flags: Mapping[str, float]) -> str:
    if needs_python(spec, folder):
        return python_call({"resume": str(folder), **flags}, {})
    more = [word for name, value in flags.items() for word in (f"--{name}", f"{value:.12g}")]
    return command(*["sagemaker"] * folder.on_sagemaker(), "--resume", folder, *more)


def _next_steps(state: SearchState, folder: SearchFolder, status: str) -> list[tuple[str, str]]:
    spec, steps = state.spec, []
    in_a_job = folder.on_sagemaker()
    here = " (on this machine, not on SageMaker)" if in_a_job else ""
    if status != "finished":
        if listed := state.runs[-1].shortlist if state.runs else None:
            return [(f"go on{here}", confirm_command(folder, listed))]
        purpose = "follow its job, or go on in a new one" if in_a_job else "go on"
        return [(purpose, resume_line(spec, folder, {}))]
    if folder.report.is_file():
        steps.append(_report_step(folder))
    steps += [(purpose + here, line) for purpose, line in _confirm_steps(state, folder)]
    if spec.code.family:
        sample = str(spec.data.get("data", "")).startswith("sample:")
        data = spec.data["data"] if sample else "NEW_ROWS.csv"
        steps.append(
            ("predict", command("predict", folder, "--data", data, "--output", "predictions.csv"))
        )
    limits = {} if advice.used_up(state) else advice.more_trials(state)
    limits |= {"plateau": 2 * spec.plateau} if state.goal_met == "plateau" else {}
    if (limits or advice.cut_by_budget(state)) and state.goal_met != "target_score":
        purpose = "search further, in a new job" if in_a_job else "search further"
        steps.append((purpose, resume_line(spec, folder, limits | advice.more_time(state))))
    if spec.tensorboard:
        logs = f"{folder}/{folder.tensorboard.name}"
        steps.append(("see its curves", shlex.join(["tensorboard", "--logdir", logs])))
    steps.append(("every trial's history", command("status", folder, "--json")))
    if spec.mlflow and sqlite_file(spec.mlflow):
        serve = [program("mlflow"), "ui", "--workers", "1", "--backend-store-uri", spec.mlflow]
        steps.append(("browse it in MLflow", shlex.join(serve)))
    return steps


def confirm_command(folder: SearchFolder, listed: Shortlist) -> str:
    top = [] if listed.top == TOP else ["--top", listed.top]
    seeds = [] if listed.seeds == SEEDS else ["--seeds", listed.seeds]
    return command("confirm", folder, *top, *seeds)


def what_stays(spec: SearchSpec, folder: SearchFolder) -> str:
    """Of a search that is removed."""
    if folder.on_sagemaker():
        stop = command("sagemaker", "stop", folder)
        return (
            f"What was copied to MLflow stays. If its job still waits to start, first run: {stop}"
        )
    if spec.mlflow in (None, "off"):
        return "It ran with MLflow off, so its winner goes with it, unless you copied it by sync."
    registered = f', as does the registered model "{spec.register_as}"' * bool(spec.register_as)
    return f"The runs and any model that it logged stay in MLflow at {spec.mlflow}{registered}."


def epoch_limit(spec: SearchSpec) -> str:
    return f"At most {counted(spec.stop, 'epoch')} each" if spec.limited else "Each runs to its end"


def outline(state: SearchState, listed: Shortlist) -> list[str]:
    """The plan of a confirmation."""
    spec, default = state.spec, default_trial(state)
    begun = begun_repeats(state, listed)
    done = sum(one.ending not in (None, "failed") and not state.cut_short(one) for one in begun)
    pruned = any(trial.ending == "pruned" for trial in state.trials.values())
    best = "lowest" if spec.mode == "min" else "highest"
    lines = [
        f"{counted(len(listed.trials), 'finalist')} on {listed.seeds} fresh seeds each, ranked by "
        f"the {best} mean {spec.metric}" + (f"; {done} repeats are done already" if done else ""),
        epoch_limit(spec)
        + (f"; patience {spec.patience}" if spec.patience else "")
        + ("; none is pruned" if pruned else ""),
    ]
    for trial in map(state.find, listed.trials):
        role = " (the default point)" if trial is default else ""
        lines.append(
            f"{trial.name}{role}: {spec.show_config(trial.config, spec.searched)}".rstrip(": ")
        )
    return lines
