"""One search: its state and verdict, kept fresh, above its tabs."""

import time
from contextlib import suppress

import streamlit as st

from tuneyard.analysis.review import Review
from tuneyard.analysis.verdict import facts, verdict
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Search, pulse
from tuneyard.app.views import actions, results, trying
from tuneyard.app.views.text import note, notice, pill, say, span
from tuneyard.console.tables import counted
from tuneyard.engine.sampling import planned_trials
from tuneyard.params import show

_TABS = ("Leaderboard", "Plots", "Try the winner", "Log")


def page(search: Search, tracking: MlflowUi) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(span(search.folder, "ty-title") + pill(search.status))
        actions.buttons(search, tracking)
    # Always there, or the tabs below would be drawn afresh as things come and go.
    with st.container():
        _news(search)
        if search.review:
            _summary(search, search.review)
    pause = 2
    if review := search.review:
        leaderboard, drawn, tried, log = st.tabs(_TABS, key="tab", on_change="rerun")
        with leaderboard:
            if leaderboard.open:
                results.tables(search, review)
        with drawn:
            if drawn.open:
                results.plots(search)
        with tried:
            if tried.open:
                trying.panel(search, review)
        with log:
            if log.open:
                _log(search)
        pause = 10 if drawn.open else pause
    elif search.launch:
        _log(search)
    _keep_fresh(search, _log_size(search), time.time() + pause - 0.5)


def _log_size(search: Search) -> int:
    with suppress(OSError):  # The logs may be deleted under an open page.
        return search.launch.log.stat().st_size if search.launch else 0
    return 0


@st.fragment(run_every=2)
def _keep_fresh(search: Search, log_size: int, not_before: float) -> None:
    """Draws the page again only when something has changed, so that sorting and zooming last."""
    if time.time() < not_before:
        return
    moved = pulse(search.folder) != search.pulse or _log_size(search) != log_size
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
    for said in state.runs[-1].notices if state and state.runs else []:
        notice(said, "warning")


def _summary(search: Search, review: Review) -> None:
    said, state, status = verdict(review), review.state, search.status
    if status != "starting" or state.winner:
        say(said.sentence, "ty-verdict")
    if said.remarks:
        note(" ".join(said.remarks))
    if status == "confirming" and (confirmation := review.confirmation):
        done, planned = confirmation.done, confirmation.planned
        st.progress(done / planned, f"{done:,} of {counted(planned, 'repeat')}")
    elif status == "running":
        done = sum(trial.ending is not None for trial in state.trials.values())
        planned = max(1, done, planned_trials(review.spec))
        spent = state.seconds / review.spec.time_budget if review.spec.time_budget else 0
        st.progress(
            min(1.0, max(done / planned, spent)), f"{done:,} of {counted(planned, 'trial')}"
        )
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
    settings = state.winner.config.items() if state.winner else ()
    chips = "".join(span(f"{name} {show(value)}", "ty-chip") for name, value in settings)
    st.html(f'<div class="ty-chips">{chips}</div><div class="ty-facts">{cards}</div>')


def _log(search: Search) -> None:
    if search.launch is None:
        note("This search was not started from the app, so its output went to its own terminal.")
        return
    with st.container(height=480, border=False, autoscroll=search.busy):
        st.code(search.launch.output(earlier_runs=True).strip(), language=None)
    note(search.launch.log)
