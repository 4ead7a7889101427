"""Serves the app and MLflow's UI on loopback, until a signal ends both."""

import secrets
from contextlib import suppress

import streamlit as st
from streamlit.web import bootstrap

from tuneyard.app import reports
from tuneyard.app.guard import HOST, run_guarded
from tuneyard.app.mlflow_ui import MlflowUi, listen
from tuneyard.app.sources import UPLOAD_MB
from tuneyard.report.plotting import ACCENT
from tuneyard.report.terminal import Terminal
from tuneyard.spec.tracking import tracking_uri

_PORT = 8501
# These outrank the user's own Streamlit configuration.
_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorLinks": False,
    "client.toolbarMode": "minimal",
    "global.developmentMode": False,
    "logger.level": "error",
    "runner.postScriptGC": False,  # It would search the whole process after each page.
    "server.address": HOST,
    "server.baseUrlPath": "",
    "server.enableAgentApi": False,
    "server.enableCORS": True,
    "server.enableXsrfProtection": True,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": UPLOAD_MB,
    "theme.base": "light",  # The report's plots are drawn for it.
    "theme.baseFontSize": 15,
    "theme.font": "sans-serif",
    "theme.primaryColor": ACCENT,
}


def serve(port: int | None, mlflow: str | None, mlflow_port: int | None) -> None:
    terminal, store = Terminal(), tracking_uri(mlflow)
    token = secrets.token_hex(24)  # It is printed, and put in no file, argument or variable.
    tracking = MlflowUi(store, named=mlflow is not None)
    listener = listen(port, _PORT, "--port")
    with listener, tracking.serving(mlflow_port, token, terminal.warn):
        port = listener.getsockname()[1]
        # Not `streamlit run`, which puts the script's folder on `sys.path` and picks its own port.
        bootstrap.load_config_options(_OPTIONS | {"server.port": port})

        from tuneyard.app.views import pages  # Only now, or Streamlit would warn of its caches.

        app = st.App(lambda: pages.draw(tracking), routes=[reports.ROUTE])
        terminal.say(f"Tuneyard: http://{HOST}:{port}/?token={token}", "bold")
        if address := tracking.address:
            terminal.say(f"MLflow:   {address}" + (f"/?token={token}" if tracking.served else ""))
        terminal.say("Ctrl-C stops serving. Searches that are running go on.", "dim")
        with suppress(KeyboardInterrupt):  # The ordinary way to end.
            run_guarded(app, listener, token)
