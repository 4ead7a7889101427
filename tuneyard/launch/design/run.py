"""A design from first to last: check, stage, run each row, and sum up."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from tuneyard import api
from tuneyard.core.extras import require
from tuneyard.core.manifest import read_manifest
from tuneyard.core.process import Interrupted, catching_signals
from tuneyard.core.s3 import Place, S3Path, place
from tuneyard.core.scratch import scratch_folder
from tuneyard.engine.cluster import Cluster
from tuneyard.engine.faults import storage_failure
from tuneyard.engine.preflight import make_job
from tuneyard.engine.resources import allot
from tuneyard.errors import InputError, SearchFailed, TuneyardError
from tuneyard.launch.design.options import Options, sort_options
from tuneyard.launch.design.plan import Plan, Run, StagedSet, plan_design, short_name
from tuneyard.launch.design.results import PLOT_FILE, RESULTS_FILE, Outcome, publish, read_outcome
from tuneyard.launch.design.table import Design, Faults, read_design
from tuneyard.launch.sagemaker import launcher
from tuneyard.launch.sagemaker.jobs import LostTouch
from tuneyard.launch.sagemaker.packing import check_public
from tuneyard.launch.sagemaker.settings import SageMakerFlags, in_region, trial_resources
from tuneyard.report.summary import drawn, warnings_only
from tuneyard.report.tables import Cell, Row, Table
from tuneyard.report.terminal import Terminal, counted, number
from tuneyard.spec.tracking import tracking_uri
from tuneyard.store import storage
from tuneyard.store.folder import RESULTS, SearchFolder

MARKER = "design.json"


def run_design(file: str, flags: Mapping[str, Any]) -> None:
    require("text", "A design")
    options = sort_options(flags)
    with in_region(options.job.region if options.job else None):
        _run(file, options, Terminal())


def _run(file: str, options: Options, terminal: Terminal) -> None:
    design = read_design(file)
    output = _output(file, options)
    plan = plan_design(design, options, output)
    outcomes = [read_outcome(run) for run in plan.runs]
    if not options.own.stage_only and (left := [o.run for o in outcomes if not o.is_final]):
        tracking_uri(options.running.get("mlflow"))
        if options.job:
            _check_jobs(design, left, options, options.job)
        else:
            _check_cluster(design, left, options, terminal)

    missing = [each for each in plan.staged_sets if not each.is_staged()]
    terminal.say(f"Design {design.table.name} in {shown(output)}", "bold")
    print_data(terminal, plan, missing)
    terminal.say("Rows", "bold")
    print_rows(terminal, outcomes, measured=False)
    for warning in design.warnings() + plan.warnings:
        terminal.warn(warning)
    if options.own.dry_run:
        terminal.say("Dry run: nothing was started or created.")
        return
    try:
        with SearchFolder(output).lock(terminal.say):
            if not (output / MARKER).is_file():
                marker = json.dumps({"format": 1, "kind": "design"})
                storage.write_file(output / MARKER, marker + "\n")
            for staged in missing:
                staged.stage()
                terminal.say(f"Tokenised and staged {describe(staged)}")
            if options.own.stage_only:
                terminal.say("The data is staged. Without --stage_only, the rows run.")
                return
            _run_rows(design, outcomes, options, output, terminal)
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


def _check_cluster(
    design: Design, runs: Sequence[Run], options: Options, terminal: Terminal
) -> None:
    """The cluster must have the nodes for every row, and they must be able to write its folder."""
    spec, faults = options.bare_spec(), Faults(design.table)
    with catching_signals() as signals, scratch_folder() as scratch, ExitStack() as stack:
        cluster = Cluster(spec, scratch, stack, signals, terminal.warn)
        try:
            cluster.allot(lambda seconds: None)
        except InputError as error:
            raise InputError(str(error).replace(", or leave out --strict_resources", "")) from None
        for run in runs:
            spanning = spec.model_copy(update={"num_nodes": run.row.num_nodes})
            with faults.blaming(run.row.number, design.headings["num_nodes"]):
                allot(spanning, cluster.nodes, cluster.local, cluster.autoscales)
        faults.refuse()
        for home in {run.folder.path.parent.parent for run in runs}:
            make_job(cluster, SearchFolder(home), None, dry_run=True)


def _check_jobs(design: Design, runs: Sequence[Run], options: Options, job: SageMakerFlags) -> None:
    faults = Faults(design.table)
    for run in runs:
        with faults.blaming(run.row.number, design.headings.get("s3_bucket", "s3_bucket")):
            if not isinstance(run.folder.path, S3Path):
                raise InputError("A job needs one. Fill it in, or give --bucket.")
    faults.refuse()
    for searches in {run.folder.path.parent for run in runs}:
        launcher.check_account(job, options.running | {"output": str(searches)})
    trial_resources(options.bare_spec(), job.instance_type)
    for run in {run.flags["model_name_or_path"]: run for run in reversed(runs)}.values():
        with faults.blaming(run.row.number, design.headings["automodel_name"]):
            check_public(run.flags)
    faults.refuse()


def _run_row(run: Run, options: Options) -> None:
    """Starts the row's search, or resumes it if its folder exists."""
    folder, begun = str(run.folder.path), run.folder.exists()
    if options.job:
        flags = run.flags | options.running | {"output": folder, "resume": begun}
        launcher.launch("text", flags, options.job)
        return
    # Without an address, a resumed row would go back to the cluster that it began on.
    flags = {"address": os.environ.get("RAY_ADDRESS") or "local"} | options.running
    if begun:
        api.search("text", resume=folder, data=run.flags["data"], **flags)
    else:
        api.search("text", output=folder, **run.flags, **flags)


def _run_rows(
    design: Design, outcomes: list[Outcome], options: Options, output: Place, terminal: Terminal
) -> None:
    """Replaces each outcome as it changes. The results are up to date after every row."""
    publish(design, outcomes, output)
    for index, run in [(at, each.run) for at, each in enumerate(outcomes) if not each.is_final]:
        terminal.say(f"\nRow {run.row.number} of {len(outcomes)}", "bold reverse")
        try:
            with warnings_only():
                _run_row(run, options)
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
            publish(design, outcomes, output)


def _sum_up(outcomes: Sequence[Outcome], output: Place, terminal: Terminal) -> None:
    metrics = dict.fromkeys(each.measures.metric for each in outcomes if each.measures.metric)
    terminal.say(f"\nResults{' by ' if metrics else ''}{' or '.join(metrics)}", "bold")
    print_rows(terminal, outcomes, measured=True)
    terminal.say(f"\nTable: {shown(output / RESULTS_FILE)}")
    terminal.say(f"Plot:  {shown(output / PLOT_FILE)}")
    if lost := [each for each in outcomes if each.measures.state != "finished"]:
        lines = [f"Row {o.run.row.number} {o.measures.state}: {o.measures.error}" for o in lost]
        again = "" if all(o.is_final for o in lost) else " The same command tries them again."
        heading = f"Rows with no result: {len(lost)} of {len(outcomes)}.{again}"
        raise SearchFailed("\n".join([heading, *lines]))


def shown(folder: Place) -> str:
    """As the user would type it from here."""
    return str(SearchFolder(folder))


def describe(staged: StagedSet) -> str:
    rows = " and ".join(f"{len(rows):,} {name}" for name, rows in staged.parts.items())
    return f"{shown(staged.folder)} ({rows} rows)"


def print_data(terminal: Terminal, plan: Plan, missing: Sequence[StagedSet]) -> None:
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
    to_stage = {staged.folder for staged in missing}
    for staged in plan.staged_sets:
        status = "To stage" if staged.folder in to_stage else "Staged already"
        terminal.say(f"  {status}: {describe(staged)}")


def print_rows(terminal: Terminal, outcomes: Sequence[Outcome], measured: bool) -> None:
    """The names of data sets and models are shown where they differ, or before anything ran."""
    records = [_cells(outcome, measured) for outcome in outcomes]
    names = ("data", "model")
    hidden = [name for name in names if measured and len({each[name] for each in records}) == 1]
    headings = [heading for heading in records[0] if heading not in hidden]
    rows = [Row([Cell(each[heading]) for heading in headings], each["state"]) for each in records]
    words = [at for at, heading in enumerate(headings) if heading in (*names, "state")]
    terminal.draw(drawn(Table(headings, rows, words)))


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
