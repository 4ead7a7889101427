"""The buttons of one search: stop, resume, extend, confirm, remove, and the links out."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from tuneyard.app import processes, reports, searches
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Search
from tuneyard.app.views.widgets import as_browsed, literal, note, notice, refusal, shell
from tuneyard.core.flags import LIMITS
from tuneyard.core.process import command
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.advice import used_up_notice
from tuneyard.report.review import Review
from tuneyard.report.steps import NextSteps
from tuneyard.report.summary import what_stays
from tuneyard.report.terminal import size
from tuneyard.store import removal

_MEND = "Mend the value above first."
_TOKEN = "It asks for a token, which is in `~/.ray/auth_token` for a search on this machine."


def _memory(search: Search) -> dict:
    """What this browser tab has asked of the search, and how that went."""
    return st.session_state.setdefault(f"asked-{search.pulse.folder}", {})


def buttons(search: Search, tracking: MlflowUi) -> None:
    review, status, memory = search.review, search.status, _memory(search)
    if not search.busy and memory.pop("stopping", None) and review is None:
        memory["said"] = "Stopped. No search was started."
    unfinished = status in ("interrupted", "failed")
    if search.busy and status not in ("finished", "failed"):
        st.button("Stop", on_click=_stop, args=[search], help="Committed work is kept.")
    elif unfinished:
        arguments = [tracking, search, searches.resume(search)]
        st.button("Resume", type="primary", on_click=_run, args=arguments, disabled=search.busy)
    elif review is None and search.launch and not search.busy:
        st.button("Remove from the list", on_click=_forget, args=[search, " from the list"])
    if search.in_a_job and not search.busy and status in ("interrupted", "unreadable"):
        about = "The job may be waiting for instances, with nothing here following it."
        st.button("Stop the job", on_click=_stop, args=[search], help=about)
    if review is None:
        return
    steps = NextSteps(review.state, search.folder)
    if unfinished or status == "finished":
        with st.popover("Extend", disabled=search.busy, key="extend", on_change="rerun"):
            _extend(search, review, steps)
    if status == "finished" and steps.can_confirm:
        with st.popover("Confirm", disabled=search.busy, key="confirm", on_change="rerun"):
            _confirm(search, review)
    if dashboard := search.pulse.dashboard:
        st.link_button("Ray dashboard ↗", f"http://{dashboard}", help=_TOKEN)
    if link := tracking.link(review.spec):
        st.link_button("MLflow run ↗", as_browsed(link))
    st.link_button("Report", reports.address(search.folder))
    with st.popover("Remove", disabled=search.busy, key="remove", on_change="rerun") as asking:
        if asking.open:
            _remove(search, review)


def _run(tracking: MlflowUi, search: Search, arguments: list[str]) -> None:
    st.session_state.update(extend=False, confirm=False)
    _memory(search).clear()
    secrets = tracking.environment | processes.secrets_of(search.pulse.folder)
    try:
        processes.start(search.folder, arguments, secrets)
    except (TuneyardError, OSError) as error:
        _memory(search)["error"] = str(error)


def _stop(search: Search) -> None:
    memory = _memory(search)
    memory.clear()
    try:
        # A signal would end only the launcher, not the job. There is no job before the folder.
        if search.in_a_job and (search.review or search.problem):
            arguments = ["sagemaker", "stop", search.pulse.folder]
            secrets = processes.secrets_of(search.pulse.folder)
            memory["stop_job"] = processes.ShortCommand(arguments, secrets)
        else:
            processes.stop(search.folder)
        memory["stopping"] = True
    except (TuneyardError, OSError) as error:
        memory["error"] = str(error)


def _forget(search: Search, detail: str) -> None:
    if search.launch:
        search.launch.forget()
    st.session_state["removed"] = f"Removed {search.folder}{detail}."
    st.query_params.clear()


def have_news(search: Search) -> bool:
    stop_job = _memory(search).get("stop_job")
    return stop_job is not None and not stop_job.is_alive()


def outcome(search: Search) -> None:
    memory = _memory(search)
    if have_news(search):
        stop_job = memory.pop("stop_job")
        memory["said" if stop_job.passed() else "error"] = stop_job.output().strip()
    if "error" in memory:
        notice(memory["error"], "error")
    elif "said" in memory and not search.refusal:
        notice(memory["said"], "info")
    elif "stopping" in memory or "stop_job" in memory:
        notice("Stopping…", "info")


def _extend(search: Search, review: Review, steps: NextSteps) -> None:
    if steps.used_up:
        note(used_up_notice(review.state))
    note("Each limit counts from the start of the search.")
    raised, grown, wrong = {}, {}, list[str]()
    for name, (now, proposed) in searches.limits(steps).items():
        label, check = f"{LIMITS[name]} (now {now:,})", partial(searches.check_limit, review, name)
        if (typed := _checked_box(label, proposed, check, wrong)) != str(now):
            raised[name] = typed
    for name, listed in searches.listed_values(steps).items():
        label, check = f"Values of {literal(name)}", partial(searches.check_values, review, name)
        if (typed := _checked_box(label, listed, check, wrong)) != listed:
            grown[name] = typed
    if steps.decays:
        note("The learning rate has decayed to zero, so more epochs need a new search.")
    more = searches.extension(steps, raised, grown)
    obstacle = _MEND if wrong else "" if more else "Raise a limit or add a value first."
    _submit("Extend the search", search, [*searches.extend(search), *more], obstacle)


def _confirm(search: Search, review: Review) -> None:
    note("Retrains the best settings and the default on fresh seeds, and says which really wins.")
    if search.on_sagemaker:
        note("This runs on this machine, not on SageMaker.")
    last, wrong = review.confirmation, list[str]()
    top = _checked_box("Best trials", last.top if last else TOP, partial(_whole, 1), wrong)
    seeds = _checked_box("Seeds for each", last.seeds if last else SEEDS, partial(_whole, 2), wrong)
    arguments = ["confirm", search.argument, "--top", top, "--seeds", seeds]
    _submit("Retrain the finalists", search, arguments, _MEND if wrong else "")


def _whole(least: int, typed: str) -> None:
    if not (typed.isdecimal() and int(typed) >= least):
        raise InputError(f"Give a whole number, at least {least}.")


def _checked_box(
    label: str, initial: object, check: Callable[[str], None], wrong: list[str]
) -> str:
    """Not `st.number_input`, which keeps its last good value when it is given a bad one."""
    typed = st.text_input(label, str(initial)).strip()
    try:
        check(typed)
    except InputError as error:
        refusal(error.message, {error.flag or "": f"Values of {error.flag}"} | LIMITS)
        wrong.append(label)
    return typed


def _remove(search: Search, review: Review) -> None:
    try:
        with processes.using_secrets(search.pulse.folder):
            theirs = removal.foreign(search.folder)
            freed = removal.sizes(search.folder, without=theirs).total()
    except (TuneyardError, OSError) as error:
        notice(error, "error")
        return
    note(f"This frees {size(freed)}, and cannot be undone.")
    note(what_stays(review.spec, search.folder))
    if theirs:
        note(f"Your own files stay in {search.folder}: {removal.in_words(theirs)}.")
    st.button("Remove the search", type="primary", on_click=_delete, args=[search])


def _delete(search: Search) -> None:
    st.session_state["remove"] = False
    try:
        with processes.using_secrets(search.pulse.folder):
            theirs = removal.remove_search(removal.removable(search.pulse.folder))
    except (TuneyardError, OSError) as error:
        _memory(search)["error"] = str(error)
    else:
        _forget(
            search, f". Your own files stay there: {removal.in_words(theirs)}" if theirs else ""
        )


def _submit(label: str, search: Search, arguments: list[str], obstacle: str) -> None:
    # Disabled or with a callback, it would miss a number typed just before the click.
    if st.button(label, type="primary"):
        if not obstacle:
            st.session_state["ordered"] = (search, arguments)
            st.rerun()
        notice(obstacle, "error")
    shell(command(*arguments))


def run_ordered(tracking: MlflowUi) -> None:
    """Runs what `_submit` queued. Call it before drawing, while the pop-up can still be closed."""
    if order := st.session_state.pop("ordered", None):
        _run(tracking, *order)
