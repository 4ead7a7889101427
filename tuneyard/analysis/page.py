"""A page with plots that is one file, and opens offline."""

import functools
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tuneyard.analysis.plotting import CONFIG, Figure

_ASSETS = Path(__file__).parent / "assets"


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **context: Any) -> str:
    """One of the templates in `assets/`. Every value is escaped."""
    return _templates().get_template(template).render(context)


def offline_page(title: str, body: str, figures: Mapping[str, Figure]) -> str:
    """`body` is HTML. Each figure is drawn into the element that has its name as `id`."""
    plots = json.dumps({"figures": figures, "config": CONFIG}, separators=(",", ":"))
    page = render(
        "page.html",
        title=title,
        body=body,
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=(_ASSETS / "page.js").read_text(encoding="utf-8"),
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
