"""The app's navigation, and its Searches page: the list, or the searches that the address names."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.navigation.page import Page

from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Pulse, Search, bytes_in, entry, known, pulse
from tuneyard.app.views import actions, launch, widgets
from tuneyard.app.views import search as search_page
from tuneyard.app.views.widgets import HIDDEN_LABEL, literal, note, notice, say
from tuneyard.core.process import command
from tuneyard.core.s3 import is_s3, place
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.comparison import Comparison
from tuneyard.report.terminal import ago, number, size
from tuneyard.service import launches
from tuneyard.store.folder import SearchFolder

_STYLE = Path(__file__).with_name("style.css")
_SCRIPT = f"<script>{_STYLE.with_name('uploads.js').read_text(encoding='utf-8')}</script>"
# Streamlit would fetch a named icon or an emoji's picture from another site.
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M2 3c2 8 6 10 12 10" fill="none" stroke="#3567b1" stroke-width="2.5"/></svg>'
)
_PARAMETER = "search"
_PAGE = 20
_WIDTHS = (30, 10, 19, 8, 16, 8, 9)
_HEADINGS = ("Search", "State", "Data", "Trials", "Best", "Size", "Changed")
_ORDERS: dict[str, Callable[[Pulse], Any]] = {
    "Latest": lambda taken: 0,  # As they come.
    "Name": lambda taken: taken.folder.casefold(),
    "Size": lambda taken: -bytes_in(taken),
    "Best": lambda taken: (not entry(taken).metric, entry(taken).metric, entry(taken).cost),
}


def draw(tracking: MlflowUi) -> None:
    st.set_page_config(page_icon=_ICON, layout="wide")
    st.html(_STYLE)

    def show_search(folder: SearchFolder) -> None:
        st.switch_page(listing, query_params={_PARAMETER: str(folder)})

    form = st.Page(lambda: launch.page(tracking, show_search), title="Launch", default=True)
    listing = st.Page(lambda: _searches_page(tracking, form), title="Searches", url_path="searches")
    chosen = st.navigation([form, listing], position="hidden")
    if chosen.title == form.title:
        st.session_state.pop("removed", None)
    st.set_page_config(page_title=f"{chosen.title} · Tuneyard")
    with st.container(key="bar", horizontal=True, vertical_alignment="center"):
        brand = f'<span class="ty-brand">Tuneyard</span>{_SCRIPT}'
        st.html(brand, width="content", unsafe_allow_javascript=True)
        st.page_link(form)
        st.page_link(listing)
        if tracking.address:
            st.page_link(widgets.as_browsed(tracking.address), label="MLflow ↗")
    try:
        chosen.run()
    except (TuneyardError, OSError) as error:
        notice(error, "error")


def _searches_page(tracking: MlflowUi, form: Page) -> None:
    actions.run_ordered(tracking)
    if names := [*dict.fromkeys(filter(None, st.query_params.get_all(_PARAMETER)))]:
        st.session_state.pop("removed", None)
    elif "removed" in st.session_state:
        notice(st.session_state["removed"], "success")
    if len(names) > 1:
        _comparison(names)
    elif names:
        if folder := _opened(names[0]):
            search_page.page(Search.read(folder), tracking)
    elif folders := known():
        _listing(folders)
        _elsewhere()
    else:
        st.subheader("No searches yet", anchor=False)
        note(f"None has been started from {Path.cwd()}.")
        st.page_link(form, label="Launch one →")
        _elsewhere()


def _open(*names: str) -> None:
    st.query_params[_PARAMETER] = names
    _allow(*names)


def _allow(*names: str) -> None:
    st.session_state.setdefault("opened", set()).update(names)


def _opened(named: str) -> SearchFolder | None:
    """A link may name any bucket, and nothing is asked of one until the user says so."""
    if "\0" in named or ("://" in named and not is_s3(named)):
        notice(f"{named} is not a search folder.", "error")
        return None
    try:
        folder = SearchFolder(place(named))
    except RuntimeError as error:  # From "~nobody/search".
        raise InputError(f"{named}: {error}") from None
    if launches.launch_of(folder):
        return folder
    if is_s3(named) and named not in st.session_state.get("opened", ()):
        say(f"This link names a search on S3: {named}")
        st.button("Open it", key=f"allow-{named}", type="primary", on_click=_allow, args=[named])
        return None
    return SearchFolder.find(named)


def _comparison(names: list[str]) -> None:
    folders = [folder for name in names if (folder := _opened(name))]
    reviews = [review for folder in folders if (review := Search.read(folder).review)]
    if len(reviews) < len(names):
        note("Each of the searches must be open and readable to be compared.")
        return
    comparison = Comparison(reviews)
    if comparison.obstacles:
        notice(comparison.verdict, "warning")
    else:
        say(comparison.verdict, "ty-verdict")
    widgets.plot("comparison", comparison.chart())
    for title, content in comparison.tables().items():
        widgets.titled_table(title, content)
    widgets.shell(command("compare", *folders))


def _listing(folders: list[SearchFolder]) -> None:
    ticked: list[str] = st.session_state.setdefault("ticked", [])
    ticked[:] = [name for name in ticked if name in map(str, folders)]
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader("Searches", anchor=False)
        hint = "Filter by name, state or data"
        words = st.text_input("Filter", placeholder=hint, width=240, **HIDDEN_LABEL)
        order = st.segmented_control(
            "Sort by", list(_ORDERS), default="Latest", required=True, **HIDDEN_LABEL
        )
        about = "Tick two searches or more."
        st.button("Compare", on_click=_open, args=ticked, disabled=len(ticked) < 2, help=about)
    pulses = {str(folder): pulse(folder) for folder in folders}
    matching = [name for name in pulses if not words or _matches(words, name, pulses[name])]
    matching.sort(key=lambda name: _ORDERS[order or "Latest"](pulses[name]))
    most = st.session_state.setdefault("listed", _PAGE)
    with st.container(key="searches", gap=None):
        for cell, heading in zip(st.columns(_WIDTHS), _HEADINGS, strict=True):
            with cell:
                note(heading)
        for name in matching[:most]:
            _row(name, pulses[name], ticked)
    if len(matching) > most:
        label = f"Show more of {len(matching):,}"
        st.button(label, on_click=st.session_state.update, args=[{"listed": most + _PAGE}])
    elif not matching:
        note("No search has those words in its name, state or data.")
    busy = [taken for taken in pulses.values() if taken.running or taken.alive]
    _keep_fresh(busy, [folder.path for folder in folders], time.time())


def _matches(words: str, name: str, taken: Pulse) -> bool:
    text = f"{name} {entry(taken).status} {entry(taken).data}".casefold()
    return all(word in text for word in words.casefold().split())


def _row(where: str, taken: Pulse, ticked: list[str]) -> None:
    name, state, *cells = st.columns(_WIDTHS, vertical_alignment="center")
    label, found = literal(where.removeprefix("results/")), entry(taken)
    with name.container(horizontal=True, vertical_alignment="center", wrap=False, gap="xsmall"):
        box = {"key": f"tick-{where}", "on_change": _tick, "args": [where, ticked]}
        st.checkbox(f"Tick {label}", where in ticked, **HIDDEN_LABEL, **box)
        st.button(label, key=f"open-{where}", type="tertiary", on_click=_open, args=[where])
    state.html(widgets.pill(found.status))
    best = f"{found.metric} {number(found.score)}" if found.metric else ""
    facts = found.data, found.trials, best, size(bytes_in(taken)), ago(taken.changed_at)
    for cell, text in zip(cells, facts, strict=True):
        cell.html(widgets.span(text, "ty-cell"))


def _tick(where: str, ticked: list[str]) -> None:
    """Reads the box and does not toggle, so that a stray change event ticks nothing."""
    others = [name for name in ticked if name != where]
    ticked[:] = [*others, where] if st.session_state.get(f"tick-{where}") else others


@st.fragment(run_every=4)
def _keep_fresh(busy: list[Pulse], paths: list[object], drawn_at: float) -> None:
    if (age := time.time() - drawn_at) < 2:
        return
    moved = any(pulse(SearchFolder(place(taken.folder))) != taken for taken in busy)
    if moved or age > 60 or paths != [folder.path for folder in known()]:
        st.rerun()


def _elsewhere() -> None:
    with st.form("elsewhere", border=False), st.container(horizontal=True):
        hint = "A search from elsewhere: its folder, or s3://…"
        typed = st.text_input("Another search", placeholder=hint, width=420, **HIDDEN_LABEL).strip()
        if st.form_submit_button("Open") and typed:
            _open(typed)
            st.rerun()
