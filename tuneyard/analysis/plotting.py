"""Plotly figures in one style. They are plain dicts: plotly's own objects take seconds to make."""

import re
from dataclasses import dataclass
from typing import Any

Figure = dict[str, Any]
Trace = dict[str, Any]

INK, SOFT, RULE = "#1c2430", "#5d6877", "#e9ecf0"
ACCENT, LEADER, MUTED, ALARM = "#3567b1", "#d9622b", "#aeb7c3", "#b3261e"
SERIES = (ACCENT, "#2a9d8f", "#8a63b8", "#c99700", "#c2557f", "#5d6877", "#5fb0d9", "#7a8f2e")
FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, "Helvetica Neue", Arial, sans-serif'

CONFIG = {"displayModeBar": False, "responsive": True, "typesetMath": False, "showTips": False}

_SPECIAL = re.compile(r"[&<>$%]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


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
    text = _CONTROL.sub(" ", str(value))
    if limit and len(text) > limit:
        # Long labels often share their start, so the end is kept too.
        tail = (limit - 1) // 3
        text = f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", text)


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    """`title` is plain text."""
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
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "template": {},  # Or Streamlit and plotly.py would lay theirs underneath.
    }
    for name in {"xaxis", "yaxis", *(name for name in layout if name[1:].startswith("axis"))}:
        layout[name] = axis() | layout.get(name, {})
    return {"data": traces, "layout": usual | layout}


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
    return figure([trace], 16 + 32 * len(names), xaxis=xaxis, yaxis=rows_axis(names))


def rows_axis(names: list[str]) -> dict[str, Any]:
    """Rows by position, so that names may be numbers, dates or alike. `names` are plotly text."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": names,
        "tickfont": {"color": INK},
        "ticks": "",
        "ticklabelstandoff": 8,
        "range": [len(names) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def significant(value: float | None) -> float | None:
    """Enough digits to draw. All seventeen would triple the size of a large search's page."""
    return None if value is None else float(f"{value:.6g}")
