"""What each row measured, read from its search folder: a table, and a page of plots."""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from tuneyard.core.s3 import Place
from tuneyard.core.scratch import passing_folder
from tuneyard.data.writing import write_table
from tuneyard.errors import TuneyardError
from tuneyard.launch.design.options import HYPERPARAMETERS
from tuneyard.launch.design.plan import Run
from tuneyard.launch.design.table import REQUIRED, Design
from tuneyard.report import plotting as plot
from tuneyard.report.plotting import SERIES, Figure, Trace, axis, escape, figure, offline_page
from tuneyard.report.terminal import counted, number
from tuneyard.store import storage
from tuneyard.store.results import search_status

RESULTS_FILE, PLOT_FILE = "results.csv", "results.html"
_FRAME = re.compile(r'^  File ".*\n(?:    .*\n)*', re.MULTILINE)


@dataclass(frozen=True)
class Measures:
    """The columns that the results add, in order."""

    state: str
    train_rows: int | None = None
    metric: str | None = None
    val_score: float | None = None
    test_score: float | None = None
    best_epoch: int | None = None
    train_seconds: float | None = None
    total_seconds: float | None = None
    rows_per_second: float | None = None
    folder: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    run: Run
    measures: Measures
    settings: Mapping[str, float | None]
    """The hyperparameters that the table may leave out, as they were settled."""

    @property
    def is_final(self) -> bool:
        """A row that diverged would do so again."""
        return self.measures.state in ("finished", "diverged")

    def failed_with(self, error: Exception) -> "Outcome":
        """Marks the row as failed, as its journal may have no record of the error."""
        if self.is_final:
            return self
        said = self.measures.error if self.measures.state == "failed" else _gist(str(error))
        return replace(self, measures=replace(self.measures, state="failed", error=said))


def read_outcome(run: Run) -> Outcome:
    folder, settings = run.folder, {name: run.flags.get(name) for name in HYPERPARAMETERS}
    try:
        if not folder.exists():
            return Outcome(run, Measures("pending"), settings)
        running, state = folder.is_running(), folder.read_state()
    except TuneyardError as fault:
        damaged = Measures("failed", folder=str(folder.path), error=_gist(str(fault)))
        return Outcome(run, damaged, settings)
    spec, trial = state.spec, state.trials.get(0)
    status, rows = search_status(state, running), spec.rows["train_rows"]
    error = (trial and trial.error) or (state.ended and state.ended.error)
    measures = Measures(
        state="diverged" if trial and trial.ending == "diverged" else status,
        train_rows=rows,
        metric=spec.metric,
        folder=str(folder.path),
        error=_gist(error) if error else None,
    )
    if trial and state.export:
        test = state.export.test or {}
        measures = replace(
            measures,
            val_score=trial.best_score,
            test_score=test.get(spec.metric.removeprefix("val_")),
            best_epoch=trial.best_epoch,
            train_seconds=round(trial.seconds, 3),
            total_seconds=round(state.seconds, 3),
            rows_per_second=round(rows * trial.epoch / trial.seconds, 3),
        )
    return Outcome(run, measures, settings | {n: trial.config[n] for n in settings if trial})


def _gist(error: str) -> str:
    """A message's first paragraph, or what follows a traceback's last frame, on one line."""
    cause = _FRAME.split(error)[-1].strip().split("\n\n")[0]
    return textwrap.shorten(cause, 500, placeholder=" …")


def results_frame(design: Design, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """The table's columns in their order, and then what was settled and measured."""
    records: list[dict[str, Any]] = []
    for outcome in outcomes:
        row = outcome.run.row
        known = {name: getattr(row, name) for name in REQUIRED} | dict(outcome.settings)
        record: dict[str, Any] = {"row": row.number}
        record |= {design.headings.get(name, name): value for name, value in known.items()}
        record["global_batch_size"] = outcome.run.flags["batch_size"]
        records.append(record | asdict(outcome.measures))
    ours = pd.DataFrame(records).astype({"train_rows": "Int64", "best_epoch": "Int64"})
    given = design.table.frame.reset_index(drop=True)
    columns = {"row": ours["row"]}
    for name in given.columns:
        if name in ours and name in design.headings.values():
            columns[name] = ours[name]
            continue
        free = name
        while free in ours or (free != name and free in given) or free in columns:
            free = f"given_{free}"
        columns[free] = given[name]
    return pd.DataFrame(columns | {name: ours[name] for name in ours if name not in columns})


def publish(design: Design, outcomes: Sequence[Outcome], output: Place) -> None:
    """Writes the table and the page of plots."""
    with passing_folder() as folder:
        file = Path(folder) / RESULTS_FILE
        write_table([results_frame(design, outcomes)], file)
        storage.write_file(output / RESULTS_FILE, file.read_bytes())
    storage.write_file(output / PLOT_FILE, results_page(design.table.name, outcomes))


_ACROSS = {"dataset_size": "Against the size of the data", "num_nodes": "Against the nodes"}
_UP = {"test_score": "", "train_seconds": "training seconds", "rows_per_second": "rows per second"}
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_NOTE = (
    "A line joins rows that differ in nothing else, through the mean of any repeats. The score is "
    "on the test rows, which are the same for every size. Time is that of the epochs, with their "
    "validation, and without starting the workers or saving checkpoints."
)


def results_page(title: str, outcomes: Sequence[Outcome]) -> str:
    measured = [outcome for outcome in outcomes if outcome.measures.train_seconds is not None]
    body = [f"<h1>{html.escape(title)}</h1>"]
    body.append(f"<p>{len(measured)} of {counted(len(outcomes), 'row')} finished.</p>")
    for outcome in outcomes:
        if (measures := outcome.measures).state in ("failed", "diverged"):
            said = f"Row {outcome.run.row.number} {measures.state}: {measures.error}"
            body.append(f'<p class="note">{html.escape(said)}</p>')
    varied = [name for name in _ACROSS if len({getattr(o.run.row, name) for o in outcomes}) > 1]
    figures = {across: _figure(measured, across) for across in varied or _ACROSS if measured}
    body += [f'<p class="note">{_NOTE}</p>'] if figures else []
    for across in figures:
        place = f'<div class="plot" id="{across}"></div>'
        body.append(f"<section><h2>{_ACROSS[across]}</h2>{place}</section>")
    return offline_page(title, "\n".join(body), figures)


def _traits(outcome: Outcome, whole_batch: bool = False) -> dict[str, str]:
    """All that sets a row apart, worded for a legend."""
    row, flags = outcome.run.row, outcome.run.flags
    each = f"batch {row.per_device_train_batch_size} per device"
    return {
        "dataset_name": row.dataset_name,
        "automodel_name": row.automodel_name,
        "dataset_size": counted(row.dataset_size, "row"),
        "num_nodes": counted(row.num_nodes, "node"),
        "epochs": counted(row.epochs, "epoch"),
        "batch": f"global batch {flags['batch_size']}" if whole_batch else each,
    } | {n: f"{n} {flags[n]:g}" if n in flags else f"default {n}" for n in outcome.settings}


def lines(outcomes: Sequence[Outcome], across: str) -> dict[tuple[str, ...], list[Outcome]]:
    """The rows that differ in `across` alone, by the traits that tell such groups apart."""

    def grouped(whole_batch: bool) -> dict[tuple[str, ...], list[Outcome]]:
        traits = [_traits(outcome, whole_batch) for outcome in outcomes]
        varied = [n for n in traits[0] if n != across and len({each[n] for each in traits}) > 1]
        groups = defaultdict(list)
        for outcome, each in zip(outcomes, traits, strict=True):
            groups[tuple(each[name] for name in varied)].append(outcome)
        return groups

    # A scaling experiment holds either the batch per device fixed, or the global batch.
    return min(grouped(False), grouped(True), key=len)


def _figure(outcomes: Sequence[Outcome], across: str) -> Figure:
    groups = lines(outcomes, across)
    steps = sorted({getattr(outcome.run.row, across) for outcome in outcomes})
    metrics = {str(outcome.measures.metric).removeprefix("val_") for outcome in outcomes}
    ticks = {"tickvals": steps, "ticktext": [f"{step:,}" for step in steps]}
    scale = "log" if steps[-1] >= 8 * steps[0] else "linear"
    traces: list[Trace] = []
    layout: dict[str, Any] = {"showlegend": len(groups) > 1}
    for panel, (measure, title) in enumerate(_UP.items()):
        suffix = str(panel + 1) if panel else ""
        domain = [panel * 0.36, panel * 0.36 + 0.28]
        layout[f"xaxis{suffix}"] = axis(across, domain=domain, anchor=f"y{suffix}", type=scale)
        layout[f"xaxis{suffix}"] |= ticks
        heading = title or f"test {' or '.join(sorted(metrics))}"
        rangemode = "tozero" if title else "normal"
        layout[f"yaxis{suffix}"] = axis(heading, anchor=f"x{suffix}", rangemode=rangemode)
        for index, (label, group) in enumerate(groups.items()):
            shared = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legendgroup": str(index)}
            name = ", ".join(escape(trait, 40) for trait in label)
            line, points = _traces(group, across, measure, index)
            traces += [line | shared, points | shared | {"name": name, "showlegend": not panel}]
    legend = {"orientation": "h", "x": 0, "y": 1.04, "yanchor": "bottom", "tracegroupgap": 0}
    return figure(traces, height=320 + 12 * min(len(groups), 16), legend=legend, **layout)


def _traces(group: list[Outcome], across: str, measure: str, index: int) -> tuple[Trace, Trace]:
    drawn = [outcome for outcome in group if getattr(outcome.measures, measure) is not None]
    points = [(getattr(o.run.row, across), getattr(o.measures, measure)) for o in drawn]
    steps, colour = sorted({x for x, _ in points}), SERIES[index % len(SERIES)]
    means = [(step, fmean(y for x, y in points if x == step)) for step in steps]
    line = plot.line(means, None, {"color": colour, "width": 2}, hoverinfo="skip", showlegend=False)
    marker = {"color": colour, "size": 8, "symbol": _SYMBOLS[index // len(SERIES) % len(_SYMBOLS)]}
    tips = [_hover(outcome, measure) for outcome in drawn]
    return line, plot.dots(points, tips, marker, cliponaxis=False)


def _hover(outcome: Outcome, measure: str) -> str:
    value = getattr(outcome.measures, measure)
    first = f"<b>Row {outcome.run.row.number}: {measure} {number(value)}</b>"
    return "<br>".join([first, *(escape(trait, 60) for trait in _traits(outcome).values())])
