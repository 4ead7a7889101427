"""The Launch form's pretrained model, and the search of the Hub."""

from typing import Literal

import streamlit as st

from tuneyard.app import sources
from tuneyard.app.views.form import Form
from tuneyard.app.views.text import literal, note
from tuneyard.flags import TextFlags

_SMALL_MODELS = ("google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-uncased")


def model(form: Form) -> None:
    usual = {name: field.default for name, field in TextFlags.model_fields.items()}
    name, finder = st.columns([3, 1])
    with name:
        choices = [usual["model_name_or_path"], *_SMALL_MODELS, *_models()]
        label = "Pretrained model: a Hub name or a folder"
        form.choose("model_name_or_path", label, choices, choices[0], free=True)
    with finder:
        hub_search(form, "model_name_or_path", "models")
    left, middle, right = st.columns(3)
    with left:
        form.text("preprocessor", "Tokenizer", "The model's own")
    with middle:
        form.text("max_length", "Most tokens per row", "The model's limit")
    with right:
        form.choose("precision", "Precision", ["auto", "fp32", "bf16", "fp16"], usual["precision"])
    form.switch("trust_remote_code", "Run code that comes with the model")


@st.cache_data(ttl=5, show_spinner=False)
def _models() -> list[str]:
    return sources.local_models()


@st.cache_data(ttl=30, show_spinner=False)
def _found(kind: Literal["models", "datasets"], words: str) -> list[str] | None:
    return sources.search_hub(kind, words)


def hub_search(form: Form, name: str, kind: Literal["models", "datasets"]) -> None:
    """Its words are no setting, so a link cannot make it ask."""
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
