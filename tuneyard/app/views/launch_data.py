"""The Launch form's data, columns and pretrained model."""

import re
from typing import Any, Literal

import streamlit as st

from tuneyard.app import sources
from tuneyard.app.offer import SpaceOptions
from tuneyard.app.settings import MORE, reporting
from tuneyard.app.views.widgets import Form, literal, note, table
from tuneyard.core.declaring import fields
from tuneyard.core.flags import ReadFlags
from tuneyard.data.names import rejoined
from tuneyard.data.reading import Table
from tuneyard.spec.request import sort_flags

_SAMPLE, _FILE, _HUB = "Embedded sample", "File", "Hub data set"
_PATH = "a path or s3://…, or upload it below"
_FURTHER = ("val", "test", "split", "dataset_size", "cv", "val_size", "test_size")
_IN_EVERY_FILE = ("target", "features", "first_sequence", "second_sequence", "label")
_SMALL_MODELS = ("google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-uncased")
_SMALL_WRITERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")

_files = st.cache_data(sources.local_files, ttl=5, show_spinner=False)
_models = st.cache_data(sources.local_models, ttl=5, show_spinner=False)
_found = st.cache_data(sources.search_hub, ttl=30, show_spinner=False)


def data(form: Form, offer: SpaceOptions) -> None:
    hub, space = "dataset_name" in offer.data_flags, offer.found.space
    views = [_SAMPLE] * ("data" in space.sample) + [_FILE] + [_HUB] * hub
    linked = _HUB if hub and form.given("dataset_name") else _FILE if form.given("data") else None
    view = form.view("source", "Data", views, linked or views[0])
    if view == _FILE and not form.file("data", _files(), placeholder=_PATH):
        form.missing["data"] = "Name the training file."
    elif view == _HUB:
        with _beside_hub_search(form, "dataset_name", "datasets"):
            if not form.box("dataset_name", placeholder="owner/name, or a folder"):
                form.missing["dataset_name"] = "Name the data set."
        form.boxes("subset_name", "hub")
    form.usual = space.flags | (space.sample if view == _SAMPLE else {})
    preview, columns = st.container(), st.container()
    # Drawn last but asked first, since how the file is read decides what its columns are.
    is_open = any(map(form.given, (*_FURTHER, *fields(ReadFlags))))
    with st.expander("Validation, test and file format", is_open):
        _further(form, offer, view)
    with preview:
        rows = _preview(form, offer)
    with columns:
        needed = _columns(form, offer, rows)
    if re.search("val.(label|first|second)", form.held(MORE)):  # They have other names there.
        needed = []
    for name in filter(form.settings.get, ("val", "test")):
        with reporting(name, form.problems):
            _check_held_out(form, offer, name, needed)


def _further(form: Form, offer: SpaceOptions, view: str) -> None:
    with form.row(2):
        form.file("val", _files())
        form.file("test", _files())
    form.boxes("split", "dataset_size")
    if "cv" in offer.data_flags:
        form.boxes("cv", "val_size", "test_size")
    if view == _FILE:
        names = list(fields(ReadFlags))
        form.boxes(*names[:4])
        form.boxes(*names[4:])


def _check_held_out(form: Form, offer: SpaceOptions, name: str, needed: list[str]) -> None:
    """That the files exist and, if they may be read unasked, have the chosen columns."""
    given = sort_flags({name: form.settings[name]}, offer.found.trainable, ()).flags[name]
    read = {flag: form.settings[flag] for flag in fields(ReadFlags) if flag in form.settings}
    for file in given.values() if name == "val" else [given]:
        if "://" not in file:
            changed_at = sources.changed_at(file)
            if sources.is_harmless(file):
                rows = first_rows(read | {"data": file}, offer.tags, changed_at)
                for column in needed:
                    rows.column(column)


@st.cache_data(max_entries=16, show_spinner="Reading the data…")
def first_rows(settings: dict[str, str], tags: bool, changed_at: float | None) -> Table:
    return sources.first_rows(settings, tags)


def _preview(form: Form, offer: SpaceOptions) -> Table | None:
    names = ("data", "dataset_name", "subset_name", "hub", *fields(ReadFlags))
    read = {name: form.settings[name] for name in names if name in form.settings}
    source = "dataset_name" if "dataset_name" in read else "data"
    if not (name := read.setdefault(source, form.usual.get("data", ""))):
        return None
    harmless = source == "data" and sources.is_harmless(name)
    if not harmless and st.session_state.get("may_read") != read:
        with st.container(horizontal=True, vertical_alignment="center"):
            consent = {"may_read": read}
            st.button("Read its columns", on_click=st.session_state.update, args=[consent])
            pickled = sources.is_pickle(name)
            note("Reading a pickle runs the code in it." if pickled else "This may download it.")
        return None
    form.slots.setdefault(source, st.empty())
    with reporting(source, form.problems):
        rows = first_rows(read, offer.tags, sources.changed_at(name) if harmless else None)
        shown = rows.frame.iloc[:3, :40]
        table(list(shown.columns), shown.map(_short).to_numpy().tolist(), "ty-preview")
        return rows
    return None


def _short(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
    return text if len(text) <= 80 else text[:79] + "…"


def _columns(form: Form, offer: SpaceOptions, rows: Table | None) -> list[str]:
    """Returns those of the chosen columns that the validation and test files must have too."""
    names, needed = list(rows.frame.columns) if rows else [], list[str]()

    def column(name: str, many: bool = False, **options: Any) -> None:
        typed = form.suggest(name, names, many, **options)
        several = many or (name in ("label", "prompt") and typed not in names)
        if rows and typed:
            with reporting(name, form.problems):
                found = [*map(rows.column, rejoined(typed, names) if several else [typed])]
                needed.extend(found if name in _IN_EVERY_FILE else ())

    if offer.writes:
        with form.row(3):
            for name in ("prompt", "response", "messages"):
                column(name)
        return needed
    with form.row(2):
        if "target" in form.usual:
            column("target", many=True)
        elif "target" in offer.data_flags:
            column("target", many=True, placeholder="one, or several: A,B")
            if "target" not in form.settings:
                form.missing["target"] = "Choose the column to predict."
        if offer.tags:
            column("first_sequence", label="Words column")
            column("label", label="Tags column")
        elif "label" in offer.data_flags:
            column("first_sequence")
            column("label")
        else:
            form.box("task", offer.data_flags["task"].choices)
    with form.row(2):
        if "features" in offer.data_flags:
            column("features", many=True)
            column("drop", many=True)
        elif "second_sequence" in offer.data_flags and not offer.tags:
            column("second_sequence")
            form.box("task", offer.data_flags["task"].choices)
    with form.row(3):
        if "sample_weight" in offer.data_flags:
            column("sample_weight")
        form.box("class_weight")
        if not offer.tags:
            form.box("threshold", placeholder="0.5, or best")
    return needed


def model(form: Form, offer: SpaceOptions) -> None:
    with _beside_hub_search(form, "model_name_or_path", "models"):
        default = offer.data_flags["model_name_or_path"].default  # Each family has its own.
        usual = form.usual.setdefault("model_name_or_path", default)
        small = _SMALL_WRITERS if offer.writes else _SMALL_MODELS
        form.suggest("model_name_or_path", [*dict.fromkeys([usual, *small, *_models()])])
    form.boxes("preprocessor", "max_length", "precision")
    form.box("trust_remote_code")


def _beside_hub_search(form: Form, name: str, kind: Literal["models", "datasets"]) -> Any:
    """Draws a search of the Hub that fills a flag's box, and returns the place for that box.

    The search words are not a setting, so opening a link never contacts the Hub.
    """
    key, box = f"hub-{kind}", form.key(name)

    def take(found: str) -> None:
        st.session_state.update({box: found, key: False})

    left, right = st.columns([3, 1])
    with right.popover("Search the Hub", width="stretch", key=key, on_change="rerun"):
        label = f"Hugging Face {'models' if kind == 'models' else 'data sets'}"
        words = st.text_input(label, placeholder="Type, then Enter").strip()
        found = _found(kind, words) if words and st.session_state.get(key) else []
        if found is None:
            note("The Hub cannot be reached. Type the name or a folder instead.")
        elif words and not found:
            note("Nothing matches.")
        with st.container(gap=None):
            for one in dict.fromkeys(found or ()):
                st.button(literal(one), type="tertiary", on_click=take, args=[one])
    return left
