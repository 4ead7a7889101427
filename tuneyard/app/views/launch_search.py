"""The Launch form's hyperparameters, epochs and schedule."""

from dataclasses import replace
from typing import Any, cast

import streamlit as st

from tuneyard.app import settings
from tuneyard.app.offer import SpaceOptions
from tuneyard.app.views.widgets import Form, note, say
from tuneyard.core.domains import Domain
from tuneyard.core.flags import SearchFlags, TextFlags

_TITLES = {
    "lr": "Learning rate",
    "batch_size": "Train batch size",
    "weight_decay": "Weight decay",
    "warmup": "Warm-up",
    "scaling": "Number scaling",
}
_SCHEDULES = {
    "grid": "Grid: every point, to the end.",
    "random": "Random: sampled points, each to the end.",
    "asha": "ASHA: weak trials stop early, so more settings are tried in the same time.",
}
_HIDDEN = {"label_visibility": "collapsed"}


def hyperparameters(form: Form, offer: SpaceOptions) -> None:
    _epochs(form, offer)
    for name, (domain, default) in offer.hyperparameters().items():
        usual = "A range that suits the model" if name in offer.suited else _described(domain)
        _hyperparameter(form, name, domain, default, usual)
        if name == "batch_size" and offer.kind == "transformer":
            _eval_batch_size(form)


def _described(domain: Domain) -> str:
    parts = str(domain).split(" | ")
    return ", ".join(parts if len(parts) <= 5 else [*parts[:3], "…", parts[-1]])


def _row(title: str) -> tuple[Any, Any]:
    """The places of its switch and its boxes. In a narrow window the boxes take the next line."""
    row = st.container(horizontal=True, vertical_alignment="center")
    with row.container(width=110):
        say(title, "ty-label")
    switch = row.container(width=275)
    return switch, row.container(
        horizontal=True, vertical_alignment="center", wrap=False, width=290
    )


def _box(form: Form, name: str, title: str, initial: str) -> str:
    return form.draw(st.text_input, name, initial, title, **_HIDDEN).strip()


def _hyperparameter(form: Form, name: str, domain: Domain, default: Any, usual: str) -> None:
    title = _TITLES.get(name, name.replace("_", " ").capitalize())
    given = settings.from_flag(
        form.given(name), settings.suggest(domain, default), isinstance(default, list)
    )
    numeric = isinstance(default, int | float) and not isinstance(default, bool)
    modes = ["Default", "Fixed", "Choices"] + ["Range"] * (numeric or given.mode == "Range")
    switch, cells = _row(title)
    with switch:
        mode = cast(settings.Mode, form.view(name, title, modes, given.mode))
    boxes = replace(given, mode=mode)
    with cells:
        if mode == "Default":
            note(usual)
        elif mode == "Fixed":
            boxes = replace(boxes, value=_box(form, name, title, given.value))
        elif mode == "Choices":
            typed = _box(form, f"{name}-choices", f"{title}: choices", given.choices)
            boxes = replace(boxes, choices=typed)
        else:
            low = _box(form, f"{name}-low", f"{title}: from", given.low)
            high = _box(form, f"{name}-high", f"{title}: to", given.high)
            log = form.draw(st.checkbox, f"{name}-log", given.log, "log")
            boxes = replace(boxes, low=low, high=high, log=log)
    whole = isinstance(default, int) or "randint(" in form.given(name)
    form.set(name, settings.as_flag(boxes, whole))


def _epochs(form: Form, offer: SpaceOptions) -> None:
    """A range of epochs is what ASHA offers: every trial gets the least, and the best the most."""
    preset = offer.preset(form.settings)
    least, most = form.given("grace_period"), form.given("stop")
    linked = "Range" if least else "Fixed" if most else "Default"
    usual = {name: preset.get(name, _default(name)) for name in ("grace_period", "stop")}
    pruned = preset.get("schedule") == "asha"
    switch, cells = _row("Epochs")
    with switch:
        mode = form.view("epochs", "Epochs", ["Default", "Fixed", "Range"], linked)
    with cells:
        if mode == "Default" and not preset:
            note("The space's own")
        elif mode == "Default":
            note(f"{usual['grace_period']} to {usual['stop']}" if pruned else usual["stop"])
        if mode == "Range":
            least = _box(form, "grace_period", "Epochs: from", least or str(usual["grace_period"]))
        if mode != "Default":
            label = "Epochs: to" if mode == "Range" else "Epochs"
            most = _box(form, "stop", label, most or str(usual["stop"]))
    if mode == "Range":
        form.set("grace_period", least)
    if mode != "Default":
        form.set("stop", most)
    if mode == "Range" and least.isdecimal() and most.isdecimal() and int(least) > int(most):
        form.problems["grace_period"] = "Give the fewest epochs first, then the most."


def _eval_batch_size(form: Form) -> None:
    name, title = "per_device_eval_batch_size", "Eval batch size"
    usual = TextFlags.model_fields[name].default
    switch, cells = _row(title)
    with switch:
        mode = form.view(
            name, title, ["Default", "Fixed"], "Fixed" if form.given(name) else "Default"
        )
    with cells:
        if mode == "Default":
            note(f"{usual}. It changes no score, so has no range.")
            return
        typed = _box(form, name, title, form.given(name) or str(usual))
    form.set(name, typed)


def _default(name: str) -> Any:
    return SearchFlags.model_fields[name].default


def schedule(form: Form, offer: SpaceOptions) -> None:
    preset = offer.preset(form.settings)

    def usual(name: str, otherwise: object) -> object:
        return preset.get(name, otherwise) if preset else "The space's own"

    cells = [*st.columns(3)]
    explanation = st.container()
    cells += [*st.columns(4 + offer.has_backends)]
    with cells[0]:
        chosen = form.choose("schedule", "Schedule", list(_SCHEDULES), usual("schedule", "Auto"))
    schedule = chosen or preset.get("schedule", "")
    grid = schedule == "grid"
    with cells[1]:
        sampler = "grid" if grid else usual("sampler", "random")
        form.choose("sampler", "Sampler", ["grid", "random", "tpe"], sampler)
    with cells[2]:
        form.text("trials", "Trials", "The whole grid" if grid else usual("trials", "Auto"))
    with cells[3]:
        form.text("time_budget", "Time budget (s)", usual("time_budget", "None"))
    with cells[4]:
        form.text("patience", "Patience (epochs)", usual("patience", "None"))
    with cells[5]:
        form.text("metric", "Rank by", usual("metric", "Auto"))
    with cells[6]:
        form.text("seed", "Seed", usual("seed", 0))
    if offer.has_backends:
        with cells[7]:
            form.choose("backend", "Keras backend", ["jax", "tensorflow"], usual("backend", "Auto"))
    if schedule in _SCHEDULES:
        with explanation:
            note(_SCHEDULES[schedule])
    if "grace_period" in form.settings and schedule in ("grid", "random"):
        form.problems.setdefault(
            "grace_period",
            "Only ASHA gives trials a range of epochs. Choose it as the schedule, or fix them.",
        )
