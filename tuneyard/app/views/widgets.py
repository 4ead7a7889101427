"""The boxes of a form, and widgets that keep Streamlit from reading users' text as Markdown."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from html import escape
from typing import Any, Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from tuneyard.app.settings import SPACE, Problems, holds_secret
from tuneyard.core.flags import CommandFlags, Flags, RunFlags, SearchFlags, fields
from tuneyard.core.registry import families
from tuneyard.launch.sagemaker.settings import SageMakerFlags

Tone = Literal["error", "warning", "success", "info"]

_FLAGS: list[type[Flags]] = [SearchFlags, RunFlags, CommandFlags, SageMakerFlags]
_FLAGS += [family.data_flags for family in families()]
_HELP = {
    name: f"`--{name}`: {field.description}".replace("<", "\\<")
    for flags in _FLAGS
    for name, field in fields(flags).items()
}
_MISPLACED = (
    "This looks like a secret, so it is kept out of the link and the command. Put it in its "
    "masked box, or in the environment of the app."
)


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


def session_secrets() -> dict[str, str]:
    """Environment variables for what this tab starts. They live in its session's memory only."""
    return st.session_state.setdefault("secrets", {})


def fill(settings: Mapping[str, str]) -> None:
    """Starts the form afresh from these."""
    edition = st.session_state.get("edition", 0) + 1
    st.session_state.update(edition=edition, given=dict(settings), typed={})


class Form:
    """Draws boxes, and collects what those on the screen hold."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.secrets: dict[str, str] = {}
        self.problems: Problems = {}
        self.missing: Problems = {}
        """Empty boxes that must be filled. They are not called wrong before a button is pressed."""
        self.slots: dict[str, DeltaGenerator] = {}
        self.scope = ""
        """While set to a space, the boxes are that space's own."""
        self._cells: Iterator[DeltaGenerator] = iter(())

    @contextmanager
    def row(self, cells: int) -> Iterator[None]:
        """Each box that is drawn inside takes the next of so many columns."""
        self._cells = iter(st.columns(cells))
        yield
        self._cells = iter(())

    def _box(self, widget: Any, name: str, initial: Any, label: str, **options: Any) -> str:
        """Draws the box of the flag `name`, and records its value as text."""
        with next(self._cells, nullcontext()):
            value = self.draw(widget, name, initial, label, **{"help": _HELP.get(name)} | options)
            text = (
                ",".join(value) if isinstance(value, list) else "true" if value is True else value
            )
            return self.set(name, text)

    def given(self, name: str) -> str:
        """What the link said."""
        given = st.session_state["given"]
        applies = self.scope in ("", given.get(SPACE) or "auto")
        return given.get(name, "").strip() if applies else ""

    def draw(self, widget: Any, name: str, initial: Any, *args: Any, **options: Any) -> Any:
        """Streamlit forgets a widget that is hidden for a moment. This remembers it."""
        key = f"{st.session_state['edition']}-{self.scope}-{name}"
        typed = st.session_state["typed"]
        st.session_state.setdefault(key, typed.get(key, initial))
        if "choices" in options:  # What was typed or linked is a choice too, right or wrong.
            held = st.session_state[key]
            held = held if isinstance(held, list) else [held] if held else []
            options["options"] = list(dict.fromkeys([*options.pop("choices"), *held]))
        typed[key] = widget(*args, key=key, **options)
        return typed[key]

    def set(self, name: str, value: str | None) -> str:
        self.slots[name] = st.empty()
        value = (value or "").strip()
        if holds_secret(value, self._all_secrets()):
            self.problems[name] = _MISPLACED
            return ""
        if "\0" in value:
            self.problems[name] = "This holds a null character. Type it again."
            return ""
        if value:
            self.settings[name] = value
        return value

    def _all_secrets(self) -> list[str]:
        typed = (v for k, v in st.session_state.items() if str(k).startswith("secret-"))
        return [*session_secrets().values(), *(str(value).strip() for value in typed)]

    def view(self, name: str, label: str, modes: Sequence[str], initial: str, **more: Any) -> str:
        """Chooses which boxes are shown. It is no setting itself."""
        more = {"label_visibility": "collapsed", "required": True} | more
        return self.draw(st.segmented_control, f"{name}-view", initial, label, modes, **more)

    def text(self, name: str, label: str, default: object = "", **more: Any) -> str:
        more["placeholder"] = str(default)
        return self._box(st.text_input, name, self.given(name), label, **more)

    def choose(
        self, name: str, label: str, choices: Sequence[str], default: object, free: bool = False
    ) -> str:
        """`free`: whether anything else may be typed."""
        more = {"choices": choices, "placeholder": str(default), "accept_new_options": free}
        return self._box(st.selectbox, name, self.given(name) or None, label, index=None, **more)

    def several(self, name: str, label: str, choices: Sequence[str], default: object) -> list[str]:
        given = list(dict.fromkeys(filter(None, map(str.strip, self.given(name).split(",")))))
        more = {"choices": choices, "placeholder": str(default), "accept_new_options": True}
        chosen = self._box(st.multiselect, name, given, label, **more)
        return chosen.split(",") if chosen else []

    def replace(self, name: str, scope: str, value: str) -> None:
        """For a callback, which runs before the boxes are drawn."""
        st.session_state[f"{st.session_state['edition']}-{scope}-{name}"] = value

    def switch(self, name: str, label: str) -> bool:
        given = self.given(name).lower() in ("true", "yes", "on", "1")
        return bool(self._box(st.checkbox, name, given, label))

    def secret(self, variable: str, label: str) -> None:
        key = f"secret-{variable}"
        st.session_state.setdefault(key, session_secrets().get(variable, ""))
        about = f"Passed to the search as `{variable}`, and stored nowhere."
        with next(self._cells, nullcontext()):
            value = st.text_input(
                label, type="password", key=key, help=about, placeholder="Optional"
            )
            self.slots[variable] = st.empty()
        session_secrets().pop(variable, None)
        # An HTTP library would quote a malformed header in its error, and so in the log.
        if not all("!" <= character <= "~" for character in value.strip()):
            self.problems[variable] = "This has a space or an unusual sign in it. Paste it again."
        elif value.strip():
            self.secrets[variable] = session_secrets()[variable] = value.strip()

    def complain(self, problems: Problems) -> None:
        for name, problem in problems.items():
            with self.slots[name]:
                notice(problem, "error")
