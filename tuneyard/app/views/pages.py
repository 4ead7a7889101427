"""The app's two pages."""

from pathlib import Path

import streamlit as st

from tuneyard.app.mlflow_ui import MlflowUi
from tuneyard.app.views import launch, searches
from tuneyard.app.views.widgets import notice
from tuneyard.errors import TuneyardError
from tuneyard.store.folder import SearchFolder

_STYLE = Path(__file__).with_name("style.css")
# Streamlit would fetch a named icon or an emoji's picture from another site.
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M2 3c2 8 6 10 12 10" fill="none" stroke="#3567b1" stroke-width="2.5"/></svg>'
)


def draw(tracking: MlflowUi) -> None:
    st.set_page_config(page_icon=_ICON, layout="wide")
    st.html(_STYLE)

    def show_search(folder: SearchFolder) -> None:
        st.switch_page(listing, query_params={searches.PARAMETER: str(folder)})

    form = st.Page(lambda: launch.page(tracking, show_search), title="Launch", default=True)
    listing = st.Page(lambda: searches.page(tracking, form), title="Searches", url_path="searches")
    chosen = st.navigation([form, listing], position="hidden")
    st.set_page_config(page_title=f"{chosen.title} · Tuneyard")
    with st.container(key="bar", horizontal=True, vertical_alignment="center"):
        st.html('<span class="ty-brand">Tuneyard</span>', width="content")
        st.page_link(form)
        st.page_link(listing)
        if tracking.address:
            st.page_link(tracking.address, label="MLflow ↗")
    try:
        chosen.run()
    except (TuneyardError, OSError) as error:
        notice(error, "error")
