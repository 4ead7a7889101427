"""Tries a search's winner on a typed row or an uploaded file."""

import atexit
from collections.abc import Callable, Mapping
from contextlib import suppress

import pandas as pd
import streamlit as st

from tuneyard.app import sources
from tuneyard.app.predicting import SHOWN_ROWS, Answer, ModelProcess
from tuneyard.app.processes import using_secrets
from tuneyard.app.searches import Search
from tuneyard.app.settings import SPACE
from tuneyard.app.views.launch_data import first_rows
from tuneyard.app.views.widgets import Form, literal, note, notice, refusal, say, span, table
from tuneyard.core.declaring import as_typed, fields
from tuneyard.core.family import ModelFamily
from tuneyard.core.flags import ReadFlags
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.data.names import rejoined
from tuneyard.data.text.columns import lists_of
from tuneyard.errors import TuneyardError
from tuneyard.report import written
from tuneyard.report.review import Review
from tuneyard.report.terminal import counted, number

_MODEL = ModelProcess()
atexit.register(_MODEL.close)
_LOADING = "Predicting. The first answer waits for the model to load."
_MOST_BOXES = 60
_LEVEL = 0.9


def panel(search: Search, review: Review) -> None:
    if (family := review.spec.code.family) is None:
        note("Your own training code cannot predict here. Its winning checkpoint is in best/.")
        return
    if (exported := review.state.exported) is None:
        note("The winner can be tried once the search has finished.")
        return
    with using_secrets(search.pulse.folder):
        manifest = read_manifest(search.folder.best / MANIFEST, "Delete best/ and resume.")
    if manifest.get("model"):
        notice("Predicting runs the code in this search's best/code.", "warning")
    model = (search.pulse.folder, exported.at)
    answers = st.session_state.setdefault(f"answers-{model}", {})
    left, right = st.columns([3, 2], gap="large")
    with left, st.form("row"):
        row = _typed_row(review, manifest["inputs"], family.takes_prose)
        button, result = st.columns([1, 5])
        asked = button.form_submit_button("Predict", type="primary", disabled=not row)
        with result:
            if asked:
                answers.update(row=row, typed=_attempt(_MODEL.typed, model, row))
            if answer := _answered(answers.get("typed")):
                _show_typed(family, answers["row"], answer)
    with right, st.form("upload"):
        file = st.file_uploader("Or a file of rows, in any format that a search reads")
        every = not family.writes and st.checkbox("With each class's probability")
        bounded = not family.writes and st.checkbox(f"With each number's {_LEVEL:.0%} interval")
        asked = st.form_submit_button("Predict the file", key="after-upload-predict")
        form = _file_format(review)
        if asked:
            answers["file"] = "Choose a file first."
            if file:
                how = {"reading": form.settings, "inputs": manifest["inputs"]}
                how |= {"answers": _answer_columns(review), "probabilities": every}
                how["interval"] = _LEVEL if bounded else None
                answers["file"] = _attempt(_MODEL.uploaded, model, file.name, file.getvalue(), how)
    if answer := _answered(answers.get("file"), form.labels):
        _show_file(answer, family.writes)


def _file_format(review: Review) -> Form:
    """The boxes that say how a file is read. They begin as the search had them."""
    had = {name: value for name in fields(ReadFlags) if (value := review.spec.data.get(name))}
    typed = {name: one if isinstance(one, str) else as_typed(one) for name, one in had.items()}
    form, names = Form(typed | {SPACE: review.spec.id}, review.spec.id), [*fields(ReadFlags)]
    with st.expander("File format", bool(had)):
        for pair in zip(names[::2], names[1::2], strict=True):
            form.boxes(*pair)
    return form


def _answer_columns(review: Review) -> list[str]:
    data = review.spec.data
    named = data.get("target") or data.get("label") or data.get("response") or []
    return rejoined(named, data.get("columns") or [])


def _attempt(predict: Callable[..., Answer], *arguments: object) -> Answer | str:
    try:
        with st.spinner(_LOADING):
            return predict(*arguments)
    except (TuneyardError, OSError) as error:
        return str(error)


def _typed_row(review: Review, inputs: list[str], is_prose: bool) -> dict[str, str]:
    if str(review.spec.data.get("data")).endswith(".npz"):
        note("The model takes arrays. Give it an npz file.")
        return {}
    if len(inputs) > _MOST_BOXES:
        note(f"The model takes {len(inputs):,} columns, which are too many to type.")
        return {}
    keys = {name: f"typed-{review.spec.id}-{name}" for name in inputs}
    if is_prose:
        return {name: st.text_area(literal(name), key=keys[name]) for name in inputs}
    example = _example(review)
    cells = [cell for _ in inputs[::4] for cell in st.columns(4)]
    return {
        name: cell.text_input(literal(name), example.get(name, ""), key=keys[name])
        for name, cell in zip(inputs, cells, strict=False)
    }


def _example(review: Review) -> dict[str, str]:
    """The training file's first row, if it is at hand, to show how each column is written."""
    data = review.spec.data
    read = {name: data[name] for name in ("data", *ReadFlags.model_fields) if data.get(name)}
    if sources.is_harmless(read.get("data", "://")):
        with suppress(TuneyardError, OSError):
            rows = first_rows(read, False, sources.changed_at(read["data"])).frame.astype(object)
            return {str(name): str(value) for name, value in rows.iloc[0].dropna().items()}
    return {}


def _answered(answer: Answer | str | None, labels: Mapping[str, str] = {}) -> Answer | None:
    if isinstance(answer, str):
        refusal(answer, labels)
        return None
    if answer and answer.warnings:
        notice("\n".join(answer.warnings), "warning")
    return answer


def _show_typed(family: ModelFamily, row: dict[str, str], answer: Answer) -> None:
    predicted = answer.frame.astype(object).iloc[0].to_dict()
    if family.writes:
        say(written.shown(predicted["prediction"]), "ty-prediction")
        return
    if family.takes_words:
        words, tags = lists_of(pd.Series(list(row.values())))[0], predicted["prediction"]
        table(["word", "tag"], zip(words, tags, strict=True), "ty-prediction")
        return
    cards = "".join(
        f"<div>{span(name, 'ty-note')}{span(_spelled(name, value), 'ty-figure')}</div>"
        for name, value in predicted.items()
    )
    st.html(f'<div class="ty-facts ty-prediction">{cards}</div>')


def _spelled(name: str, value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "No label"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.1%}" if name.startswith("confidence") else number(value)


def _show_file(answer: Answer, is_text: bool) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        name = "predictions.csv"
        st.download_button("Download predictions.csv", answer.csv or b"", name, on_click="ignore")
        shown = f" The first {SHOWN_ROWS} are shown." if answer.rows > SHOWN_ROWS else ""
        note(f"Predicted {counted(answer.rows, 'row')}.{shown}")
    names = list(answer.frame.columns)
    first = [name for name in names if name.startswith(("prediction", "confidence"))]
    frame = answer.frame[first + [name for name in names if name not in first]]
    # Labels and answers stay as they are written, even those that look like numbers.
    confidences = [name for name in first if name.startswith("confidence")]
    for name in confidences if confidences or is_text else first:
        with suppress(ValueError):
            frame[name] = frame[name].astype(float)
    st.dataframe(frame, hide_index=True)
