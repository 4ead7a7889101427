"""The boxes of a form, and widgets that keep Streamlit from reading users' text as Markdown."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from html import escape
from typing import Any, Literal
from urllib.parse import urlsplit

import streamlit as st
from streamlit.delta_generator import DeltaGenerator
from streamlit.runtime.uploaded_file_manager import UploadedFile

from tuneyard.app.guard import HOST
from tuneyard.app.settings import FLAGS, SPACE, Problems, holds_secret, reporting
from tuneyard.app.sources import keep_upload
from tuneyard.core.declaring import as_typed
from tuneyard.core.declaring import label as label_of
from tuneyard.data.names import rejoined
from tuneyard.report.plotting import CONFIG, Chart
from tuneyard.report.tables import Table

HIDDEN_LABEL: dict[str, Any] = {"label_visibility": "collapsed"}
_MASKED = " (masked)"
"""Ends the keys of the boxes for secrets."""
_MISPLACED = (
    "This looks like a secret, so it is kept out of the link and the command. Put it in its "
    "masked box, or in the environment of the app."
)


def as_browsed(link: str) -> str:
    """A link to this machine under the name that the browser uses, which its cookie is for."""
    return link.replace(f"//{HOST}:", f"//{urlsplit(st.context.url or '').hostname or HOST}:")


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


def notice(text: object, tone: Literal["error", "warning", "success", "info"]) -> None:
    role = "alert" if tone == "error" else "status"
    style = f"ty-text ty-notice ty-{tone}" + " ty-code" * ("Traceback (most" in str(text))
    st.html(f'<div class="{style}" role="{role}">{escape(str(text))}</div>')


def refusal(message: str, labels: Mapping[str, str]) -> None:
    """An error, with each flag that has a box called by that box's label."""

    def called(flag: re.Match[str]) -> str:
        label, unquoted = labels.get(flag[1].replace("-", "_")), flag[2] and f" {flag[2]}"
        return f"“{label}”{unquoted or ''}" if label else flag[0]

    notice(re.sub(r"--(\{?\w+(?:[.-]\w+)*\}?)(?: '([^']*)')?", called, message), "error")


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


def titled_table(title: str, content: Table | None) -> None:
    if content:
        say(title, "ty-heading")
        rows = [row.cells for row in content.rows]
        bold = {(r, c) for r, row in enumerate(rows) for c, cell in enumerate(row) if cell.best}
        table(content.headings, [[cell.text for cell in row] for row in rows], bold=bold)


def plot(name: str, chart: Chart) -> None:
    say(chart.title, "ty-heading")
    note(chart.note)
    if chart.figure:
        # The same revision keeps the user's zoom when new results arrive.
        figure = chart.figure | {"layout": chart.figure["layout"] | {"uirevision": name}}
        st.plotly_chart(figure, theme=None, config=CONFIG, key=f"plot-{name}")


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


@st.cache_data(max_entries=64, show_spinner=False)
def _kept(upload_id: str, _file: UploadedFile) -> str:
    return keep_upload(_file.name, _file.getvalue())


class Form:
    """Draws boxes, and collects what those on the screen hold."""

    def __init__(self, link: Mapping[str, str], scope: str = "") -> None:
        self.settings: dict[str, str] = {}
        self.secrets: dict[str, str] = {}
        """Environment variables for what this tab starts. They are kept in its memory only."""
        self.problems: Problems = {}
        self.missing: Problems = {}
        """Empty boxes that must be filled. They are not called wrong before a button is pressed."""
        self.slots: dict[str, DeltaGenerator] = {}
        self.labels: dict[str, str] = {}
        """Those of the boxes that have been drawn, by their flags."""
        self.usual: dict[str, Any] = {}
        """What empty boxes come to, where the space or the other boxes decide that."""
        self.scope = scope
        """While set to a space, the boxes are that space's own."""
        self.link = link
        """The settings that the boxes begin with."""
        self._renewed: Counter[str] = st.session_state.setdefault("renewed", Counter())
        self._typed: dict[str, Any] = st.session_state.setdefault("typed", {})
        self._cells: Iterator[DeltaGenerator] = iter(())

    @contextmanager
    def row(self, cells: int) -> Iterator[None]:
        """Each box that is drawn inside takes the next of so many columns."""
        self._cells = iter(st.columns(cells))
        yield
        self._cells = iter(())

    def boxes(self, *names: str) -> None:
        """A row with the box of each of these flags."""
        with self.row(len(names)):
            for name in names:
                self.box(name)

    def box(self, name: str, choices: Sequence[str] = (), **options: Any) -> str:
        """Draws a flag's box as its declaration says, and records its value as text.

        A box with `choices` takes no typing, which it would drop unless Enter followed.
        """
        given, options = self.given(name), self._described(name, options)
        with next(self._cells, nullcontext()):
            if name in FLAGS and FLAGS[name].default is False:
                del options["placeholder"]
                is_on = given.lower() in ("true", "yes", "on", "1")
                value = "true" if self.draw(st.checkbox, name, is_on, **options) else ""
            elif choices := choices or (FLAGS[name].choices if name in FLAGS else ()):
                options |= {"choices": choices, "index": None, "filter_mode": None}
                value = self.draw(st.selectbox, name, given or None, **options)
            else:
                value = self.draw(st.text_input, name, given, **options)
            return self.set(name, value)

    def _described(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        """A box's label, help and placeholder, unless the `options` have them."""
        declared = FLAGS.get(name)
        usual = self.usual.get(name)
        if usual in (None, "", []):
            usual = (declared and declared.shown_default) or "auto"
        usual = ", ".join(usual) if isinstance(usual, list) else str(usual).removesuffix(".0")
        about = declared and f"`--{name}`: {declared.help}".replace("<", "\\<")
        options = {"label": label_of(name, declared), "placeholder": usual, "help": about} | options
        self.labels[name] = options["label"]
        return options

    def key(self, name: str) -> str:
        key = f"box-{self.scope}-{name}"
        return key + "+" * self._renewed[key]

    def _renew(self, name: str, value: str = "") -> None:
        """Puts a new widget in this one's place. The browser may yet send the old one's value."""
        self._renewed[self.key(name).rstrip("+")] += 1
        self._typed[self.key(name)] = value

    def given(self, name: str) -> str:
        """What the link said."""
        applies = self.scope in ("", self.link.get(SPACE) or "auto")
        return self.link.get(name, "").strip() if applies else ""

    def held(self, name: str) -> str:
        """What a text box holds, even if it is drawn further down."""
        return st.session_state.get(self.key(name), self.given(name))

    def draw(self, widget: Any, name: str, initial: Any, *args: Any, **options: Any) -> Any:
        """Streamlit forgets a widget that is hidden for a moment. This remembers it."""
        key, typed = self.key(name), self._typed
        st.session_state.setdefault(key, typed.get(key, initial))
        if "choices" in options:  # What was linked is a choice too, right or wrong.
            held = filter(None, [st.session_state[key]])
            options["options"] = list(dict.fromkeys([*options.pop("choices"), *held]))
        typed[key] = widget(*args, key=key, **options)
        return typed[key]

    def set(self, name: str, value: str | None) -> str:
        self.slots[name] = st.empty()
        value = (value or "").strip()
        held = [*self._typed.items(), *st.session_state.items()]
        secrets = [typed.strip() for key, typed in held if key.endswith(_MASKED)]
        if holds_secret(value, secrets):
            self.problems[name] = _MISPLACED
        elif "\0" in value:
            self.problems[name] = "This holds a null character. Type it again."
        elif value:
            self.settings[name] = value
        return self.settings.get(name, "")

    def view(self, name: str, label: str, modes: Sequence[str], initial: str, **more: Any) -> str:
        """Chooses which boxes are shown. It is no setting itself."""
        more = HIDDEN_LABEL | {"required": True} | more
        if self._typed.get(self.key(f"{name}-view"), initial) not in modes:  # Another space's.
            self._renew(f"{name}-view", initial)
        return self.draw(st.segmented_control, f"{name}-view", initial, label, modes, **more)

    def suggest(self, name: str, choices: Sequence[str], many: bool = False, **options: Any) -> str:
        """A text box with a list beside it. With `many`, a choice is added to the others.

        Streamlit's own such box drops what is typed unless Enter follows, and on Enter takes the
        closest choice even if another is exact.
        """
        with next(self._cells, nullcontext()):
            return self.set(name, self._listed(name, choices, many, options))

    def _listed(self, name: str, choices: Sequence[str], many: bool, options: Any) -> str:
        key, options = self.key(name), self._described(name, options)

        def take() -> None:
            held = rejoined(st.session_state[key], choices) if many else []
            names = [*dict.fromkeys([*held, st.session_state[f"{key}-list"]])]
            is_clear = not many or rejoined(",".join(names), choices) == names
            st.session_state[key] = ",".join(names) if is_clear else as_typed(names)

        with st.container(horizontal=True, vertical_alignment="bottom", wrap=False, gap="xsmall"):
            value = self.draw(st.text_input, name, self.given(name), **options)
            if choices:
                listing = {"key": f"{key}-list", "on_click": take, "format_func": literal}
                st.menu_button("List", choices, **listing)
        return value

    def file(self, name: str, choices: Sequence[str], **options: Any) -> str:
        """A path's box, and an uploader that fills it. The box is what counts, so the two agree."""
        uploader, uploaded = f"{name}-upload", ""
        if (key := self.key(uploader)) in st.session_state:  # A hidden one has lost its file.
            with reporting(name, self.problems):
                if isinstance(file := st.session_state[key], UploadedFile):
                    uploaded = _kept(file.file_id, file)
            if uploaded != self._typed.get(key, ""):
                self._renew(name, uploaded)
        self._typed[key] = uploaded
        with next(self._cells, nullcontext()):
            value = self._listed(name, choices, False, options)
            if uploaded and value.strip() != uploaded:
                self._renew(uploader)
            title = f"Upload the {self.labels[name].lower()}"
            st.file_uploader(title, key=self.key(uploader), **HIDDEN_LABEL)
            return self.set(name, value)

    def secret(self, variable: str, label: str) -> None:
        about = f"Passed to the search as `{variable}`, and stored nowhere."
        masked = {"type": "password", "help": about, "placeholder": "Optional"}
        with next(self._cells, nullcontext()):
            value = self.draw(st.text_input, variable + _MASKED, "", label, **masked).strip()
            self.slots[variable] = st.empty()
        # An HTTP library would quote a malformed header in its error, and so in the log.
        if not all("!" <= character <= "~" for character in value):
            self.problems[variable] = "This has a space or an unusual sign in it. Paste it again."
        elif value:
            self.secrets[variable] = value
