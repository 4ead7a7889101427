"""A design from first to last: check, stage, run each row, and sum up."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rich import box
from rich.table import Table

from tuneyard.core.manifest import read_manifest
from tuneyard.core.process import Interrupted, environment
from tuneyard.core.s3 import Place, place
from tuneyard.engine.faults import storage_failure
from tuneyard.errors import InputError, SearchFailed, TuneyardError
from tuneyard.launch.design.options import FLAG_NAMES, Options, sort_options
from tuneyard.launch.design.plan import Plan, Portion, Run, plan_design, short_name
from tuneyard.launch.design.results import (
    PLOT_FILE,
    RESULTS_FILE,
    Outcome,
    read_outcome,
    results_frame,
    results_page,
    write_results,
)
from tuneyard.launch.design.table import Design, read_design
from tuneyard.launch.sagemaker.following import LostTouch
from tuneyard.launch.sagemaker.settings import region as checked_region
from tuneyard.report.summary import warnings_only
from tuneyard.report.terminal import Terminal, counted, number, plain
from tuneyard.store import storage
from tuneyard.store.folder import RESULTS, SearchFolder

MARKER = "design.json"


class Runner(Protocol):
    def check(self, design: Design, runs: Sequence[Run]) -> None: ...
    def run(self, run: Run) -> None: ...


def run_design(file: str, flags: Mapping[str, Any]) -> None:
    options = sort_options(flags)
    region = options.job and options.job.region
    # The buckets are in the jobs' region, and S3 is reached by this variable.
    with environment(**{"AWS_REGION": checked_region(region)} if region else {}):
        _run(file, options, Terminal())


def _run(file: str, options: Options, terminal: Terminal) -> None:
    design = read_design(file)
    output = _output(file, options)
    plan = plan_design(design, options, output)
    outcomes = [read_outcome(run) for run in plan.runs]
    runner, stage_only = _runner(options, terminal), options.own.stage_only
    if not stage_only and (left := [each.run for each in outcomes if not each.is_final]):
        runner.check(design, left)

    missing = [portion for portion in plan.portions if not portion.is_staged()]
    terminal.say(f"Design {design.table.name} in {shown(output)}", "bold")
    print_data(terminal, plan, missing)
    terminal.say("Rows", "bold")
    print_rows(terminal, outcomes, measured=False)
    for warning in design.warnings(FLAG_NAMES) + plan.warnings:
        terminal.warn(warning)
    if options.own.dry_run:
        terminal.say("Dry run: nothing was started or created.")
        return
    try:
        with SearchFolder(output).lock(terminal.say):
            if not (output / MARKER).is_file():
                marker = json.dumps({"format": 1, "kind": "design"})
                storage.write_file(output / MARKER, marker + "\n")
            for portion in missing:
                portion.stage()
                terminal.say(f"Tokenised and staged {describe(portion)}")
            if stage_only:
                terminal.say("The data is staged. Without --stage_only, the rows run.")
                return
            _run_rows(design, outcomes, runner, output, terminal)
    except OSError as error:
        raise SearchFailed(storage_failure(error)) from None
    _sum_up(outcomes, output, terminal)


def _output(file: str, options: Options) -> Place:
    """The default has no time in its name, so that the same command finds its earlier work."""
    output = place(options.own.output or RESULTS / short_name(file))
    if place(file) == output / RESULTS_FILE:
        raise InputError(f"The results would be written over {file}. Copy it, and name the copy.")
    if (output / MARKER).is_file():
        read_manifest(output / MARKER, "Delete it and all beside it, or name a new --output.")
    elif (folder := SearchFolder(output)).exists():
        raise InputError(f"{folder} holds a search, not a design. Name a new --output.")
    else:
        folder.check_unused()
    return output


def _runner(options: Options, terminal: Terminal) -> Runner:
    if options.job:
        from tuneyard.launch.design.runners import OnSageMaker

        return OnSageMaker(options, options.job)
    from tuneyard.launch.design.runners import OnRay

    return OnRay(options, terminal)


def _run_rows(
    design: Design, outcomes: list[Outcome], runner: Runner, output: Place, terminal: Terminal
) -> None:
    """Replaces each outcome as it changes. The results are up to date after every row."""
    _publish(design, outcomes, output)
    for index, run in [(at, each.run) for at, each in enumerate(outcomes) if not each.is_final]:
        terminal.say(f"\nRow {run.row.number} of {len(outcomes)}", "bold reverse")
        try:
            with warnings_only():
                runner.run(run)
            outcomes[index] = read_outcome(run)
            terminal.say(outcome_line(outcomes[index]), "bold")
        except LostTouch as error:
            terminal.say(str(error), "red")
            raise SearchFailed(
                f"Row {run.row.number}'s job is out of reach, so no further job is started. The "
                "same command goes on from there."
            ) from None
        except TuneyardError as error:
            terminal.say(f"Row {run.row.number} failed: {error}", "red")
            outcomes[index] = read_outcome(run).failed_with(error)
        except Interrupted as interrupt:
            interrupt.explained = False  # The row's own command would not run the rows after it.
            outcomes[index] = read_outcome(run)
            raise
        finally:
            _publish(design, outcomes, output)


def _publish(design: Design, outcomes: Sequence[Outcome], output: Place) -> None:
    write_results(results_frame(design, outcomes), output)
    storage.write_file(output / PLOT_FILE, results_page(design.table.name, outcomes))


def _sum_up(outcomes: Sequence[Outcome], output: Place, terminal: Terminal) -> None:
    metrics = dict.fromkeys(each.measures.metric for each in outcomes if each.measures.metric)
    terminal.say(f"\nResults{' by ' if metrics else ''}{' or '.join(metrics)}", "bold")
    print_rows(terminal, outcomes, measured=True)
    terminal.say(f"\nTable: {shown(output / RESULTS_FILE)}")
    terminal.say(f"Plot:  {shown(output / PLOT_FILE)}")
    if lost := [each for each in outcomes if each.measures.state != "finished"]:
        lines = [f"Row {o.run.row.number} {o.measures.state}: {o.measures.error}" for o in lost]
        again = "" if all(o.is_final for o in lost) else " The same command tries them again."
        raise SearchFailed(
            "\n".join([f"Rows with no result: {len(lost)} of {len(outcomes)}.{again}", *lines])
        )


_STYLES = {"failed": "red", "diverged": "red"}


def shown(folder: Place) -> str:
    """As the user would type it from here."""
    return str(SearchFolder(folder))


def describe(portion: Portion) -> str:
    rows = " and ".join(f"{len(rows):,} {name}" for name, rows in portion.parts.items())
    return f"{shown(portion.folder)} ({rows} rows)"


def print_data(terminal: Terminal, plan: Plan, missing: Sequence[Portion]) -> None:
    terminal.say("Data", "bold")
    for pool in plan.pools:
        rows, labels = pool.examples.sources.train, pool.examples.labels
        inputs = " and ".join(f'"{name}"' for name in rows.columns.inputs)
        answer = counted(len(labels), "label") if labels else "a number"
        guessed = " (guessed; --first_sequence and --label choose others)" * rows.columns.guessed
        terminal.say(
            f"  {rows.table.name}: {len(rows):,} rows to draw from, and {len(pool.test):,} test "
            f"rows ({pool.test_origin})."
        )
        terminal.say(f'  Predicts "{rows.columns.label}" ({answer}) from {inputs}{guessed}.')
    to_stage = {portion.folder for portion in missing}
    for portion in plan.portions:
        status = "To stage" if portion.folder in to_stage else "Staged already"
        terminal.say(f"  {status}: {describe(portion)}")


def print_rows(terminal: Terminal, outcomes: Sequence[Outcome], measured: bool) -> None:
    """The names of data sets and models are shown where they differ, or before anything ran."""
    records = [_cells(outcome, measured) for outcome in outcomes]
    names = ("data", "model")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    headings = [
        heading
        for heading in records[0]
        if not (measured and heading in names and len({each[heading] for each in records}) == 1)
    ]
    for heading in headings:
        words = heading in (*names, "state")
        table.add_column(heading, justify="left" if words else "right", overflow="fold")
    for record in records:
        table.add_row(*(plain(record[h]) for h in headings), style=_STYLES.get(record["state"]))
    terminal.draw(table)


def outcome_line(outcome: Outcome) -> str:
    measures = outcome.measures
    line = f"Row {outcome.run.row.number} {measures.state}"
    if measures.val_score is None:
        return f"{line}."
    return (
        f"{line}: {measures.metric} {number(measures.val_score)}, test score "
        f"{number(measures.test_score)}, {number(measures.train_seconds)} s of training."
    )


def _cells(outcome: Outcome, measured: bool) -> dict[str, str]:
    row, measures = outcome.run.row, outcome.measures
    cells = {
        "row": str(row.number),
        "state": measures.state,
        "data": short_name(row.dataset_name),
        "model": short_name(row.automodel_name),
        "size": f"{row.dataset_size:,}",
        "nodes": str(row.num_nodes),
    }
    if measured:
        return cells | {
            "val score": number(measures.val_score),
            "test score": number(measures.test_score),
            "seconds": number(measures.train_seconds),
            "rows/s": number(measures.rows_per_second),
        }
    return cells | {
        "epochs": str(row.epochs),
        "batch per device": str(row.per_device_train_batch_size),
        "global batch": str(outcome.run.flags["batch_size"]),
    }
