"""Plotly figures in one style, and the offline page that holds them.

They are plain dicts: plotly's own objects take seconds to import and to check.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tuneyard.decisions.trial import Trial
from tuneyard.report.terminal import number
from tuneyard.spec.search_spec import SearchSpec

Figure = dict[str, Any]
Trace = dict[str, Any]
Points = Sequence[tuple[float | None, float | None]]

INK, SOFT, RULE = "#1c2430", "#5d6877", "#e9ecf0"
ACCENT, LEADER, MUTED, ALARM = "#3567b1", "#d9622b", "#aeb7c3", "#b3261e"
SERIES = (ACCENT, "#2a9d8f", "#8a63b8", "#c99700", "#c2557f", "#5d6877", "#5fb0d9", "#7a8f2e")
FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, "Helvetica Neue", Arial, sans-serif'

LEGEND = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
CONFIG = {"displayModeBar": False, "responsive": True, "typesetMath": False, "showTips": False}


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    """How to read it, or why there is no figure."""
    figure: Figure | None = None
    wide: bool = False
    """Whether it needs the page's whole width."""


def escape(value: object, limit: int | None = None) -> str:
    """Text in which plotly finds no tag, formula or `%{field}`, of at most `limit` characters."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
    if limit and len(text) > limit:
        # Long labels often share their start, so the end is kept too.
        tail = (limit - 1) // 3
        text = f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"
    return re.sub(r"[&<>$%]", lambda match: f"&#{ord(match[0])};", text)


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    """An axis in the usual style. `title` is plain text."""
    return {
        "title": {"text": escape(title, 44), "font": {"size": 12}, "standoff": 16},
        "gridcolor": RULE,
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 4,
        "exponentformat": "e",
    } | settings


def figure(traces: list[Trace], height: int = 320, **layout: Any) -> Figure:
    """`xaxis`, `yaxis2` and the like add to the usual settings of an axis."""
    usual = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "font": {"family": FONT, "size": 12, "color": SOFT},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": list(SERIES),
        "hovermode": "closest",
        "hoverlabel": {
            "bgcolor": "white",
            "bordercolor": MUTED,
            "align": "left",
            "font": {"family": FONT, "size": 12, "color": INK},
        },
        "legend": LEGEND,
        "template": {},  # Or Streamlit and plotly.py would lay theirs underneath.
    }
    for name in {"xaxis", "yaxis", *(name for name in layout if name[1:].startswith("axis"))}:
        layout[name] = axis() | layout.get(name, {})
    return {"data": traces, "layout": usual | layout}


def line(points: Points, tip: str | list[str] | None, style: Trace, **more: Any) -> Trace:
    """A point of None breaks it. `tip` is shown on hovering: a template, or each point's text."""
    return {"mode": "lines", "line": style} | _placed(points, tip) | more


def dots(points: Points, tip: str | list[str] | None, style: Trace, **more: Any) -> Trace:
    return {"mode": "markers", "marker": style} | _placed(points, tip) | more


def _placed(points: Points, tip: str | list[str] | None) -> Trace:
    trace: Trace = {"x": [_short(x) for x, _ in points], "y": [_short(y) for _, y in points]}
    if isinstance(tip, str):
        return trace | {"hovertemplate": f"{tip}<extra></extra>"}
    return trace | {"hovertext": tip, "hoverinfo": "text"} if tip else trace


def _short(value: float | None) -> float | None:
    """Enough digits to draw. All seventeen would triple the size of a large search's page."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def bars(
    names: list[str], values: list[float], texts: list[str], colours: list[str] | str = ACCENT
) -> Figure:
    """Labelled bars from the top down, with no axis to read. `names` are plotly text."""
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": values,
        "y": list(range(len(names))),
        "text": list(map(escape, texts)),
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": colours},
        "width": 0.55,
        "hoverinfo": "skip",
    }
    xaxis = {"visible": False, "range": [0, 1.3 * max(values) or 1], "fixedrange": True}
    return figure([trace], 16 + 32 * len(names), xaxis=xaxis, yaxis=named_axis(names))


def named_axis(names: list[str], **settings: Any) -> dict[str, Any]:
    """Rows or columns by position, so that `names` (plotly text) may be numbers, dates or alike."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": names,
        "tickfont": {"color": INK},
        "ticks": "",
        "ticklabelstandoff": 8,
        "range": [len(names) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    } | settings


def hover(spec: SearchSpec, trial: Trial) -> str:
    """A trial's score and settings, as plotly text."""
    ending = "replaced" if trial.replaced_by else trial.ending
    fate = f" ({ending})" if trial.ending in ("pruned", "diverged", "failed") else ""
    lines = [f"<b>Trial {trial.number}</b>{fate}"]
    lines += [f"a copy of trial {trial.parent}"] if trial.inherited else []
    lines += [f"{escape(spec.metric, 40)} <b>{number(trial.best_score)}</b>"]
    names = [name for name in spec.searched if name in trial.config]
    lines += [escape(f"{name} {spec.show(name, trial.config[name])}", 60) for name in names[:12]]
    return "<br>".join(lines)


def _render(template: str, **context: Any) -> str:
    """Fills one of the templates in `assets/`. Every value is escaped."""
    import jinja2  # `status` imports this module, and renders nothing.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tuneyard.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(context)


def page_of_charts(name: str, template: str, charts: Mapping[str, Chart], **context: Any) -> str:
    figures = {key: chart.figure for key, chart in charts.items() if chart.figure}
    return offline_page(f"{name} · Tuneyard", _render(template, charts=charts, **context), figures)


def offline_page(title: str, body: str, figures: Mapping[str, Figure]) -> str:
    """Wraps the HTML `body`. Each figure is drawn into the element that has its name as `id`."""
    plots = json.dumps({"figures": figures, "config": CONFIG}, separators=(",", ":"))
    plots = plots.replace("<", "\\u003c")  # So that no text can end the script element.
    script = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    plotly = Path(str(script)).read_text(encoding="utf-8") if figures else ""
    page = _render("page.html", title=title, body=body, plots=plots, plotly=plotly)
    # A path may hold bytes that are not UTF-8.
    return page.encode(errors="replace").decode()
