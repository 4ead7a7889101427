"""The page that sets score, time and throughput against size and nodes."""

import html
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tuneyard.analysis.page import offline_page
from tuneyard.analysis.plotting import SERIES, Figure, Trace, axis, escape, figure
from tuneyard.console.tables import counted, number
from tuneyard.launch.design.results import Outcome

PLOT_FILE = "results.html"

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
        plot = f'<div class="plot" id="{across}"></div>'
        body.append(f"<section><h2>{_ACROSS[across]}</h2>{plot}</section>")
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
        layout[f"yaxis{suffix}"] = axis(
            title or f"test {' or '.join(sorted(metrics))}",
            anchor=f"x{suffix}",
            rangemode="tozero" if title else "normal",
        )
        for index, (label, group) in enumerate(groups.items()):
            shared = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legendgroup": str(index)}
            name = ", ".join(escape(trait, 40) for trait in label)
            line, points = _traces(group, across, measure, index)
            traces += [line | shared, points | shared | {"name": name, "showlegend": not panel}]
    legend = {"orientation": "h", "x": 0, "y": 1.04, "yanchor": "bottom", "tracegroupgap": 0}
    return figure(traces, height=320 + 12 * min(len(groups), 16), legend=legend, **layout)


def _traces(group: list[Outcome], across: str, measure: str, index: int) -> tuple[Trace, Trace]:
    drawn = [outcome for outcome in group if getattr(outcome.measures, measure) is not None]
    xs = [getattr(outcome.run.row, across) for outcome in drawn]
    ys = [getattr(outcome.measures, measure) for outcome in drawn]
    steps, colour = sorted(set(xs)), SERIES[index % len(SERIES)]
    means = [fmean(y for x, y in zip(xs, ys, strict=True) if x == step) for step in steps]
    line = {"mode": "lines", "x": steps, "y": means, "line": {"color": colour, "width": 2}}
    symbol = _SYMBOLS[index // len(SERIES) % len(_SYMBOLS)]
    points = {
        "mode": "markers",
        "x": xs,
        "y": ys,
        "marker": {"color": colour, "size": 8, "symbol": symbol},
        "hovertext": [_hover(outcome, measure, y) for outcome, y in zip(drawn, ys, strict=True)],
        "hoverinfo": "text",
        "cliponaxis": False,
    }
    return line | {"hoverinfo": "skip", "showlegend": False}, points


def _hover(outcome: Outcome, measure: str, value: float) -> str:
    first = f"<b>Row {outcome.run.row.number}: {measure} {number(value)}</b>"
    return "<br>".join([first, *(escape(trait, 60) for trait in _traits(outcome).values())])
