"""The Launch form's data and columns."""

from typing import Any

import streamlit as st

from tuneyard.app import sources
from tuneyard.app.offer import Offer
from tuneyard.app.settings import blaming
from tuneyard.app.views.form import Form
from tuneyard.app.views.launch_model import hub_search
from tuneyard.app.views.text import note, table
from tuneyard.data.reading import Table
from tuneyard.data.reading.source import locate
from tuneyard.flags import ReadFlags
from tuneyard.plan.request import sort_flags

_SAMPLE, _FILE, _HUB = "Embedded sample", "File", "Hub data set"
_PATH = "Choose a file, or type a path or s3://…"
_FILE_FORMAT = {
    "sep": ("Separator", ()),
    "encoding": ("Encoding", ()),
    "sheet": ("Sheet", ()),
    "columns": ("Column names", ()),
    "na_values": ("Missing values", ()),
    "decimal": ("Decimal mark", ("point", "comma")),
    "date_order": ("Date order", ("dmy", "mdy")),
    "ragged": ("Ragged rows", ("pad", "skip")),
}
_FURTHER = ("val", "test", "split", "dataset_size", *_FILE_FORMAT)


def data(form: Form, offer: Offer) -> None:
    text = offer.kind == "transformer"
    views = [_SAMPLE] * ("data" in offer.space.sample) + [_FILE] + [_HUB] * text
    linked = _HUB if text and form.given("dataset_name") else _FILE if form.given("data") else None
    view = form.view("source", "Data", views, linked or views[0])
    if view == _FILE and not form.choose("data", "Training file", _files(), _PATH, free=True):
        form.missing["data"] = "Name the training file."
    elif view == _HUB:
        _hub_data(form)
    preview, columns = st.container(), st.container()
    # Drawn last but asked first, since how the file is read decides what its columns are.
    with st.expander("Validation, test and file format", any(map(form.given, _FURTHER))):
        _further(form, offer, view)
    preset = offer.preset(form.settings) if view == _SAMPLE else offer.space.flags
    with preview:
        rows = _preview(form, offer, preset.get("data"))
    with columns:
        _columns(form, offer, preset, rows)


@st.cache_data(ttl=5, show_spinner=False)
def _files() -> list[str]:
    return sources.local_files()


def _hub_data(form: Form) -> None:
    name, finder = st.columns([3, 1], vertical_alignment="top")
    with name:
        if not form.text("dataset_name", "Data set", "owner/name, or a folder"):
            form.missing["dataset_name"] = "Name the data set."
    with finder:
        hub_search(form, "dataset_name", "datasets")
    left, right = st.columns(2)
    with left:
        form.text("subset_name", "Subset", "None")
    with right:
        form.choose("hub", "Hub", ["huggingface", "modelscope"], "huggingface")


def _further(form: Form, offer: Offer, view: str) -> None:
    left, right = st.columns(2)
    with left:
        form.choose("val", "Validation file", _files(), "Split from the training file", free=True)
        form.text("split", "Split", offer.preset(form.settings).get("split", "random"))
    with right:
        form.choose("test", "Test file", _files(), "Split from the training file", free=True)
        form.text("dataset_size", "Rows to use", "All")
    for name in {"val", "test"} & form.settings.keys():
        with blaming(name, form.problems):
            given = sort_flags({name: form.settings[name]}, offer.trainable, ()).data[name]
            for file in given.values() if name == "val" else [given]:
                if "://" not in file:
                    locate(file)
    cells = [*st.columns(4), *st.columns(4)] if view == _FILE else []
    for cell, (name, (label, choices)) in zip(cells, _FILE_FORMAT.items(), strict=False):
        with cell:
            form.choose(name, label, choices, "Auto") if choices else form.text(name, label, "Auto")


@st.cache_data(max_entries=16, show_spinner="Reading the data…")
def first_rows(settings: dict[str, str], tags: bool, changed_at: float | None) -> Table:
    return sources.first_rows(settings, tags)


def _preview(form: Form, offer: Offer, sample: str | None) -> Table | None:
    names = ("data", "dataset_name", "subset_name", "hub", *ReadFlags.model_fields)
    read = {name: form.settings[name] for name in names if name in form.settings}
    source = "dataset_name" if "dataset_name" in read else "data"
    if not (name := read.setdefault(source, sample or "")):
        return None
    harmless = source == "data" and sources.is_harmless(name)
    if not harmless and st.session_state.get("may_read") != read:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.button(
                "Read its columns", on_click=st.session_state.update, args=[{"may_read": read}]
            )
            pickled = sources.is_pickle(name)
            note("Reading a pickle runs the code in it." if pickled else "This may download it.")
        return None
    form.slots.setdefault(source, st.empty())
    with blaming(source, form.problems):
        rows = first_rows(read, offer.tags, sources.changed_at(name) if harmless else None)
        shown = rows.frame.iloc[:3, :40]
        table(list(shown.columns), shown.map(_short).to_numpy().tolist(), "ty-preview")
        return rows
    return None


def _short(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
    return text if len(text) <= 80 else text[:79] + "…"


def _columns(form: Form, offer: Offer, preset: dict[str, Any], rows: Table | None) -> None:
    names = list(rows.frame.columns) if rows else []
    chosen: dict[str, list[str]] = {}

    def column(name: str, label: str, otherwise: str, many: bool = False) -> None:
        default = ", ".join(usual) if isinstance(usual := preset.get(name), list) else usual
        if many:
            chosen[name] = form.several(name, label, names, default or otherwise)
        elif one := form.choose(name, label, names, default or otherwise, free=True):
            chosen[name] = [one]

    left, right = st.columns(2)
    if offer.kind == "keras":
        with left:
            column("target", "Columns to predict", "Choose one or more", many=True)
        if not chosen["target"] and "target" not in preset:
            form.missing["target"] = "Choose the column to predict."
    else:
        with left:
            column("first_sequence", "Words column" if offer.tags else "Text column", "Auto")
    with right:
        if offer.kind == "keras":
            _task(form, preset)
        else:
            column("label", "Tags column" if offer.tags else "Label column", "Auto")
    left, right = st.columns(2)
    if offer.kind == "keras":
        with left:
            column("features", "Columns to learn from", "All the others", many=True)
        with right:
            column("drop", "Columns to leave out", "None", many=True)
    elif not offer.tags:
        with left:
            column("second_sequence", "Second text column, for pairs", "None")
        with right:
            _task(form, preset)
    for name, picked in chosen.items():
        with blaming(name, form.problems):
            for one in picked if rows else ():
                assert rows
                rows.column(one)


def _task(form: Form, preset: dict[str, Any]) -> None:
    tasks = ["classification", "regression"]
    form.choose("task", "Kind of target", tasks, preset.get("task", "Auto"))
