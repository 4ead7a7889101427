"""The app's navigation, and its Searches page: the list, or the searches that the address names."""

import time
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from streamlit.navigation.page import Page

from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Search, bytes_in, known
from tuneyard.app.views import actions, launch, widgets
from tuneyard.app.views import search as search_page
from tuneyard.app.views.widgets import HIDDEN_LABEL, literal, note, notice, say
from tuneyard.core.process import command
from tuneyard.core.s3 import Place, is_s3, place
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.comparison import Comparison
from tuneyard.report.terminal import ago, shown_score, size
from tuneyard.service import launches
from tuneyard.store.folder import SearchFolder
from tuneyard.store.listing import DEPTH, Entry

_STYLE = Path(__file__).with_name("style.css")
_SCRIPT = f"<script>{_STYLE.with_name('uploads.js').read_text(encoding='utf-8')}</script>"
# Streamlit would fetch a named icon or an emoji's picture from another site.
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M2 3c2 8 6 10 12 10" fill="none" stroke="#3567b1" stroke-width="2.5"/></svg>'
)
_PARAMETER, _PLACE = "search", "place"
_PAGE = 20
_WIDTHS = (26, 9, 10, 16, 8, 15, 7, 9)
_HEADINGS = ("Search", "Owner", "State", "Data", "Trials", "Best", "Size", "Changed")


@dataclass(frozen=True)
class _Listing:
    """The list as this tab last read it, so that filtering and ticking read no folder."""

    where: Place | None
    entries: list[Entry]
    stale_at: float


def draw(tracking: MlflowUi) -> None:
    st.set_page_config(page_icon=_ICON, layout="wide")
    st.html(_STYLE)

    def show_search(folder: SearchFolder) -> None:
        st.switch_page(listing, query_params={_PARAMETER: str(folder)})

    form = st.Page(lambda: launch.page(tracking, show_search), title="Launch", default=True)
    listing = st.Page(lambda: _searches_page(tracking, form), title="Searches", url_path="searches")
    chosen = st.navigation([form, listing], position="hidden")
    if chosen.title == form.title:
        _leave_the_list()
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
        _leave_the_list()
    elif "removed" in st.session_state:
        notice(st.session_state["removed"], "success")
    if len(names) > 1:
        _comparison(names)
    elif names:
        if folder := _opened(names[0]):
            search_page.page(Search.read(folder), tracking)
    elif not (named := st.query_params.get(_PLACE)):
        _searches_in(None, form)
    elif _may_read(where := _place(named), named, "a place"):
        _searches_in(where, form)


def _leave_the_list() -> None:
    for name in ("removed", "listing"):
        st.session_state.pop(name, None)


def _searches_in(where: Place | None, form: Page) -> None:
    listing = st.session_state.get("listing")
    if not listing or listing.where != where:
        listing = _read(where)
    with st.container():  # The box below keeps its place, and its text, as the list changes.
        if listing.entries:
            _table(listing)
        else:
            st.subheader("No searches yet", anchor=False)
            nearby = f"There is none in {where}, or up to {DEPTH} folders deep."
            note(nearby if where else f"None has been started from {Path.cwd()}.")
            st.page_link(form, label="Launch one →")
    _elsewhere()
    _keep_fresh(listing, time.time())


def _read(where: Place | None) -> _Listing:
    """A list that is slow to read is read less often."""
    began, found = time.time(), known(where)
    stale_at = time.time() + max(2, 5 * (time.time() - began))
    listing = st.session_state["listing"] = _Listing(where, found, stale_at)
    return listing


@st.fragment(run_every=4)
def _keep_fresh(drawn: _Listing, drawn_at: float) -> None:
    if time.time() < st.session_state.get("listing", drawn).stale_at:
        return
    try:
        is_current = _read(drawn.where).entries == drawn.entries
    except (TuneyardError, OSError) as error:
        notice(error, "error")
        return
    if not is_current or time.time() - drawn_at > 60:
        st.rerun()


def _open(*names: str) -> None:
    st.query_params[_PARAMETER] = names
    _allow(*names)


def _allow(*names: str) -> None:
    st.session_state.setdefault("opened", set()).update(names)


def _place(named: str) -> Place:
    if "\0" in named or ("://" in named and not is_s3(named)):
        raise InputError(f"{named} is neither a folder nor an address on S3.")
    try:
        return place(named)
    except RuntimeError as error:  # From "~nobody/search".
        raise InputError(f"{named}: {error}") from None


def _may_read(path: Place, named: str, what: str) -> bool:
    """A link may name any bucket, and nothing is asked of one until the user says so."""
    if isinstance(path, Path) or named in st.session_state.get("opened", ()):
        return True
    say(f"This link names {what} on S3: {named}")
    st.button("Open it", key=f"allow-{named}", type="primary", on_click=_allow, args=[named])
    return False


def _opened(named: str) -> SearchFolder | None:
    if launches.launch_of(folder := SearchFolder(_place(named))):
        return folder
    return SearchFolder.find(named) if _may_read(folder.path, named, "a search") else None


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


def _table(listing: _Listing) -> None:
    ticked: list[str] = st.session_state.setdefault("ticked", [])
    ticked[:] = filter({entry.folder for entry in listing.entries}.__contains__, ticked)
    with st.container(horizontal=True, vertical_alignment="center"):
        say(f"Searches in {listing.where}" if listing.where else "Searches", "ty-title")
        hint, orders = "Filter by name, owner, state or data", ["Latest", "Name", "Size", "Best"]
        words = st.text_input("Filter", placeholder=hint, width=280, **HIDDEN_LABEL)
        order = st.segmented_control(
            "Sort by", orders, default="Latest", required=True, **HIDDEN_LABEL
        )
        about = "Tick two searches or more."
        st.button("Compare", on_click=_open, args=ticked, disabled=len(ticked) < 2, help=about)
    matching = _sorted([entry for entry in listing.entries if _matches(words, entry)], order)
    most = st.session_state.setdefault("listed", _PAGE)
    sizes = bytes_in(matching[:most])
    home = f"{SearchFolder(listing.where)}/" if listing.where else "results/"
    with st.container(key="searches", gap=None):
        for cell, heading in zip(st.columns(_WIDTHS), _HEADINGS, strict=True):
            with cell:
                note(heading)
        for entry in matching[:most]:
            _row(entry, literal(entry.folder.removeprefix(home)), sizes[entry.folder], ticked)
    if len(matching) > most:
        label = f"Show more of {len(matching):,}"
        st.button(label, on_click=st.session_state.update, args=[{"listed": most + _PAGE}])
    elif not matching:
        note("No search has those words in its name, owner, state or data.")


def _matches(words: str, entry: Entry) -> bool:
    text = f"{entry.folder} {entry.owner} {entry.state} {entry.space} {entry.data}".casefold()
    return all(word in text for word in words.casefold().split())


def _sorted(listed: list[Entry], order: str | None) -> list[Entry]:
    if order == "Name":
        return sorted(listed, key=lambda entry: entry.folder.casefold())
    if order == "Size":
        sizes = bytes_in(listed)
        return sorted(listed, key=lambda entry: -sizes[entry.folder])
    return sorted(listed, key=_rank) if order == "Best" else listed


def _rank(entry: Entry) -> tuple[bool, str, float]:
    sign = -1 if entry.mode == "max" else 1
    return entry.score is None, entry.metric, sign * (entry.score or 0)


def _row(entry: Entry, label: str, size_in_bytes: int, ticked: list[str]) -> None:
    name, owner, state, *cells = st.columns(_WIDTHS, vertical_alignment="center")
    where = entry.folder
    with name.container(horizontal=True, vertical_alignment="center", wrap=False, gap="xsmall"):
        box = {"key": f"tick-{where}", "on_change": _tick, "args": [where, ticked]}
        st.checkbox(f"Tick {label}", where in ticked, **HIDDEN_LABEL, **box)
        st.button(label, key=f"open-{where}", type="tertiary", on_click=_open, args=[where])
    state.html(widgets.pill(entry.state))
    data = " · ".join(filter(None, [entry.space, entry.data]))
    best = "" if entry.score is None else f"{entry.metric} {shown_score(entry.metric, entry.score)}"
    facts = entry.owner, data, entry.progress, best, size(size_in_bytes), ago(entry.changed_at)
    for cell, text in zip([owner, *cells], facts, strict=True):
        cell.html(widgets.span(text, "ty-cell"))


def _tick(where: str, ticked: list[str]) -> None:
    """Reads the box and does not toggle, so that a stray change event ticks nothing."""
    others = [name for name in ticked if name != where]
    ticked[:] = [*others, where] if st.session_state.get(f"tick-{where}") else others


def _elsewhere() -> None:
    with st.form("elsewhere", border=False), st.container(horizontal=True):
        hint = "Another search, or a team's place: a folder, or s3://…"
        typed = st.text_input("Elsewhere", placeholder=hint, width=420, **HIDDEN_LABEL).strip()
        if st.form_submit_button("Open") and typed:
            _allow(typed)
            try:
                _opened(typed)
                st.query_params.from_dict({_PARAMETER: typed})
            except InputError:
                _read(_place(typed))  # If it is no place either, the error shows under the box.
                st.query_params.from_dict({_PLACE: typed})
            st.rerun()
