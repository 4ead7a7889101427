"""Draws users' text as text. Streamlit reads Markdown in every label, message and caption."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from html import escape
from typing import Literal

import streamlit as st

Tone = Literal["error", "warning", "success", "info"]


def literal(text: object) -> str:
    """For a widget's label. Backslashes would still leave links, emoji and arrows to be found."""
    flat = " ".join(str(text).split()).replace(":material/", ":\u200bmaterial/")
    if re.fullmatch(r"[^\W_]+([ _-][^\W_]+)*", flat):
        return flat  # A screen reader would read the fence out.
    fence = "`" * (1 + max(map(len, re.findall("`+", flat)), default=0))
    return f"{fence} {flat} {fence}"


def span(text: object, style: str = "") -> str:
    return f'<span class="{style}">{escape(str(text))}</span>'


def say(text: object, style: str = "") -> None:
    """`style` names classes of style.css."""
    st.html(f'<div class="ty-text {style}">{escape(str(text))}</div>')


def note(text: object) -> None:
    say(text, "ty-note")


def notice(text: object, tone: Tone) -> None:
    role = "alert" if tone == "error" else "status"
    style = f"ty-text ty-notice ty-{tone}" + " ty-code" * ("Traceback (most" in str(text))
    st.html(f'<div class="{style}" role="{role}">{escape(str(text))}</div>')


def pill(status: str) -> str:
    return span(status, f"ty-pill ty-{status.replace(' ', '-')}")


def table(
    headings: Sequence[object],
    rows: Iterable[Sequence[object]],
    style: str = "",
    bold: Collection[tuple[int, int]] = (),
) -> None:
    """For a few rows. `st.table` reads Markdown. `bold` lists cells by row and column."""
    lines = ["".join(f"<th>{span(heading)}</th>" for heading in headings)]
    for at, row in enumerate(rows):
        cells = (span(cell, "ty-best" * ((at, n) in bold)) for n, cell in enumerate(row))
        lines.append("".join(f"<td>{cell}</td>" for cell in cells))
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    st.html(f'<div class="ty-table {style}"><table>{body}</table></div>')


def outline(output: str) -> None:
    """The program's plan, with its indents kept when a narrow column wraps its lines."""
    lines = []
    for line in filter(str.strip, output.splitlines()):
        depth = len(line) - len(line.lstrip())
        warned = line.startswith(("Warning:", "***"))
        style = "ty-warning" if warned else "ty-best" if line in ("Data", "Plan") else ""
        lines.append(f'<div style="margin-left: {depth / 2}em">{span(line.strip(), style)}</div>')
    st.html(f'<div class="ty-outline">{"".join(lines)}</div>')


def shell(line: str) -> None:
    """A flag to a line, since a browser would break the line between a flag's dashes."""
    with suppress(ValueError):
        if shlex.join(words := shlex.split(line)) == line:  # Else it is a line of Python.
            starts = [" \\\n  " if word.startswith("--") else " " for word in words]
            line = "".join(s + shlex.quote(w) for s, w in zip(starts, words, strict=True))[1:]
    st.code(line, language=None, wrap_lines=True)
