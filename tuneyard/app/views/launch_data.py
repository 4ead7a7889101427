"""The Launch form's data, columns and pretrained model."""

from typing import Any, Literal

import streamlit as st

from tuneyard.app import sources
from tuneyard.app.offer import SpaceOptions
from tuneyard.app.settings import reporting
from tuneyard.app.views.widgets import Form, literal, note, table
from tuneyard.core.flags import ReadFlags, TextFlags, fields
from tuneyard.data.reading import Table
from tuneyard.data.reading.source import locate
from tuneyard.spec.request import sort_flags

_SAMPLE, _FILE, _HUB = "Embedded sample", "File", "Hub data set"
_PATH = "A path or s3://…, or upload it below"
_FILE_FORMAT = (
    {"sep": "Separator", "encoding": "Encoding", "sheet": "Sheet", "columns": "Column names"},
    {
        "na_values": "Missing values",
        "decimal": "Decimal mark",
        "date_order": "Date order",
        "ragged": "Ragged rows",
    },
)
_FORMAT_CHOICES = {
    "decimal": ("point", "comma"),
    "date_order": ("dmy", "mdy"),
    "ragged": ("pad", "skip"),
}
_FURTHER = (
    "val",
    "test",
    "split",
    "dataset_size",
    "cv",
    "val_size",
    "test_size",
    *fields(ReadFlags),
)
_SMALL_MODELS = ("google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-uncased")


def data(form: Form, offer: SpaceOptions) -> None:
    hub = offer.takes("dataset_name")
    views = [_SAMPLE] * ("data" in offer.space.sample) + [_FILE] + [_HUB] * hub
    linked = _HUB if hub and form.given("dataset_name") else _FILE if form.given("data") else None
    view = form.view("source", "Data", views, linked or views[0])
    if view == _FILE and not _file(form, "data", "Training file", _PATH):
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


def _file(form: Form, name: str, label: str, default: str) -> str:
    return form.suggest(name, label, _files(), default, upload=sources.keep_upload)


def _hub_data(form: Form) -> None:
    name, finder = st.columns([3, 1], vertical_alignment="top")
    with name:
        if not form.text("dataset_name", "Data set", "owner/name, or a folder"):
            form.missing["dataset_name"] = "Name the data set."
    with finder:
        hub_search(form, "dataset_name", "datasets")
    with form.row(2):
        form.text("subset_name", "Subset", "None")
        form.choose("hub", "Hub", ["huggingface", "modelscope"], "huggingface")


def _further(form: Form, offer: SpaceOptions, view: str) -> None:
    with form.row(2):
        _file(form, "val", "Validation file", "Split from the training file")
        _file(form, "test", "Test file", "Split from the training file")
    with form.row(2):
        form.text("split", "Split", offer.preset(form.settings).get("split", "auto"))
        form.text("dataset_size", "Rows to use", "All")
    if offer.takes("cv"):
        with form.row(3):
            form.text("cv", "Folds", "Auto")
            form.text("val_size", "Validation share", 0.1)
            form.text("test_size", "Test share", 0.1)
    for name in {"val", "test"} & form.settings.keys():
        with reporting(name, form.problems):
            given = sort_flags({name: form.settings[name]}, offer.trainable, ()).data[name]
            for file in given.values() if name == "val" else [given]:
                if "://" not in file:
                    locate(file)
    for boxes in _FILE_FORMAT if view == _FILE else ():
        with form.row(4):
            for name, label in boxes.items():
                if choices := _FORMAT_CHOICES.get(name):
                    form.choose(name, label, choices, "Auto")
                else:
                    form.text(name, label, "Auto")


@st.cache_data(max_entries=16, show_spinner="Reading the data…")
def first_rows(settings: dict[str, str], tags: bool, changed_at: float | None) -> Table:
    return sources.first_rows(settings, tags)


def _preview(form: Form, offer: SpaceOptions, sample: str | None) -> Table | None:
    names = ("data", "dataset_name", "subset_name", "hub", *fields(ReadFlags))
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
    with reporting(source, form.problems):
        rows = first_rows(read, offer.tags, sources.changed_at(name) if harmless else None)
        shown = rows.frame.iloc[:3, :40]
        table(list(shown.columns), shown.map(_short).to_numpy().tolist(), "ty-preview")
        return rows
    return None


def _short(cell: Any) -> str:
    text = " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
    return text if len(text) <= 80 else text[:79] + "…"


def _columns(form: Form, offer: SpaceOptions, preset: dict[str, Any], rows: Table | None) -> None:
    names = list(rows.frame.columns) if rows else []
    chosen: dict[str, list[str]] = {}

    def column(name: str, label: str, otherwise: str, many: bool = False) -> None:
        default = ", ".join(usual) if isinstance(usual := preset.get(name), list) else usual
        typed = form.suggest(name, label, names, default or otherwise, many)
        chosen[name] = [] if not typed else [*map(str.strip, typed.split(","))] if many else [typed]

    with form.row(2):
        if offer.takes("target"):
            column("target", "Columns to predict", "One, or several: A,B", many=True)
            if not chosen["target"] and "target" not in preset:
                form.missing["target"] = "Choose the column to predict."
        if offer.takes("label"):
            column("first_sequence", "Words column" if offer.tags else "Text column", "Auto")
            column("label", "Tags column" if offer.tags else "Label column", "Auto")
        else:
            _task(form, preset)
    with form.row(2):
        if offer.takes("features"):
            column("features", "Columns to learn from", "All the others", many=True)
            column("drop", "Columns to leave out", "None", many=True)
        elif offer.takes("second_sequence") and not offer.tags:
            column("second_sequence", "Second text column, for pairs", "None")
            _task(form, preset, "multilabel")
    with form.row(3):
        if offer.takes("sample_weight"):
            column("sample_weight", "Column of weights", "None")
        form.choose("class_weight", "Class weights", ["balanced"], "Equal")
        if not offer.tags:
            form.text("threshold", "Threshold, for two classes", "0.5, or best")
    for name, picked in chosen.items():
        with reporting(name, form.problems):
            for one in picked if rows else ():
                assert rows
                several = name == "label" and one not in names
                for part in one.split(",") if several else [one]:
                    rows.column(part.strip())


def _task(form: Form, preset: dict[str, Any], *more: str) -> None:
    tasks = ["classification", "regression", *more]
    form.choose("task", "Kind of target", tasks, preset.get("task", "Auto"))


def model(form: Form) -> None:
    usual = {name: field.default for name, field in TextFlags.model_fields.items()}
    name, finder = st.columns([3, 1])
    with name:
        choices = [usual["model_name_or_path"], *_SMALL_MODELS, *_models()]
        label = "Pretrained model: a Hub name or a folder"
        form.suggest("model_name_or_path", label, choices, choices[0])
    with finder:
        hub_search(form, "model_name_or_path", "models")
    with form.row(3):
        form.text("preprocessor", "Tokenizer", "The model's own")
        form.text("max_length", "Most tokens per row", "The model's limit")
        form.choose("precision", "Precision", ["auto", "fp32", "bf16", "fp16"], usual["precision"])
    form.switch("trust_remote_code", "Run code that comes with the model")


@st.cache_data(ttl=5, show_spinner=False)
def _models() -> list[str]:
    return sources.local_models()


@st.cache_data(ttl=30, show_spinner=False)
def _found(kind: Literal["models", "datasets"], words: str) -> list[str] | None:
    return sources.search_hub(kind, words)


def hub_search(form: Form, name: str, kind: Literal["models", "datasets"]) -> None:
    """The search words are not a setting, so opening a link never contacts the Hub."""
    key, scope = f"hub-{kind}", form.scope

    def take(found: str) -> None:
        form.replace(name, scope, found)
        st.session_state[key] = False

    with st.popover("Search the Hub", width="stretch", key=key, on_change="rerun"):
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
