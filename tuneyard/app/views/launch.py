"""The Launch page: the form on the left, and on the right its command and what came of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import streamlit as st

from tuneyard.app import processes, settings
from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.offer import SpaceOptions, space_options
from tuneyard.app.searches import pulse
from tuneyard.app.settings import SCRIPT, SPACE
from tuneyard.app.views import launch_data, launch_search
from tuneyard.app.views.widgets import Form, fill, note, notice, outline, shell
from tuneyard.core.process import command
from tuneyard.core.s3 import place
from tuneyard.errors import TuneyardError
from tuneyard.report.terminal import counted
from tuneyard.spec.space import space_names
from tuneyard.store.folder import SearchFolder

_OWN = ".py"
_TITLES = {"auto": "Table", "table": "Table, network only", "text": "Text", "tokens": "Word tags"}


@dataclass
class _Attempt:
    """What Check or Start set going, for these arguments."""

    arguments: list[str]
    process: processes.ShortCommand | processes.Launch
    output: str | None = None
    """Once it has ended."""


def page(tracking: MlflowUi, show_search: Callable[[SearchFolder], None]) -> None:
    if "given" not in st.session_state:
        fill(st.query_params.to_dict())
    form = Form()
    left, right = st.columns([7, 4], gap="large")
    with left:
        offered = _form(form)
    if st.query_params.to_dict() != form.settings:
        st.query_params.from_dict(form.settings)
    with right.container(key="outcome"):
        _outcome(form, offered, tracking, show_search)


def _form(form: Form) -> SpaceOptions:
    def section(title: str) -> None:
        st.subheader(title, anchor=False)

    section("Task")
    space = _space(form)
    offered = space_options(space)
    note(offered.found.title)
    form.scope = space if space != _OWN else ""
    if offered.family:
        section("Data")
        launch_data.data(form, offered)
    if offered.takes("model_name_or_path"):
        section("Model")
        launch_data.model(form)
    section("Hyperparameters")
    launch_search.hyperparameters(form, offered)
    section("Schedule")
    launch_search.schedule(form, offered)
    form.scope = ""
    section("Run on")
    launch_search.machines(form, offered)
    section("Result")
    launch_search.result(form, offered)
    return offered


def _space(form: Form) -> str:
    names = [*_TITLES, *(name for name in space_names() if name not in _TITLES), SCRIPT]
    titles = (
        {name: f"Space {name}" for name in names} | _TITLES | {SCRIPT: "A script", _OWN: "Your own"}
    )
    linked = form.given(SPACE) or "auto"
    initial = linked if linked in names else _OWN
    space = form.view(SPACE, "Task", [*names, _OWN], initial, format_func=titles.get)
    if space != _OWN:
        form.settings[SPACE] = space
    else:
        file = "" if linked in names else linked
        typed = form.draw(st.text_input, SPACE, file, "Space file", placeholder="my_space.py")
        form.set(SPACE, typed)
    if space == SCRIPT:
        form.box(SCRIPT, label="Command", placeholder="python train.py --lr {lr}")
    return space


def _outcome(
    form: Form,
    offered: SpaceOptions,
    tracking: MlflowUi,
    show_search: Callable[[SearchFolder], None],
) -> None:
    arguments = settings.arguments(form.settings)
    arguments += [] if "--mlflow" in " ".join(arguments) else tracking.flags
    attempt: _Attempt | None = st.session_state.get("attempt")
    starting = bool(attempt and _is_start(attempt) and attempt.process.is_alive())
    with st.container(horizontal=True):
        start = st.button("Start search", type="primary", width="stretch", disabled=starting)
        check = st.button("Check", width="stretch", disabled=starting)

    problems = offered.problems(form.settings) | form.problems
    if start or check:
        problems = form.missing | problems
        attempt = None if problems else _begin(form, arguments, tracking, start)
        st.session_state["attempt"] = attempt
    else:  # An empty box is not yet a mistake.
        problems = {n: p for n, p in problems.items() if n in form.settings or n in form.problems}
    if problems:
        first = next(iter(problems.values()))
        form.error(f"{counted(len(problems), 'setting')} to mend. {first}")
    waits = None
    if attempt and (attempt.arguments == arguments or _is_start(attempt)):
        problems |= _follow(attempt, form, arguments, show_search)
        waits = attempt.process if attempt.output is None else None
    form.complain({name: problem for name, problem in problems.items() if name in form.slots})

    if not (problems or attempt):
        note("Check reads the data and the model and shows the plan, without starting anything.")
    if trusted := settings.code_it_runs(form.settings):
        notice(f"Check and Start run the code in {', '.join(trusted)}.", "warning")
    if unused := _unused(form):
        notice(f"The link's {', '.join(unused)} had no box here, and was left out.", "warning")
    st.markdown("**The same from a terminal**")
    shell(command(*arguments))
    if form.secrets:
        note(f"With {' and '.join(form.secrets)} set in the environment.")
    note("To share these settings, copy this page's address.")
    if waits:
        _wait(waits)


def _unused(form: Form) -> list[str]:
    """The link's settings that have no box. Reported once, as changing the task hides boxes too."""
    given, told = st.session_state["given"], st.session_state.get("told")
    st.session_state["told"] = st.session_state["edition"]
    drawn = {*form.settings, *form.slots}
    return [] if told == st.session_state["edition"] else [n for n in given if n not in drawn]


def _is_start(attempt: _Attempt) -> bool:
    return isinstance(attempt.process, processes.Launch)


def _begin(form: Form, arguments: list[str], tracking: MlflowUi, start: bool) -> _Attempt | None:
    secrets = tracking.environment | form.secrets
    try:
        if not start:
            return _Attempt(arguments, processes.ShortCommand([*arguments, "--dry_run"], secrets))
        if region := form.settings.get("region"):
            secrets["AWS_REGION"] = region  # Where the app will find the folder.
        folder, output = settings.destination(form.settings)
        return _Attempt(arguments, processes.start(folder, [*arguments, *output], secrets))
    except (TuneyardError, OSError) as error:
        notice(error, "error")
        return None


def _follow(
    attempt: _Attempt, form: Form, arguments: list[str], show_search: Callable[[SearchFolder], None]
) -> settings.Problems:
    process = attempt.process
    if isinstance(process, processes.Launch) and _has_begun(process):
        del st.session_state["attempt"]
        show_search(SearchFolder(place(process.folder)))
    if process.is_alive():
        notice("Reading the data and checking the plan…", "info")
        if isinstance(process, processes.Launch) and st.button("Cancel"):
            processes.stop(SearchFolder(place(process.folder)))
        return {}
    if (output := attempt.output) is None:
        output = attempt.output = process.output()
        # The error is shown here, so the list of searches need not keep it.
        if isinstance(process, processes.Launch) and not _has_begun(process):
            process.forget()
    if attempt.arguments != arguments:
        return {}
    if isinstance(process, processes.ShortCommand) and process.passed():
        notice("Everything checks out.", "success")
        outline(output)
        return {}
    error = processes.error_in(output) or output[-2000:].strip() or "The program was stopped."
    form.error(error)
    return {processes.flag_at_fault(output): error}


def _has_begun(process: processes.ShortCommand | processes.Launch) -> bool:
    if not isinstance(process, processes.Launch):
        return False
    return pulse(SearchFolder(place(process.folder))).changed_at is not None


def _wait(process: processes.ShortCommand | processes.Launch) -> None:
    """Not a timed fragment: a tick that arrives after `st.switch_page` blanks the new page."""
    tick = st.empty()
    while process.is_alive() and not _has_begun(process):
        time.sleep(0.2)
        tick.empty()  # Streamlit heeds a click only when something is drawn.
    st.rerun()
