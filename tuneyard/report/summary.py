"""What is printed about a search's results, at its end and by `status`."""

import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.table import Table

from tuneyard.core.domains import show
from tuneyard.core.process import command, program
from tuneyard.core.s3 import S3Path
from tuneyard.report import terminal as tables
from tuneyard.report.review import Confirmation, read_confirmation
from tuneyard.report.terminal import Terminal, counted, new_table, number, plain, settings
from tuneyard.search.objective import objective_of
from tuneyard.search.records import Finalist, Shortlist
from tuneyard.search.schedulers import rungs
from tuneyard.search.selection import LEVEL, SEEDS, TOP, begun_repeats, default_trial
from tuneyard.search.state import SearchState
from tuneyard.spec.tracking import sqlite_file
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import search_status, trial_status


def confirm_command(folder: SearchFolder, listed: Shortlist) -> str:
    top = [] if listed.top == TOP else ["--top", listed.top]
    seeds = [] if listed.seeds == SEEDS else ["--seeds", listed.seeds]
    return command("confirm", folder, *top, *seeds)


def outline(state: SearchState, listed: Shortlist) -> list[str]:
    spec, default = state.spec, default_trial(state)
    begun = begun_repeats(state, listed)
    done = sum(one.ending not in (None, "failed") and not state.cut_short(one) for one in begun)
    best = "lowest" if spec.mode == "min" else "highest"
    lines = [
        f"{counted(len(listed.trials), 'finalist')} on {listed.seeds} fresh seeds each, ranked by "
        f"the {best} mean {spec.metric}" + (f"; {done} repeats are done already" if done else ""),
        f"At most {counted(spec.stop, 'epoch')} each"
        + (f"; patience {spec.patience}" if spec.patience else "")
        + ("; none is pruned" if rungs(spec) else ""),
    ]
    for trial in map(state.find, listed.trials):
        role = " (the default point)" if trial is default else ""
        lines.append(f"{trial.name}{role}: {settings(trial.config, spec.searched)}".rstrip(": "))
    return lines


def finalists_table(state: SearchState, confirmation: Confirmation) -> Table:
    searched = state.spec.searched
    interval = [f"{LEVEL:.0%} interval"] if confirmation.complete else []
    headings = [f"mean {confirmation.metric}", *interval, "seeds", *searched]
    table = new_table("trial", "", *headings, left=2)
    for finalist in confirmation.finalists:
        bounds = " to ".join(map(number, finalist.interval)) if finalist.interval else "-"
        cells = [
            f"{finalist.trial}{' (default)' if finalist.is_default else ''}",
            _standing(confirmation, finalist),
            number(finalist.mean),
            *([bounds] if interval else []),
            len(finalist.scores),
            *(show(finalist.config[name]) for name in searched),
        ]
        table.add_row(*map(plain, cells), style="bold" if finalist is confirmation.leader else None)
    return table


def _standing(confirmation: Confirmation, finalist: Finalist) -> str:
    if finalist is confirmation.leader:
        return "leads"
    if finalist.tied:
        return "tied"
    if finalist.lost:
        return f"{finalist.lost} lost"
    return "behind" if confirmation.complete else ""


def print_confirmation(terminal: Terminal, state: SearchState, confirmation: Confirmation) -> None:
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
    if _warnings_only.get():
        for verdict in baselines_that_win(state):
            terminal.say(verdict, "yellow")
        _print_notices(terminal, state)
        return
    spec, status = state.spec, search_status(state, running)
    counts = Counter(trial_status(state, trial, running) for trial in state.trials.values())
    trials = ", ".join(f"{count} {name}" for name, count in counts.items()) or "none yet"
    budget = " The time budget is spent." if state.seconds >= (spec.time_budget or 1e18) else ""
    took = tables.duration(state.seconds)
    headline = f"{status} after {took}"
    if state.confirming:
        confirming = tables.duration(state.confirming_seconds)
        headline = f"searched for {took}; confirmation {status} after {confirming}"
    terminal.say(f"\n{folder}: {headline}. Trials: {trials}.{budget}\n", "bold")
    if state.trials:
        terminal.draw(tables.leaderboard(state, running, rows))
    _print_errors(terminal, state)
    if confirmation := read_confirmation(state):
        print_confirmation(terminal, state, confirmation)
    if winner := state.winner:
        terminal.say(
            f"\n{'Winner' if status == 'finished' else 'Best so far'}: {winner.name} at "
            f"epoch {winner.best_epoch}, {spec.metric} {tables.number(winner.best_score)}",
            "bold green",
        )
        terminal.say("  " + tables.settings(winner.config, list(winner.config)))
    if table := tables.scores(state):
        terminal.say("")
        terminal.draw(table)
        for verdict in baselines_that_win(state):
            terminal.say(verdict, "yellow")
    _print_notices(terminal, state)
    if not running:
        terminal.say("\nNext:", "bold")
        for purpose, line in _next_steps(state, folder, status):
            terminal.say(f"  # {purpose}", "dim")
            terminal.say(f"  {line}")


def _print_notices(terminal: Terminal, state: SearchState) -> None:
    for notice in state.runs[-1].notices if state.runs else []:
        terminal.say("")
        terminal.alert(notice)


def _print_errors(terminal: Terminal, state: SearchState) -> None:
    if state.ended and state.ended.error:
        terminal.say(f"\n{state.ended.error}", "red")
    elif failed := [trial for trial in state.trials.values() if trial.ending == "failed"]:
        more = f" (status --json has all {len(failed)} errors)" if len(failed) > 1 else ""
        terminal.say(f"\nTrial {failed[0].number} failed{more}:\n{failed[0].error}", "red")


def baselines_that_win(state: SearchState) -> list[str]:
    """Judged on the ranked metric and on validation rows, as the trials were."""
    spec, winner, verdicts = state.spec, state.winner, []
    for name, splits in state.export.baselines.items() if state.export else ():
        theirs, ours = splits["val"].get(spec.metric), winner.best_score if winner else None
        if (
            theirs is not None
            and ours is not None
            and objective_of(spec).cost(theirs) <= objective_of(spec).cost(ours)
        ):
            verdicts.append(
                f"The {name} baseline wins on {spec.metric}: {tables.number(theirs)} against the "
                f"winner's {tables.number(ours)}."
            )
    return verdicts


def _confirming(state: SearchState, folder: SearchFolder) -> list[tuple[str, str]]:
    confirmation = read_confirmation(state)
    if state.spec.code.pickled:
        return []  # Another process cannot load it.
    if confirmation is None:
        return [("was it luck? retrain the finalists on fresh seeds", command("confirm", folder))]
    if confirmation.outdated or not confirmation.complete:
        return [("bring the confirmation up to date", command("confirm", folder))]
    if confirmation.tied and len(set(confirmation.finalists[0].scores)) > 1:
        more = command("confirm", folder, "--seeds", 2 * confirmation.seeds)
        return [("try to break the tie", more)]
    return []


def _seeing_report(folder: SearchFolder) -> tuple[str, str]:
    report = f"{folder}/{folder.report.name}"
    if isinstance(folder.path, S3Path):
        download = shlex.join(["aws", "s3", "cp", report, "."])
        return "see it in pictures: download this, and open it in a browser", download
    return "see it in pictures: open this in a browser", report


def _next_steps(state: SearchState, folder: SearchFolder, status: str) -> list[tuple[str, str]]:
    spec, steps = state.spec, []
    rented = folder.on_sagemaker()
    resume = ["sagemaker", "--resume", folder] if rented else ["--resume", folder]
    here = " (on this machine, not on SageMaker)" if rented else ""
    if status != "finished":
        if listed := state.runs[-1].shortlist if state.runs else None:
            return [(f"go on{here}", confirm_command(folder, listed))]
        return [("follow its job, or go on in a new one" if rented else "go on", command(*resume))]
    if folder.report.is_file():
        steps.append(_seeing_report(folder))
    steps += [(purpose + here, line) for purpose, line in _confirming(state, folder)]
    if spec.code.kind != "plain":
        sample = str(spec.data.get("data", "")).startswith("sample:")
        data = spec.data["data"] if sample else "NEW_ROWS.csv"
        steps.append(
            ("predict", command("predict", folder, "--data", data, "--output", "predictions.csv"))
        )
    if spec.trials and spec.sampler != "grid":
        more = ["--trials", max(spec.trials, 2 * len(state.trials))]
        if spec.time_budget and (doubled := 2 * round(state.seconds)) > spec.time_budget:
            more += ["--time_budget", doubled]
        purpose = "search further, in a new job" if rented else "search further"
        steps.append((purpose, command(*resume, *more)))
    steps.append(("every trial's history", command("status", folder, "--json")))
    if spec.mlflow and sqlite_file(spec.mlflow):
        serve = [program("mlflow"), "ui", "--workers", "1", "--backend-store-uri", spec.mlflow]
        steps.append(("browse it in MLflow", shlex.join(serve)))
    return steps
