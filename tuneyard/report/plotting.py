"""Plotly figures in one style, and the offline page that holds them.

They are plain dicts: plotly's own objects take seconds to import and to check.
"""

import bisect
import importlib.util
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Choice, Computed, Domain, Range, choice, is_number
from tuneyard.decisions.objective import Objective
from tuneyard.decisions.trial import Trial
from tuneyard.report.terminal import number
from tuneyard.spec.search_spec import SearchSpec

Figure = dict[str, Any]
Trace = dict[str, Any]

INK, SOFT, RULE = "#1c2430", "#5d6877", "#e9ecf0"
ACCENT, LEADER, MUTED, ALARM = "#3567b1", "#d9622b", "#aeb7c3", "#b3261e"
SERIES = (ACCENT, "#2a9d8f", "#8a63b8", "#c99700", "#c2557f", "#5d6877", "#5fb0d9", "#7a8f2e")
FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, "Helvetica Neue", Arial, sans-serif'

CONFIG = {"displayModeBar": False, "responsive": True, "typesetMath": False, "showTips": False}

_DECADES_FOR_LOG = 1.3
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


def score_limit(objective: Objective, scores: Iterable[float]) -> float:
    """The worst score that an axis should show. Outliers beyond it would flatten the plot."""
    ranked = sorted(scores, key=objective.cost)
    costs = list(map(objective.cost, ranked))
    if len(costs) < 3:
        return ranked[-1]
    best, middle, upper = costs[0], costs[len(costs) // 2], costs[(3 * (len(costs) - 1)) // 4]
    reach = best + min(4 * (upper - best), 12 * (middle - best)) if middle > best else math.inf
    return ranked[bisect.bisect_right(costs, max(reach, middle)) - 1]


def score_axis(spec: SearchSpec, shown: Sequence[float]) -> dict[str, Any]:
    """An axis that holds `shown`, and is logarithmic for a loss that spans decades."""
    low, high = min(shown), max(shown)
    log = spec.mode == "min" and low > 0 and math.log10(high / low) > _DECADES_FOR_LOG
    ticks = {"type": "log", "minorloglabels": "complete", "nticks": 4} if log else {}
    if log:
        low, high = math.log10(low), math.log10(high)
    margin = 0.06 * (high - low) or 0.05 * abs(high) or 1
    return axis(spec.metric, range=[low - margin, high + margin], **ticks)


def log_ticks(low: float, high: float, most: int = 7) -> dict[str, Any]:
    """Whole labels such as 0.02. Plotly would write a bare 2 between 0.01 and 0.1."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        values = [float(f"{step}e{decade}") for decade in decades for step in steps]
        values = [value for value in values if low / 1.05 <= value <= high * 1.05]
        if len(values) <= most:
            break
    values = values[:: math.ceil(len(values) / most)] if len(values) > 1 else [low, high]
    texts = [f"{value:.3g}" if value < 1000 else number(round(value)) for value in values]
    return {"type": "log", "tickvals": values, "ticktext": texts}


def _round_numbers(low: float, high: float) -> list[float]:
    """Up to five, evenly spaced between the two."""
    if high <= low:
        return []
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) < 5.01)
    return [step * at for at in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Scale:
    """Maps one hyperparameter's values to positions from 0 to 1."""

    def __init__(self, domain: Domain, values: Sequence[Any]) -> None:
        """`values` are those that trials had. PBT or a function may take them beyond the domain."""
        own = domain.values if isinstance(domain, Choice) else []
        strays = [value for value in values if value not in own]
        known = [*own, *strays, *([domain.low, domain.high] if isinstance(domain, Range) else [])]
        numbers = all(map(is_number, known))
        self.listed: list[Any] = []
        """The values in their order, if they are categories and not a span of numbers."""
        self.log = False
        if not numbers or (own and not strays):
            self.listed = sorted(own) if numbers else choice([*own, *strays]).values
            self._ends = (0.0, len(self.listed) - 1.0)
            return
        low, high = self._ends = (min(known), max(known))
        spans_decades = isinstance(domain, Choice | Computed) and high >= 100 * low
        self.log = low > 0 and (domain.log if isinstance(domain, Range) else spans_decades)
        whole = all(isinstance(value, int) for value in values)
        self._whole = domain.integer if isinstance(domain, Range) else whole

    def place(self, value: Any) -> float:
        if self.listed:
            value = self.listed.index(value)
        low, high, at = (math.log(each) if self.log else each for each in (*self._ends, value))
        return (at - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[Any]:
        if self.listed:
            return self.listed[:: math.ceil(len(self.listed) / 16)]
        low, high = self._ends
        inner = log_ticks(low, high, 5)["tickvals"] if self.log else _round_numbers(low, high)
        values = [low, *(value for value in inner if 0.08 < self.place(value) < 0.92), high]
        return list(dict.fromkeys(map(round, values) if self._whole else values))


def scales_of(spec: SearchSpec, trials: Sequence[Trial]) -> dict[str, Scale]:
    """For each searched hyperparameter that any of these trials had."""
    had = {name: [t.config[name] for t in trials if name in t.config] for name in spec.searched}
    return {name: Scale(spec.params[name], values) for name, values in had.items() if values}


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


def render(template: str, **context: Any) -> str:
    """One of the templates in `assets/`. Every value is escaped."""
    import jinja2  # `status` imports this module, and renders nothing.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tuneyard.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(context)


def offline_page(title: str, body: str, figures: Mapping[str, Figure]) -> str:
    """`body` is HTML. Each figure is drawn into the element that has its name as `id`."""
    plots = json.dumps({"figures": figures, "config": CONFIG}, separators=(",", ":"))
    page = render(
        "page.html",
        title=title,
        body=body,
        plots=plots.replace("<", "\\u003c"),  # So that no text can end the script element.
        plotly=_plotly_js() if figures else "",
    )
    # A path may hold bytes that are not UTF-8.
    return page.encode(errors="replace").decode()


def _plotly_js() -> str:
    """The copy in plotly's package, found without importing it."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    file = Path(package.origin).parent / "package_data" / "plotly.min.js"
    return file.read_text(encoding="utf-8")
