"""The buttons of one search: stop, resume, steer, extend, confirm, remove, and the links out."""

import json
from collections.abc import Callable, Mapping
from functools import partial

import streamlit as st

from tuneyard.app import processes, reports, searches
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.searches import Search
from tuneyard.app.views.widgets import as_browsed, note, notice, refusal, shell
from tuneyard.core.declaring import label as label_of
from tuneyard.core.domains import Computed
from tuneyard.core.flags import COMMON_FLAGS, LIMITS
from tuneyard.core.process import command, user_name
from tuneyard.decisions.records import STEERABLE, Steered
from tuneyard.decisions.samplers import trial_limit
from tuneyard.decisions.selection import SEEDS, TOP
from tuneyard.decisions.steering import answer
from tuneyard.errors import InputError, TuneyardError
from tuneyard.report.advice import used_up_notice
from tuneyard.report.commands import domain_text
from tuneyard.report.review import Review
from tuneyard.report.steps import NextSteps
from tuneyard.report.summary import what_stays
from tuneyard.report.terminal import size
from tuneyard.service.steering import change, send
from tuneyard.spec.request import spelt
from tuneyard.store import removal

_MEND = "Mend the value above first."
_PATIENCE = 5
"""Seconds for which the page waits for a search to answer."""
_STEERED = {name: label_of(name, COMMON_FLAGS[name]) for name in STEERABLE}
_ADD = "One more trial"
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
    elif unfinished or (review and review.state.steered_since_run):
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
    with st.popover("Steer", key="steer", on_change="rerun") as steering:
        if steering.open:
            with st.container(key="steering"):
                _steer(search, review)
                _stop_trial(search, review)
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


def _send(search: Search, request: Steered) -> None:
    st.session_state["steer"] = False
    (memory := _memory(search)).clear()
    try:
        with processes.using_secrets(search.pulse.folder):
            memory["said"] = send(search.folder, request, _PATIENCE)
    except (InputError, OSError) as error:
        memory["error"] = str(error)
    except TuneyardError as unanswered:
        memory["said"] = str(unanswered)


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
    st.query_params.pop("search", None)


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


def _steer(search: Search, review: Review) -> None:
    """Only what the user has edited is sent, since others may steer meanwhile."""
    spec, flags = review.spec, _new_values(search, review)
    limits = spec.model_dump(include={*STEERABLE}) | {"trials": trial_limit(review.state)}
    for cell, (name, label) in zip(st.columns(3), _STEERED.items(), strict=True):
        now = f"now {limits[name]:g}" if limits[name] else "no limit"
        if typed := cell.text_input(label, placeholder=now, key=f"steer-{name}").strip():
            flags |= spelt({name: typed}, spec.params)
    best = review.state.winner.config if review.state.winner else {}
    example = json.dumps({name: best[name] for name in spec.searched[:1] if name in best})
    about = "Its settings as JSON. What they leave out is drawn."
    add = st.text_input(_ADD, placeholder=example, help=about, key="steer-add").strip()
    request, obstacle = None, "Change something first."
    try:
        if flags or add:
            request, obstacle = change(spec, flags, add or None), ""
            if refused := answer(review.state, request, search.pulse.running).refused:
                raise InputError(refused)
    except InputError as error:
        refusal(str(error), {error.flag or "": "New values"} | _STEERED | {"add": _ADD})
        obstacle = _MEND
    words = _words(flags | ({"add": add} if add else {}))
    _submit("Steer the search", search, ["steer", search.argument, *words], obstacle, request)


def _new_values(search: Search, review: Review) -> dict[str, str]:
    """The flag for one hyperparameter, if its box has been edited."""
    spec = review.spec
    if spec.pbt or not (names := [n for n in spec.searched if spec.params[n] != Computed()]):
        return {}
    left, right = st.columns([1, 2])
    name = left.selectbox("Hyperparameter", names, key="steer-name", filter_mode=None)
    if (key := f"steer-values-{name}") not in st.session_state:
        shown = domain_text(spec.params[name], spec.spellings.get(name, {}))
        st.session_state[key] = st.session_state["steer-shown"] = shown
    about = "For the trials that have not begun. Narrow or move a range, or edit a list."
    typed = right.text_input("New values", key=key, help=about).strip()
    return {} if typed in ("", st.session_state["steer-shown"]) else {"set": f"{name}={typed}"}


def _stop_trial(search: Search, review: Review) -> None:
    trials = review.state.trials.values()
    if names := {one.name.capitalize(): one for one in trials if not (one.ending or one.stopped)}:
        # With no default, a trial that ends under the user's hand passes the choice to no other.
        chosen = st.selectbox("Trial to stop", names, None, key="steer-stop", filter_mode=None)
        if chosen in names:
            request = Steered(by=user_name(), stop=names[chosen].number)
            arguments = ["stop", search.argument, "--trial", str(request.stop)]
            _submit("Stop the trial", search, arguments, "", request)


def _words(flags: Mapping[str, str]) -> list[str]:
    return [word for name, value in flags.items() for word in (f"--{name}", value)]


def _extend(search: Search, review: Review, steps: NextSteps) -> None:
    if steps.used_up:
        note(used_up_notice(review.state))
    note("Each limit counts from the start of the search. For other values, use Steer.")
    raised, wrong = {}, list[str]()
    for name, (now, proposed) in searches.limits(steps).items():
        label, check = f"{LIMITS[name]} (now {now:,})", partial(searches.check_limit, review, name)
        if (typed := _checked_box(label, proposed, check, wrong)) != str(now):
            raised[name] = typed
    if steps.decays:
        note("The learning rate has decayed to zero, so more epochs need a new search.")
    arguments = [*searches.extend(search), *_words(spelt(raised, review.spec.params))]
    obstacle = _MEND if wrong else "" if raised else "Raise a limit first."
    _submit("Extend the search", search, arguments, obstacle)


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
        refusal(error.message, LIMITS)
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


def _submit(
    label: str, search: Search, arguments: list[str], obstacle: str, request: Steered | None = None
) -> None:
    """A button that runs the command shown under it, or sends the `request` that this would."""
    # Disabled or with a callback, it would miss a number typed just before the click.
    if st.button(label, type="primary"):
        if not obstacle:
            st.session_state["ordered"] = (search, arguments, request)
            st.rerun()
        notice(obstacle, "error")
    shell(command(*arguments))


def run_ordered(tracking: MlflowUi) -> None:
    """Runs what `_submit` queued. Call it before drawing, while the pop-up can still be closed."""
    if order := st.session_state.pop("ordered", None):
        search, arguments, request = order
        if request:
            _send(search, request)
        else:
            _run(tracking, search, arguments)
