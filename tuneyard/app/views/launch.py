"""The Launch page: the form on the left, and on the right its command and what came of it."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import streamlit as st

from tuneyard.app import processes, settings
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.offer import SpaceOptions, space_options
from tuneyard.app.searches import pulse
from tuneyard.app.settings import FLAGS, MORE, SCRIPT, SPACE
from tuneyard.app.views import launch_data, launch_search
from tuneyard.app.views.widgets import Form, note, notice, outline, refusal, shell
from tuneyard.core.process import command
from tuneyard.errors import TuneyardError
from tuneyard.report.terminal import counted
from tuneyard.service import launches
from tuneyard.spec.space import space_names
from tuneyard.store.folder import SearchFolder

_OWN = ".py"
_TITLES = {
    "auto": "Table",
    "table": "Table, network only",
    "text": "Text",
    "tokens": "Word tags",
    "generate": "Writing",
    "a": "Numbers, small grid",
    "b": "Classes, wide network",
}


@dataclass
class _Attempt:
    """What Check or Start set going, for these arguments."""

    arguments: list[str]
    process: processes.ShortCommand | launches.Launch
    folder: SearchFolder | None = None
    """Where Start puts the search. Check has none."""
    output: str | None = None
    """Once it has ended."""
    cancelled: bool = False

    def has_begun(self) -> bool:
        return bool(self.folder and pulse(self.folder).changed_at is not None)


def page(tracking: MlflowUi, show_search: Callable[[SearchFolder], None]) -> None:
    form = Form(st.session_state.setdefault("link", st.query_params.to_dict()))
    left, right = st.columns([7, 4], gap="large")
    with left:
        offered = _form(form)
    if st.query_params.to_dict() != form.settings:
        st.query_params.from_dict(form.settings)
    if (attempt := st.session_state.get("attempt")) and attempt.has_begun():
        del st.session_state["attempt"]
        show_search(attempt.folder)
    with right.container(key="outcome"):
        _outcome(form, offered, tracking)


def _form(form: Form) -> SpaceOptions:
    st.subheader("Task", anchor=False)
    space = _space(form)
    offered = space_options(space, form.settings.get(SCRIPT, ""))
    note(offered.found.title)
    if offered.family:
        st.subheader("Data", anchor=False)
        launch_data.data(form, offered)
    form.scope = space if space != _OWN else ""
    if "model_name_or_path" in offered.data_flags:
        st.subheader("Model", anchor=False)
        launch_data.model(form, offered)
    st.subheader("Hyperparameters", anchor=False)
    launch_search.hyperparameters(form, offered)
    st.subheader("Schedule", anchor=False)
    launch_search.schedule(form, offered)
    form.scope = ""
    st.subheader("Run on", anchor=False)
    launch_search.machines(form, offered)
    st.subheader("Result", anchor=False)
    launch_search.result(form, offered)
    return offered


def _space(form: Form) -> str:
    names = [*_TITLES, *(name for name in space_names() if name not in _TITLES), SCRIPT]
    titles = {name: name for name in names} | _TITLES | {SCRIPT: "A script", _OWN: "Your own"}
    linked = form.given(SPACE) or "auto"
    initial = linked if linked in names else _OWN
    space = form.view(SPACE, "Task", [*names, _OWN], initial, format_func=titles.get, wrap=True)
    if space != _OWN:
        form.settings[SPACE] = space
    else:
        file = "" if linked in names else linked
        typed = form.draw(st.text_input, SPACE, file, "Space file", placeholder="my_space.py")
        form.set(SPACE, typed)
    if space == SCRIPT:
        form.box(SCRIPT, label="Command", placeholder="python train.py --lr {lr}")
    return space


def _outcome(form: Form, offered: SpaceOptions, tracking: MlflowUi) -> None:
    in_more = settings.in_more(form.settings)
    store = {"mlflow": tracking.named} if tracking.named and "mlflow" not in in_more else {}
    arguments = settings.arguments(form.settings | store)
    attempt: _Attempt | None = st.session_state.get("attempt")
    starting = bool(attempt and attempt.folder and attempt.process.is_alive())
    with st.container(horizontal=True):
        usable: Any = {"width": "stretch", "disabled": starting}
        start = st.button("Start search", "after-upload-start", type="primary", **usable)
        check = st.button("Check", "after-upload-check", **usable)

    problems = offered.problems(form.settings) | form.problems
    if start or check:
        problems = {n: p for n, p in form.missing.items() if n not in in_more} | problems
        attempt = None if problems else _begin(form, arguments, tracking, start)
        st.session_state["attempt"] = attempt
    else:  # An empty box is not yet a mistake.
        problems = {n: p for n, p in problems.items() if n in form.settings or n in form.problems}
    if problems:
        first = next(iter(problems.values()))
        _refuse(form, f"{counted(len(problems), 'setting')} to mend. {first}")
    waits = None
    if attempt and (attempt.arguments == arguments or attempt.folder):
        problems |= _follow(attempt, form, arguments)
        waits = attempt if attempt.output is None else None
    for name in problems.keys() & form.slots:
        with form.slots[name]:
            _refuse(form, problems[name])

    if not (problems or attempt):
        note("Check reads the data and the model and shows the plan, without starting anything.")
    if trusted := settings.code_it_runs(form.settings):
        notice(f"Check and Start run the code in {', '.join(trusted)}.", "warning")
    unused = [name for name in form.link if name not in (*form.settings, *form.slots)]
    if unused and "told" not in st.session_state:  # Only once: changing the task hides boxes too.
        notice(f"The link's {', '.join(unused)} had no box here, and was left out.", "warning")
    st.session_state["told"] = True
    st.markdown("**The same from a terminal**")
    shell(command(*arguments))
    if form.secrets:
        note(f"With {' and '.join(form.secrets)} set in the environment.")
    note("To share these settings, copy this page's address.")
    if waits:
        _wait(waits)


def _refuse(form: Form, message: str) -> None:
    named = FLAGS.keys() & re.findall(r"--(\w+)", message)
    boxless = named - form.labels.keys() - settings.in_more(form.settings)
    advice = f" A flag that has no box goes in --{MORE}." if boxless else ""
    refusal(message + advice, form.labels)


def _begin(form: Form, arguments: list[str], tracking: MlflowUi, start: bool) -> _Attempt | None:
    secrets = tracking.environment | form.secrets
    try:
        if not start:
            return _Attempt(arguments, processes.ShortCommand([*arguments, "--dry_run"], secrets))
        if region := form.settings.get("region"):
            secrets["AWS_REGION"] = region  # Where the app will find the folder.
        folder = settings.destination(form.settings)
        output = [] if "output" in form.settings else ["--output", str(folder)]
        return _Attempt(arguments, processes.start(folder, [*arguments, *output], secrets), folder)
    except (TuneyardError, OSError) as error:
        notice(error, "error")
        return None


def _follow(attempt: _Attempt, form: Form, arguments: list[str]) -> settings.Problems:
    process = attempt.process
    if process.is_alive():
        notice("Reading the data and checking the plan…", "info")
        if attempt.folder and st.button("Cancel"):
            attempt.cancelled = True
            processes.stop(attempt.folder)
        return {}
    if (output := attempt.output) is None:
        output = attempt.output = process.output()
        # The error is shown here, so the list of searches need not keep it.
        if isinstance(process, launches.Launch) and not attempt.has_begun():
            process.forget()
    if attempt.arguments != arguments:
        return {}
    if attempt.cancelled:
        notice("Cancelled. No search was started.", "info")
        return {}
    if isinstance(process, processes.ShortCommand) and process.passed():
        notice("Everything checks out.", "success")
        outline(output)
        return {}
    error = launches.error_in(output) or output[-2000:].strip() or "The program was stopped."
    _refuse(form, error)
    return {processes.flag_at_fault(output): error}


def _wait(attempt: _Attempt) -> None:
    """Not a timed fragment: a tick that arrives after `st.switch_page` blanks the new page."""
    tick = st.empty()
    while attempt.process.is_alive() and not attempt.has_begun():
        time.sleep(0.2)
        tick.empty()  # Streamlit heeds a click only when something is drawn.
    st.rerun()
