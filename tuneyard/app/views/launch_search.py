"""The Launch form's hyperparameters, schedule, machines and result."""

import os
from typing import Any

import streamlit as st

from tuneyard.app import settings
from tuneyard.app.offer import SpaceOptions
from tuneyard.app.settings import FLAGS, MORE, ON, Boxes, reporting
from tuneyard.app.views.widgets import HIDDEN_LABEL, Form, note, say
from tuneyard.core.domains import Domain, is_number, show_condition
from tuneyard.core.flags import COMMON_FLAGS, LIMITS, RunFlags, SearchFlags
from tuneyard.core.registry import SAMPLERS, SCHEDULERS
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.state import SearchState
from tuneyard.launch.sagemaker.settings import OFFERED
from tuneyard.report.page import describe_method

_TITLES = {
    "lr": "Learning rate",
    "batch_size": "Train batch size",
    "warmup": "Warm-up",
    "lora": "LoRA rank",
    "lr_factor": "Learning rate's factor",
    "scaling": "Number scaling",
    "eta": "Trees' learning rate",
    "max_features": "Forest's share of columns",
    "max_leaf_nodes": "Forest's leaves per tree",
}
_OWN = "the space's own"
_HERE, _RAY, _SAGEMAKER = "This machine", "Ray cluster", "SageMaker"
_EPOCHS = FLAGS["stop"].default


def hyperparameters(form: Form, offer: SpaceOptions) -> None:
    _epochs(form, offer)
    for name in offer.params if offer.script else ():
        _placeholder(form, name)
    for name in () if offer.script else offer.hyperparameters():
        _hyperparameter(form, offer, name)
        if name == "batch_size" and "per_device_eval_batch_size" in offer.data_flags:
            _eval_batch_size(form)


def _described(domain: Domain) -> str:
    parts = str(domain).split(" | ")
    return ", ".join(parts if len(parts) <= 5 else [*parts[:3], "…", parts[-1]])


def _row(
    form: Form, name: str, title: str, modes: list[str], initial: str, width: int = 290
) -> tuple[Any, Any]:
    """Draws a title and a switch. Returns the chosen mode, and the place for that mode's boxes."""
    form.labels[name] = title
    row = st.container(horizontal=True, vertical_alignment="center")
    with row.container(width=110):
        say(title, "ty-label")
    with row.container(width=275):
        mode = form.view(name, title, modes, initial)
    # In a narrow window the boxes take the next line.
    cells = row.container(horizontal=True, vertical_alignment="center", wrap=False, width=width)
    return mode, cells


def _box(form: Form, name: str, title: str, initial: str, hint: str = "") -> str:
    return form.draw(st.text_input, name, initial, title, placeholder=hint, **HIDDEN_LABEL).strip()


def _hyperparameter(form: Form, offer: SpaceOptions, name: str) -> None:
    domain, default = offer.hyperparameters()[name]
    title = _TITLES.get(name, name.replace("_", " ").capitalize())
    suggested = settings.suggest(domain, default)
    boxes = settings.from_flag(form.given(name), suggested, isinstance(default, list))
    modes = ["Default", "Fixed", "Choices"]
    if is_number(default) or boxes.mode == "Range":
        modes.append("Range")
    boxes.mode, cells = _row(form, name, title, modes, boxes.mode)
    if boxes.mode == "Default":
        usual = "A range that suits the model" if name in offer.suited else _described(domain)
        with cells:
            note(usual + show_condition(offer.only_if.get(name)))
    _values(form, name, boxes, cells)


def _placeholder(form: Form, name: str) -> None:
    """A script's hyperparameter, which has no default and no known type."""
    title, boxes = name.strip("{}"), settings.from_flag(form.given(name), Boxes("Choices"), False)
    boxes.mode, cells = _row(form, name, title, ["Fixed", "Choices", "Range"], boxes.mode, 340)
    if not _values(form, name, boxes, cells, is_placeholder=True):
        form.missing[name] = f"Give the values of {{{title}}}."


def _values(form: Form, name: str, boxes: Boxes, cells: Any, is_placeholder: bool = False) -> str:
    """Draws the boxes of the chosen mode, and records what they come to."""
    title = form.labels[name]
    with cells:
        if boxes.mode == "Fixed":
            boxes.value = _box(form, name, title, boxes.value)
        elif boxes.mode == "Choices":
            boxes.choices = _box(
                form, f"{name}-choices", f"{title}: choices", boxes.choices, "a, b"
            )
        elif boxes.mode == "Range":
            boxes.low = _box(form, f"{name}-low", f"{title}: from", boxes.low, "from")
            boxes.high = _box(form, f"{name}-high", f"{title}: to", boxes.high, "to")
            boxes.log = form.draw(st.checkbox, f"{name}-log", boxes.log, "log")
            if is_placeholder:
                boxes.whole = form.draw(st.checkbox, f"{name}-whole", boxes.whole, "whole")
    filled = {"Choices": boxes.choices, "Range": boxes.low and boxes.high}.get(boxes.mode, True)
    if is_placeholder and not filled:
        return form.set(name, "")
    if boxes.mode == "Range":
        with reporting(name, form.problems):
            boxes.check_range()
    return form.set(name, settings.as_flag(boxes))


def _epochs(form: Form, offer: SpaceOptions) -> None:
    """A range of epochs needs pruning: every trial gets the least, the best the most."""
    least, most = form.given("grace_period"), form.given("stop")
    linked = "Range" if least else "Fixed" if most else "Default"
    sketch = offer.sketch(form.settings)
    usual, pruned = sketch.spec, scheduler_of(sketch).rungs
    mode, cells = _row(form, "epochs", "Epochs", ["Default", "Fixed", "Range"], linked)
    with cells:
        if mode == "Default":
            span = f"{usual.grace_period} to {usual.stop}" if pruned else usual.stop
            known = span if usual.limited else "No limit"
            note(known if offer.found.space.flags else _OWN.capitalize())
            return
        if mode == "Range":
            least = _box(form, "grace_period", "Epochs: from", least or str(usual.grace_period))
        label = "Epochs: to" if mode == "Range" else "Epochs"
        most = _box(form, "stop", label, most or str(usual.stop if usual.limited else _EPOCHS))
    form.labels |= {"grace_period": "Epochs: from", "stop": label}
    if mode == "Range":
        form.set("grace_period", least)
        if least.replace(".", "", 1).isdecimal() and most.isdecimal() and float(least) > int(most):
            form.problems["grace_period"] = "Give the fewest epochs first, then the most."
    form.set("stop", most)


def _eval_batch_size(form: Form) -> None:
    name, title = "per_device_eval_batch_size", "Eval batch size"
    usual = FLAGS[name].default
    linked = "Fixed" if form.given(name) else "Default"
    mode, cells = _row(form, name, title, ["Default", "Fixed"], linked)
    with cells:
        if mode == "Default":
            note(f"{usual}. It changes no score, so has no range.")
            return
        typed = _box(form, name, title, form.given(name) or str(usual))
    form.set(name, typed)


def schedule(form: Form, offer: SpaceOptions) -> None:
    def show_usual() -> SearchState:
        sketch = offer.sketch(form.settings)
        spec = sketch.spec
        form.usual = spec.model_dump(include=spec.model_fields_set & COMMON_FLAGS.keys())
        form.usual |= {"trials": spec.trials or "the whole grid", "patience": str(spec.patience)}
        if offer.own_file:
            form.usual = dict.fromkeys(SearchFlags.model_fields.keys() | LIMITS, _OWN)
        return sketch

    show_usual()
    with form.row(3):
        schedule = form.box("schedule", list(SCHEDULERS)) or form.usual["schedule"]
        show_usual()
        form.box("sampler", list(SAMPLERS))
        form.box("trials")
    explanation = st.container()
    with form.row(5 if offer.backends else 4):
        if not offer.script:
            form.box("metric")
        elif not form.box("metric", placeholder="required"):
            form.missing["metric"] = "Name the score to rank by, as the program prints it."
        for name in ("mode", "patience", "seed"):
            form.box(name)
        if offer.backends:
            form.box("backend", offer.backends)
    form.boxes(*(name for name in LIMITS if name in RunFlags.model_fields))
    with form.row(2):
        form.box("constraint", placeholder="such as predict_ms<=5")
        form.box("warm_start", placeholder="their folders: DIR,DIR")
    if offer.family.first_rung if offer.family else offer.own_file:
        form.box("eval_every", width=220)
    if schedule not in SCHEDULERS:
        return
    sketch = show_usual()
    if not offer.own_file and (sketch.spec.pbt or schedule != "pbt"):
        with explanation:
            note(_method(sketch, "grace_period" in form.settings))
    if "grace_period" in form.settings and not scheduler_of(sketch).rungs:
        form.problems.setdefault(
            "grace_period",
            f"A range of epochs needs a schedule that prunes, and {schedule} does not. Choose "
            "another, or fix the epochs.",
        )


def _method(sketch: SearchState, typed_rung: bool) -> str:
    """The method in words. Until the data is read, it is open whether epochs are divided."""
    spec, family = sketch.spec, sketch.spec.code.family
    if not (family and family.first_rung and spec.schedule == "asha") or spec.eval_every == 0:
        return describe_method(sketch)
    first = spec.grace_period if typed_rung else family.first_rung * spec.stop
    if spec.eval_every or spec.grace_period % 1:
        return f"Trials {sampler_of(sketch).description}; ASHA prunes from epoch {first:.3g} on."
    other = f" If epochs are long, ASHA prunes from epoch {first:.3g} on."
    return describe_method(sketch) + other * (first != spec.grace_period)


def machines(form: Form, offer: SpaceOptions) -> None:
    linked = _SAGEMAKER if form.given(ON) == "sagemaker" else _RAY if form.given("address") else ""
    view = form.view(ON, "Run on", [_HERE, _RAY, _SAGEMAKER], linked or _HERE)
    if view == _RAY and not form.box("address", placeholder="host:6379, or auto"):
        form.missing["address"] = "Give the cluster's address."
    elif view == _SAGEMAKER:
        _sagemaker(form)
    elif view == _HERE and os.environ.get("RAY_ADDRESS"):
        form.settings["address"] = "local"  # Or the variable would send it to a cluster.
    form.boxes("cpu", "gpu", "concurrency")
    spans = offer.family.spans_nodes if offer.family else offer.own_file
    label = "Distributed: each trial spans several nodes"
    if view != _HERE and spans and form.box("distributed", label=label):
        form.box("num_nodes", width=220)


def _sagemaker(form: Form) -> None:
    form.settings[ON] = "sagemaker"
    form.usual["output"] = "s3://<bucket>/tuneyard/<name>"
    with form.row(2):
        if not form.box("role", label="IAM role", placeholder="its name or ARN"):
            form.missing["role"] = "Name the role that the job runs as."
        form.box("bucket", label="S3 bucket", placeholder="holds the search")
    form.boxes("job_name", "region")
    with form.row(2):
        form.suggest("instance_type", list(OFFERED))
        form.box("instance_count", label="Instances", placeholder="1")
    form.box("spot", label="Spot instances")
    keys = {
        "AWS_ACCESS_KEY_ID": "Access key ID",
        "AWS_SECRET_ACCESS_KEY": "Secret access key",
        "AWS_SESSION_TOKEN": "Session token",
    }
    with form.row(3):
        for variable, label in keys.items():
            form.secret(variable, label)
    note("Without keys, your usual AWS credentials are used.")
    if form.secrets.keys() & keys.keys():
        for variable in [*keys][:2]:
            if variable not in form.secrets:
                form.missing[variable] = "Give both the key's ID and its secret, or no keys."


def result(form: Form, offer: SpaceOptions) -> None:
    form.box("output")
    if offer.family and offer.family.blends:
        with form.row(2):
            form.box("ensemble", label="Most trials to blend")
            form.box("refit", label="Train the result again, on the validation rows too")
    if offer.own_file or "model_name_or_path" in offer.data_flags:
        with form.row(2):
            form.box("push", placeholder="owner/name; it will be private")
            form.secret("HF_TOKEN", "Hub token")
    with form.row(2):
        if offer.family or offer.own_file:
            form.box("register", label="Name in MLflow's registry", placeholder="not registered")
        form.box("tensorboard")
    about = "Any other flag of the command line, as you would type it there."
    form.box(MORE, label="More flags", placeholder="--keep 5 --reduction_factor 2", help=about)
