"""Exports any trial of a search as a model, in a process that outlives the tab."""

import streamlit as st

from tuneyard.app import processes
from tuneyard.app.searches import Search
from tuneyard.app.settings import Problems, reporting
from tuneyard.app.views.widgets import note, notice, refusal, say
from tuneyard.core.s3 import place
from tuneyard.engine.trial_export import UNFINISHED
from tuneyard.report.commands import needs_python
from tuneyard.report.review import Review
from tuneyard.service import launches
from tuneyard.store.folder import SearchFolder

_LABELS = {"trial": "Trial to export", "output": "Model folder"}


def panel(search: Search, review: Review) -> None:
    state = review.state
    front = state.front() if review.spec.further_objectives else []
    names = {
        str(trial.key): trial.name.capitalize() + ", on the front" * (trial in front)
        for trial in (*front, *state.ranked())
        if not state.obstacle_to_export(trial)
    }
    if not names or needs_python(review.spec, search.folder):
        return
    say("Any trial as a model", "ty-heading")
    note("If its checkpoint is gone, it is trained again. You may close this tab meanwhile.")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        listing = {"key": f"export-{search.pulse.folder}", "width": 240, "filter_mode": None}
        key = st.selectbox(_LABELS["trial"], names, format_func=names.get, **listing)
        usual = f"{search.argument}-trial{key}"
        output = st.text_input(_LABELS["output"], placeholder=usual, width=420).strip() or usual
        asked = st.button("Export")
    arguments = ["export", search.argument, "--trial", key, f"--output={output}"]
    problems: Problems = {}
    with reporting("output", problems):
        folder = SearchFolder(place(output) / UNFINISHED)
        if asked:
            processes.start(folder, arguments, processes.secrets_of(search.pulse.folder))
        if (launch := launches.launch_of(folder)) and launch.arguments == arguments:
            if launch.is_alive():
                _follow(launch, folder)
            else:
                _outcome(launch.output())
    for problem in problems.values():
        refusal(problem, _LABELS)


@st.fragment(run_every=1)
def _follow(launch: launches.Launch, folder: SearchFolder) -> None:
    if not launch.is_alive():
        st.rerun()
    notice(launch.output().strip().rpartition("\n")[2] or "Reading the data…", "info")
    st.button("Stop the export", on_click=processes.stop, args=[folder])


def _outcome(output: str) -> None:
    _, written, rest = output.rpartition("\nWrote ")
    if error := launches.error_in(output):
        refusal(error, _LABELS)
    elif written:
        notice((written + rest).strip(), "warning" if "\nWarning:" in rest else "success")
    else:
        notice("The export was stopped. Export again to go on with it.", "info")
