"""The app's navigation, and its Searches page: the list, or the search that the address names."""

import time
from pathlib import Path

import streamlit as st
from streamlit.navigation.page import Page

from tuneyard.app import processes
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Search, known, pulse
from tuneyard.app.views import actions, launch
from tuneyard.app.views import search as search_page
from tuneyard.app.views.widgets import literal, note, notice, pill, say, span
from tuneyard.core.s3 import is_s3, place
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.review import population, trial_limit
from tuneyard.report.terminal import number
from tuneyard.store.folder import SearchFolder

_STYLE = Path(__file__).with_name("style.css")
# Streamlit would fetch a named icon or an emoji's picture from another site.
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M2 3c2 8 6 10 12 10" fill="none" stroke="#3567b1" stroke-width="2.5"/></svg>'
)
_PARAMETER = "search"
_PAGE = 20
_WIDTHS = (30, 11, 22, 8, 18, 11)
_HEADINGS = ("Search", "State", "Data", "Trials", "Best", "Changed")


def draw(tracking: MlflowUi) -> None:
    st.set_page_config(page_icon=_ICON, layout="wide")
    st.html(_STYLE)

    def show_search(folder: SearchFolder) -> None:
        st.switch_page(listing, query_params={_PARAMETER: str(folder)})

    form = st.Page(lambda: launch.page(tracking, show_search), title="Launch", default=True)
    listing = st.Page(lambda: _searches_page(tracking, form), title="Searches", url_path="searches")
    chosen = st.navigation([form, listing], position="hidden")
    st.set_page_config(page_title=f"{chosen.title} · Tuneyard")
    with st.container(key="bar", horizontal=True, vertical_alignment="center"):
        st.html('<span class="ty-brand">Tuneyard</span>', width="content")
        st.page_link(form)
        st.page_link(listing)
        if tracking.address:
            st.page_link(tracking.address, label="MLflow ↗")
    try:
        chosen.run()
    except (TuneyardError, OSError) as error:
        notice(error, "error")


def _searches_page(tracking: MlflowUi, form: Page) -> None:
    actions.run_ordered()
    if named := st.query_params.get(_PARAMETER):
        if folder := _opened(named):
            search_page.page(Search.read(folder), tracking)
    elif folders := known():
        _listing(folders)
        _elsewhere()
    else:
        st.subheader("No searches yet", anchor=False)
        note(f"None has been started from {Path.cwd()}.")
        st.page_link(form, label="Launch one →")
        _elsewhere()


def _open(name: str) -> None:
    st.query_params[_PARAMETER] = st.session_state["opened"] = name


def _opened(named: str) -> SearchFolder | None:
    """A link may name any bucket, and nothing is asked of one until the user says so."""
    if "\0" in named or ("://" in named and not is_s3(named)):
        notice(f"{named} is not a search folder.", "error")
        return None
    try:
        folder = SearchFolder(place(named))
    except RuntimeError as error:  # From "~nobody/search".
        raise InputError(f"{named}: {error}") from None
    if processes.launch_of(folder):
        return folder
    if is_s3(named) and st.session_state.get("opened") != named:
        say(f"This link names a search on S3: {named}")
        st.button("Open it", type="primary", on_click=_open, args=[named])
        return None
    return SearchFolder.find(named)


def _listing(folders: list[SearchFolder]) -> None:
    title, finder = st.columns([3, 1], vertical_alignment="center")
    title.subheader("Searches", anchor=False)
    words = finder.text_input("Filter", placeholder="Filter by name", label_visibility="collapsed")
    matching = [folder for folder in folders if words.casefold() in str(folder).casefold()]
    most = st.session_state.setdefault("listed", _PAGE)
    shown = [Search.read(folder) for folder in matching[:most]]
    with st.container(key="searches", gap=None):
        for cell, heading in zip(st.columns(_WIDTHS), _HEADINGS, strict=True):
            with cell:
                note(heading)
        for search in shown:
            _row(search)
    if len(matching) > most:
        label = f"Show more of {len(matching):,}"
        st.button(label, on_click=st.session_state.update, args=[{"listed": most + _PAGE}])
    elif not matching:
        note("No search has that in its name.")
    _keep_fresh([search for search in shown if search.busy], [f.path for f in folders], time.time())


def _row(search: Search) -> None:
    name, state, *cells = st.columns(_WIDTHS, vertical_alignment="center")
    where = str(search.folder)
    label = literal(where.removeprefix("results/"))
    name.button(label, key=f"open-{where}", type="tertiary", on_click=_open, args=[where])
    state.html(pill(search.status))
    for cell, text in zip(cells, _facts(search), strict=True):
        cell.html(span(text, "ty-cell"))


def _facts(search: Search) -> tuple[str, str, str, str]:
    changed = _ago(search.pulse.changed_at or (search.launch.at if search.launch else None))
    if search.review is None:
        return "", "", "", changed
    state, spec = search.review.state, search.review.spec
    source = Path(spec.data.get("dataset_name") or spec.data.get("data") or "").name
    ended = sum(trial.ending is not None for trial in population(state))
    trials = f"{ended:,} / {planned:,}" if (planned := trial_limit(spec)) else f"{ended:,}"
    best = f"{spec.metric} {number(state.winner.best_score)}" if state.winner else ""
    data = " · ".join(filter(None, [spec.space, source]))
    return data, trials, best, changed


def _ago(moment: float | None) -> str:
    if moment is None:
        return ""
    minutes = (time.time() - moment) / 60
    if minutes >= 24 * 60:
        return time.strftime("%Y-%m-%d", time.localtime(moment))
    if minutes >= 60:
        return f"{minutes // 60:.0f} h ago"
    return f"{minutes:.0f} min ago" if minutes >= 1 else "just now"


@st.fragment(run_every=4)
def _keep_fresh(busy: list[Search], paths: list[object], drawn_at: float) -> None:
    if (age := time.time() - drawn_at) < 2:
        return
    moved = any(pulse(search.folder) != search.pulse for search in busy)
    if moved or age > 60 or paths != [folder.path for folder in known()]:
        st.rerun()


def _elsewhere() -> None:
    with st.form("elsewhere", border=False), st.container(horizontal=True):
        typed = st.text_input(
            "Another search",
            placeholder="A search from elsewhere: its folder, or s3://…",
            label_visibility="collapsed",
            width=420,
        ).strip()
        if st.form_submit_button("Open") and typed:
            _open(typed)
            st.rerun()
