"""One search: its state and verdict, kept fresh, above its tabs."""

import time
from contextlib import suppress

import pandas as pd
import streamlit as st

from tuneyard.app import searches
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.processes import using_secrets
from tuneyard.app.searches import Search, pulse
from tuneyard.app.views import actions, exporting, trying
from tuneyard.app.views.widgets import note, notice, pill, plot, say, shell, span, titled_table
from tuneyard.core.domains import is_number
from tuneyard.decisions.records import Key
from tuneyard.decisions.state import SearchState
from tuneyard.report import tables, written
from tuneyard.report.advice import advise
from tuneyard.report.review import Review, failures, first_failure, notices, steered, workload
from tuneyard.report.terminal import counted, out_of, readable
from tuneyard.report.verdict import conditions, facts, pinned_revisions, verdict, winning_settings
from tuneyard.service.following import output_of
from tuneyard.store import storage
from tuneyard.store.results import ACTIVE

_TABS = ("Leaderboard", "Plots", "Try the winner", "Log")
_WHOLE_SEARCH = "The search"
_ROW_STYLES = {
    "winner": "background-color: #fdf1ea",
    "running": "color: #3567b1",
    "pruned": "color: #7b8594",
    "replaced": "color: #7b8594",
    "stopped": "color: #7a5600",
    "failed": "color: #b3261e",
    "diverged": "color: #b3261e",
}


def page(search: Search, tracking: MlflowUi) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(span(search.folder, "ty-title") + pill(search.status))
        actions.buttons(search, tracking)
    # One lasting container, or Streamlit would redraw the tabs as notices come and go.
    with st.container():
        _news(search)
        if search.review:
            _summary(search, search.review)
    pause = 2
    if search.review:
        tabs = st.tabs(_TABS, key="tab", on_change="rerun")
        for tab, draw in zip(tabs, (_tables, _plots, trying.panel, _logs), strict=True):
            if tab.open:
                with tab:
                    draw(search, search.review)
                pause = 10 if draw is _plots else pause
    elif search.launch:
        _log(search, _WHOLE_SEARCH, None)
    _keep_fresh(search, _printed_at(search), time.time() + pause - 0.5)


def _printed_at(search: Search) -> float:
    """When its output last grew: this machine's copy, or else the one in its folder."""
    log = search.launch.log if search.launch and search.pulse.alive else search.folder.output
    with suppress(OSError), using_secrets(search.pulse.folder):
        return storage.changed_at(log)
    return 0


@st.fragment(run_every=2)
def _keep_fresh(search: Search, printed_at: float, not_before: float) -> None:
    """Draws the page again only when something has changed, so that sorting and zooming last."""
    if time.time() < not_before:
        return
    moved = pulse(search.folder) != search.pulse or _printed_at(search) != printed_at
    if moved or actions.have_news(search):
        st.rerun()


def _news(search: Search) -> None:
    state = search.review.state if search.review else None
    failure = state.ended.error if state and state.ended and not search.busy else None
    for error in filter(None, [search.problem, search.refusal, failure]):
        notice(error, "error")
    actions.outcome(search)
    if search.status == "starting":
        waiting = "The job is being prepared." if search.in_a_job else "Checking the plan."
        notice(f"{waiting} You may close this tab.", "info")
    for said in notices(state) if state else []:
        notice(said, "warning")


def _summary(search: Search, review: Review) -> None:
    said, state, status = verdict(review), review.state, search.status
    if status != "starting" or state.winner:
        say(said.sentence, "ty-verdict")
    if remarks := [*said.remarks, *pinned_revisions(review.spec)]:
        note(" ".join(remarks))
    for warning in review.spec.warnings:
        notice(warning, "warning")
    if lines := steered(state):
        with st.container(height=120 if len(lines) > 5 else "content", border=False):
            note("\n".join(reversed(lines)))
    if status in (*ACTIVE, "confirming"):
        _progress(state)
    if search.launch and search.pulse.alive and status != "finished":
        # An epoch may take minutes, and only the log tells how far it has come.
        latest = search.launch.output().strip().rpartition("\n")[2]
        if latest.startswith("[") or search.in_a_job:
            note(latest[:300])
    cards = "".join(
        f"<div>{span(fact.name, 'ty-note')}{span(fact.value, 'ty-figure')}"
        f"{span(fact.detail, 'ty-note')}</div>"
        for fact in facts(review)
    )
    chips = "".join(span(f"{n} {v}", "ty-chip") for n, v in winning_settings(state).items())
    st.html(f'<div class="ty-chips">{chips}</div><div class="ty-facts">{cards}</div>')


def _progress(state: SearchState) -> None:
    """A bar for the share of the work that is done, or of the time budget if that is more."""
    begun, planned = workload(state)
    done = sum(trial.ending is not None for trial in begun)
    share = done / planned if planned else 0
    if state.spec.time_budget and not state.confirming:
        share = max(share, state.seconds / state.spec.time_budget)
    st.progress(min(1.0, share), out_of(done, planned, "repeat" if state.confirming else "trial"))


def _logs(search: Search, review: Review) -> None:
    trials = [*review.state.trials.values(), *review.state.repeats.values()]
    keys = {trial.name.capitalize(): trial.key for trial in trials}
    if (name := f"log-{search.pulse.folder}") not in st.session_state:
        first = first_failure(review.state) or next(iter(trials), None)
        has_own = search.launch or _printed_at(search)  # One from a terminal has no log.
        st.session_state[name] = _WHOLE_SEARCH if has_own or not first else first.name.capitalize()
    choices = [_WHOLE_SEARCH, *keys]
    chosen = st.selectbox("Output of", choices, key=name, width=240, filter_mode=None)
    _log(search, chosen, keys.get(chosen))


def _log(search: Search, name: str, trial: Key | None) -> None:
    try:
        with using_secrets(search.pulse.folder):
            printed = output_of(search.folder, trial)
    except OSError:  # S3 is out of reach, and this machine's copy may say why.
        printed = search.launch.output() if search.launch and trial is None else ""
    if printed:
        with st.container(height=480, border=False, autoscroll=search.busy):
            st.code(readable(printed).strip("\n"), language=None)
    elif trial is None and not search.launch:
        note("This search printed to its own terminal.")
    else:
        note(f"{name} has printed nothing.")


def _tables(search: Search, review: Review) -> None:
    if review.confirmation:
        finalists = tables.finalists(review.state, review.confirmation)
        titled_table("Finalists, on fresh seeds", finalists)
        say("The search's trials", "ty-heading")
    if front := tables.pareto(review.state):
        titled_table("The Pareto front", front)
        say("All trials", "ty-heading")
    if (board := tables.leaderboard(review.state, review.running)).rows:
        _leaderboard(board)
        if said := conditions(review.spec):
            note(" ".join(said))
        exporting.panel(search, review)
    else:
        note("No trial has started yet.")
    if failed := failures(review.state):
        with st.expander(f"{counted(len(failed), 'trial')} failed"):
            shown = st.selectbox("The error of trial", [trial.number for trial in failed])
            st.code(review.state.trials[shown].error or "", language=None, wrap_lines=True)
    left, right = st.columns(2, gap="large")
    baselines, ancestry = tables.beside_baselines(review.state), tables.ancestry(review.state)
    with left:
        titled_table("The winner's ancestry", ancestry)
        titled_table("The winner and the baselines", baselines)
        titled_table("Scores per validation set", tables.by_validation_set(review.state))
    with right if baselines or ancestry else left:
        # For an interrupted search, the advice is the Resume button.
        for step in advise(review) if search.status in ("finished", "failed") else ():
            say(step.title, "ty-heading")
            note(step.text)
            if step.command:
                shell(step.command)
    _samples(review.state)


def _samples(state: SearchState) -> None:
    if samples := written.samples(state):
        say(written.SAMPLES_TITLE, "ty-heading")
        note(written.SAMPLES_NOTE)
    for sample in samples:
        cells = (span(name, "ty-note") + span(text, "ty-text") for name, text in sample.items())
        st.html(f'<div class="ty-sample">{"".join(f"<div>{cell}</div>" for cell in cells)}</div>')


def _leaderboard(board: tables.Table) -> None:
    """Sorts by the numbers, and shows them as the report does."""
    columns, spellings, widths = {}, {}, {}
    for at, heading in enumerate(board.headings):
        while heading in columns:  # A hyperparameter may be called "trial".
            heading += " "
        cells = [row.cells[at] for row in board.rows]
        # Left to itself the grid keeps the widths of the first rows that it saw.
        longest = max(len(text) for text in [heading, *(cell.text for cell in cells)])
        widths[heading] = st.column_config.Column(width=min(320, 24 + 7 * longest))
        values = [int(c.text) if c.value is None and c.text.isdecimal() else c.value for c in cells]
        spelled = {value: cell.text for value, cell in zip(values, cells, strict=True)}
        numbers = all(is_number(value) or value == "" for value in values)
        if numbers and all(spelled[v] == c.text for v, c in zip(values, cells, strict=True)):
            columns[heading] = pd.Series([None if v == "" else v for v in values], dtype=float)
            spellings[heading] = spelled.get
        else:
            columns[heading] = pd.Series([cell.text for cell in cells])
    styles = [_ROW_STYLES.get(row.style, "") for row in board.rows]
    styled = pd.DataFrame(columns).style.format(spellings, na_rep="-").apply(lambda _: styles)
    st.dataframe(styled, hide_index=True, placeholder="-", column_config=widths, key="board")


def _plots(search: Search, review: Review) -> None:
    with st.spinner("Drawing…"):
        charts = searches.plots(search.pulse)
    free: list = []
    # Those that are left out come last, where they leave no hole.
    for name, chart in sorted(charts.items(), key=lambda named: named[1].figure is None):
        free = [st.container()] if chart.wide else free or [*st.columns(2, gap="large")]
        with free.pop(0):
            plot(name, chart)
