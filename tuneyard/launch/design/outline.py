"""What is printed before and after a design runs."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from tuneyard.console.tables import counted, number
from tuneyard.console.terminal import Terminal, plain
from tuneyard.launch.design.materials import short_name
from tuneyard.launch.design.plan import Plan
from tuneyard.launch.design.results import Outcome
from tuneyard.launch.design.staging import Portion
from tuneyard.s3 import Place
from tuneyard.store.folder import SearchFolder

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
