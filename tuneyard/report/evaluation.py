"""Prints what `evaluate` has found: the scores, the verdict and the drift."""

from collections.abc import Mapping
from typing import Any

from tuneyard.core.evaluation import LEVEL
from tuneyard.report.evidence import how_far, span, within
from tuneyard.report.summary import drawn
from tuneyard.report.tables import Cell, Row, Table, bold_best
from tuneyard.report.terminal import Terminal, counted, number

_SHOWN_COLUMNS = 20


def print_evaluation(terminal: Terminal, found: Mapping[str, Any]) -> None:
    terminal.say("")
    terminal.draw(drawn(_scores(found)))
    first, *remarks = _verdict(found)
    terminal.say(f"\n{first}", "bold")
    for sentence in remarks:
        terminal.say(sentence)
    if drift := found["drift"]:
        terminal.say(f"\nDrifted from the training rows: {counted(len(drift), 'column')}", "bold")
        for one in drift[:_SHOWN_COLUMNS]:
            terminal.say(f"  {one['text']}")
        if more := len(drift[_SHOWN_COLUMNS:]):
            terminal.say(f"  And {more:,} more, which --json lists.")
    elif drift is not None:
        terminal.say(
            f"\nNo column has drifted, as far as {counted(found['rows'], 'row')} can tell."
        )
    for warning in found["warnings"]:
        terminal.warn(warning)


def _scores(found: Mapping[str, Any]) -> Table:
    models, test = {"model": found["metrics"]} | found["baselines"], found["test"]
    means = {name.partition("/")[0] for name in found["metrics"] if "/" in name}  # They mix units.
    rows = []
    for name in (name for name in found["metrics"] if name not in means):
        ours, *theirs = bold_best(found["modes"][name], [one.get(name) for one in models.values()])
        interval = Cell(span(found["intervals"].get(name)))
        earlier = [Cell(number(test.get(name)))] if test else []
        rows.append(Row([Cell(name), ours, interval, *theirs, *earlier]))
    earlier_heading = ["model in the search's test"] if test else []
    return Table(
        ["", "model", f"{LEVEL:.0%} interval", *found["baselines"], *earlier_heading], rows
    )


def _verdict(found: Mapping[str, Any]) -> list[str]:
    metric, rows = found["metric"], counted(found["rows"], "row")
    score = f"{number(found['metrics'][metric])}{within(found['intervals'].get(metric))}"
    said = [f"On {rows}, the {metric} is {score}."]
    for name, leads in found["leads"].items():
        judged = metric if metric in leads else "chrf"  # A copied response has no loss.
        if ends := leads.get(judged):
            lead = ends if found["modes"][judged] == "max" else (-ends[1], -ends[0])
            detail = f"lead in {judged}: {LEVEL:.0%} interval {span(lead)}"
            said.append(f"It is {how_far(lead)} the {name} baseline ({detail}).")
    return said if found["intervals"] else [*said, "The rows are too few for intervals."]
